"""Reads a CSV file as spreadsheets save it: any usual delimiter, empty rows, and a title on top."""

import codecs
import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO, NamedTuple

from rlx_run.errors import RlxError, log
from rlx_run.files import MAX_TEXT_BYTES, accessing
from rlx_run.jobs.batch.template import folded

DELIMITERS = ",;\t|"
HEADER_WITHIN_ROWS = 50
MAX_COLUMNS = 16_384  # as in Excel
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
UNDECODED = re.compile("[\0\udc80-\udcff]")  # UTF-16 without a BOM shows as NULs
csv.field_size_limit(MAX_TEXT_BYTES)  # the module has no other way to set it


class Line(NamedTuple):
    number: int  # in the file, where the row starts
    cells: list[str]
    follows_a_gap: bool = False  # an empty row is above it


class MalformedCsvError(RlxError):
    """Quotes do not pair up, at least with the delimiter that was tried."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    has_bom: bool = False
    newline: str = "\n"
    is_spaced: bool = False  # typed with a space after each delimiter


class CsvFile:
    def __init__(self, stream: BinaryIO, name: str, wanted: Sequence[str]) -> None:
        """The header is the row that has the `wanted` columns, or else the likeliest one."""
        self._stream, self._start, self._name = stream, stream.tell(), name
        start = stream.read(1 << 16)
        if start.startswith(WORKBOOK_STARTS):
            raise RlxError(f'{name} is a workbook; save it as "CSV UTF-8"')
        newline = "\r\n" if start.partition(b"\n")[0].endswith(b"\r") else "\n"
        saved = Dialect(has_bom=start.startswith(codecs.BOM_UTF8), newline=newline)
        dialects = [replace(saved, delimiter=d, is_spaced=_is_spaced(start, d)) for d in DELIMITERS]
        self._dialect, self._header = self._find_header(dialects, {*map(folded, wanted)})
        self.columns, self.dialect = self._header.cells, self._dialect
        if len(self.columns) == 1:  # which has no delimiter for the output to keep
            self._dialect, self.dialect = self._single_column(saved), saved

    def check(self) -> None:
        """Reads every row, and drops the columns at the right that have no name and no value."""
        if (most := len(self.columns)) > MAX_COLUMNS:
            raise RlxError(f"{self._name} has {most:,} columns; the limit is {MAX_COLUMNS:,}")
        width, delimiter = 0, self._dialect.delimiter
        for number, cells, _ in self._read(self._dialect):
            where = f"line {number} of {self._name}"
            if number < self._header.number:
                if not cells[0].lower().startswith("sep="):
                    log.warning(
                        "%s is taken for a title, and left out: %.60s", where, " ".join(cells)
                    )
            elif (width := max(width, _width(cells))) > most:
                raise RlxError(
                    f"{where} has {width} cells, and its header has {most}; a cell with "
                    f"{delimiter!r} in it needs double quotes, with no space before them"
                )
            elif delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                log.warning(
                    "a quoted cell on %s has tabs and line breaks; is its quote stray?", where
                )
        self.columns = self.columns[:width]

    def lines(self) -> Iterator[Line]:
        """Those after the header, each with a cell for every column."""
        width = len(self.columns)
        for line in self._read(self._dialect):
            if line.number > self._header.number:
                yield line._replace(cells=(line.cells + [""] * width)[:width])

    def _find_header(self, dialects: list[Dialect], wanted: set[str]) -> tuple[Dialect, Line]:
        """The first that has the wanted names. One that heads several columns goes before one that
        stands alone, which may be a title."""
        candidates = []
        for dialect in dialects:
            lines: list[Line] = []
            with suppress(MalformedCsvError):
                for line in itertools.islice(self._read(dialect), HEADER_WITHIN_ROWS):
                    lines.append(line)
            for at in _possible_headers(lines):
                lacks_names = not wanted <= {*map(folded, lines[at].cells)}
                rank = lacks_names, not _heads_columns(lines[at:]), lines[at].number
                candidates.append((rank, dialect, lines[at]))
        if not candidates:
            next(self._read(dialects[0]), None)  # which names any fault
            raise RlxError(f"{self._name} is empty; it needs a row of column names")
        return min(candidates, key=lambda candidate: candidate[0])[1:]

    def _single_column(self, dialect: Dialect) -> Dialect:
        """Its header shows no delimiter. Where that is the semicolon, commas get no quotes."""
        for delimiter in DELIMITERS:
            with suppress(MalformedCsvError):
                lines = self._read(other := replace(dialect, delimiter=delimiter))
                if all(len(line.cells) == 1 for line in lines):
                    return other
        return dialect

    def _read(self, dialect: Dialect) -> Iterator[Line]:
        """The rows that are not empty."""
        settings = {"delimiter": dialect.delimiter, "skipinitialspace": dialect.is_spaced}
        reader, number = csv.reader(self._text_lines(), strict=True, **settings), 1  # type: ignore[arg-type]
        follows_a_gap = False
        try:
            for cells in reader:
                if filled := _filled(cells):
                    yield Line(number, cells, follows_a_gap)
                number, follows_a_gap = reader.line_num + 1, not filled
        except csv.Error as error:
            raise MalformedCsvError(
                f"the row on line {number} of {self._name} is not valid CSV ({error}); "
                'a cell that starts with " must end with one, and have "" for any inside it'
            ) from None

    def _text_lines(self) -> Iterator[str]:
        self._stream.seek(self._start)
        text = io.TextIOWrapper(self._stream, "utf-8-sig", "surrogateescape", newline="")
        try:
            with accessing(self._name):
                for number, line in enumerate(iter(lambda: text.readline(MAX_TEXT_BYTES), ""), 1):
                    where = f"line {number} of {self._name}"
                    if len(line) == MAX_TEXT_BYTES:
                        raise RlxError(f"{where} is longer than {MAX_TEXT_BYTES >> 20} MiB")
                    if UNDECODED.search(line):
                        raise RlxError(f'{where} is not UTF-8 text; save the file as "CSV UTF-8"')
                    yield line
        finally:
            with suppress(ValueError):  # it is closed already
                text.detach()


def _possible_headers(lines: list[Line]) -> Iterator[int]:
    """Rows above a header are titles: they have fewer cells, or as many and then an empty row."""
    widest = 0
    for at, line in enumerate(lines):
        if (filled := _filled(line.cells)) > widest or (filled == widest and line.follows_a_gap):
            yield at
        widest = max(widest, filled)


def _heads_columns(lines: list[Line]) -> bool:
    header, *below = lines
    return _filled(header.cells) > 1 and 2 * sum(len(line.cells) > 1 for line in below) > len(below)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_spaced(start: bytes, delimiter: str) -> bool:
    """A quoted cell may lack the space, which some programs would take for a part of it."""
    after = [part[:1] for part in start.split(delimiter.encode())[1:]]
    return after[:1] == [b" "] and all(one in b' "\r\n' for one in after)


def _width(cells: list[str]) -> int:
    return next((len(cells) - at for at, cell in enumerate(reversed(cells)) if cell.strip()), 0)
