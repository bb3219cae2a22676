"""Reads a sheet of an Excel workbook."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice, pairwise
from typing import Any, BinaryIO, NamedTuple

import openpyxl

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.jobs.tables.table import HEADER_WITHIN_ROWS, Line, Styled, Table, other_workbook
from rlx_run.text.cells import cell_text
from rlx_run.text.row_template import folded

MAX_UNPACKED_BYTES = 1 << 30
MAX_CELLS = 50_000_000  # with the empty ones before a row's last
MAX_ROWS = 1_048_576  # as in Excel
# A character that XML cannot hold is spelled as _x000D_, and so is an underscore before such text.
ESCAPED = re.compile(r"_x(00[01][0-9A-F]|005F|D[89A-F][0-9A-F]{2}|FFF[EF])_", re.I)


class Uncomputed(str):
    """A formula with no result. pandas writes one for any text that begins with =."""


class Failure(str):
    """What a formula gave in place of a result, such as #N/A."""


class Book(NamedTuple):
    values: Any
    formulas: Any  # the same workbook with formulas in place of their results, if it has any
    is_from_library: bool  # which cannot compute a formula, and says so


class Sheet(Table):
    """It is held in memory, since parsing it takes longer than anything else that is done to it."""

    is_workbook = True

    def __init__(self, stream: BinaryIO, file: DataFile, wanted: Sequence[str]) -> None:
        self._name, self._wanted = file.name, {*map(folded, wanted)}
        with _opened(stream, file.name) as self._book:
            lines = list(self._read(self._choose(self._book.values.worksheets, file.sheet)))
        if not lines:
            raise RlxError(f"{file.name} is empty; it needs a row of column names")
        at = lines.index(self._header(lines[:HEADER_WITHIN_ROWS]))
        for title in lines[:at]:
            where, words = f"row {title.number} of {file.name}", " ".join(_texts(title)).strip()
            log.warning("%s is taken for a title, and left out: %.60s", where, words)
        header, *self._lines = table = lines[at:]
        # A table need not begin in column A.
        self._left = min(next(i for i, c in enumerate(one.cells) if c is not None) for one in table)
        self._right = max(len(line.cells) for line in table)
        self.columns = [cell_text(cell) for cell in self._padded(header.cells)]
        self._used = [at for at, name in enumerate(self.columns) if folded(name) in self._wanted]
        if uncomputed := [x.number for x in self.lines() if self._first(x.cells, Uncomputed)]:
            log.warning(
                "row %s of %s has a formula with no saved result, so it is read as text (rows "
                "with one: %s); to compute it, open the workbook and save it",
                *(uncomputed[0], file.name, f"{len(uncomputed):,}"),
            )

    def lines(self) -> Iterator[Line]:
        """An empty row is only spacing, as a blank line is in a CSV file."""
        for line in self._lines:
            failure = self._first(cells := self._padded(line.cells), Failure)
            error = RlxError(f"a cell has the error {failure}") if failure else None
            yield line._replace(cells=cells, error=error)

    def _first(self, cells: list[Any], kind: type[str]) -> str:
        """Among the columns that are used."""
        return next((cells[at] for at in self._used if isinstance(cells[at], kind)), "")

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
            problem = (
                "several sheets of {} have those columns; give {sheet} one of {}, or name "
                "labelled rows as FILE#SHEET"
            )
            raise UsageError(Message(problem, self._name, names))
        return fitting[0] if fitting else filled[0][0]

    def _fits(self, line: Line) -> bool:
        return self._wanted <= {*map(folded, _texts(line))}

    def _header(self, lines: list[Line]) -> Line:
        """The widest row that has the wanted names and could begin a table, or else the widest."""
        first, is_one_column = lines[0], max(map(_filled, lines)) == 1
        if first.cells[0] is None and _filled(first) > 1 and self._fits(first):
            return first  # pandas leaves its index unnamed, so that its rows are wider
        starts = [first, *lines[1:2]] if is_one_column else [first]
        starts += (b for a, b in pairwise(lines) if b.follows_a_gap or _filled(b) > _filled(a))
        return max([*filter(self._fits, starts)] or lines, key=_filled)

    def _read(self, sheet: Any) -> Iterator[Line]:
        """The rows that are not empty, each up to its last value."""
        views = [sheet, self._book.formulas[sheet.title]] if self._book.formulas else [sheet]
        for view in views:
            view.reset_dimensions()  # which many programs state wrongly
        count = last = 0
        for number, rows in enumerate(zip(*(x.iter_rows() for x in views), strict=True), 1):
            if number > MAX_ROWS or (count := count + len(rows[0])) > MAX_CELLS:
                limits = f"{MAX_ROWS:,} rows and {MAX_CELLS:,} cells"
                raise RlxError(f"a sheet of {self._name} is past the limits of {limits}")
            values = list(map(self._value, rows[0], rows[-1]))
            while values and values[-1] is None:
                values.pop()
            if values:
                yield Line(number, values, number > last + 1)
                last = number

    def _value(self, cell: Any, as_formula: Any) -> Any:
        value, is_from_library = cell.value, self._book.is_from_library
        # XlsxWriter puts a 0 where it has no result.
        is_blank = cell.data_type == "n" and (value is None or (value == 0 and is_from_library))
        if as_formula.data_type == "f" and is_blank:
            return Uncomputed(getattr(as_formula.value, "text", as_formula.value))
        if value in (None, ""):
            return None
        if cell.data_type == "e" and not is_from_library:  # for which #N/A was only text
            return Failure(value)
        if isinstance(value, str):
            return ESCAPED.sub(lambda match: chr(int(match[1], 16)), value)
        return value if cell.number_format == "General" else Styled(value, cell.number_format)


@contextmanager
def _opened(stream: BinaryIO, name: str) -> Iterator[Book]:
    try:
        archive = zipfile.ZipFile(stream)  # which never unpacks more than a part's stated size
        if (size := sum(part.file_size for part in archive.infolist())) > MAX_UNPACKED_BYTES:
            raise RlxError(
                f"{name} would unpack to {size >> 20:,} MiB, and the limit for a workbook is "
                f"{MAX_UNPACKED_BYTES >> 20:,}; save the sheet as CSV"
            )
        if "xl/workbook.xml" not in archive.namelist():
            raise other_workbook(name)
        load = partial(openpyxl.load_workbook, stream, read_only=True, keep_links=False)
        with warnings.catch_warnings(action="ignore"):  # of styles and features that it skips
            yield Book(
                load(data_only=True),
                load() if _has_formulas(archive) else None,
                b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml"),
            )
    except (RlxError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise
        raise RlxError(f"{name} is a damaged workbook: {error}") from None


def _has_formulas(archive: zipfile.ZipFile) -> bool:
    """This is far quicker than parsing every sheet a second time."""
    for name in archive.namelist():
        with archive.open(name) as part:
            block = b""
            while name.startswith("xl/worksheets/") and (more := part.read(1 << 20)):
                if re.search(rb"[/:]f>", block := block[-2:] + more):
                    return True
    return False


def _filled(line: Line) -> int:
    return sum(cell is not None for cell in line.cells)


def _texts(line: Line) -> list[str]:
    return [cell_text(cell) for cell in line.cells]
