"""The settings and tensors of experts, as Hugging Face checkpoints hold them."""

import re
from collections import defaultdict
from typing import Any

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

MODEL_TYPES = ("mixtral", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")


def keys(settings: Metadata) -> dict[str, Any]:
    count = settings.optional("num_experts", int) or settings.value("num_local_experts", int)
    always_rescales = settings["model_type"] != "qwen3_moe"
    rescales = always_rescales or settings.value("norm_topk_prob", bool, False)
    return {
        "expert_count": count,
        "expert_used_count": settings.value("num_experts_per_tok", int),
        "expert_feed_forward_length": settings.optional("moe_intermediate_size", int),
        "expert_shared_feed_forward_length": settings.optional(
            "shared_expert_intermediate_size", int
        ),
        "expert_weights_norm": None if rescales else False,
    }


def stack(tensors: dict[str, Tensor]) -> None:
    """Replaces the matrices of single experts with one tensor for each layer and role."""
    groups = defaultdict[str, dict[int, Tensor]](dict)
    for name in list(tensors):
        if match := re.fullmatch(r"(blk\.\d+\.ffn_[a-z]+)\.(\d{1,9})\.weight", name):
            groups[f"{match[1]}_exps.weight"][int(match[2])] = tensors.pop(name)
    for name, group in groups.items():
        are_alike = len({(matrix.type, matrix.shape) for matrix in group.values()}) == 1
        if not are_alike or max(group) >= len(group) or name in tensors:
            raise RlxError(f"the experts of {name} differ in shape or type, or one is missing")
        tensors[name] = Tensor.stacked(name, [group[index] for index in range(len(group))])
