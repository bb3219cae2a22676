"""The format of a batch's output, by its name or else like its input."""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any, BinaryIO, NamedTuple

from rlx_run.errors import Message, UsageError, log
from rlx_run.files import STDIN, to_json
from rlx_run.jobs.rows.answer_columns import AnswerColumns
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.output_formats import Brief, Csv, JsonLines, OutputFormat
from rlx_run.jobs.rows.reading import (
    CSV_SUFFIXES,
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    WORKBOOK_SUFFIXES,
)
from rlx_run.jobs.rows.row import Row
from rlx_run.jobs.tables.csv_file import CsvFile, Dialect
from rlx_run.jobs.tables.opening import PACKERS, suffix_of
from rlx_run.jobs.tables.parquet import arrow, write_parquet
from rlx_run.options.generation import GenerationOptions

TABLE_SUFFIXES = (*CSV_SUFFIXES, ".xlsx", *PARQUET_SUFFIXES)
Rows = Callable[[], Iterator[list[Any]]]
Writer = Callable[[BinaryIO, list[str], Rows], None]


class Destination(NamedTuple):
    """A file that cannot be added to is written at the end, from the records in `form`."""

    form: OutputFormat
    write: Callable[[Path, BinaryIO], None] | None = None
    check: Callable[[Row], None] = lambda row: None  # refuses a row that it could not hold


def destination(name: str, given: Input, options: GenerationOptions) -> Destination:
    plain, packing = _plain(name, given, options), PurePath(name.lower()).suffix
    if packing == ".zip":
        raise UsageError(Message("batch writes no .zip file; for a packed {output}, use .gz"))
    if packing not in PACKERS:
        return plain
    if suffix_of(name) in (".xlsx", *PARQUET_SUFFIXES):
        raise UsageError(Message("such an {output} is packed already; leave out {}", packing))

    def write_packed(kept: Path, file: BinaryIO) -> None:
        with PACKERS[packing](file, "wb") as packed:
            (plain.write or _copy)(kept, packed)

    return plain._replace(write=write_packed)


def _plain(name: str, given: Input, options: GenerationOptions) -> Destination:
    suffix = suffix_of(name)
    if suffix in WORKBOOK_SUFFIXES and suffix != ".xlsx":
        raise UsageError(Message("batch writes no {} file; name an .xlsx {output}", suffix))
    if given.template is None:
        remedy = Message("for a table, add {template} '{{prompt}}'")
        if suffix in (".xlsx", *PARQUET_SUFFIXES):
            raise UsageError(Message("the answers to requests are JSON Lines; {}", remedy))
        if suffix in CSV_SUFFIXES:
            log.warning(Message("{} will hold JSON Lines; {}", name, remedy))
        return Destination(JsonLines())
    is_list, is_table = suffix == ".json" and given.is_list, suffix in TABLE_SUFFIXES
    if not (is_list or is_table) and (suffix in JSON_SUFFIXES or not given.table):
        return Destination(JsonLines())

    added = AnswerColumns(given.columns, options)
    if is_list:
        return Destination(Brief(), partial(_write_table, given, added, _write_list))
    if suffix in PARQUET_SUFFIXES:
        arrow()  # so that its absence shows before any row is run
        write = partial(write_parquet, source=given.table, usual=added.types)
        return Destination(Brief(), partial(_write_table, given, added, write))
    if suffix == ".xlsx":
        from rlx_run.jobs.tables.workbook_writer import check_fits, write_workbook

        return Destination(
            Brief(),
            partial(_write_table, given, added, write_workbook),
            lambda row: check_fits(row.place, row.cells, row.where),
        )
    return Destination(Csv(given, _dialect(given, name), added))


def _dialect(given: Input, name: str) -> Dialect:
    """Excel needs a BOM to read UTF-8, and is likely to open what came from a workbook."""
    suffix, table = suffix_of(name), given.table
    has_bom = name != STDIN and table is not None and table.is_workbook
    dialect = table.dialect if isinstance(table, CsvFile) else Dialect(has_bom=has_bom)
    if suffix == ".tsv":
        return replace(dialect, delimiter="\t")
    is_comma = suffix == ".csv" and dialect.delimiter != ";"
    return replace(dialect, delimiter=",") if is_comma else dialect


def _write_table(
    given: Input, added: AnswerColumns, write: Writer, kept: Path, file: BinaryIO
) -> None:
    def rows() -> Iterator[list[Any]]:
        with kept.open("rb") as lines:
            for line, row in zip(lines, given.rows(), strict=False):  # --limit may end it early
                yield [*row.values, *added.values(json.loads(line))]

    write(file, [*given.columns, *added.names], rows)


def _write_list(file: BinaryIO, names: list[str], rows: Rows) -> None:
    file.write(b"[")
    for place, row in enumerate(rows()):
        item = to_json(dict(zip(names, row, strict=True)))
        file.write(f"{',' if place else ''}\n{item}".encode())
    file.write(b"\n]\n")


def _copy(kept: Path, file: BinaryIO) -> None:
    with kept.open("rb") as records:
        shutil.copyfileobj(records, file)
