"""How records are written, and read back to resume: as JSON Lines, or as the rows of a CSV file."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO, Protocol

from rlx_run.files import to_json
from rlx_run.jobs.rows.answer_columns import AnswerColumns
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.tables.csv_file import CsvFile, Dialect
from rlx_run.text.cells import json_text

NUMBER = re.compile(r"\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")


class OutputFormat(Protocol):
    @property
    def header(self) -> str: ...

    def text(self, row: Row, record: Record) -> str: ...

    def written(self, file: BinaryIO) -> Iterator[tuple[bytes, Any]]:
        """Each record's bytes and its content, which is None if it is torn."""

    def record_of(self, content: Any, row: Row) -> Record | None:
        """Enough of it for the tally, or None if it belongs to another row."""


class JsonLines:
    header = ""

    def text(self, row: Row, record: Record) -> str:
        return to_json(record) + "\n"

    def written(self, file: BinaryIO) -> Iterator[tuple[bytes, Record | None]]:
        for line in file:
            try:
                record = json.loads(line) if line.endswith(b"\n") else None
            except (ValueError, RecursionError):
                record = None
            yield line, record if isinstance(record, dict) else None

    def record_of(self, content: Record, row: Row) -> Record | None:
        return content if row.id == content.get("custom_id", content.get("id")) else None


class Brief(JsonLines):
    """Only what a table will show, for one that is written when its job ends."""

    KEPT = (
        "id", "text", "error", "finish_reason", "cut_short", "truncated_tokens",
        "choice_probabilities", "choice_mass",
    )  # fmt: skip

    def text(self, row: Row, record: Record) -> str:
        return super().text(row, {key: record[key] for key in self.KEPT if key in record})


class Csv:
    def __init__(self, source: Input, dialect: Dialect, added: AnswerColumns) -> None:
        self._dialect, self.added, self._columns = dialect, added, source.columns
        self._is_from_csv = isinstance(source.table, CsvFile)

    @property
    def header(self) -> str:
        names = [*self.carried(self._columns), *map(_as_text, self.added.names)]
        return "\ufeff" * self._dialect.has_bom + self.line(names)

    def carried(self, cells: Sequence[str]) -> list[str]:
        """The input's own cells. Those of a CSV file are already as their author wants them."""
        return list(cells if self._is_from_csv else map(_as_text, cells))

    def text(self, row: Row, record: Record) -> str:
        added = [_as_text(json_text(value)) for value in self.added.values(record)]
        return self.line(self.carried(row.cells) + added)

    def follow(self, file: BinaryIO) -> None:
        """A file that was begun without a column for each label goes on without them."""
        header = self.cells_of(next(self.written(file), (b"", None))[1] or "")
        if len(header) == len(self._columns) + len(self.added.names) - len(self.added.labels):
            self.added.drop_labels()

    def written(self, file: BinaryIO) -> Iterator[tuple[bytes, str | None]]:
        lines, quotes = [], 0
        for line in file:
            lines.append(line)
            if (quotes := quotes + line.count(b'"')) % 2 == 0 and line.endswith(b"\n"):
                whole, lines = b"".join(lines), []
                yield whole, whole.decode(errors="replace")
        if lines:
            yield b"".join(lines), None

    def record_of(self, content: str, row: Row) -> Record | None:
        start = self.line([*self.carried(row.cells), ""]).removesuffix(self._dialect.newline)
        with suppress(ValueError):
            if content.startswith(start):
                return self.added.record(
                    [*map(unguarded, self.cells_of(content)[len(row.cells) :])]
                )
        return None

    def cells_of(self, content: str) -> list[str]:
        try:
            return next(
                csv.reader([content.lstrip("\ufeff")], delimiter=self._dialect.delimiter), []
            )
        except csv.Error:
            return []

    def line(self, cells: Iterable[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._dialect.delimiter).writerow(cells)
        text = line.getvalue().removesuffix("\r\n") + self._dialect.newline
        return text.encode(errors="backslashreplace").decode()  # JSON can hold half a character


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula, but for the apostrophe."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def unguarded(cell: str) -> str:
    """Without an apostrophe that was put there for a spreadsheet."""
    return cell[1:] if _as_text(cell[1:]) == cell else cell
