"""Phi-3 and Phi-4: a Llama with fused matrices, whose RoPE may depend on the context size."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.hf.config import DECODER_KEYS, HfModel
from rlx_run.checkpoint.vocabulary import ALL_STRIP_BUT
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig, check_rope_dims
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


@dataclass(frozen=True, kw_only=True)
class Phi3Config(LlamaBaseConfig):
    rope_dims: int
    long_context: int = 0  # which LongRoPE reaches, at the price of other results for short texts

    _HEAD_SIZED_KEYS = ("attention.value_length",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rope_dims(self.rope_dims, self.head_dim)

    @property
    def longest_context(self) -> int:
        return max(super().longest_context, self.long_context)

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields = super().read_fields(checkpoint)
        dims = checkpoint.metadata.value("phi3.rope.dimension_count", int, fields["head_dim"])
        if (rope := fields["rope"]).scaling == "longrope":
            stated = fields["context_length"]
            fields |= {"context_length": min(stated, rope.original_context), "long_context": stated}
        return fields | {"rope_dims": dims}


def forward(config: Phi3Config, layers: Layers) -> Op:
    rotation = layers.rotation(config.rope_dims)
    x = layers.embed()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation)
        x = layers.feed_forward(x, layer)
    return layers.logits(x)


class HfPhi3(HfModel):
    DEFAULTS: ClassVar = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    KEYS = f"{DECODER_KEYS} full_attn_mod=1 interpolate_factor=1"
    WINDOW_IS_OPTIONAL = False
    LONGROPE_NAMES = ("longrope", "su", "yarn")
    UNREAD_TOKENIZER_KEYS = (*HfModel.UNREAD_TOKENIZER_KEYS, "legacy")


PHI3 = Architecture(
    Phi3Config,
    forward,
    hf_models={"phi3": HfPhi3},
    usual_vocabulary={ALL_STRIP_BUT: ("<unk>", "<s>", "<|endoftext|>")},
)
