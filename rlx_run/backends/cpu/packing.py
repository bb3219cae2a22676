"""Copies weight matrices from their files into the tiles that the kernels read."""

import itertools
from collections.abc import Collection, Mapping
from functools import cache

import numpy as np

from rlx_run.backends.cache.store import allocate
from rlx_run.backends.threads import ThreadPool
from rlx_run.checkpoint.blocks import F16, GRIDDED
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.native import core
from rlx_run.progress import Progress


def tiled_bytes(tensor: Tensor) -> int:
    height, padding = tensor.height, core.SHORT_TILE_ROWS if _is_short(tensor) else core.ROW_PADDING
    return tensor.nbytes // height * (height + -height % padding)


def _is_short(tensor: Tensor) -> bool:
    return tensor.type == F16 and tensor.height <= core.SHORT_TILE_ROWS


def pack(
    sources: Mapping[Tensor, Tensor],
    left_in_file: Collection[Tensor],
    tier: str,
    pool: ThreadPool,
    progress: Progress,
) -> dict[Tensor, list[core.Matrix]]:
    """`sources` has each matrix of the model, as `runnable` gives it. A stack gives several."""
    total = sum(tiled_bytes(new) for old, new in sources.items() if old not in left_in_file)
    memory, used = allocate(max(total, 1)), 0  # in one piece, so that it gets huge pages
    matrices = {}
    for tensor, source in sources.items():
        (height, columns), type_name = source.shape[-2:], source.type.name
        if type_name in GRIDDED:
            _load_grid(type_name)
        if tensor in left_in_file:
            step = source.shard_rows or height
            stored = (
                source.read(top, min(top + step, source.rows))
                for top in range(0, source.rows, step)
            )
            matrices[tensor] = [
                core.Matrix.in_file(tier, type_name, columns, one) for one in stored
            ]
            continue
        stack = memory[used : (used := used + tiled_bytes(source))].reshape(
            source.rows // height, -1
        )
        layout = "F16_SHORT" if _is_short(source) else type_name
        matrices[tensor] = [core.Matrix(tier, layout, height, columns, tiles) for tiles in stack]
        for first, slab in source.slabs():
            with pool.turn() as threads:  # other models' steps run between the slabs
                if not matrices[tensor][first // height].fill(threads, first % height, slab):
                    raise tensor.not_finite()
        progress("Loading", used, total)
    for tensor, source in sources.items():
        for matrix, factor in zip(matrices[tensor], itertools.cycle(source.factors), strict=False):
            matrix.scale = factor
    return matrices


@cache
def _load_grid(type_name: str) -> None:
    """native/tier.h describes its entries."""
    import gguf.quants

    (kind := getattr(gguf.quants, type_name)).init_grid()
    ranks = np.searchsorted(kind.grid_map, kind.grid.reshape(kind.grid_shape)).astype(np.uint32)
    weights = np.arange(ranks.shape[1], dtype=np.uint32)
    core.set_grid(type_name, (ranks << weights % 4 * 8 + weights // 4 * 4).sum(1, dtype=np.uint32))
