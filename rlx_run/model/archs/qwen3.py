"""Qwen3, its mixtures of experts and the first Bonsai: a Qwen2 that normalizes queries and keys."""

from dataclasses import replace
from typing import Any, ClassVar

from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.vocabulary import USUAL_ENDING, USUAL_PRE_TOKENIZER
from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.qwen2 import HfQwen2
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


def forward(config: LlamaBaseConfig, layers: Layers) -> Op:
    rotation = layers.rotation(config.head_dim)
    x = layers.embed()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation, head_norms=True)
        x = layers.feed_forward(x, layer)
    return layers.logits(x)


class HfQwen3(HfQwen2):
    DEFAULTS: ClassVar = HfQwen2.DEFAULTS | {"head_dim": 128}


class HfQwen3Moe(HfModel):
    DEFAULTS, KEYS = HfQwen2.DEFAULTS, HfQwen2.KEYS
    HAS_EXPERTS = True

    def gguf_keys(self) -> dict[str, Any]:
        rescales = self.settings.value("norm_topk_prob", bool, False)
        return super().gguf_keys() | {"expert_weights_norm": None if rescales else False}


QWEN3 = Architecture(
    LlamaBaseConfig,
    forward,
    hf_models={"qwen3": HfQwen3},
    # Early files of Qwen3-Embedding do not say that it needs its end token.
    usual_vocabulary={USUAL_PRE_TOKENIZER: "qwen2", USUAL_ENDING: "<|endoftext|>"},
)
QWEN3_MOE = replace(QWEN3, takes_experts=True, hf_models={"qwen3_moe": HfQwen3Moe})
