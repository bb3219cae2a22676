"""Copies weight matrices from their files into the tiles that the kernels read."""

from collections.abc import Iterable

from rlx_run.backends.cpu.memory import allocate
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import log
from rlx_run.native import core
from rlx_run.progress import Progress


def in_memory(tensor: Tensor, packed: bool) -> Tensor:
    """The tensor in the type that it runs in."""
    stays = packed and tensor.type.name in core.packed_formats()
    return tensor if stays else tensor.as_type(blocks.F32)


def tiled_bytes(tensor: Tensor) -> int:
    return tensor.nbytes // tensor.rows * (tensor.rows + -tensor.rows % core.ROW_PADDING)


def pack(
    tensors: Iterable[Tensor], packed: bool, tier: str, pool: core.Pool, progress: Progress
) -> dict[Tensor, core.Matrix]:
    sources = {tensor: in_memory(tensor, packed) for tensor in tensors}
    expanded = {old.type.name for old, new in sources.items() if old is not new}
    total = sum(map(tiled_bytes, sources.values()))
    if packed and expanded:
        log.warning(
            "there is no packed kernel for %s: expanding to F32, which takes %.1f GB and is slower",
            ", ".join(sorted(expanded)),
            total / 1e9,
        )
    memory, used = allocate(total), 0  # in one piece, so that it gets huge pages
    matrices = {}
    for tensor, source in sources.items():
        rows, columns = source.shape
        tiles = memory[used : (used := used + tiled_bytes(source))]
        matrices[tensor] = core.Matrix(tier, source.type.name, rows, columns, tiles)
        for first, slab in source.slabs():
            if not matrices[tensor].fill(pool, first, slab):
                raise tensor.not_finite()
        progress("Loading", used, total)
    return matrices
