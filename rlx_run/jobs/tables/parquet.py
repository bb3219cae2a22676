"""Reads and writes Parquet, a few rows at a time."""

import datetime
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO

from rlx_run.errors import RlxError
from rlx_run.jobs.tables.table import Line, Styled, Table, unique_names
from rlx_run.text.cells import cell_text

ROWS_AT_A_TIME = 4096
BUFFER_BYTES = 1 << 20  # without a buffer, a whole group of rows is read at once


def arrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError:
        raise RlxError(
            'Parquet needs pyarrow; install it with `pip install ".[parquet]"`'
        ) from None
    return pyarrow


class ParquetFile(Table):
    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._name = name
        with self._refusing_damage():
            self._file = arrow().parquet.ParquetFile(
                stream, buffer_size=BUFFER_BYTES, pre_buffer=False
            )
            self.schema = self._file.schema_arrow
        self.columns = self.schema.names

    def lines(self) -> Iterator[Line]:
        number = 0
        with self._refusing_damage():
            for batch in self.batches():
                for cells in zip(*map(_values, batch.columns), strict=True):
                    yield Line(number := number + 1, list(cells))

    def batches(self) -> Iterator[Any]:
        yield from self._file.iter_batches(ROWS_AT_A_TIME, use_threads=False)

    @contextmanager
    def _refusing_damage(self) -> Iterator[None]:
        try:
            yield
        except (arrow().ArrowException, OSError, ValueError, OverflowError) as error:
            raise RlxError(f"{self._name} cannot be read as Parquet: {error}") from None


def _values(column: Any) -> list[Any]:
    """Python has no nanoseconds, and would show a float32 with digits that it does not have."""
    pa, kind = arrow(), column.type
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        column = column.cast(pa.timestamp("us", kind.tz), safe=False)
    elif pa.types.is_float32(kind):
        column = column.cast(pa.string()).cast(pa.float64())
    return list(column.to_pylist())


def write_parquet(
    file: BinaryIO,
    names: Sequence[str],
    rows: Callable[[], Iterator[list[Any]]],
    source: Table | None,
    usual: dict[str, type],
) -> None:
    """A Parquet `source` has the first columns, which keep their types and every bit.

    The others have the type of their values, or with none, their `usual` type or text.
    """
    pa, copied = arrow(), source.schema if isinstance(source, ParquetFile) else []
    kinds = [set[type]() for _ in names]
    for row in rows():
        for seen, value in zip(kinds, map(_plain, row), strict=True):
            is_huge = isinstance(value, int) and abs(value) >= 2**63
            seen.update(() if value is None else [str if is_huge else type(value)])
    added = [
        pa.field(name, _arrow_type(seen or {usual.get(name, str)}))
        for name, seen in islice(zip(unique_names(names), kinds, strict=True), len(copied), None)
    ]
    schema, unwritten = pa.schema([*copied, *added], getattr(copied, "metadata", None)), rows()
    batches = source.batches() if isinstance(source, ParquetFile) else itertools.repeat(None)
    with pa.parquet.ParquetWriter(file, schema) as writer:
        for batch in batches:
            if not (some := list(islice(unwritten, len(batch) if batch else ROWS_AT_A_TIME))):
                break
            columns = islice(zip(*some, strict=True), len(copied), None)
            arrays = [*(batch.slice(0, len(some)).columns if batch else ())]
            arrays += (_array(values, one.type) for values, one in zip(columns, added, strict=True))
            writer.write_batch(pa.record_batch(arrays, schema=schema))


def _plain(value: Any) -> Any:
    if isinstance(value, Styled):
        return value.value if str(value) == cell_text(value.value) else str(value)
    return value


def _arrow_type(kinds: set[type]) -> Any:
    pa = arrow()
    if kinds == {int, float}:
        return pa.float64()
    types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
    types[datetime.datetime] = pa.timestamp("us")
    return types.get(next(iter(kinds)), pa.string()) if len(kinds) == 1 else pa.string()


def _array(values: Sequence[Any], kind: Any) -> Any:
    pa = arrow()
    convert: Any = {pa.string(): _text, pa.float64(): float}.get(kind, lambda value: value)
    return pa.array([None if one is None else convert(_plain(one)) for one in values], kind)


def _text(value: Any) -> str:
    return cell_text(value).encode(errors="backslashreplace").decode()  # as half a character is
