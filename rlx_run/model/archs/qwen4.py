"""Qwen4: a Qwen3.5 with several residual streams, a table of n-grams, and sparse attention."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from rlx_run.checkpoint.base import LARGE_TABLE, Addition, Checkpoint, Metadata
from rlx_run.checkpoint.hf.config import MOST_LAYERS
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model import ops
from rlx_run.model.archs.qwen35 import (
    QWEN35_MOE,
    HfQwen35,
    Qwen35Config,
    delta_net,
    picture_rotation,
)
from rlx_run.model.config import check_rope_dims, check_sizes
from rlx_run.model.layers import Layers, divided
from rlx_run.model.ops import Add, Concat, Gate, Given, Heads, Norm, Op, Rope, Wanted
from rlx_run.model.rope import Rotation
from rlx_run.native import core

SIZE_KEYS = {"streams": "hyper_connection.count", "mixer_rank": "hyper_connection.low_rank"}
INDEX_KEYS = (
    "attention.indexer.head_count",
    "attention.indexer.key_length",
    "attention.indexer.top_k",
)
RATIOS, SILU_GATE = "attention.compress_ratios", "ssm.silu_gate"  # The second is not llama.cpp's.
# The numbers for hashing n-grams, by their keys in GGUF and their names as tensors.
HASH_KEYS = {
    "ple.layer_multipliers": "layer_multipliers",
    "ple.head_vocab_sizes": "ngram_heads_vocab_sizes",
    "ple.head_offsets": "ngram_heads_offsets",
}
MIXER_NAMES = {
    "hc_norm": "norm",
    "input_mix_weight_down": "down",
    "input_mix_weight_up": "up",
    "block_inject_weight": "inject",
}


@dataclass(frozen=True)
class NgramConfig:
    layer: int  # before which the table acts
    row_size: int
    convolution_taps: int
    end_token: int
    multipliers: tuple[int, ...]
    sizes: tuple[int, ...]
    offsets: tuple[int, ...]

    def __post_init__(self) -> None:
        check_sizes(self, ("row_size", "convolution_taps"))
        longer, heads = len(self.multipliers) - 1, len(self.sizes)
        numbers = (self.layer, self.end_token, *self.multipliers, *self.offsets)
        is_even = 0 < longer <= heads == len(self.offsets) and heads % longer == 0
        if not is_even or min(numbers) < 0 or min(self.sizes) < 1 or longer > 16:
            raise RlxError(f"the settings of the model's n-grams are out of range: {self!s:.300}")

    @classmethod
    def read(cls, metadata: Metadata) -> Self | None:
        def listed(key: str) -> tuple[int, ...]:
            values = metadata.value(f"qwen4exp.{key}", np.ndarray, np.array([], int))
            if values.dtype.kind not in "iu":
                raise RlxError(f"{metadata.source}: {key} should list whole numbers")
            return tuple(values.tolist())

        def number(key: str) -> int:
            return metadata.value(f"qwen4exp.{key}", int)

        if len(layers := listed("ple.layers")) > 1:
            raise RlxError(
                f"{metadata.source} has several tables of n-grams, which is not supported"
            )
        if not layers:
            return None
        length = number("ple.ngram_size")
        multipliers, sizes, offsets = map(listed, HASH_KEYS)
        if (len(multipliers), len(sizes)) != (length, (length - 1) * number("ple.heads_per_ngram")):
            raise RlxError(f"{metadata.source} lacks some of the numbers that hash its n-grams")
        keys = ("embedding_length_per_layer_input", "ple.conv_kernel", "ple.eos_token_id")
        row_size, taps, end_token = map(number, keys)
        return cls(layers[0], row_size, taps, end_token, multipliers, sizes, offsets)


@dataclass(frozen=True, kw_only=True)
class Qwen4Config(Qwen35Config):
    streams: int
    mixer_rank: int
    sparse_layers: tuple[int, ...]  # which have an index, with the sizes below
    index_heads: int
    index_dim: int
    index_tokens: int  # that a token sees, besides those after the last whole block
    ngrams: NgramConfig | None
    has_silu_gate: bool = False  # in its delta nets, and not a sigmoid

    KEYS = (
        *Qwen35Config.KEYS, *SIZE_KEYS.values(), *INDEX_KEYS, RATIOS, SILU_GATE, *HASH_KEYS,
        "ple.layers", "ple.ngram_size", "ple.heads_per_ngram", "ple.conv_kernel",
        "ple.eos_token_id", "embedding_length_per_layer_input",
    )  # fmt: skip

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, SIZE_KEYS)
        if self.sparse_layers:
            check_sizes(self, ("index_heads", "index_dim", "index_tokens"))
            check_rope_dims(self.rope_dims, self.index_dim)
            if self.index_tokens % core.INDEX_BLOCK:
                raise RlxError(f"the model's {self.index_tokens} index_tokens are no whole blocks")

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        stated = metadata.get(key := f"qwen4exp.{RATIOS}")
        ratios = (
            stated.tolist() if isinstance(stated, np.ndarray) else [metadata.value(key, int, 0)]
        )
        if not ratios or set(ratios) - {0, core.INDEX_BLOCK}:
            raise RlxError(f"{metadata.source}: {RATIOS} other than 0 and 4 are not supported")
        heads, size, tokens = (metadata.value(f"qwen4exp.{key}", int, 0) for key in INDEX_KEYS)
        return fields | {
            **{name: metadata.value(f"qwen4exp.{key}", int) for name, key in SIZE_KEYS.items()},
            "sparse_layers": tuple(
                i for i in fields["attention_layers"] if ratios[min(i, len(ratios) - 1)]
            ),
            "index_heads": heads,
            "index_dim": size,
            "index_tokens": tokens,
            "ngrams": NgramConfig.read(metadata),
            "has_silu_gate": metadata.value(f"qwen4exp.{SILU_GATE}", bool, False),
        }


def forward(config: Qwen4Config, layers: Layers) -> Op:
    rotation = picture_rotation(config, layers)
    x: Op = Heads(layers.inputs(), config.hidden_size, (0,) * config.streams)
    for layer in range(config.num_layers):
        if config.ngrams and layer == config.ngrams.layer:
            x = Add(x, _from_ngrams(config, layers, x, config.ngrams))
        x = _layer(config, layers, x, layer, rotation)
    logits = layers.result(
        _mixed(config, layers, Wanted(x) if layers.drafts else x, "output_hc")[0]
    )
    if layers.drafts:
        layers.draft_block = ops.DraftBlock(x, _draft_block(config, layers, rotation))
    drafts = range(config.num_layers, config.num_layers + max(config.draft_layers, layers.drafts))
    layers.weights.skip(drafts, prefixes=("v.", "mm.", "mtp."))  # the first two are for images
    return logits


def _layer(config: Qwen4Config, layers: Layers, x: Op, layer: int, rotation: Rotation) -> Op:
    block = f"blk.{layer}"
    h, gates = _mixed_with_gates(config, layers, x, block, "hc_attn")
    if layer in config.attention_layers or layer == config.num_layers:
        index = _index(config, layers, h, layer, rotation)
        h = layers.attended(h, layer, rotation, head_norms=True, gated=True, **index)
        h = layers.added(None, h, block, "attn_output")
    else:
        h = delta_net(config, layers, h, layer, None, "silu" if config.has_silu_gate else "sigmoid")
    x = ops.Spread(h, layers.needed(layer, gates), 2.0, layers.needed(layer, x))
    h, gates = _mixed_with_gates(config, layers, x, block, "hc_ffn")
    return ops.Spread(layers.fed(h, layer), gates, 2.0, x)


def _normed(config: Qwen4Config, layers: Layers, x: Op, name: str) -> Norm:
    """Each stream alone."""
    weight = layers.weights.flat(f"{name}.weight", config.streams, config.hidden_size)
    return Norm(x, weight, layers.epsilon, run=config.hidden_size)


def _mixed(config: Qwen4Config, layers: Layers, x: Op, name: str) -> tuple[Op, Op]:
    """A block's input, and the normalized streams. All that read those want them as a mean."""
    normed = _normed(config, layers, x, f"{name}_norm")
    normed = replace(normed, weight=divided(normed.weight, config.streams))
    low = layers.linear(normed, f"{name}_down", config.mixer_rank)
    shares = layers.linear(Gate(low, low, "sigmoid"), f"{name}_up", x.width)
    return ops.Fold(Gate(normed, shares, "sigmoid"), config.hidden_size), normed


def _mixed_with_gates(
    config: Qwen4Config, layers: Layers, x: Op, block: str, name: str
) -> tuple[Op, Op]:
    """A block's input, and how much of its result goes to each stream."""
    parts = {f"{name}_down": config.mixer_rank, f"{name}_inject": config.streams}
    layers.split(block, f"{name}_down_inject", columns=x.width, **parts)
    h, normed = _mixed(config, layers, x, f"{block}.{name}")
    return h, layers.linear(normed, f"{block}.{name}_inject", config.streams)


def _index(
    config: Qwen4Config, layers: Layers, h: Op, layer: int, rotation: Rotation
) -> dict[str, Any]:
    """A key belongs at its block's first position. It turns at the last, so queries turn more."""
    name, size, block = f"blk.{layer}.indexer", config.index_dim, core.INDEX_BLOCK
    if layer not in config.sparse_layers:  # such as the draft block's, which has no state for one
        layers.weights.skip(range(0), prefixes=(f"{name}.",))
        return {}
    rotation = replace(rotation, unrotated=size - config.rope_dims)
    queries = layers.linear(layers.needed(layer, h), f"{name}.q_proj", config.index_heads * size)
    sums = ops.Fold(ops.History(layers.linear(h, f"{name}.k_proj", size), block), size)
    keys = replace(layers.norm(sums, f"{name}.k_norm"), epsilon=layers.epsilon * block * block)
    return {
        "index_queries": Rope(
            layers.norm(queries, f"{name}.q_norm", size), replace(rotation, shift=block - 1)
        ),
        "index_keys": Rope(keys, replace(rotation, lag=block - 1)),
        "blocks": config.index_tokens // block,
    }


def _from_ngrams(config: Qwen4Config, layers: Layers, x: Op, own: NgramConfig) -> Op:
    name, length, take = f"blk.{own.layer}.ple", len(own.multipliers), layers.weights.take
    needed = max(map(sum, zip(own.sizes, own.offsets, strict=True)))
    table = take(LARGE_TABLE, max(layers.weights.height(LARGE_TABLE), needed), own.row_size)
    ids = ops.History(ops.TokenIds(), length)
    rows = ops.Ngrams(ids, table, own.multipliers, own.sizes, own.offsets, own.end_token)
    keys = _normed(config, layers, layers.linear(rows, f"{name}_key", x.width), f"{name}_norm_key")
    queries = _normed(config, layers, x, f"{name}_norm_query")
    value = layers.linear(rows, f"{name}_value", config.hidden_size)
    gated = ops.Spread(value, ops.Likeness(keys, queries, config.hidden_size))
    taps = take(f"{name}_conv1d.weight", x.width, own.convolution_taps)
    history = ops.History(
        _normed(config, layers, gated, f"{name}_norm_conv"), own.convolution_taps, step=length
    )
    return Add(gated, ops.Convolution(history, taps))


def _draft_block(config: Qwen4Config, layers: Layers, rotation: Rotation) -> ops.BlockResults:
    """As Qwen3.5's, for each stream."""
    own, size = f"blk.{config.num_layers}.nextn", config.hidden_size
    token = layers.norm(layers.embed(), f"{own}.enorm")
    before = _normed(config, layers, Given(config.streams * size), f"{own}.hnorm")
    pairs = [Concat(token, Heads(before, size, (stream,))) for stream in range(config.streams)]
    first = layers.linear(pairs[0], f"{own}.eh_proj", size)
    streams: list[Op] = [replace(first, x=pair) for pair in pairs]
    x = _layer(config, layers, reduce(Concat, streams), config.num_layers, rotation)
    return ops.BlockResults(layers.head(_mixed(config, layers, x, f"{own}.hc_head")[0]), x)


class HfQwen4(HfQwen35):
    DEFAULTS: ClassVar = HfQwen35.DEFAULTS | {
        "partial_rotary_factor": 1.0,
        "hc_count": 4,
        "hc_lowrank": 320,
        "indexer_n_heads": 16,
        "indexer_head_dim": 256,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    }
    # Tensors hold the numbers that `seed` and `ngram_vocab_size_base` gave.
    KEYS = f"""
        {HfQwen35.KEYS} layer_types=full_attention|indexed_attention|linear_attention
        output_gate_type=sigmoid|silu hc_count hc_lowrank indexer_n_heads indexer_kv_heads=1
        indexer_head_dim indexer_budget indexer_compress_ratio ple_layer_ids ple_embed_dim
        ple_conv_kernel_size ngram_size heads_per_ngram seed *ngram_vocab_size* split_ngram_parts
        number_of_conv_states mtp num_mtp_layers
    """
    NAMES: ClassVar = HfQwen35.NAMES | {
        **{
            f"{theirs}.{part}": f"{ours}_{name}"
            for theirs, ours in (
                ("attn_hyper_connection", "hc_attn"),
                ("mlp_hyper_connection", "hc_ffn"),
                ("model.hyper_connection_mixer", "output_hc"),
            )
            for part, name in MIXER_NAMES.items()
        },
        **{
            f"ple.{name}": f"ple_{name}"
            for name in ("norm_key", "norm_query", "norm_conv", "conv1d")
        },
        "ple.key_proj": "ple_key",
        "ple.value_proj": "ple_value",
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        "self_attn.indexer.q_layernorm": "indexer.q_norm",
        "self_attn.indexer.k_layernorm": "indexer.k_norm",
    }
    DRAFT_NAMES: ClassVar = HfQwen35.DRAFT_NAMES | {
        **{
            f"hyper_connection_mixer.{part}": f"hc_head_{name}"
            for part, name in MIXER_NAMES.items()
        },
        "fc_embedding": "e_proj",
        "fc_hidden": "h_proj",
    }
    RAW = tuple(HASH_KEYS.values())

    def gguf_keys(self) -> dict[str, Any]:
        settings, keys = self.settings, super().gguf_keys()
        is_recurrent = keys["attention.recurrent_layers"]
        if is_recurrent is None:
            numbers = np.arange(1, min(keys["block_count"], MOST_LAYERS) + 1)
            is_recurrent = numbers % max(keys["full_attention_interval"], 1) > 0
        ratio = settings.value("indexer_compress_ratio", int, 0)
        index = (
            settings.optional(f"indexer_{name}", int) for name in ("n_heads", "head_dim", "budget")
        )
        keys |= dict(zip(INDEX_KEYS, index, strict=True)) | {
            SIZE_KEYS["streams"]: self.positive("hc_count"),
            SIZE_KEYS["mixer_rank"]: self.positive("hc_lowrank"),
            RATIOS: np.where(is_recurrent, 0, min(max(ratio, 0), 2**16)).astype(np.int32),
            SILU_GATE: settings.get("output_gate_type") != "sigmoid" or None,
        }
        return keys | (self._ngram_keys() if settings.get("ple_layer_ids") else {})

    def read_tensors(self, files: list[Path]) -> dict[str, Tensor]:
        tensors, shards = self._with_split_indexers(super().read_tensors(files)), {}
        for name in list(tensors):
            if match := re.search(r"\.ngram_embedding\.(?:shard_(\d{1,9})\.)?weight$", name):
                shards[int(match[1] or 0)] = tensors.pop(name)
        if parts := [shards[number] for number in sorted(shards)]:
            first, last = parts[0], parts[-1]
            forms = {
                (one.type, one.shape[1:], one is last or one.rows == first.rows) for one in parts
            }
            if len(forms) > 1 or last.rows > first.rows or max(shards) >= len(parts):
                raise RlxError("the shards of the table of n-grams differ, or one is missing")
            tensors[LARGE_TABLE] = Tensor.joined(LARGE_TABLE, parts)
        return tensors

    def take_keys(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        keys = {}
        for key, ending in HASH_KEYS.items():
            for name in [name for name in tensors if name.endswith(f".ple_embedding.{ending}")]:
                if (stored := tensors.pop(name)).type.name == "I64":
                    numbers = stored.read(0, 1).view("<u8").ravel()
                    # A stand-in for a model that is yet to be downloaded has zeros.
                    keys[f"{self.architecture}.{key}"] = np.maximum(
                        numbers, np.uint64("sizes" in key)
                    )
        return keys

    def read_draft_block(self, files: list[Path]) -> Addition:
        tensors, keys = super().read_draft_block(files)
        own = f"blk.{self.positive('num_hidden_layers')}.nextn"
        halves = [tensors.pop(f"{own}.{name}.weight", None) for name in ("e_proj", "h_proj")]
        if halves[0] and halves[1] and halves[0].shape == halves[1].shape:
            both = np.hstack([halves[0].floats(), halves[1].floats()])
            name = f"{own}.eh_proj.weight"
            tensors[name] = Tensor.of_floats(name, both).as_type(halves[0].type)
        ratios = self.gguf_keys()[RATIOS]
        keys[f"{self.architecture}.{RATIOS}"] = np.append(ratios, ratios.max())
        return Addition(self._with_split_indexers(tensors), keys)

    def _ngram_keys(self) -> dict[str, Any]:
        value = self.settings.value
        length, each = value("ngram_size", int, 3), value("heads_per_ngram", int, 8)
        size = value("ple_embed_dim", int, self.positive("hidden_size"))
        ends, numbers = self.settings.get("eos_token_id"), value("ple_layer_ids", list)
        end = ends[0] if isinstance(ends, list) and ends else ends
        if type(end) is not int or not all(
            type(n) is int and 0 < n <= MOST_LAYERS for n in numbers
        ):
            raise self.refusal("n-grams without an eos_token_id, or in no layer")
        return {
            "ple.layers": np.array(numbers, np.int32) - 1,
            "ple.ngram_size": length,
            "ple.heads_per_ngram": each,
            "ple.conv_kernel": value("ple_conv_kernel_size", int, 4),
            "ple.eos_token_id": end,
            "ple.image_token_id": self.settings.optional("image_token_id", int),
            "embedding_length_per_layer_input": size // max((length - 1) * each, 1),
        }

    def _with_split_indexers(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in [name for name in tensors if name.endswith(".indexer.qk_proj.weight")]:
            both = tensors.pop(name)
            queries = max(both.height - self.positive("indexer_head_dim"), 0)
            for part, rows in (("q", range(queries)), ("k", range(queries, both.height))):
                own = name.replace("qk_", f"{part}_")
                tensors[own] = both.part(own, rows)
        return tensors


class HfQwen4Moe(HfQwen4):
    DEFAULTS: ClassVar = HfQwen4.DEFAULTS | {"num_key_value_heads": 2, "indexer_n_heads": 4}
    HAS_EXPERTS = True

    def gguf_keys(self) -> dict[str, Any]:
        rescales = self.settings.value("norm_topk_prob", bool, True)
        return super().gguf_keys() | {"expert_weights_norm": None if rescales else False}


QWEN4 = replace(
    QWEN35_MOE,
    config=Qwen4Config,
    forward=forward,
    hf_models={
        f"{name}{ending}": kind
        for name, kind in (("qwen4_exp", HfQwen4Moe), ("qwen4_moe", HfQwen4Moe), ("qwen4", HfQwen4))
        for ending in ("", "_text")
    },
)
