"""Copies weight matrices from their files into the tiles that the kernels read."""

from collections.abc import Collection, Mapping

from rlx_run.backends.memory import allocate
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.native import core
from rlx_run.progress import Progress


def tiled_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.rows * (tensor.rows + -tensor.rows % core.ROW_PADDING)


def pack(
    sources: Mapping[Tensor, Tensor],
    left_in_file: Collection[Tensor],
    tier: str,
    pool: core.Pool,
    progress: Progress,
) -> dict[Tensor, core.Matrix]:
    """`sources` has each matrix of the model, as `runnable` gives it."""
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
