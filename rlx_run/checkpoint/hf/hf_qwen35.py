"""What Qwen3.5's Hugging Face checkpoints hold differently from its GGUF files."""

import re
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.checkpoint.rope_math import fixed_precision
from rlx_run.checkpoint.tensor import Tensor

KEYS = """
    layer_types=full_attention|linear_attention full_attention_interval attn_output_gate=true
    output_gate_type=swish|silu linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim
    linear_num_key_heads linear_num_value_heads text_config vision_config language_model_only mtp_*
"""
DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
# llama.cpp needs the key. It shares pairs among an image's axes, and changes nothing for text.
ROPE_SECTIONS = np.array([11, 11, 10, 0], np.int32)
NOT_RUN = ("model.visual.", "mtp.")  # the parts for images, and for drafts


def delta_net_keys(settings: Metadata) -> dict[str, Any]:
    recurrent = [kind == "linear_attention" for kind in settings.value("layer_types", list, [])]
    value_heads = settings.value("linear_num_value_heads", int)
    return {
        "attention.recurrent_layers": np.array(recurrent) if recurrent else None,
        "full_attention_interval": settings.value("full_attention_interval", int, 4),
        "rope.dimension_sections": ROPE_SECTIONS,
        "ssm.conv_kernel": settings.value("linear_conv_kernel_dim", int),
        "ssm.state_size": settings.value("linear_key_head_dim", int),
        "ssm.group_count": settings.value("linear_num_key_heads", int),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * settings.value("linear_value_head_dim", int),
    }


def as_in_gguf(tensors: dict[str, Tensor], metadata: Metadata) -> dict[str, Tensor]:
    kept = (tensor for name, tensor in tensors.items() if not name.startswith(NOT_RUN))
    converted = (with_heads_in_turn(_with_gguf_values(tensor), metadata) for tensor in kept)
    return {tensor.name: tensor for tensor in converted}


def _with_gguf_values(tensor: Tensor) -> Tensor:
    name = tensor.name.replace("ffn_norm", "post_attention_norm")
    if name.endswith("_norm.weight") and ".ssm_" not in name:
        return Tensor.of_floats(name, tensor.floats() + np.float32(1))
    if name.endswith(".ssm_conv1d.weight") and len(tensor.shape) == 3 and tensor.shape[1] == 1:
        return Tensor.of_floats(name, tensor.floats()[:, 0])
    if name.endswith(".ssm_a") and len(tensor.shape) == 1:  # stored as a logarithm
        with fixed_precision():
            rates = [-float(Decimal(min(x, 88)).exp()) for x in tensor.floats().tolist()]
        return Tensor.of_floats(name, np.array(rates, np.float32))
    return tensor


def with_heads_in_turn(tensor: Tensor, metadata: Metadata) -> Tensor:
    """Here a key head's value heads are neighbours. In GGUF, the key heads take turns."""
    key_heads, heads, inner_size = (
        metadata.value(f"{metadata['general.architecture']}.ssm.{key}", int)
        for key in ("group_count", "time_step_rank", "inner_size")
    )
    part = re.sub(r"^blk\.\d+\.|\.(weight|bias)(\.lora_.)?$", "", tensor.name)
    if part in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
        size = 1
    elif part in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
        size = inner_size // max(heads, 1)
    else:
        return tensor
    is_by_column = part == "ssm_out" or len(tensor.shape) == 1
    length = tensor.shape[-1] if is_by_column else tensor.rows
    if not 0 < key_heads < heads <= heads * size <= length or heads % key_heads:
        return tensor  # the order is the same, or the model refuses this shape
    order = np.arange(length)
    values = order[length - heads * size :]  # which follow any queries and keys
    values[:] = values.reshape(key_heads, -1, size).swapaxes(0, 1).flatten()
    return _reordered_columns(tensor, order) if is_by_column else _reordered_rows(tensor, order)


def _reordered_rows(tensor: Tensor, order: NDArray[np.int_]) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        return tensor.read(0, tensor.rows)[order[start:stop]]

    return tensor.derived(tensor.type, read)


def _reordered_columns(tensor: Tensor, order: NDArray[np.int_]) -> Tensor:
    source = tensor if tensor.type.weights == 1 else tensor.as_type(blocks.F32)

    def read(start: int, stop: int) -> Bytes:
        return source.read(start, stop).view(f"u{source.type.size}").take(order, 1).view(np.uint8)

    return source.derived(source.type, read)
