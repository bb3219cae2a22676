"""A job's input: JSON Lines of requests, a table whose rows fill a template, or lines of text."""

import codecs
import itertools
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.files import accessing, read_lines, to_json
from rlx_run.jobs.rows.csv_input import MAX_COLUMNS, CsvFile, Dialect
from rlx_run.jobs.rows.row import Row, read_rows
from rlx_run.jobs.rows.row_template import Column, Template, folded

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_START = re.compile(rb'\{\s*["}]')
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


class Input(ABC):
    is_streamed = False  # and so its rows can be read only once
    columns: Sequence[str] = ()  # which only a table has
    dialect: Dialect | None = None  # which only a CSV file has

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """In the order of the file."""


class Requests(Input):
    """JSON Lines that each give a prompt and options."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        self.is_streamed = not stream.seekable()
        self._start = 0 if self.is_streamed else stream.tell()

    def rows(self) -> Iterator[Row]:
        if not self.is_streamed:
            self._stream.seek(self._start)
        return read_rows(self._stream, self._name)


class CsvTable(Input):
    def __init__(self, stream: BinaryIO, name: str, template: Template | None) -> None:
        self._template = template or Template("{prompt}")
        self._file = CsvFile(stream, name, self._template.names)
        if template is None and "prompt" not in map(folded, self._file.columns):
            raise UsageError(
                Message(
                    'a CSV file needs {template}, such as "Is this spam? {{text}}"; the columns '
                    "of {} are {}",
                    name,
                    ", ".join(self._file.columns),
                )
            )
        self._places = self._template.places_in(self._file.columns, name)
        self._file.check()
        self.columns, self.dialect = self._file.columns, self._file.dialect

    def rows(self) -> Iterator[Row]:
        keys, id_at = unique_names(self.columns), _id_place(self.columns)
        for place, (line, cells, gap) in enumerate(self._file.lines()):
            used = {name: cells[at] for name, at in self._places.items()}
            by_name = dict(zip(keys, cells, strict=True))
            given = {"prompt": self._template.fill(used), "metadata": by_name}
            name, gap = None if id_at is None else cells[id_at], gap and len(cells) == 1
            yield Row(place, line, given, None, tuple(cells), tuple(used.values()), name, gap)


class JsonTable(Input):
    """Each key of a line is a column, and none is an option."""

    def __init__(self, stream: BinaryIO, name: str, template: Template) -> None:
        self._stream, self._start, self._name = stream, stream.tell(), name
        self._template = template
        keys: dict[str, Any] = {}
        for row in self._objects():
            keys |= dict.fromkeys(row.given)
            if len(keys) > MAX_COLUMNS:
                raise RlxError(f"{name} has more than {MAX_COLUMNS:,} different keys")
        if not keys and (first := next(self._objects(), None)) and first.error:
            raise RlxError(f"line {first.line} of {name}: {first.error}")
        self.columns = list(keys)
        places = self._template.places_in(self.columns, name)
        self._keys = {name: self.columns[at] for name, at in places.items()}
        self._id_at = _id_place(self.columns)

    def rows(self) -> Iterator[Row]:
        return map(self._filled, self._objects())

    def _objects(self) -> Iterator[Row]:
        self._stream.seek(self._start)
        return read_rows(self._stream, self._name, keep_nulls=True)

    def _filled(self, row: Row) -> Row:
        values = row.given
        kept = {key: values[key] for key in ("id", "metadata") if values.get(key) is not None}
        row = row._replace(given=kept, cells=tuple(cell_text(values.get(k)) for k in self.columns))
        if self._id_at is not None:
            row = row._replace(name=values.get(self.columns[self._id_at]))
        if absent := [key for key in self._keys.values() if key not in values]:
            return row._replace(error=row.error or RlxError(f"it has no key {absent[0]!r}"))
        used = {name: cell_text(values[key]) for name, key in self._keys.items()}
        given = kept | {"prompt": self._template.fill(used)}
        return row._replace(given=given, used=tuple(used.values()))


class TextLines(Input):
    """Each line that is not blank is a text."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._start, self._name = stream, stream.tell(), name

    def rows(self) -> Iterator[Row]:
        self._stream.seek(self._start)
        places, returns, previous = itertools.count(), 0, 0
        for line, decode in read_lines(self._stream, self._name):
            texts = decode().split("\n")  # several, if they end in a carriage return alone
            for number, text in enumerate(texts, line + returns):
                if text.strip():
                    gap, previous = number > previous + 1, number
                    yield Row(next(places), number, {"prompt": text}, follows_a_gap=gap)
            returns += len(texts) - 1


@contextmanager
def reading(
    stream: BinaryIO, name: str, template: Template | None, may_stream: bool = False
) -> Iterator[Input]:
    """A pipe is copied, since its rows are checked before any is run. Only requests may stream."""
    suffix = Path(name).suffix.lower()
    is_table = template is not None or suffix in TABLE_SUFFIXES + WORKBOOK_SUFFIXES
    with ExitStack() as stack:
        if not stream.seekable() and (is_table or not may_stream):
            with accessing("a copy of the input", "keep"):
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
                stream.seek(0)
        yield _table(stream, name, template) if is_table else Requests(stream, name)


def _table(stream: BinaryIO, name: str, template: Template | None) -> Input:
    suffix, start = Path(name).suffix.lower(), _start_of(stream)
    is_json = suffix in JSON_SUFFIXES or JSON_START.match(start)
    if template is None:
        return Requests(stream, name) if is_json or not start else CsvTable(stream, name, None)
    has_columns = (
        suffix in TABLE_SUFFIXES + WORKBOOK_SUFFIXES + JSON_SUFFIXES if suffix else is_json
    )
    if isinstance(template, Column) and template.is_default and not has_columns:
        return TextLines(stream, name)
    return JsonTable(stream, name, template) if is_json else CsvTable(stream, name, template)


def noting_gaps(rows: Iterator[Row]) -> Iterator[Row]:
    """In a single column, a blank line may have been meant as an empty text."""
    first = 0
    for row in rows:
        if row.follows_a_gap and not first:
            first = row.line
        yield row
    if first:
        log.warning("blank lines are not rows; the first is above line %d", first)


def _start_of(stream: BinaryIO) -> bytes:
    start = stream.tell()
    first = stream.read(1 << 16).removeprefix(codecs.BOM_UTF8).lstrip()
    stream.seek(start)
    return first


def _id_place(columns: Sequence[str]) -> int | None:
    names = columns if "id" in columns else [*map(folded, columns)]
    return names.index("id") if "id" in names else None


def unique_names(names: Sequence[str]) -> list[str]:
    """A name that is taken gets a number, since most readers would show only one of the two."""
    numbers, unique = dict[str, int](), []
    for name in names:
        free = name
        while folded(free) in numbers:
            numbers[folded(name)] += 1
            free = f"{name}_{numbers[folded(name)]}"
        numbers[folded(free)] = 1
        unique.append(free)
    return unique


def cell_text(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else to_json(value)
