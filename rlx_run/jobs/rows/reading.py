"""Tells what kind of input a file is, by its name or else by how it starts."""

import codecs
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import BinaryIO

from rlx_run import pictures
from rlx_run.errors import Message, UsageError
from rlx_run.files import can_seek
from rlx_run.jobs.rows.inputs import Input, JsonTable, Requests, TableRows, TextLines
from rlx_run.jobs.rows.row import Row, listed_rows, read_rows
from rlx_run.jobs.tables.csv_file import CsvFile
from rlx_run.jobs.tables.folder import DOCUMENT_SUFFIXES, Folder
from rlx_run.jobs.tables.json_file import list_items, object_rows
from rlx_run.jobs.tables.opening import (
    OLD_OFFICE_START,
    PARQUET_START,
    ZIP_START,
    DataFile,
    opening,
    start_of,
    suffix_of,
)
from rlx_run.jobs.tables.parquet import ParquetFile
from rlx_run.jobs.tables.table import Table, other_workbook
from rlx_run.text.row_template import Column, Template

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".xlsb", ".ods", ".numbers")
PARQUET_SUFFIXES = (".parquet", ".pq")
OBJECT_START, LIST_START = re.compile(rb'\{\s*["}]'), re.compile(rb"\[\s*[{\]]")


@contextmanager
def reading(
    file: DataFile, template: Template | None, also: Sequence[str] = (), may_stream: bool = False
) -> Iterator[Input]:
    """`also` has the columns that are wanted beside the template's. Only requests may stream."""
    wanted = [*(template.names if template else ["prompt"]), *also]
    # Unless it is split into passages, a file to embed has a text on each line.
    by_lines = isinstance(template, Column) and not template.takes_documents
    single = (".pdf",) if by_lines else DOCUMENT_SUFFIXES + pictures.SUFFIXES
    if file.is_folder or file.name.lower().endswith(single):
        yield TableRows(Folder(file, wanted), file.name, template)
        return
    may_stream &= template is None and suffix_of(file.name) in ("", *JSON_SUFFIXES)
    with opening(file, may_stream) as stream:
        if not can_seek(stream):
            requests = Requests(lambda: read_rows(stream, file.name), also)
            requests.is_streamed = True
            yield requests
        elif table := _binary_table(stream, file, wanted):
            yield TableRows(table, file.name, template)
        else:
            yield _text_input(stream, file.name, template, wanted, also)


def _binary_table(stream: BinaryIO, file: DataFile, wanted: Sequence[str]) -> Table | None:
    start = start_of(stream, 8)
    if start.startswith(ZIP_START):
        from rlx_run.jobs.tables.workbook import Sheet

        return Sheet(stream, file, wanted)
    if start.startswith(OLD_OFFICE_START):
        raise other_workbook(file.name)
    if file.sheet is not None:
        raise UsageError(Message("{sheet} is for a workbook, and {} is none", file.name))
    is_parquet = (
        start.startswith(PARQUET_START + b"\x15") or suffix_of(file.name) in PARQUET_SUFFIXES
    )
    return ParquetFile(stream, file.name) if is_parquet else None


def _text_input(
    stream: BinaryIO, name: str, template: Template | None, wanted: list[str], also: Sequence[str]
) -> Input:
    suffix, start = suffix_of(name), start_of(stream).removeprefix(codecs.BOM_UTF8).lstrip()
    is_list = bool(start.startswith(b"[") if suffix == ".json" else LIST_START.match(start))
    is_json = suffix in JSON_SUFFIXES or is_list or OBJECT_START.match(start)
    is_csv = suffix in CSV_SUFFIXES + WORKBOOK_SUFFIXES
    has_columns = is_csv or suffix in JSON_SUFFIXES or (is_json and not suffix)
    if isinstance(template, Column) and template.is_default and not has_columns:
        return TextLines(stream, name)
    if not is_json and (template or (is_csv and start)):
        return TableRows(CsvFile(stream, name, wanted), name, template)

    at = stream.tell()
    may_be_one_object = template and suffix == ".json" and not is_list
    listed = object_rows(stream, name, wanted) if may_be_one_object else None

    def objects() -> Iterator[Row]:
        stream.seek(at)
        if listed is not None:
            return listed_rows(listed)
        return listed_rows(list_items(stream, name)) if is_list else read_rows(stream, name)

    given = JsonTable(objects, name, template) if template else Requests(objects, also)
    given.is_list = is_list or listed is not None
    return given
