"""A job's input: JSON Lines of requests, or a table whose rows fill a template."""

import codecs
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from rlx_run.errors import RlxError, UsageError
from rlx_run.files import read_lines, to_json
from rlx_run.jobs.batch.csv_input import MAX_COLUMNS, CsvFile, Dialect
from rlx_run.jobs.batch.rows import Row, read_rows
from rlx_run.jobs.batch.template import Column, Template, folded

TABLE_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
JSON_START = re.compile(rb'\{\s*["}]')
WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")


class Input(Protocol):
    @property
    def columns(self) -> list[str]:
        """Only a table has any."""

    @property
    def dialect(self) -> Dialect | None:
        """Only a CSV file has one."""

    def rows(self) -> Iterator[Row]:
        """If the stream can seek, they can be read more than once."""


class Requests:
    """JSON Lines that each give a prompt and options."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._name = stream, name
        self.columns, self.dialect = list[str](), None
        self._start = stream.tell() if stream.seekable() else None

    def rows(self) -> Iterator[Row]:
        if self._start is not None:
            self._stream.seek(self._start)
        return read_rows(self._stream, self._name)


class CsvTable:
    def __init__(self, stream: BinaryIO, name: str, template: Template | None) -> None:
        self._template = template or Template("{prompt}")
        self._file = CsvFile(stream, name, self._template.names)
        if template is None and "prompt" not in map(folded, self._file.columns):
            raise UsageError(
                f'a CSV file needs --template, such as "Is this spam? {{text}}"; '
                f"the columns of {name} are {', '.join(self._file.columns)}"
            )
        self._places = self._template.places_in(self._file.columns, name)
        self._file.check()
        self.columns, self.dialect = self._file.columns, self._file.dialect

    def rows(self) -> Iterator[Row]:
        keys = unique_names(self.columns)
        for place, (line, cells, gap) in enumerate(self._file.lines()):
            used = {name: cells[at] for name, at in self._places.items()}
            by_name = dict(zip(keys, cells, strict=True))
            given = {"prompt": self._template.fill(used), "metadata": by_name}
            yield Row(place, line, given, None, tuple(cells), tuple(used.values()), gap)


class JsonTable:
    """Each key of a line is a column, and none is an option."""

    dialect = None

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

    def rows(self) -> Iterator[Row]:
        return map(self._filled, self._objects())

    def _objects(self) -> Iterator[Row]:
        self._stream.seek(self._start)
        return read_rows(self._stream, self._name, keep_nulls=True)

    def _filled(self, row: Row) -> Row:
        values = row.given
        kept = {key: values[key] for key in ("id", "metadata") if values.get(key) is not None}
        row = row._replace(given=kept, cells=tuple(cell_text(values.get(k)) for k in self.columns))
        if absent := [key for key in self._keys.values() if key not in values]:
            return row._replace(error=row.error or RlxError(f"it has no key {absent[0]!r}"))
        used = {name: cell_text(values[key]) for name, key in self._keys.items()}
        given = kept | {"prompt": self._template.fill(used)}
        return row._replace(given=given, used=tuple(used.values()))


class TextLines:
    """Each line that is not blank is a text."""

    dialect = None

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._start, self._name, self.columns = (
            stream,
            stream.tell(),
            name,
            list[str](),
        )

    def rows(self) -> Iterator[Row]:
        self._stream.seek(self._start)
        places, returns = itertools.count(), 0
        for line, decode in read_lines(self._stream, self._name):
            texts = decode().split("\n")  # several, if they end in a carriage return alone
            for number, text in enumerate(texts, line + returns):
                if text.strip():
                    yield Row(next(places), number, {"prompt": text})
            returns += len(texts) - 1


def open_texts(stream: BinaryIO, name: str, column: str | None) -> Input:
    """The stream must be able to seek."""
    suffix = Path(name).suffix.lower()
    is_json = suffix in JSON_SUFFIXES or (not suffix and JSON_START.match(_start_of(stream)))
    if is_json or may_be_a_table(name, column):
        return open_input(stream, name, Column(column or "text"))
    return TextLines(stream, name)


def _start_of(stream: BinaryIO) -> bytes:
    start = stream.tell()
    first = stream.read(1 << 16).removeprefix(codecs.BOM_UTF8).lstrip()
    stream.seek(start)
    return first


def may_be_a_table(name: str, template: object) -> bool:
    """A table is read more than once, so its stream must be able to seek."""
    return template is not None or Path(name).suffix.lower() in TABLE_SUFFIXES + WORKBOOK_SUFFIXES


def open_input(stream: BinaryIO, name: str, template: Template | None) -> Input:
    if not may_be_a_table(name, template):
        return Requests(stream, name)
    first = _start_of(stream)
    is_json = JSON_START.match(first) or (not first and template is None)
    if not is_json and Path(name).suffix.lower() not in JSON_SUFFIXES:
        return CsvTable(stream, name, template)
    return Requests(stream, name) if template is None else JsonTable(stream, name, template)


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
