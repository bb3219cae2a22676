"""BERT and RoBERTa, as encoders and cross-encoders. Each token sees the whole text."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.embedding_keys import POOLING_TYPES
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import COMMON_KEYS, LlamaBaseConfig, check_sizes
from rlx_run.model.gguf_keys import NEUTRAL_SETTINGS
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Add, Embed, Gate, Op, Pooled
from rlx_run.model.rope import Rotation

TENSOR_NAME = re.compile(
    r"(?:(?:bert|roberta|mpnet|model)\.)?(?:(?:encoder\.)?layers?\.(\d+)\.)?(.+)\.(\w+)"
)
OLDER_ENDINGS = {"gamma": "weight", "beta": "bias"}


@dataclass(frozen=True, kw_only=True)
class BertConfig(LlamaBaseConfig):
    positions: int
    segments: int

    IS_CAUSAL = False
    _EPSILON_KEY = "attention.layer_norm_epsilon"
    KEYS: ClassVar[tuple[str, ...]] = (*COMMON_KEYS, _EPSILON_KEY)
    NEUTRAL_SETTINGS: ClassVar = NEUTRAL_SETTINGS | {
        "hidden_activation": ("gelu",),
        "classifier.activation": ("tanh",),
        "classifier.pooling_type": (POOLING_TYPES["first"],),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, ("positions", "segments"))

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        shapes = checkpoint.shapes()
        positions, segments = (
            math.prod(shapes.get(f"{name}.weight", ())[:-1])
            for name in ("position_embd", "token_types")
        )
        return super().read_fields(checkpoint) | {"positions": positions, "segments": segments}


def forward(config: BertConfig, layers: Layers) -> Op:
    segments = layers.weights.take("token_types.weight", config.segments, config.hidden_size)
    x = Add(Add(layers.embed(), Embed(segments, by="segment")), positions_of(config, layers))
    return encoded(config, layers, x)


def positions_of(config: BertConfig, layers: Layers) -> Op:
    table = layers.weights.take("position_embd.weight", config.positions, config.hidden_size)
    if layers.context > config.positions:
        raise RlxError(
            Message("this model has {} positions, so {max_seq} cannot be more", config.positions)
        )
    return Embed(table, by="position")


def encoded(
    config: LlamaBaseConfig,
    layers: Layers,
    x: Op,
    rotation: Rotation | None = None,
    **settings: Any,
) -> Op:
    """All that follows the embeddings. The settings are those of the attention."""
    assert config.pooling
    x = layers.layer_norm(x, "token_embd_norm")
    for layer in range(config.num_layers):
        block = f"blk.{layer}"
        h = layers.added(x, layers.attended(x, layer, rotation, **settings), block, "attn_output")
        x = layers.layer_norm(h, f"{block}.attn_output_norm")
        if rotation:  # the models that have RoPE have a gate too
            h = layers.fed(x, layer, x)
        else:
            h = layers.linear(x, f"{block}.ffn_up", config.intermediate_size)
            h = layers.added(x, Gate(h, h, "cdf"), block, "ffn_down")
        x = layers.layer_norm(h, f"{block}.layer_output_norm")
    if config.pooling.kind != "rank":
        layers.weights.skip(range(0), prefixes=("cls.",))
        return layers.result(x)
    if "cls.weight" not in layers.weights:
        raise RlxError(
            "this reranker lacks its pooler (cls.weight), which older converters drop; "
            "use its Hugging Face folder, or make a GGUF from that with `rlx-run convert`"
        )
    x = replace(layers.linear(Pooled(x, is_mean=False), "cls", x.width), cap=1.0)  # which is tanh
    return layers.linear(x, "cls.output", 1)


class HfBert(HfModel):
    KEYS = """
        hidden_act=gelu position_embedding_type=absolute layer_norm_eps type_vocab_size
        directionality pooler_* output_past sentence_transformers
        sbert_ce_default_activation_function
    """
    NAMES: ClassVar = {
        "embeddings.word_embeddings": "token_embd",
        "embeddings.position_embeddings": "position_embd",
        "embeddings.token_type_embeddings": "token_types",
        "embeddings.LayerNorm": "token_embd_norm",
        "attention.self.query": "attn_q",
        "attention.self.key": "attn_k",
        "attention.self.value": "attn_v",
        "attention.output.dense": "attn_output",
        "attention.output.LayerNorm": "attn_output_norm",
        "intermediate.dense": "ffn_up",
        "output.dense": "ffn_down",
        "output.LayerNorm": "layer_output_norm",
        "pooler.dense": "cls",
        "classifier": "cls.output",
        "classifier.dense": "cls",
        "classifier.out_proj": "cls.output",
    }
    # These serve for training.
    NOT_RUN = ("cls.predictions.", "cls.seq_relationship.", "lm_head.", "decoder.")
    IS_ENCODER = True

    def gguf_keys(self) -> dict[str, Any]:
        settings = self.settings
        positions = settings.value("max_position_embeddings", int, 512)
        return {
            "block_count": settings.value("num_hidden_layers", int),
            "context_length": positions - self.first_position,
            "embedding_length": settings.value("hidden_size", int),
            "feed_forward_length": settings.value("intermediate_size", int),
            "attention.head_count": settings.value("num_attention_heads", int),
            "attention.layer_norm_epsilon": settings.value("layer_norm_eps", float, 1e-12),
            "attention.causal": False,
        }

    @classmethod
    def tensor_name(cls, name: str) -> str:
        if not (match := TENSOR_NAME.fullmatch(name)) or match[2] not in cls.NAMES:
            return name
        block = f"blk.{match[1]}." if match[1] else ""
        return f"{block}{cls.NAMES[match[2]]}.{OLDER_ENDINGS.get(match[3], match[3])}"

    def read_tensors(self, files: list[Path]) -> dict[str, Tensor]:
        tensors = super().read_tensors(files)
        if "cls.output.weight" not in tensors:  # The pooler serves only a classifier.
            tensors = {name: one for name, one in tensors.items() if not name.startswith("cls.")}
        elif tensors["cls.output.weight"].rows != 1:
            raise RlxError(f"{self.settings.source} describes a classifier, which is not supported")
        if (table := tensors.get(name := "position_embd.weight")) and (
            first := self.first_position
        ):
            tensors[name] = table.part(name, range(min(first, table.rows - 1), table.rows))
        return tensors

    @property
    def first_position(self) -> int:
        return 0


class HfRoberta(HfBert):
    @property
    def first_position(self) -> int:
        """It counts from just after its padding token."""
        return max(self.settings.value("pad_token_id", int, 1), 0) + 1


BERT = Architecture(
    BertConfig, forward, hf_models={"bert": HfBert, "roberta": HfRoberta, "xlm-roberta": HfRoberta}
)
