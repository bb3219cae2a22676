"""BERT and RoBERTa, as encoders and cross-encoders. Each token sees the whole text."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.errors import Message, RlxError
from rlx_run.model.config import COMMON_KEYS, LlamaBaseConfig, check_sizes
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Add, Attention, Embed, Gate, Op, Pooled


@dataclass(frozen=True, kw_only=True)
class BertConfig(LlamaBaseConfig):
    positions: int
    segments: int

    IS_CAUSAL = False
    _EPSILON_KEY = "attention.layer_norm_epsilon"
    KEYS = (*COMMON_KEYS, _EPSILON_KEY)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, ("positions", "segments"))

    @classmethod
    def _read(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        shapes = checkpoint.shapes()
        positions, segments = (
            math.prod(shapes.get(f"{name}.weight", ())[:-1])
            for name in ("position_embd", "token_types")
        )
        return super()._read(checkpoint) | {"positions": positions, "segments": segments}


def forward(config: BertConfig, layers: Layers) -> Op:
    assert config.pooling
    take, width = layers.weights.take, config.hidden_size
    positions = take("position_embd.weight", config.positions, width)
    if layers.context > config.positions:
        raise RlxError(
            Message("this model has {} positions, so {max_seq} cannot be more", config.positions)
        )
    segments = take("token_types.weight", config.segments, width)
    x: Op = Add(layers.embed(), Embed(segments, by="segment"))
    x = layers.layer_norm(Add(x, Embed(positions, by="position")), "token_embd_norm")
    for block in (f"blk.{layer}" for layer in range(config.num_layers)):
        layers.split(block, "attn_qkv", attn_q=width, attn_k=width, attn_v=width)
        q, k, v = (layers.linear(x, f"{block}.attn_{part}", width) for part in "qkv")
        h: Op = Attention(q, k, v, config.head_dim, layers.kv_type, is_causal=False)
        h = layers.linear(h, f"{block}.attn_output", width, residual=x)
        x = layers.layer_norm(h, f"{block}.attn_output_norm")
        h = layers.linear(x, f"{block}.ffn_up", config.intermediate_size)
        h = layers.linear(Gate(h, h, "cdf"), f"{block}.ffn_down", width, residual=x)
        x = layers.layer_norm(h, f"{block}.layer_output_norm")
    x = Pooled(x, is_mean=config.pooling.kind == "mean")
    if config.pooling.kind != "rank":
        layers.weights.skip(range(0), prefixes=("cls.",))
        return x
    if "cls.weight" not in layers.weights:
        raise RlxError(
            "this reranker lacks its pooler (cls.weight), which older converters drop; "
            "use its Hugging Face folder, or make a GGUF from that with `rlx-run convert`"
        )
    x = replace(layers.linear(x, "cls", width), cap=1.0)  # which is tanh
    return layers.linear(x, "cls.output", 1)
