"""Reads a sheet of an Excel workbook, and writes one."""

import datetime
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from decimal import Decimal
from itertools import chain, islice, pairwise
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.jobs.tables.table import HEADER_WITHIN_ROWS, Line, Styled, Table, other_workbook
from rlx_run.text.cells import cell_text
from rlx_run.text.row_template import folded

MAX_UNPACKED_BYTES = 1 << 30
MAX_CELLS = 50_000_000  # with the empty ones before a row's last
MAX_ROWS, MAX_CELL_LENGTH, EXACT_INTEGERS = 1_048_576, 32_767, 10**15  # Excel's own limits
# XML cannot hold these characters, so a workbook spells them as _x000D_. A real _x is escaped too.
ESCAPED = re.compile(r"_x([0-9A-Fa-f]{4})_")
UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
NARROWEST, WIDEST, MEASURED_ROWS = 10, 60, 100


class Sheet(Table):
    """It is held in memory, since parsing it takes longer than anything else that is done to it."""

    is_workbook = True

    def __init__(self, stream: BinaryIO, file: DataFile, wanted: Sequence[str]) -> None:
        self._name, self._wanted = file.name, {*map(folded, wanted)}
        self._uncomputed: list[str] = []
        with _opened(stream, file.name) as book:
            sheet = self._choose(book.worksheets, file.sheet)
            self._uncomputed.clear()
            lines = list(self._read(sheet))
        if not lines:
            raise RlxError(f"{file.name} is empty; it needs a row of column names")
        header = self._header(lines[:HEADER_WITHIN_ROWS])
        for title in lines[: lines.index(header)]:
            where, words = f"row {title.number} of {file.name}", " ".join(_texts(title)).strip()
            log.warning("%s is taken for a title, and left out: %.60s", where, words)
        if self._uncomputed:
            log.warning(
                "cell %s of %s has a formula with no saved result, so it is read as text; to "
                "compute it, open the workbook and save it",
                self._uncomputed[0],
                file.name,
            )
        self._first, self._lines = header.number + 1, lines[lines.index(header) + 1 :]
        table = [header, *self._lines]
        # A table need not begin in column A.
        self._left = min(next(i for i, c in enumerate(one.cells) if c is not None) for one in table)
        self._right = max(len(line.cells) for line in table)
        self.columns = [cell_text(cell) for cell in self._padded(header.cells)]

    def lines(self) -> Iterator[Line]:
        """An empty row is only spacing, as a blank line is in a CSV file."""
        last = self._first - 1
        for line in self._lines:
            yield Line(line.number, self._padded(line.cells), line.number > last + 1)
            last = line.number

    def _padded(self, cells: list[Any]) -> list[Any]:
        return (cells + [None] * (self._right - len(cells)))[self._left :]

    def _choose(self, sheets: list[Any], name: str | None) -> Any:
        listed = ", ".join(sheet.title for sheet in sheets)
        if name is not None:
            if not (named := [sheet for sheet in sheets if folded(sheet.title) == folded(name)]):
                raise UsageError(f"{self._name} has no sheet {name!r:.80}; its sheets are {listed}")
            return named[0]
        shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
        starts = [(sheet, list(islice(self._read(sheet), HEADER_WITHIN_ROWS))) for sheet in shown]
        filled = [(sheet, lines) for sheet, lines in starts if lines] or starts
        fitting = [sheet for sheet, lines in filled if lines and self._fits(self._header(lines))]
        if len(fitting) > 1:
            names = ", ".join(sheet.title for sheet in fitting)
            problem = "several sheets of {} have those columns; give {sheet} one of {}"
            raise UsageError(Message(problem, self._name, names))
        return fitting[0] if fitting else filled[0][0]

    def _fits(self, line: Line) -> bool:
        return self._wanted <= {*map(folded, _texts(line))}

    def _header(self, lines: list[Line]) -> Line:
        """It is wider than any title. If no row has the wanted names, it is the widest."""
        first, widths = lines[0], [sum(cell is not None for cell in line.cells) for line in lines]
        if self._fits(first) and (
            widths[0] > 1 or first.cells[0] is None
        ):  # pandas' index is unnamed
            return first
        wider = [line for at, line in enumerate(lines) if widths[at] > max(widths[:at], default=1)]
        after_gap = [b for a, b in pairwise(lines) if b.number > a.number + 1 and max(widths) == 1]
        fitting = filter(self._fits, chain(wider, [first], after_gap))
        return next(fitting, None) or lines[widths.index(max(widths))]

    def _read(self, sheet: Any) -> Iterator[Line]:
        """The rows that are not empty, each up to its last value."""
        sheet.reset_dimensions()  # which many programs state wrongly
        count = 0
        for number, cells in enumerate(sheet.iter_rows(), 1):
            if number > MAX_ROWS or (count := count + len(cells)) > MAX_CELLS:
                limits = f"{MAX_ROWS:,} rows and {MAX_CELLS:,} cells"
                raise RlxError(f"a sheet of {self._name} is past the limits of {limits}")
            values = [None if cell.value in (None, "") else self._value(cell) for cell in cells]
            while values and values[-1] is None:
                values.pop()
            if values:
                yield Line(number, values)

    def _value(self, cell: Any) -> Any:
        value = getattr(cell.value, "text", cell.value)  # as an array's formula has
        if cell.data_type == "f" and not self._uncomputed:
            self._uncomputed.append(cell.coordinate)
        if isinstance(value, str):
            return ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
        return value if cell.number_format == "General" else Styled(value, cell.number_format)


@contextmanager
def _opened(stream: BinaryIO, name: str) -> Iterator[Any]:
    try:
        archive = zipfile.ZipFile(stream)  # which never unpacks more than a part's stated size
        if (size := sum(part.file_size for part in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise RlxError(
                f"{name} would unpack to {size >> 20:,} MiB, and the limit for a workbook is "
                f"{MAX_UNPACKED_BYTES >> 20:,}; save the sheet as CSV"
            )
        if "xl/workbook.xml" not in archive.namelist():
            raise other_workbook(name)
        # A library that writes a formula cannot compute it, and says so. pandas has it write one
        # for any text that begins with =, so that text is the cell's value.
        is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
        with warnings.catch_warnings(action="ignore"):  # of styles and features that it skips
            book = openpyxl.load_workbook(stream, True, data_only=not is_stale, keep_links=False)
            with closing(book):
                yield book
    except (RlxError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise RlxError(f"{name} is a damaged workbook: {error}") from None


def _texts(line: Line) -> list[str]:
    return [cell_text(cell) for cell in line.cells]


def check_fits(place: int, cells: Sequence[str], where: str) -> None:
    """Refuses a row that a workbook could not hold. `place` counts from 0."""
    if place + 2 > MAX_ROWS:
        problem = f"a workbook holds only {MAX_ROWS - 1:,} rows"
    elif max(map(len, cells), default=0) > MAX_CELL_LENGTH:
        problem = (
            f"{where} has a cell of over {MAX_CELL_LENGTH:,} characters, which no workbook holds"
        )
    else:
        return
    raise RlxError(Message("{}; write a .csv or .parquet {output}", problem))


def write_workbook(
    file: BinaryIO, names: Sequence[str], rows: Callable[[], Iterator[list[Any]]]
) -> None:
    book = openpyxl.Workbook(write_only=True)
    book.calculation.fullCalcOnLoad = None  # it has no formula
    sheet, unwritten = book.create_sheet("Answers"), rows()
    first = list(islice(unwritten, MEASURED_ROWS))
    for at, column in enumerate(zip(names, *first, strict=True), 1):
        longest = max(len(cell_text(value)) for value in column)
        width = min(max(longest + 2, NARROWEST), WIDEST)
        sheet.column_dimensions[get_column_letter(at)].width = width
    sheet.freeze_panes = "A2"
    header = [_cell(sheet, name) for name in names]
    for cell in header:
        cell.font = Font(bold=True)
    sheet.append(header)
    for row in chain(first, unwritten):
        sheet.append([_cell(sheet, value) for value in row])
    book.save(file)


def _cell(sheet: Any, value: Any) -> Any:
    cell: Any = WriteOnlyCell(sheet)
    if isinstance(value, Styled):
        cell.value, cell.number_format = value.value, value.number_format
    elif _is_native(value):
        cell.value = value
    elif text := cell_text(value):
        if len(text) > MAX_CELL_LENGTH:
            log.warning("an answer was cut to the %s characters that a cell holds", MAX_CELL_LENGTH)
        # Setting `value` would cut the escapes short, and take = for a formula.
        cell._value = UNWRITABLE.sub(lambda m: f"_x{ord(m[0]):04X}_", text[:MAX_CELL_LENGTH])
        cell.data_type = "s"
    return cell


def _is_native(value: Any) -> bool:
    """Whether Excel can hold it as it is."""
    match value:
        case int():
            return abs(value) < EXACT_INTEGERS
        case float():
            return math.isfinite(value)
        case Decimal():
            return len(value.as_tuple().digits) <= 15
        case datetime.date() if value.year < 1900:
            return False
    is_time = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return is_time and getattr(value, "tzinfo", None) is None
