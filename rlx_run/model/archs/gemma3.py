"""Gemma 3. Most of its layers see only a window, and a norm follows each block too."""

import math
from dataclasses import dataclass
from typing import Any

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.errors import RlxError
from rlx_run.model.config import LlamaBaseConfig, single
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op
from rlx_run.model.rope import RopeConfig

LAYERS_OF_27B = 62  # whose GGUF files do not state its unusual attention scale


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(LlamaBaseConfig):
    sliding_rope_base: float
    attention_scale: float
    logit_cap: float = 0.0

    KEYS = (
        *LlamaBaseConfig.KEYS, "rope.freq_base_swa", "attention.scale", "final_logit_softcapping",
    )  # fmt: skip
    _SLIDING_PERIOD = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        ranges = {
            "sliding_rope_base": 1 < self.sliding_rope_base < 1e30,
            "attention_scale": 1e-6 < self.attention_scale < 1e6,
            "logit_cap": self.logit_cap == 0 or 1e-6 < self.logit_cap < 1e6,
        }
        if name := next((name for name, is_within in ranges.items() if not is_within), None):
            raise RlxError(f"the model's {name} is {getattr(self, name)}, which is out of range")

    @classmethod
    def _read(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super()._read(checkpoint), checkpoint.metadata
        metadata.value("gemma3.rope.freq_base", float)  # whose usual default would be wrong here
        metadata.value("gemma3.attention.sliding_window", int)  # which also decides a layer's RoPE
        size = fields["head_dim"]
        if fields["num_layers"] == LAYERS_OF_27B:
            size = fields["hidden_size"] / max(fields["num_heads"], 1)
        return fields | {
            "sliding_rope_base": single(metadata, "gemma3.rope.freq_base_swa", 10000.0),
            "attention_scale": single(
                metadata, "gemma3.attention.scale", 1 / math.sqrt(max(size, 1))
            ),
            "logit_cap": single(metadata, "gemma3.final_logit_softcapping", 0.0),
        }


def forward(config: Gemma3Config, layers: Layers) -> Op:
    layers.weights.skip(range(0), prefixes=("v.", "mm."))  # for images
    far = layers.rotation(config.head_dim)
    near = RopeConfig(config.sliding_rope_base).rotation(config.head_dim)
    x = layers.embed(scale=math.sqrt(config.hidden_size))
    for layer in range(config.num_layers):
        x = layers.attention(
            x,
            layer,
            near if layer in config.sliding_layers else far,
            head_norms=True,
            scale=config.attention_scale,
            norm_after="post_attention_norm",
        )
        x = layers.feed_forward(x, layer, activation="gelu", norm_after="post_ffw_norm")
    return layers.logits(x, config.logit_cap)
