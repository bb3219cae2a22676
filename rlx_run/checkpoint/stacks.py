"""Hugging Face checkpoints and early GGUF files have a tensor for each expert."""

import re
from collections import defaultdict

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError


def with_stacked_experts(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Gives one tensor for each layer and role, as later GGUF files have."""
    result, groups = {}, defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in tensors.items():
        if match := re.fullmatch(r"(blk\.\d+\.ffn_[a-z]+)\.(\d{1,9})\.weight", name):
            groups[f"{match[1]}_exps.weight"][int(match[2])] = tensor
        else:
            result[name] = tensor
    for name, group in groups.items():
        are_alike = len({(matrix.type, matrix.shape) for matrix in group.values()}) == 1
        if not are_alike or max(group) >= len(group) or name in tensors:
            raise RlxError(f"the experts of {name} differ in shape or type, or one is missing")
        result[name] = Tensor.stacked(name, [group[index] for index in range(len(group))])
    return result
