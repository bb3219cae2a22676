"""The dimensions and settings that the Llama-like architectures share."""

import os
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.embedding_keys import MOST_TOKENS
from rlx_run.checkpoint.hf.config import MAX_HEAD_DIM
from rlx_run.errors import RlxError
from rlx_run.model.gguf_keys import NEUTRAL_SETTINGS
from rlx_run.model.pooling import PoolingConfig
from rlx_run.model.rope import SCALINGS, RopeConfig
from rlx_run.native import core

_SIZES = (
    "num_layers", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads", "head_dim",
    "vocab_size", "context_length",
)  # fmt: skip
# The GGUF keys that every architecture follows, each without its prefix.
COMMON_KEYS = (
    "block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size",
    "attention.head_count", "attention.head_count_kv", "attention.key_length",
    "attention.value_length", "pooling_type",
)  # fmt: skip
# The sizes that a file may give as a list, with a value for each layer.
_LAYER_KEYS = {
    "num_heads": "attention.head_count",
    "num_kv_heads": "attention.head_count_kv",
    "intermediate_size": "feed_forward_length",
}


class LayerConfig(NamedTuple):
    num_heads: int
    num_kv_heads: int
    head_dim: int
    intermediate_size: int
    window: int  # a token sees only positions that are nearer than this, unless it is 0


@dataclass(frozen=True)
class ExpertsConfig:
    count: int
    used: int  # by each token
    size: int  # of each one's feed-forward layer
    shared_size: int = 0  # of one more, which every token uses
    rescales: bool = True  # the weights of those that are used, to sum to 1

    def __post_init__(self) -> None:
        if not 0 < self.used <= self.count < 2**16 or min(self.size - 1, self.shared_size) < 0:
            raise RlxError(f"the settings of the model's experts are out of range: {self}")


@dataclass(frozen=True)
class LlamaBaseConfig:
    arch: str
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    context_length: int
    rms_norm_eps: float
    tied_embeddings: bool
    rope: RopeConfig = field(default_factory=RopeConfig)
    experts: ExpertsConfig | None = None
    sliding_window: int = 0  # how many positions a token sees in the layers below
    sliding_layers: tuple[int, ...] = ()
    pooling: PoolingConfig | None = None  # of a model that embeds or ranks, and writes no text

    # Each size that differs between layers, with all its values. Its own field has the largest.
    sizes_by_layer: tuple[tuple[str, tuple[int, ...]], ...] = ()

    from_gguf_path: ClassVar[Callable[[str | os.PathLike[str]], "LlamaBaseConfig"]]
    IS_CAUSAL: ClassVar[bool] = True
    _EPSILON_KEY: ClassVar[str] = "attention.layer_norm_rms_epsilon"
    NEUTRAL_SETTINGS: ClassVar = NEUTRAL_SETTINGS
    # GGUF keys that this architecture implements. One that ends in a dot covers a group.
    KEYS: ClassVar[tuple[str, ...]] = (
        *COMMON_KEYS, _EPSILON_KEY, "attention.sliding_window", "attention.sliding_window_pattern",
        "rope.dimension_count", "rope.freq_base", "rope.scale_linear", "rope.scaling.type",
        "rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.attn_factor",
        "expert_count", "expert_used_count", "expert_feed_forward_length",
        "expert_shared_feed_forward_length", "expert_weights_norm",
    )  # fmt: skip
    _SLIDING_PERIOD: ClassVar[int] = 0  # each layer with this period sees all positions
    _HEAD_SIZED_KEYS: ClassVar[tuple[str, ...]] = ("attention.value_length", "rope.dimension_count")

    def __post_init__(self) -> None:
        check_sizes(self, _SIZES)
        rope = self.rope
        for name, values in self.sizes_by_layer:
            if len(values) < self.num_layers or min(values) < 1:
                raise RlxError(f"the model's {name} must have a positive value for each layer")
        for layer in map(self.layer, range(self.num_layers if self.sizes_by_layer else 1)):
            if layer.num_heads % layer.num_kv_heads:
                raise RlxError(
                    f"{layer.num_heads} heads cannot share {layer.num_kv_heads} KV heads"
                )
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise RlxError(f"the head size is {self.head_dim}; it must be even, and at most 1024")
        if not 0 <= self.rms_norm_eps < 1:
            raise RlxError(f"the model's RMS epsilon is {self.rms_norm_eps}, which is out of range")
        if not 0 <= self.sliding_window < 2**31:
            raise RlxError(f"the model's sliding window, {self.sliding_window}, is out of range")
        if rope.scaling not in SCALINGS:
            raise RlxError(f"the RoPE scaling {rope.scaling!r} is not one of {', '.join(SCALINGS)}")
        unusable_yarn = rope.scaling == "yarn" and rope.original_context < 1
        stray_factor = rope.scaling == "none" and rope.factor != 1
        if (
            not (1 < rope.base < 1e30 and 1e-3 < rope.factor < 1e30)
            or unusable_yarn
            or stray_factor
        ):
            raise RlxError(f"the model's RoPE settings are out of range: {rope}")

    def layer(self, index: int) -> LayerConfig:
        sizes = {name: getattr(self, name) for name in _LAYER_KEYS}
        sizes |= {name: values[min(index, len(values) - 1)] for name, values in self.sizes_by_layer}
        window = self.sliding_window if index in self.sliding_layers else 0
        if window and not self.IS_CAUSAL:  # half of it lies on each side
            window = window // 2 + 1
        return LayerConfig(**sizes, head_dim=self.head_dim, window=window)

    @property
    def vector_size(self) -> int:
        """Of an embedding."""
        return (
            self.pooling.dense[-1][0] if self.pooling and self.pooling.dense else self.hidden_size
        )

    @property
    def longest_context(self) -> int:
        """A config that turns YaRN on often leaves the context at its original length."""
        rope = self.rope
        stretched = rope.original_context * rope.factor if rope.scaling == "yarn" else 0
        return max(self.context_length, int(stretched))

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        arch, metadata, tensors = checkpoint.architecture, checkpoint.metadata, checkpoint.shapes()

        by_layer = {
            key: tuple(values.tolist())
            for key in _LAYER_KEYS.values()
            if isinstance(values := metadata.get(f"{arch}.{key}"), np.ndarray)
            and values.dtype.kind in "iu"
            and len(values)
            and cls.IS_CAUSAL
        }

        def size(key: str, default: int | None = None) -> int:
            if key in by_layer:
                return int(max(by_layer[key]))
            if isinstance(metadata.get(key := f"{arch}.{key}"), np.ndarray):
                raise RlxError(
                    f"{metadata.source}: {key} differs between layers, which is not supported"
                )
            return metadata.value(key, int, default)

        hidden, heads = size("embedding_length"), size("attention.head_count")
        first_heads = by_layer.get("attention.head_count", [heads])[0]
        head_dim = size("attention.key_length", hidden // max(first_heads, 1))
        for key in cls._HEAD_SIZED_KEYS:
            if size(key, head_dim) != head_dim:
                raise RlxError(
                    f"{metadata.source}: {key} is {size(key)} for heads of {head_dim}, "
                    "which is not supported"
                )
        context, layers = size("context_length"), size("block_count")
        experts = _experts(metadata, arch, tensors)
        inner = size("feed_forward_length", 0 if experts else None)
        window = max(0, size("attention.sliding_window", 0))
        if window >= context and not cls._SLIDING_PERIOD:
            window = 0  # this is how some files say that they have none
        embedding = tensors.get("token_embd.weight")
        listed = len(metadata.optional("tokenizer.ggml.tokens", core.StringTable) or ()) or None
        return {
            "arch": arch,
            "num_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": inner or (experts.size if experts else 0),
            "num_heads": heads,
            "num_kv_heads": size("attention.head_count_kv", heads),
            "head_dim": head_dim,
            "vocab_size": embedding[0] if embedding else size("vocab_size", listed),
            "context_length": min(context, metadata.value(MOST_TOKENS, int, context)),
            "rms_norm_eps": single(metadata, f"{arch}.{cls._EPSILON_KEY}"),
            "tied_embeddings": "output.weight" not in tensors,
            "rope": _rope(metadata, arch, context, tensors),
            "pooling": PoolingConfig.read(checkpoint, cls.IS_CAUSAL),
            "experts": experts,
            "sliding_window": window,
            "sliding_layers": _sliding_layers(checkpoint, cls._SLIDING_PERIOD) if window else (),
            "sizes_by_layer": tuple(
                (name, by_layer[key]) for name, key in _LAYER_KEYS.items() if key in by_layer
            ),
        }


def check_sizes(config: object, names: Iterable[str]) -> None:
    for name in names:
        if not 0 < getattr(config, name) < 2**31:
            raise RlxError(f"the model's {name} is {getattr(config, name)}, which is out of range")


def check_scales(config: LlamaBaseConfig, *names: str) -> None:
    for name in names:
        if not 1e-6 < getattr(config, name) < 1e6:
            raise RlxError(f"the model's {name} is {getattr(config, name)}, which is out of range")


def check_rope_base(config: LlamaBaseConfig, name: str) -> None:
    if not 1 < getattr(config, name) < 1e30:
        raise RlxError(f"the model's {name} is {getattr(config, name)}, which is out of range")


def check_rope_dims(dims: int, head_dim: int) -> None:
    if dims % 2 or not 0 < dims <= head_dim:
        raise RlxError(f"RoPE cannot turn {dims} of a head's {head_dim} values")


def marked_layers(checkpoint: Checkpoint, count: int, key: str, period: int) -> tuple[int, ...]:
    """Those that a list of flags names or, without one, all but the last of each period."""
    if count > len(checkpoint.shapes()):
        raise RlxError(f"{checkpoint.path} lacks the tensors of {count:,} layers")
    flags = checkpoint.metadata.get(key := f"{checkpoint.architecture}.{key}")
    if not isinstance(flags, np.ndarray):
        return tuple(layer for layer in range(count) if not period or (layer + 1) % period)
    if len(flags) < count:
        raise RlxError(
            f"{checkpoint.metadata.source}: {key} does not say which of its layers it means"
        )
    return tuple(np.flatnonzero(flags[:count]).tolist())


def single(metadata: Metadata, key: str, default: float | None = None) -> float:
    """Rounded as GGUF stores it, so that converting a model does not change its output."""
    with np.errstate(over="ignore"):
        return float(str(np.float32(metadata.value(key, float, default))))


def _sliding_layers(checkpoint: Checkpoint, usual_period: int) -> tuple[int, ...]:
    arch, metadata = checkpoint.architecture, checkpoint.metadata
    key = "attention.sliding_window_pattern"
    is_listed = isinstance(metadata.get(f"{arch}.{key}"), np.ndarray)
    period = 0 if is_listed else metadata.value(f"{arch}.{key}", int, usual_period)
    return marked_layers(checkpoint, metadata.value(f"{arch}.block_count", int), key, period)


def _experts(
    metadata: Metadata, arch: str, shapes: dict[str, tuple[int, ...]]
) -> ExpertsConfig | None:
    if (count := metadata.value(f"{arch}.expert_count", int, 0)) <= 0:
        return None
    size = metadata.optional(f"{arch}.expert_feed_forward_length", int)
    if not size and (down := shapes.get("blk.0.ffn_down_exps.weight")):  # Ollama may not state it
        size = down[-1]
    return ExpertsConfig(
        count,
        used=metadata.value(f"{arch}.expert_used_count", int),
        size=size or metadata.value(f"{arch}.feed_forward_length", int),
        shared_size=metadata.value(f"{arch}.expert_shared_feed_forward_length", int, 0),
        rescales=metadata.value(f"{arch}.expert_weights_norm", bool, True),
    )


def _rope(metadata: Metadata, arch: str, context: int, tensors: Container[str]) -> RopeConfig:
    prefix = f"{arch}.rope"
    older_factor = single(metadata, f"{prefix}.scale_linear", 1.0)
    factor = single(metadata, f"{prefix}.scaling.factor", older_factor) or 1.0
    scaling = metadata.value(f"{prefix}.scaling.type", str, "linear")
    if scaling == "none" or (scaling == "linear" and factor == 1):
        scaling, factor = "llama3" if "rope_freqs.weight" in tensors else "none", 1.0
    if scaling in ("none", "longrope") and "rope_factors_long.weight" in tensors:
        scaling, factor = "longrope", 1.0
    elif scaling == "longrope":
        raise RlxError(f"{metadata.source} asks for longrope, but lacks rope_factors_long.weight")
    return RopeConfig(
        base=single(metadata, f"{prefix}.freq_base", 10000.0),
        scaling=scaling,
        factor=factor,
        original_context=metadata.value(f"{prefix}.scaling.original_context_length", int, context),
        attention_factor=single(metadata, f"{prefix}.scaling.attn_factor", 1.0),
    )
