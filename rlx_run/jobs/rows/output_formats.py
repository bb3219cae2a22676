"""How records are written, and read back to resume: as JSON Lines, or as the rows of a CSV file."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Protocol

from rlx_run.errors import Message, UsageError, log
from rlx_run.files import to_json
from rlx_run.jobs.rows.csv_input import Dialect
from rlx_run.jobs.rows.cuts import AT_THE_LIMIT, UNUSABLE
from rlx_run.jobs.rows.inputs import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    WORKBOOK_SUFFIXES,
    Input,
    cell_text,
    unique_names,
)
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.grammar.schema import as_data
from rlx_run.text.grammar.schema_branches import top_level_properties

NUMBER = re.compile(r"\s*[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")


class OutputFormat(Protocol):
    header: str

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


class Csv:
    def __init__(self, source: Input, dialect: Dialect, options: GenerationOptions) -> None:
        if flags := options.changed("tools", "logprob_tokens", "logprobs", "prompt_logprobs"):
            raise UsageError(
                Message("a CSV file has no column for {}; write a .jsonl {output}", flags[0])
            )
        self._dialect, self.has_probability = dialect, bool(options.choice)
        self._is_from_csv, columns = source.dialect is not None, source.columns
        self._properties = top_level_properties(as_data(options.schema)) if options.schema else []
        details = ["probability"] if self.has_probability else self._properties
        wanted = ["answer", "error", *details]
        answer, error, *details = added = unique_names([*columns, *wanted])[len(columns) :]
        for name, free in zip(wanted, added, strict=True):
            if free != name:
                log.warning("there is a column %s already, so the new one is %s", name, free)
        names = [*self.carried(columns), answer, *map(_as_text, details), error]
        self.header = "\ufeff" * dialect.has_bom + self.line(names)

    def carried(self, cells: Sequence[str]) -> list[str]:
        """The input's own cells. Those of a CSV file are already as their author wants them."""
        return list(cells if self._is_from_csv else map(_as_text, cells))

    def text(self, row: Row, record: Record) -> str:
        answer = record.get("text", "")
        is_cut = record.get("finish_reason") == "length"
        error = record.get("error") or (AT_THE_LIMIT if is_cut else "")
        values: list[Any] = [answer]
        if self.has_probability:
            shares = record.get("choice_probabilities") or {}
            stripped = {label.strip(): share for label, share in shares.items()}
            values.append(shares.get(answer, stripped.get(answer.strip())))
        if self._properties:
            parsed = None if error else json.loads(answer)
            values += map((parsed if isinstance(parsed, dict) else {}).get, self._properties)
        added = [_as_text(cell_text(value)) for value in (*values, error)]
        return self.line(self.carried(row.cells) + added)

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
        if not content.startswith(start) or not (cells := self.cells_of(content)):
            return None
        if (error := cells[-1]) == AT_THE_LIMIT:
            return {"finish_reason": "length"}
        return {"error": error, "cut_short": error in UNUSABLE}

    def cells_of(self, content: str) -> list[str]:
        try:
            return next(csv.reader([content], delimiter=self._dialect.delimiter))
        except csv.Error:
            return []

    def line(self, cells: Iterable[str]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._dialect.delimiter).writerow(cells)
        text = line.getvalue().removesuffix("\r\n") + self._dialect.newline
        return text.encode(errors="backslashreplace").decode()  # JSON can hold half a character


def format_for(name: str, source: Input, options: GenerationOptions) -> OutputFormat:
    """By the output's suffix, or else like the input."""
    suffix = Path(name).suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        raise UsageError(
            Message("batch writes no {} file; a spreadsheet opens a .csv {output}", suffix)
        )
    if not source.columns:
        if suffix in TABLE_SUFFIXES:
            log.warning(
                Message("{} will hold JSON Lines; for CSV, add {template} '{{prompt}}'", name)
            )
        return JsonLines()
    if suffix in JSON_SUFFIXES or not (source.dialect or suffix in TABLE_SUFFIXES):
        return JsonLines()
    dialect = source.dialect or Dialect()
    if suffix == ".tsv":
        dialect = replace(dialect, delimiter="\t")
    elif suffix == ".csv" and dialect.delimiter != ";":
        dialect = replace(dialect, delimiter=",")
    return Csv(source, dialect, options)


def _as_text(cell: str) -> str:
    """A spreadsheet would run it as a formula, but for the apostrophe."""
    is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
