"""A named array that is read, a slab of rows at a time, only when it is needed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.blocks import BlockType, Bytes, Floats
from rlx_run.errors import RlxError

# Slabs are this small so that loading and converting need little memory beside their result.
SLAB_WEIGHTS = 1 << 22
SLAB_ROW_MULTIPLE = 64
SLABS_HELD = 32  # of a large tensor, before the memory that reading them took is given back
LARGEST_HALF = 65504


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: BlockType
    shape: tuple[int, ...]  # [out, in] for a matrix
    read: Callable[[int, int], Bytes]  # rows [start, stop) as [rows, bytes]
    release: Callable[[], None] = lambda: None  # gives back the memory that reading took
    mapped: bool = False  # `read` gives the file's own bytes, and takes no memory
    origin: tuple[int, ...] = ()  # changes whenever its file does
    check_unchanged: Callable[[], None] = lambda: None  # raises if its file was written meanwhile

    @classmethod
    def of_floats(cls, name: str, values: Floats) -> Self:
        rows = blocks.encode(blocks.F32, values.reshape(-1, values.shape[-1]))
        return cls(name, blocks.F32, values.shape, lambda start, stop: rows[start:stop])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.type.bytes_for(math.prod(self.shape))

    def slabs(self, first: int = 0, end: int | None = None) -> Iterator[tuple[int, Bytes]]:
        """Each slab's first row, and its bytes."""
        step = max(1, SLAB_WEIGHTS // self.shape[-1] // SLAB_ROW_MULTIPLE) * SLAB_ROW_MULTIPLE
        for count, start in enumerate(range(first, end := end or self.rows, step), 1):
            yield start, self.read(start, min(start + step, end))
            if count % SLABS_HELD == 0:
                self.release()
        self.check_unchanged()
        self.release()

    def floats(self) -> Floats:
        return self.floats_of_rows(0, self.rows).reshape(self.shape)

    def as_type(self, kind: BlockType) -> Self:
        def read(start: int, stop: int) -> Bytes:
            values = self.floats_of_rows(start, stop)
            if kind not in (blocks.F32, blocks.BF16) and np.abs(values).max() > LARGEST_HALF:
                raise RlxError(f"tensor {self.name} holds a value too large for {kind.name}")
            return blocks.encode(kind, values)

        return self if kind == self.type else self.derived(kind, read)

    def derived(self, kind: BlockType, read: Callable[[int, int], Bytes]) -> Self:
        """One of the same name and shape, whose rows are computed from these."""
        return replace(self, type=kind, read=read, mapped=False)

    def floats_of_rows(self, start: int, stop: int) -> Floats:
        values = blocks.decode(self.type, self.read(start, stop))
        self.check_unchanged()
        if not np.isfinite(values).all():
            raise self.not_finite()
        return values

    def not_finite(self) -> RlxError:
        return RlxError(f"tensor {self.name} holds NaN or infinity; the weights are damaged")
