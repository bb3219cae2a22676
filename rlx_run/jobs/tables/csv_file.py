"""Reads a CSV file as spreadsheets save it: any usual delimiter, padding, and a title on top."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO

from rlx_run.errors import Message, RlxError, log
from rlx_run.files import MAX_TEXT_BYTES, accessing
from rlx_run.jobs.tables.table import HEADER_WITHIN_ROWS, MAX_COLUMNS, Line, Table
from rlx_run.text.row_template import folded

DELIMITERS = ",;\t|"
NO_DELIMITER = "\udc80"  # No line has this one, since it stands for a byte that is not UTF-8.
UNDECODED = re.compile("[\0\udc80-\udcff]")  # UTF-16 without a BOM shows as NULs
OTHER_ENCODING = Message(
    'save the file as "CSV UTF-8", or name its {encoding}, such as cp1252 or utf-16'
)
csv.field_size_limit(MAX_TEXT_BYTES)  # the module has no other way to set it


class MalformedCsvError(RlxError):
    """Quotes do not pair up, at least with the delimiter that was tried."""


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    has_bom: bool = False
    newline: str = "\n"
    is_spaced: bool = False  # typed with a space after each delimiter
    has_quotes: bool = True  # or else a quote is a character like any other


class CsvFile(Table):
    """Every line below the header is a row, except for blank lines and a spreadsheet's padding."""

    def __init__(self, stream: BinaryIO, name: str, wanted: Sequence[str]) -> None:
        """The header is the first row that has the `wanted` columns and only titles above it."""
        self._stream, self._start, self._name = stream, stream.tell(), name
        start = stream.read(1 << 16)
        newline = "\r\n" if start.partition(b"\n")[0].endswith(b"\r") else "\n"
        saved = Dialect(has_bom=start.startswith(codecs.BOM_UTF8), newline=newline)
        dialects = [replace(saved, delimiter=d, is_spaced=_is_spaced(start, d)) for d in DELIMITERS]
        self._dialect, self._header = self._find_header(dialects, {*map(folded, wanted)})
        self.columns, self.dialect = self._header.cells, self._dialect
        if len(self.columns) == 1:  # Some programs then put no quotes around a comma.
            self._dialect, self.dialect = replace(saved, delimiter=NO_DELIMITER), saved
        self._last = 0  # the number of the last row's line

    def check(self) -> None:
        """Reads every row. Empty columns at the right and empty rows at the end are padding."""
        if (most := len(self.columns)) > MAX_COLUMNS:
            raise RlxError(f"{self._name} has {most:,} columns; the limit is {MAX_COLUMNS:,}")
        is_tsv = most == 1 and self._name.lower().endswith(".tsv")
        if is_tsv or self._dialect.delimiter == "\t":
            self._dialect = replace(self._dialect, has_quotes=self._has_quotes())
        width = 0
        for number, cells, *_ in self._read(self._dialect):
            where = f"line {number} of {self._name}"
            if number < self._header.number:
                if _filled(cells) and not cells[0].lower().startswith("sep="):
                    log.warning(
                        "%s is taken for a title, and left out: %.60s", where, " ".join(cells)
                    )
            elif (width := max(width, _width(cells))) > most:
                raise RlxError(
                    f"{where} has {width} cells, and its header has {most}; a cell with "
                    f"{self._dialect.delimiter!r} in it needs double quotes, "
                    "with no space before them"
                )
            elif most == 1 or _filled(cells):
                self._last = number
        self.columns = self.columns[:width]

    def lines(self) -> Iterator[Line]:
        """The rows that `check` found, each with a cell for every column."""
        width = len(self.columns)
        for line in self._read(self._dialect):
            if self._header.number < line.number <= self._last:
                yield line._replace(cells=(line.cells + [""] * width)[:width])

    def place_of(self, line: Line) -> str:
        return f"line {line.number}"

    def _find_header(self, dialects: list[Dialect], wanted: set[str]) -> tuple[Dialect, Line]:
        """If no row has the wanted names, it is the widest, whose names an error can list."""
        headers = []
        for dialect in dialects:
            lines = self._first_rows(dialect)
            headers += [(dialect, line) for line in _possible_headers(dialect, lines)]
        if not headers:
            next(self._read(dialects[0]), None)  # which names any fault
            raise RlxError(f"{self._name} is empty; it needs a row of column names")
        named = [pair for pair in headers if wanted <= {*map(folded, pair[1].cells)}]
        if not named:
            return max(headers, key=lambda pair: _filled(pair[1].cells))
        dialect, first = min(named, key=lambda pair: (pair[1].number, -len(pair[1].cells)))
        wider = [pair for pair in named if _filled(pair[1].cells) > 1 and not _is_prose(*pair)]
        if _filled(first.cells) > 1 or not wider:
            return dialect, first
        if not (other := wider[0][1]).follows_a_gap:
            raise RlxError(
                f"either line {first.number} or line {other.number} of {self._name} could be the "
                "header; delete the title, or put double quotes around the text"
            )
        return wider[0]

    def _first_rows(self, dialect: Dialect) -> list[Line]:
        """Those that are not empty. Here an empty row is a gap too."""
        lines, is_empty = list[Line](), False
        with suppress(MalformedCsvError):
            for line in self._read(dialect):
                if _filled(line.cells):
                    lines.append(line._replace(follows_a_gap=line.follows_a_gap or is_empty))
                if len(lines) == HEADER_WITHIN_ROWS:
                    break
                is_empty = not _filled(line.cells)
        return lines

    def _has_quotes(self) -> bool:
        """Spreadsheets and pandas quote the cells of a TSV file, but most other programs do not."""
        plain, width = replace(self._dialect, has_quotes=False), len(self.columns)
        if next(self._table(plain)).cells != self.columns:
            return True
        as_plain, as_quoted = self._height(plain), self._height(self._dialect)
        if as_quoted and as_plain in (0, as_quoted):
            return True
        if as_plain and not as_quoted:
            return False
        # Either both readings fit the header, with different rows, or neither does.
        if as_plain and width > 1 and not _may_be_quoted(self._table(plain)):
            return False
        for number, cells, *_ in self._table(self._dialect):
            if any(re.search("[\r\n]", cell) and (width == 1 or "\t" in cell) for cell in cells):
                raise RlxError(
                    f"the quote on line {number} of {self._name} may be text, or may begin a cell "
                    "of several lines; save the file as CSV or JSON Lines, which leave no doubt"
                )
        return True

    def _height(self, dialect: Dialect) -> int:
        """The number of rows, or 0 unless each has as many cells as the header."""
        with suppress(MalformedCsvError):
            widths = Counter(len(line.cells) for line in self._table(dialect))
            if len(widths) == 1:
                return widths.total()
        return 0

    def _table(self, dialect: Dialect) -> Iterator[Line]:
        return (line for line in self._read(dialect) if line.number >= self._header.number)

    def _read(self, dialect: Dialect) -> Iterator[Line]:
        """All but blank lines. A line with a delimiter or with quotes is not blank."""
        last = ""
        reader = csv.reader(
            (last := line for line in self._text_lines()),
            delimiter=dialect.delimiter,
            skipinitialspace=dialect.is_spaced,
            quoting=csv.QUOTE_MINIMAL if dialect.has_quotes else csv.QUOTE_NONE,
            strict=True,
        )
        number, follows_a_gap = 1, False
        try:
            for cells in reader:
                if not (is_blank := len(cells) < 2 and not last.strip()):
                    yield Line(number, cells, follows_a_gap)
                number, follows_a_gap = reader.line_num + 1, is_blank
        except csv.Error as error:
            cause = str(error).replace(f"'{NO_DELIMITER}'", "the line's end")
            raise MalformedCsvError(
                f"the row on line {number} of {self._name} is not valid CSV ({cause}); "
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
                        raise RlxError(Message("{} is not UTF-8 text; {}", where, OTHER_ENCODING))
                    yield line
        finally:
            with suppress(ValueError):  # it is closed already
                text.detach()


def _possible_headers(dialect: Dialect, lines: list[Line]) -> Iterator[Line]:
    """The first row, and any that plainly begins a table below a title."""
    yield from lines[:1]
    if not lines or not lines[0].cells[0].strip():  # as pandas heads its index
        return
    for at, line in enumerate(lines[1:], 1):
        if len(line.cells) == len(lines[0].cells) == 1 and line.follows_a_gap:
            yield line
        is_widest = _filled(line.cells) > max(_filled(above.cells) for above in lines[:at])
        fits = [len(below.cells) == len(line.cells) for below in lines[at + 1 :]]
        if (
            is_widest
            and (line.follows_a_gap or not _is_prose(dialect, line))
            and 2 * sum(fits) > len(fits)
        ):
            yield line


def _is_prose(dialect: Dialect, line: Line) -> bool:
    """A comma in a sentence has a space after it, and one in a header seldom has."""
    return dialect.is_spaced or any(cell.startswith(" ") for cell in line.cells)


def _may_be_quoted(lines: Iterable[Line]) -> bool:
    """Whether there is a doubled quote, or a line that begins with a tab, as in quoted code."""
    return any(not cells[0] or '""' in "\t".join(cells) for _, cells, *_ in lines)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_spaced(start: bytes, delimiter: str) -> bool:
    """A quoted cell may lack the space, which some programs would take for a part of it."""
    after = [part[:1] for part in start.split(delimiter.encode())[1:]]
    return after[:1] == [b" "] and all(one in b' "\r\n' for one in after)


def _width(cells: list[str]) -> int:
    return next((len(cells) - at for at, cell in enumerate(reversed(cells)) if cell.strip()), 0)
