"""The type that a matrix runs in, where that is not the one it is stored in."""

from collections.abc import Container, Mapping

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import log


def runnable(tensor: Tensor, packed: bool, kernels: Container[str] = blocks.TYPES) -> Tensor:
    """`kernels` names the types that a backend has them for."""
    if packed and tensor.type.name in kernels:
        return tensor
    fits_blocks = tensor.type.weights % blocks.Q8_0.weights == 0
    return tensor.as_type(blocks.Q8_0 if packed and fits_blocks else blocks.F32)


def warn_of_widening(sources: Mapping[Tensor, Tensor]) -> None:
    if widened := {old: new for old, new in sources.items() if old is not new}:
        log.warning(
            "there is no kernel for %s: it loads slowly, as %s, and takes %.2f GB more",
            ", ".join(sorted({old.type.name for old in widened})),
            ", ".join(sorted({new.type.name for new in widened.values()})),
            sum(new.nbytes - old.nbytes for old, new in widened.items()) / 1e9,
        )
