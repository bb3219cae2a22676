"""Writes an Excel workbook, in which text stays text."""

import datetime
import math
import re
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any, BinaryIO

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Font
from openpyxl.utils import get_column_letter

from rlx_run.errors import Message, RlxError, log
from rlx_run.jobs.tables.table import Styled
from rlx_run.jobs.tables.workbook import MAX_ROWS
from rlx_run.text.cells import cell_text

MAX_CELL_LENGTH, EXACT_INTEGERS = 32_767, 10**15  # Excel's own limits
# XML cannot hold these characters, so a workbook spells them as _x000D_. A real _x is escaped too.
UNWRITABLE = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
NARROWEST, WIDEST, MEASURED_ROWS = 10, 60, 100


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
