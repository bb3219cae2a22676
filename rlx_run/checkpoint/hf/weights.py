"""Turns tensors as Hugging Face checkpoints hold them into tensors as GGUF does."""

import re

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

JOINED = {blocks.PLAIN_NIBBLES: blocks.Q4_0, blocks.PLAIN_INT8: blocks.Q8_0}


def join_block_scales(tensors: dict[str, Tensor]) -> None:
    """JQ4 has Q4_0's and Q8_0's codes, with their scales in a tensor of F32 beside them."""
    for name, codes in list(tensors.items()):
        if codes.type in JOINED:
            scales = tensors.pop(f"{name}.qb", None)
            fits = scales and scales.type not in JOINED and len(codes.shape) == 2
            if not (scales and fits and scales.shape == (codes.rows, codes.shape[1] / 32)):
                raise RlxError(
                    f"tensor {name} is {codes.type.name} without a .qb scale for each 32 weights; "
                    "of quantized safetensors, only JQ4 is supported"
                )
            tensors[name] = _joined(codes, scales)


def _joined(codes: Tensor, scales: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        own = blocks.decode(scales.type, scales.read(start, stop))
        joined = blocks.with_scales(own, codes.read(start, stop).reshape(own.size, -1))
        return joined.reshape(len(own), -1)

    return codes.derived(JOINED[codes.type], read)


def with_gguf_pairs(tensor: Tensor, metadata: Metadata) -> Tensor:
    """Puts each head's outputs i and i + head_dim/2 side by side, for interleaved RoPE."""
    if not re.search(r"\.attn_[qk]\.", tensor.name) or tensor.name.endswith(".lora_a"):
        return tensor
    arch = metadata["general.architecture"]
    hidden, heads = (
        metadata.value(f"{arch}.{key}", int) for key in ("embedding_length", "attention.head_count")
    )
    head_dim = metadata.value(f"{arch}.attention.key_length", int, hidden // max(heads, 1))
    outputs = tensor.shape[0]
    if head_dim < 2 or head_dim % 2 or outputs % head_dim or len(tensor.shape) > 2:
        return tensor  # the model refuses this shape
    order = np.arange(outputs).reshape(-1, 2, head_dim // 2).swapaxes(1, 2).ravel()
    if len(tensor.shape) == 1:
        return Tensor.of_floats(tensor.name, tensor.floats()[order])

    def read(start: int, stop: int) -> Bytes:
        first = start - start % head_dim
        return tensor.read(first, stop + -stop % head_dim)[order[start:stop] - first]

    return tensor.derived(tensor.type, read)


def reordered_rows(tensor: Tensor, order: NDArray[np.int_]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return tensor.read(0, tensor.rows)[order[start:stop]]

    return tensor.derived(tensor.type, read)


def reordered_columns(tensor: Tensor, order: NDArray[np.int_]) -> Tensor:
    source = tensor if tensor.type.weights == 1 else tensor.as_type(blocks.F32)

    def read(start: int, stop: int) -> Bytes:
        return source.read(start, stop).view(f"u{source.type.size}").take(order, 1).view(np.uint8)

    return source.derived(source.type, read)
