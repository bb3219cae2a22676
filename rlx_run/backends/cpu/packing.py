"""Copies weight matrices from their files into the tiles that the kernels read."""

from collections.abc import Collection, Mapping

from rlx_run.backends.cpu.memory import allocate
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import log
from rlx_run.native import core
from rlx_run.progress import Progress


def in_memory(tensor: Tensor, packed: bool) -> Tensor:
    """The tensor in the type that it runs in."""
    if packed and tensor.type.name in blocks.TYPES:
        return tensor
    fits_blocks = tensor.type.weights % blocks.Q8_0.weights == 0
    return tensor.as_type(blocks.Q8_0 if packed and fits_blocks else blocks.F32)


def tiled_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.rows * (tensor.rows + -tensor.rows % core.ROW_PADDING)


def pack(
    sources: Mapping[Tensor, Tensor],
    left_in_file: Collection[Tensor],
    tier: str,
    pool: core.Pool,
    progress: Progress,
) -> dict[Tensor, core.Matrix]:
    """`sources` has each matrix of the model, as `in_memory` gives it."""
    total = sum(tiled_bytes(new) for old, new in sources.items() if old not in left_in_file)
    memory, used = allocate(max(total, 1)), 0  # in one piece, so that it gets huge pages
    matrices = {}
    for tensor, source in sources.items():
        (rows, columns), type_name = source.shape, source.type.name
        if tensor in left_in_file:
            matrices[tensor] = core.Matrix.in_file(tier, type_name, columns, source.read(0, rows))
            continue
        tiles = memory[used : (used := used + tiled_bytes(source))]
        matrices[tensor] = core.Matrix(tier, type_name, rows, columns, tiles)
        for first, slab in source.slabs():
            if not matrices[tensor].fill(pool, first, slab):
                raise tensor.not_finite()
        progress("Loading", used, total)
    return matrices


def warn_of_widening(sources: Mapping[Tensor, Tensor]) -> None:
    if widened := {old: new for old, new in sources.items() if old is not new}:
        log.warning(
            "there is no kernel for %s: it loads slowly, as %s, and takes %.2f GB more",
            ", ".join(sorted({old.type.name for old in widened})),
            ", ".join(sorted({new.type.name for new in widened.values()})),
            sum(new.nbytes - old.nbytes for old, new in widened.items()) / 1e9,
        )
