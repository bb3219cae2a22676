"""A named array that is read, a slab of rows at a time, only when it is needed."""

import math
from collections.abc import Callable, Iterator, Sequence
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

# The facts of a file. A function among them reads the whole file, and gives its digest.
Origin = tuple[float | Callable[[], bytes], ...]


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    type: BlockType
    shape: tuple[int, ...]  # [out, in] for a matrix, and [expert, out, in] for a stack of them
    read: Callable[[int, int], Bytes]  # rows [start, stop) as [rows, bytes]
    release: Callable[[], None] = lambda: None  # gives back the memory that reading took
    mapped: bool = False  # `read` gives the file's own bytes, for rows of one matrix
    origin: Origin = ()  # changes whenever its file does
    check_unchanged: Callable[[], None] = lambda: None  # raises if its file was written meanwhile
    factors: tuple[float, ...] = ()  # of each matrix's weights, if `read` does not include them
    shard_rows: int = 0  # if its files hold it in runs of so many rows

    @classmethod
    def of_floats(cls, name: str, values: Floats) -> Self:
        rows = blocks.encode(blocks.F32, values.reshape(-1, values.shape[-1]))
        return cls(name, blocks.F32, values.shape, lambda start, stop: rows[start:stop])

    @classmethod
    def stacked(cls, name: str, matrices: Sequence["Tensor"]) -> Self:
        """They have one type and shape."""
        first, checks = matrices[0], {matrix.check_unchanged for matrix in matrices}
        return cls(
            name,
            first.type,
            (len(matrices), *first.shape),
            _by_matrix(first.rows, lambda index, start, stop: matrices[index].read(start, stop)),
            _each([matrix.release for matrix in matrices]),
            all(matrix.mapped for matrix in matrices),
            sum(dict.fromkeys(matrix.origin for matrix in matrices), ()),
            _each(list(checks)),
        )

    @classmethod
    def joined(cls, name: str, shards: Sequence["Tensor"]) -> Self:
        """One matrix. All its shards but the last have one shape."""
        first, rows = shards[0], sum(shard.rows for shard in shards)
        whole = cls.stacked(name, shards)
        return replace(whole, shape=(rows, first.shape[-1]), shard_rows=first.rows)

    @property
    def height(self) -> int:
        """The rows of one matrix."""
        return math.prod(self.shape[-2:-1])

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def nbytes(self) -> int:
        return self.type.bytes_for(math.prod(self.shape))

    def slabs(self, first: int = 0, end: int | None = None) -> Iterator[tuple[int, Bytes]]:
        """Each slab's first row, and its bytes. In a stack, a slab is part of one matrix."""
        step = max(1, SLAB_WEIGHTS // self.shape[-1] // SLAB_ROW_MULTIPLE) * SLAB_ROW_MULTIPLE
        runs = _runs(first, end or self.rows, self.height)
        slabs = ((at, min(at + step, run.stop)) for run in runs for at in run[::step])
        for count, (start, stop) in enumerate(slabs, 1):
            yield start, self.read(start, stop)
            if count % SLABS_HELD == 0:
                self.release()
        self.check_unchanged()
        self.release()

    def part(self, name: str, rows: range) -> Self:
        """These rows of the matrix, or of each in the stack."""

        def read(index: int, start: int, stop: int) -> Bytes:
            first = index * self.height + rows.start
            return self.read(first + start, first + stop)

        shape = (*self.shape[:-2], len(rows), self.shape[-1])
        return replace(self, name=name, shape=shape, read=_by_matrix(len(rows), read))

    def floats(self) -> Floats:
        return self.floats_of_rows(0, self.rows).reshape(self.shape)

    def as_type(self, kind: BlockType) -> Self:
        def read(start: int, stop: int) -> Bytes:
            values = self.floats_of_rows(start, stop)
            if kind not in (blocks.F32, blocks.BF16) and np.abs(values).max() > LARGEST_HALF:
                raise RlxError(f"tensor {self.name} holds a value too large for {kind.name}")
            return blocks.encode(kind, values)

        return self if kind == self.type else replace(self.derived(kind, read), factors=())

    def derived(self, kind: BlockType, read: Callable[[int, int], Bytes]) -> Self:
        """One of the same name and shape, whose rows are computed from these."""
        return replace(self, type=kind, read=read, mapped=False)

    def floats_of_rows(self, start: int, stop: int) -> Floats:
        values = blocks.decode(self.type, self.read(start, stop))
        if self.factors:
            factors = np.array(self.factors, np.float32)[np.arange(start, stop) // self.height]
            values = values * factors[:, None]
        self.check_unchanged()
        if not np.isfinite(values).all():
            raise self.not_finite()
        return values

    def not_finite(self) -> RlxError:
        return RlxError(f"tensor {self.name} holds NaN or infinity; the weights are damaged")


def _runs(start: int, stop: int, height: int) -> Iterator[range]:
    """These rows, cut where a matrix of a stack ends."""
    for top in range(start - start % height, stop, height):
        yield range(max(start, top), min(stop, top + height))


def _by_matrix(height: int, read: Callable[[int, int, int], Bytes]) -> Callable[[int, int], Bytes]:
    """A `read` for a stack, from one that takes the index of a matrix and rows of that."""

    def read_rows(start: int, stop: int) -> Bytes:
        places = ((*divmod(run.start, height), len(run)) for run in _runs(start, stop, height))
        pieces = [read(index, first, first + count) for index, first, count in places]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return read_rows


def _each(actions: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def do_all() -> None:
        for action in actions:
            action()

    return do_all
