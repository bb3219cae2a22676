"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from typing import Any, ClassVar

from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.llama import HfLlama
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op

PLAIN_PERIOD = 4  # GGUF has no key for it


def forward(config: LlamaBaseConfig, layers: Layers) -> Op:
    rotation = layers.rotation(config.head_dim, interleaved=True)
    x = layers.embed()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation if (layer + 1) % PLAIN_PERIOD else None)
        x = layers.feed_forward(x, layer)
    return layers.logits(x)


class HfSmolLm3(HfLlama):
    DEFAULTS: ClassVar = {
        "rope_theta": 2e6,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }
    KEYS = f"""
        {HfLlama.KEYS} no_rope_layers=0|1 no_rope_layer_interval={PLAIN_PERIOD}
        use_sliding_window=false
    """

    def gguf_keys(self) -> dict[str, Any]:
        for layer, has_rope in enumerate(self.settings.value("no_rope_layers", list, [])):
            if has_rope != bool((layer + 1) % PLAIN_PERIOD):
                raise self.refusal("other no_rope_layers than every fourth")
        return super().gguf_keys()


SMOLLM3 = Architecture(LlamaBaseConfig, forward, hf_models={"smollm3": HfSmolLm3})
