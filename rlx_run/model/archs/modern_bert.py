"""ModernBERT: an encoder with RoPE and gates, most of whose layers see only nearby positions."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.embedding_keys import POOLING_TYPES
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.errors import RlxError
from rlx_run.model import ops
from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.bert import HfBert
from rlx_run.model.config import COMMON_KEYS, LlamaBaseConfig, check_rope_base, single
from rlx_run.model.gguf_keys import NEUTRAL_SETTINGS
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op
from rlx_run.model.rope import RopeConfig

PATTERN = "attention.sliding_window_pattern"


@dataclass(frozen=True, kw_only=True)
class ModernBertConfig(LlamaBaseConfig):
    sliding_rope_base: float
    has_silu: bool = False  # in its gates, and not GELU
    ranks_by_mean: bool = False  # of its tokens, and not by the first

    IS_CAUSAL = False
    _EPSILON_KEY = "attention.layer_norm_epsilon"
    KEYS = (
        *COMMON_KEYS, _EPSILON_KEY, "attention.sliding_window", PATTERN, "rope.freq_base",
        "rope.freq_base_swa", "rope.dimension_count", "rope.scaling.type", "hidden_activation",
        "classifier.pooling_type",
    )  # fmt: skip
    NEUTRAL_SETTINGS: ClassVar = NEUTRAL_SETTINGS | {"classifier.activation": ("gelu",)}
    _SLIDING_PERIOD = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rope_base(self, "sliding_rope_base")

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        if fields["sliding_window"] and not isinstance(
            metadata.get(key := f"modern-bert.{PATTERN}"), np.ndarray
        ):
            period = max(metadata.value(key, int, cls._SLIDING_PERIOD), 1)  # which starts far
            fields["sliding_layers"] = tuple(i for i in range(fields["num_layers"]) if i % period)
        activation = metadata.value("modern-bert.hidden_activation", str, "gelu")
        if activation not in ("gelu", "silu"):
            raise RlxError(f"{metadata.source}: the activation {activation:.40} is not supported")
        mean = POOLING_TYPES["mean"]
        return fields | {
            "sliding_rope_base": single(metadata, "modern-bert.rope.freq_base_swa", 10000.0),
            "has_silu": activation == "silu",
            "ranks_by_mean": metadata.value("modern-bert.classifier.pooling_type", int, mean)
            == mean,
        }


def forward(config: ModernBertConfig, layers: Layers) -> Op:
    assert config.pooling
    norm = partial(layers.layer_norm, has_bias=False)
    far = layers.rotation(config.head_dim)
    near = RopeConfig(config.sliding_rope_base).rotation(config.head_dim)
    x = norm(layers.embed(), "token_embd_norm")
    for layer in range(config.num_layers):
        block, rotation = f"blk.{layer}", near if layer in config.sliding_layers else far
        h = layers.attended(norm(x, f"{block}.attn_norm") if layer else x, layer, rotation)
        x = layers.added(x, h, block, "attn_output")
        x = layers.fed(
            norm(x, f"{block}.ffn_norm"), layer, x, "silu" if config.has_silu else "exact_gelu"
        )
    x = norm(x, "output_norm")
    if config.pooling.kind != "rank":
        layers.weights.skip(range(0), prefixes=("cls.",))
        return layers.result(x)
    x = layers.linear(ops.Pooled(x, config.ranks_by_mean), "cls", x.width)
    return layers.linear(norm(ops.Gate(x, x, "cdf"), "cls.norm"), "cls.output", 1)


class HfModernBert(HfBert):
    # It has never read `layer_norm_eps` and `position_embedding_type`.
    KEYS = """
        hidden_activation=gelu|silu classifier_activation=gelu classifier_pooling=cls|mean norm_eps
        local_attention global_attn_every_n_layers layer_types=full_attention|sliding_attention
        global_rope_theta local_rope_theta rope_parameters attention_bias norm_bias decoder_bias
        classifier_bias layer_norm_eps position_embedding_type sparse_pred* reference_compile
        repad_logits_with_grad sentence_transformers
    """
    NAMES: ClassVar = {
        "embeddings.tok_embeddings": "token_embd",
        "embeddings.norm": "token_embd_norm",
        "attn_norm": "attn_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.Wo": "attn_output",
        "mlp_norm": "ffn_norm",
        "mlp.Wi": "ffn_up",
        "mlp.Wo": "ffn_down",
        "final_norm": "output_norm",
        "head.dense": "cls",
        "head.norm": "cls.norm",
        "classifier": "cls.output",
    }

    def gguf_keys(self) -> dict[str, Any]:
        value = self.settings.value
        far = self.settings.section("rope_parameters").section("full_attention")
        check_keys(self.settings.source, far, "rope_type=default rope_theta")
        period = max(value("global_attn_every_n_layers", int, 3), 1)
        slides = [kind == "sliding_attention" for kind in value("layer_types", list, [])]
        is_regular = all(slide == bool(layer % period) for layer, slide in enumerate(slides))
        is_mean = value("classifier_pooling", str, "cls") == "mean"
        return super().gguf_keys() | {
            "context_length": value("max_position_embeddings", int, 8192),
            "attention.layer_norm_epsilon": value("norm_eps", float, 1e-5),
            "attention.sliding_window": value("local_attention", int, 128),
            PATTERN: period if is_regular else np.array(slides),
            "rope.freq_base": far.value(
                "rope_theta", float, value("global_rope_theta", float, 160000.0)
            ),
            "rope.freq_base_swa": self.sliding_rope_base(value("local_rope_theta", float, 10000.0)),
            "hidden_activation": value("hidden_activation", str, "gelu"),
            "classifier.pooling_type": POOLING_TYPES["mean" if is_mean else "first"],
        }


MODERN_BERT = Architecture(
    ModernBertConfig,
    forward,
    hf_models={"modernbert": HfModernBert},
    usual_vocabulary={"tokenizer.rlx.nfc": True},
)
