"""Qwen2 and Qwen2.5: a Llama whose RoPE pairs the two halves of a head. Its files have biases."""

from typing import Any, ClassVar

import numpy as np

from rlx_run.checkpoint.hf.config import DECODER_KEYS, MOST_LAYERS, HfModel
from rlx_run.checkpoint.vocabulary import USUAL_PRE_TOKENIZER
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


def forward(config: LlamaBaseConfig, layers: Layers) -> Op:
    rotation = layers.rotation(config.head_dim)
    x = layers.embed()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation)
        x = layers.feed_forward(x, layer)
    return layers.logits(x)


class HfQwen2(HfModel):
    DEFAULTS: ClassVar = {"max_position_embeddings": 32768, "sliding_window": 4096}
    KEYS = f"{DECODER_KEYS} dual_chunk_attention_config"  # vLLM's way past the stated context

    def usual_window_pattern(self) -> Any:
        layers = np.arange(min(self.positive("num_hidden_layers"), MOST_LAYERS))
        return layers >= self.settings.value("max_window_layers", int, 28)


QWEN2 = Architecture(
    LlamaBaseConfig,
    forward,
    hf_models={"qwen2": HfQwen2},
    usual_vocabulary={USUAL_PRE_TOKENIZER: "qwen2"},
)
