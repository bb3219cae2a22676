"""Changing the type of a model's matrices, for `--quantize` and `convert`."""

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.blocks import BlockType
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError, log

# llama.cpp's `general.file_type` for each.
FILE_TYPES = {"F16": 1, "BF16": 32, "Q8_0": 7, "Q4_0": 2, "Q1_0": 40, "Q2_0": 41}
# The relative error within which weights count as having been 1-bit or ternary already.
LOSSLESS = 0.01
# A delta net's gates and the routers of experts are small, and rounding them does much harm.
KEPT_AS_STORED = (".ssm_alpha.", ".ssm_beta.", ".ssm_beta_alpha.", ".ffn_gate_inp", ".indexer.")
# Tables are only looked up. Rounding the values would cause half of the error in a vector.
KEPT_IN_ENCODERS = ("token_", "position_", "cls.", ".attn_v.", ".attn_qkv.")
# These have two dimensions, but nothing is multiplied by them.
LIKE_VECTORS = ("_conv1d.", "_norm.", ".bias", "_bias.")


def requantize(
    tensors: dict[str, Tensor], type_name: str | None, spared: tuple[str, ...] = ()
) -> dict[str, Tensor]:
    """Matrices take the type, if one is given. Vectors become F32, as GGUF has them."""
    head = "output.weight" if "output.weight" in tensors else "token_embd.weight"
    kept = (*spared, *(KEPT_IN_ENCODERS if "token_embd_norm.weight" in tensors else KEPT_AS_STORED))

    def new_type(tensor: Tensor) -> BlockType:
        if len(tensor.shape) == 1 or any(part in tensor.name for part in LIKE_VECTORS):
            return blocks.F32
        if any(part in tensor.name for part in kept):
            return tensor.type
        wanted = blocks.TYPES[type_name] if type_name else tensor.type
        if tensor.shape[-1] % wanted.weights:
            return blocks.F16
        # Rounding in the output matrix lands directly on the logits.
        keep_precise = tensor.name == head and type_name == "Q4_0" and tensor.type != wanted
        return blocks.Q8_0 if keep_precise else wanted

    changed = {name: tensor.as_type(new_type(tensor)) for name, tensor in tensors.items()}
    matrices = [(old, changed[name]) for name, old in tensors.items() if len(old.shape) > 1]
    rounded = [(old, new) for old, new in matrices if old is not new and new.type.weights > 1]
    if type_name in ("Q1_0", "Q2_0"):
        if harmed := next((old.name for old, new in rounded if not _alike(old, new)), None):
            raise RlxError(
                f"{harmed} was not trained for {type_name}, and would write nonsense in it; "
                "use Q4_0 or Q8_0"
            )
    elif any(old.type.weights > 1 for old, _ in rounded):
        log.warning("these weights are quantized already; quantizing them again loses quality")
    if type_name not in (None, "F16") and any(
        new.type == blocks.F16 and not any(part in new.name for part in kept) for _, new in matrices
    ):
        log.warning("matrices whose rows do not divide into %s blocks are kept as F16", type_name)
    return changed


def _alike(old: Tensor, new: Tensor) -> bool:
    """As far as their first rows show."""
    before, after = (blocks.decode(tensor.type, tensor.read(0, 1)) for tensor in (old, new))
    return bool(np.abs(after - before).max() <= LOSSLESS * np.abs(before).max())
