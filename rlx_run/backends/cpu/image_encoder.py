"""Runs an image encoder, a piece at a time."""

import math
from collections.abc import Generator, Iterator

import numpy as np
from numpy.typing import NDArray

from rlx_run.backends.base import not_finite
from rlx_run.backends.cpu.lowering import Lowering
from rlx_run.backends.cpu.packing import pack, tiled_bytes
from rlx_run.backends.cpu.pages import PageStore
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.backends.threads import ThreadPool
from rlx_run.backends.widening import runnable
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.vision.base import ImageEncoder, Pixels
from rlx_run.model.vision.layout import Encoding
from rlx_run.native import chosen_tier, core
from rlx_run.progress import Progress

PIECES_IN_A_LAYER = 2


class CpuImageEncoder:
    def __init__(
        self, encoder: ImageEncoder, packed: bool, room: float, pool: ThreadPool, progress: Progress
    ) -> None:
        """The weights that do not fit in `room` bytes stay in their file, if they can."""
        tier, programs = chosen_tier(), (encoder.tower, encoder.projector)
        sources = {m: runnable(m, packed) for ops in programs for op in ops for m in op.matrices}
        self.left_in_file = set[Tensor]()
        for matrix, source in sorted(sources.items(), key=lambda item: item[1].mapped):
            if (room := room - tiled_bytes(source)) < 0 and source.mapped:
                self.left_in_file.add(matrix)
        matrices = pack(sources, self.left_in_file, tier, pool, progress)
        self._tower, self._projector = (Lowering(ops, matrices, tier) for ops in programs)
        self._encoder, self._pool = encoder, pool

    def encode(self, encoding: Encoding) -> Iterator[None]:
        """Each step of the iterator runs a piece. It cannot go on once another has begun."""
        parts = []
        for view in encoding.views:
            parts.append((yield from self._encode_view(view)))
        encoding.vectors, encoding.views = np.concatenate(parts), []

    def _encode_view(self, view: Pixels) -> Generator[None, None, Floats]:
        inputs, places = self._encoder.inputs(view)
        pieces = PIECES_IN_A_LAYER * self._encoder.layers
        hidden = yield from self._run(self._tower, inputs, places, pieces)
        return (yield from self._run(self._projector, self._encoder.joined(hidden), places, 1))

    def _run(
        self, lowered: Lowering, inputs: Floats, places: NDArray[np.int32], pieces: int
    ) -> Generator[None, None, Floats]:
        program, count = lowered.program, len(inputs)
        store, rows = (
            PageStore(program.page_bytes, 0),
            np.empty((count, lowered.result.width), np.float32),
        )
        pages = [
            store.new() for _ in range(math.ceil(count / PAGE_TOKENS) if program.page_bytes else 0)
        ]
        span: core._Span = (
            [0] * count,
            0,
            count,
            pages,
            None,
            0,
            0,
            0,
            [],
            0,
            ([], places, 0, False),
        )
        for piece in range(pieces):
            with self._pool.turn() as threads:
                is_finite = program.run(
                    threads, [span], lowered.result, rows, inputs, None, piece, pieces
                )
            for check_unchanged in {matrix.check_unchanged for matrix in self.left_in_file}:
                check_unchanged()
            if not is_finite:
                raise not_finite()
            yield
        return rows
