"""What every kind of table offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlx_run.errors import RlxError
from rlx_run.text.cells import cell_text
from rlx_run.text.row_template import folded

HEADER_WITHIN_ROWS = 50
MAX_COLUMNS = 16_384  # as in Excel
FORMAT_PART = r'0|"[^"]*"|\\.|[-()/ ]'  # a digit, or text


class Line(NamedTuple):
    number: int  # in the file, where the row starts
    cells: list[Any]
    follows_a_gap: bool = False  # a blank line is above it
    error: RlxError | None = None  # if it could not be read


@dataclass(frozen=True, slots=True)
class Styled:
    """A workbook's number or date, with the format in which it is shown."""

    value: Any
    number_format: str

    def __str__(self) -> str:
        """A code such as 01234-5678 is stored as a number, and its format has the rest of it."""
        digits, layout = cell_text(self.value), self.number_format.partition(";")[0]
        parts = re.findall(FORMAT_PART, layout)
        if not digits.isdigit() or "".join(parts) != layout or parts.count("0") < 2:
            return digits
        if (spare := len(digits) - parts.count("0")) > 0:
            parts[parts.index("0") : parts.index("0")] = ["0"] * spare
        filled = iter(digits.zfill(parts.count("0")))
        return "".join(next(filled) if x == "0" else x.strip('"').removeprefix("\\") for x in parts)


class Table(ABC):
    columns: list[str]
    is_workbook = False
    left_out = 0  # columns at the end that a template may use, and that no output repeats

    @abstractmethod
    def lines(self) -> Iterator[Line]:
        """Each row, with a cell for every column."""

    def check(self) -> None:  # noqa: B027 - most formats cannot have a ragged row
        """Refuses a file whose rows are in doubt."""

    def place_of(self, line: Line) -> str:
        """As a message names it."""
        return f"row {line.number}"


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


def other_workbook(name: str) -> RlxError:
    return RlxError(
        f"{name} has a password, or is no .xlsx workbook; save it as a plain .xlsx file"
    )
