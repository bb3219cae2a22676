"""What BERT's and RoBERTa's Hugging Face checkpoints hold differently from their GGUF files."""

import re
from typing import Any

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

KEYS = """
    hidden_act=gelu position_embedding_type=absolute layer_norm_eps type_vocab_size
    directionality pooler_* output_past sentence_transformers sbert_ce_default_activation_function
"""
GGUF_NAMES = {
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
TENSOR_NAME = re.compile(r"(?:(?:ro)?berta?\.)?(?:encoder\.layer\.(\d+)\.)?(.+)\.(\w+)")
OLDER_ENDINGS = {"gamma": "weight", "beta": "bias"}
NOT_RUN = ("cls.predictions.", "cls.seq_relationship.", "lm_head.")  # they serve for training


def gguf_name(name: str) -> str:
    if not (match := TENSOR_NAME.fullmatch(name)) or match[2] not in GGUF_NAMES:
        return name
    block = f"blk.{match[1]}." if match[1] else ""
    return f"{block}{GGUF_NAMES[match[2]]}.{OLDER_ENDINGS.get(match[3], match[3])}"


def keys(settings: Metadata) -> dict[str, Any]:
    positions = settings.value("max_position_embeddings", int, 512)
    return {
        "block_count": settings.value("num_hidden_layers", int),
        "context_length": positions - _first_position(settings),
        "embedding_length": settings.value("hidden_size", int),
        "feed_forward_length": settings.value("intermediate_size", int),
        "attention.head_count": settings.value("num_attention_heads", int),
        "attention.layer_norm_epsilon": settings.value("layer_norm_eps", float, 1e-12),
        "attention.causal": False,
    }


def as_in_gguf(tensors: dict[str, Tensor], settings: Metadata) -> dict[str, Tensor]:
    kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(NOT_RUN)}
    if "cls.output.weight" not in kept:  # the pooler serves only a classifier
        kept = {name: tensor for name, tensor in kept.items() if not name.startswith("cls.")}
    elif kept["cls.output.weight"].rows != 1:
        raise RlxError(f"{settings.source} describes a classifier, which is not supported")
    if (table := kept.get(name := "position_embd.weight")) and (first := _first_position(settings)):
        kept[name] = table.part(name, range(min(first, table.rows - 1), table.rows))
    return kept


def _first_position(settings: Metadata) -> int:
    """RoBERTa counts from just after its padding token."""
    is_bert = settings["model_type"] == "bert"
    return 0 if is_bert else max(settings.value("pad_token_id", int, 1), 0) + 1
