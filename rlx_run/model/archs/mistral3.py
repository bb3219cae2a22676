"""Ministral 3 and Mistral Small 3: a Llama whose queries grow past its original context."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, ClassVar

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.hf.names import IMAGE_TOWER
from rlx_run.checkpoint.rope_math import fixed_precision
from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.llama import HfMistral
from rlx_run.model.config import LlamaBaseConfig, check_scales, check_sizes, single
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


@dataclass(frozen=True, kw_only=True)
class Mistral3Config(LlamaBaseConfig):
    query_growth: float

    KEYS = (
        *LlamaBaseConfig.KEYS,
        "attention.temperature_scale",
        "rope.scaling.yarn_log_multiplier",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.query_growth:
            check_scales(self, "query_growth")
            check_sizes(self.rope, ["original_context"])

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        multiplier = single(metadata, "mistral3.rope.scaling.yarn_log_multiplier", 0.0)
        if (rope := fields["rope"]).scaling == "yarn" and rope.factor > 1 and multiplier > 0:
            with fixed_precision():  # With a multiplier of 1, this undoes YaRN's own scaling.
                divisor = 1 + 0.1 * multiplier * float(Decimal(rope.factor).ln())
            fields["rope"] = replace(rope, attention_factor=rope.attention_factor / divisor)
        return fields | {
            "query_growth": single(metadata, "mistral3.attention.temperature_scale", 0.0)
        }


def forward(config: Mistral3Config, layers: Layers) -> Op:
    rotation = growing = layers.rotation(config.head_dim, interleaved=True)
    if config.query_growth and layers.context > (period := config.rope.original_context):
        growing = replace(rotation, growth=config.query_growth, period=period)
    x = layers.embed()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation, query_rotation=growing)
        x = layers.feed_forward(x, layer)
    return layers.logits(x)


class HfMistral3(HfMistral):
    DEFAULTS: ClassVar = {"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144}
    KEYS = f"""
        {HfMistral.KEYS} text_config vision_config vision_feature_layer image_token_index
        projector_hidden_act multimodal_projector_bias spatial_merge_size
    """
    ROPE_KEYS = "mscale=1 mscale_all_dim llama_4_scaling_beta max_position_embeddings"
    NOT_RUN = IMAGE_TOWER

    def gguf_keys(self) -> dict[str, Any]:
        if not (rope := self.rope.stated):
            self.settings.value("rope_theta", float)  # whose usual default would be wrong here
        multiplier = rope.optional("mscale_all_dim", float) if rope.get("mscale") else None
        return super().gguf_keys() | {
            "attention.temperature_scale": rope.optional("llama_4_scaling_beta", float),
            "rope.scaling.yarn_log_multiplier": multiplier,
        }


MISTRAL3 = Architecture(
    Mistral3Config, forward, hf_models=dict.fromkeys(("ministral3", "mistral3"), HfMistral3)
)
