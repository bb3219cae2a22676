"""Granite 3, and Granite 4 without Mamba layers: a Llama with four more scale factors."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.hf.config import DECODER_KEYS, HfModel
from rlx_run.checkpoint.hf.names import DECODER_NAMES
from rlx_run.checkpoint.hf.weights import with_gguf_pairs
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig, check_scales, single
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op

# Each factor's key in GGUF, and in a config.json.
SCALE_KEYS = {
    "embedding_scale": ("embedding_scale", "embedding_multiplier"),
    "attention_scale": ("attention.scale", "attention_multiplier"),
    "residual_scale": ("residual_scale", "residual_multiplier"),
    "logit_divisor": ("logit_scale", "logits_scaling"),
}


@dataclass(frozen=True, kw_only=True)
class GraniteConfig(LlamaBaseConfig):
    embedding_scale: float
    attention_scale: float
    residual_scale: float  # of each block's result, before it is added to its input
    logit_divisor: float

    # llama.cpp's converter writes the sizes of Mamba layers even if there are none.
    KEYS = (*LlamaBaseConfig.KEYS, *(key for key, _ in SCALE_KEYS.values()), "ssm.")

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(self, *SCALE_KEYS)

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        if not metadata.value("granite.rope.scaling.finetuned", bool, True):
            raise RlxError(f"{checkpoint.path} turns RoPE off, which is not supported")
        for name, (key, _) in SCALE_KEYS.items():
            usual = 1 / math.sqrt(max(fields["head_dim"], 1)) if name == "attention_scale" else 1.0
            fields[name] = single(metadata, f"granite.{key}", 0.0) or usual
        return fields


def forward(config: GraniteConfig, layers: Layers) -> Op:
    """The stream is held divided by the residual scale, so the blocks add to it unscaled.

    Only RMS norms read the stream, and they give the same if their epsilon is scaled to match.
    """
    layers.epsilon /= config.residual_scale * config.residual_scale
    rotation = layers.rotation(config.head_dim, interleaved=True)
    x = layers.embed(scale=config.embedding_scale / config.residual_scale)
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation, scale=config.attention_scale)
        x = layers.feed_forward(x, layer)
    return layers.logits(x, divisor=config.logit_divisor)


class HfGranite(HfModel):
    KEYS = f"{DECODER_KEYS} {' '.join(key for _, key in SCALE_KEYS.values())}"
    NAMES: ClassVar = DECODER_NAMES | {
        "shared_mlp.input_linear": "ffn_up",
        "shared_mlp.output_linear": "ffn_down",
    }

    def gguf_keys(self) -> dict[str, Any]:
        scales = {
            key: self.settings.value(theirs, float, 1.0) for key, theirs in SCALE_KEYS.values()
        }
        return super().gguf_keys() | scales

    def read_tensors(self, files: list[Path]) -> dict[str, Tensor]:
        """llama.cpp takes a Granite's gate only as a matrix of its own."""
        tensors = super().read_tensors(files)
        for name, both in list(tensors.items()):
            gate, half = name.replace("ffn_up", "ffn_gate"), both.height // 2
            if name.endswith(".ffn_up.weight") and gate not in tensors and len(both.shape) == 2:
                tensors[gate] = both.part(gate, range(half))
                tensors[name] = both.part(name, range(half, both.height))
        return tensors

    @classmethod
    def reordered(cls, tensor: Tensor, metadata: Metadata) -> Tensor:
        return with_gguf_pairs(tensor, metadata)


class HfGraniteHybrid(HfGranite):
    """Granite 4. Without Mamba layers and experts, its one shared expert is a plain block."""

    DEFAULTS: ClassVar = {"shared_intermediate_size": 1024, "num_local_experts": 8}
    KEYS = f"""
        {HfGranite.KEYS} layer_types=attention|full_attention num_local_experts=0
        position_embedding_type=rope normalization_function=rmsnorm shared_intermediate_size
        mamba_* time_step_* init_method num_experts_per_tok output_router_logits
    """

    def gguf_keys(self) -> dict[str, Any]:
        if not (self.settings.get("position_embedding_type") and self.settings.get("layer_types")):
            raise self.refusal("Mamba layers, or attention without RoPE")
        return super().gguf_keys() | {
            "feed_forward_length": self.positive("shared_intermediate_size")
        }


GRANITE = Architecture(
    GraniteConfig, forward, hf_models={"granite": HfGranite, "granitemoehybrid": HfGraniteHybrid}
)
