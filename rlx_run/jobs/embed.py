"""Embeds or ranks every row of a file.

The results go to a file of records beside the output, which a later run can continue as it does a
batch job's. Only when they are whole does the output appear.
"""

import base64
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from rlx_run.errors import RlxError, UsageError, log
from rlx_run.files import accessing, check_not_an_input, replacing, to_json
from rlx_run.jobs.rows import output
from rlx_run.jobs.rows.driver import Target, run_rows
from rlx_run.jobs.rows.inputs import Input, noting_gaps
from rlx_run.jobs.rows.output_formats import JsonLines
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import SomeRows, Tally
from rlx_run.jobs.rows.work import Work
from rlx_run.jobs.tables.folder import Folder, is_pdf
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.options.commands import TextFileOptions
from rlx_run.options.generation import EmbeddingOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource
from rlx_run.text.framing import Framer
from rlx_run.text.row_template import Column


class Passages(Input):
    """A row for each part of a text that fits the model."""

    def __init__(self, given: Input, framer: Framer, task: EmbeddingOptions) -> None:
        self._given, self._framer, self._task, self.table = given, framer, task, given.table

    def rows(self) -> Iterator[Row]:
        places = itertools.count()
        for row in self._given.rows():
            if row.error and isinstance(self.table, Folder):
                log.warning("%s is left out: %s", row.where, row.error)
                continue
            if row.error:
                raise row.error.within(row.where)
            text = row.given["prompt"]
            for start, end in self._framer.passages(text, self._task):
                found = {"source": row.id, "start": start, "end": end}
                if isinstance(self.table, Folder) and is_pdf(row.id):  # which has no such offsets
                    found["text"] = text[start:end]
                given = {"id": row.id, "prompt": text[start:end], "passage": found}
                yield Row(next(places), row.line, given, called=row.called)


def reading_texts(
    name: str, options: TextFileOptions, chunk: bool
) -> AbstractContextManager[Input]:
    return reading(DataFile(name, options.encoding, options.sheet), Column(options.column, chunk))


def all_rows(given: Input, name: str, limit: int | None) -> list[Row]:
    return list(_readable_rows(itertools.islice(given.rows(), limit), name))


def embed_file(
    model: ModelOptions,
    task: EmbeddingOptions,
    options: TextFileOptions,
    name: str,
    chunk: bool,
    target: Target,
    progress: Progress,
) -> Tally:
    """`target` is a .npy or JSON Lines file, or else takes each line as it comes."""
    with reading_texts(name, options, chunk) as given:
        has_sources = chunk or isinstance(given.table, Folder)
        if isinstance(target, Path):
            kept = output.unfinished_file(target)
            output.check_free(target, kept, options.resume, options.overwrite)
            if _is_npy(target):
                check_not_an_input(sources := sources_file(target), "output")
                if has_sources and not target.exists():
                    output.check_free(sources, kept, options.resume, options.overwrite)
        source = ModelSource(model, progress)
        width, parts = source.width_for(task), {"set of options": _digest(task, model)}
        rows = Passages(given, source.framer, task) if chunk else given
        checked = partial(_checked, source, task, name)
        work = Work(lambda run: partial(records, task), _Readable(task), parts, checked)
        if isinstance(target, Path):
            finish = partial(_finish, target, task, width, has_sources)
            work = replace(work, form=JsonLines(), finish=finish)
        return run_rows(work, rows, source, model, options, target, progress)


def sources_file(target: Path) -> Path:
    """Says what each row of an array stands for."""
    return target.with_suffix(".sources.jsonl")


def _is_npy(target: Path) -> bool:
    return target.suffix.lower() == ".npy"


def records(
    task: EmbeddingOptions, runner: LlamaBaseRunner, rows: Iterable[Row]
) -> Iterator[Record]:
    frame = runner.embedder.framer.for_options(task)
    pairs, answered = itertools.tee((row, frame(row.given["prompt"], row.where)) for row in rows)
    steps = runner.embedder.steps((framed for _, framed in pairs), task)
    for values, (row, framed) in zip(itertools.chain.from_iterable(steps), answered, strict=True):
        record = {"id": row.id, "line": row.line} | row.given.get("passage", {})
        record |= {"truncated_tokens": framed.truncated} if framed.truncated else {}
        yield record | {"values": base64.b64encode(values.astype("<f4").tobytes()).decode()}


def _checked(
    source: ModelSource, task: EmbeddingOptions, name: str, rows: Iterator[Row]
) -> Iterator[Row]:
    """A row that would fail does so before any is run."""
    frame = source.framer.for_options(task)
    for row in _readable_rows(rows, name):
        text = row.given["prompt"]
        may_be_too_long = (
            task.USE == "rerank" or len(text.encode(errors="replace")) > source.framer.limit // 2
        )
        if row.is_blank or (may_be_too_long and not task.truncate):
            frame(text, row.where)
        yield row


def _readable_rows(rows: Iterator[Row], name: str) -> Iterator[Row]:
    """An array has no place for an error, so a row that cannot be read stops the job."""
    blanks, row = SomeRows(), None
    for row in noting_gaps(rows):
        if row.error:
            raise RlxError(f"{row.where}: {row.error}")
        if row.is_blank:
            blanks.add(row)
        yield row
    if row is None:  # as after a command that failed in a pipe
        raise UsageError(f"there is no text in {'stdin' if name == '-' else name}")
    if blanks.count:
        log.warning("the text is empty on %s", blanks)


def _digest(task: EmbeddingOptions, model: ModelOptions) -> str:
    given = [
        item for item in (vars(task) | {"max_seq": model.max_seq}).items() if item[1] is not None
    ]
    return hashlib.sha256(ascii(sorted(given)).encode()).hexdigest()


class _Readable(JsonLines):
    """With numbers in place of the base64 in which an unfinished job keeps its values."""

    def __init__(self, task: EmbeddingOptions) -> None:
        self._is_score = task.USE == "rerank"

    def text(self, row: Row | None, record: Record) -> str:
        record = dict(record)
        values = np.frombuffer(base64.b64decode(record.pop("values")), "<f4").tolist()
        result = {"relevance_score": values[0]} if self._is_score else {"embedding": values}
        return to_json(record | result) + "\n"


def _finish(
    target: Path, task: EmbeddingOptions, width: int, has_sources: bool, kept: Path, tally: Tally
) -> None:
    is_npy = _is_npy(target)
    if is_npy and not has_sources and target.exists():
        with accessing(sources_file(target), "remove"):
            sources_file(target).unlink(missing_ok=True)  # It was that of the array being replaced.
    if is_npy and has_sources:
        with (
            kept.open("rb") as lines,
            replacing(sources_file(target)) as draft,
            draft.open("wb") as file,
        ):
            for record in map(json.loads, lines):
                record.pop("values", None)
                file.write(f"{to_json(record)}\n".encode())
    with (
        accessing(kept),
        kept.open("rb") as lines,
        replacing(target) as draft,
        draft.open("wb") as file,
    ):
        if is_npy:
            stated = (tally.rows,) if task.USE == "rerank" else (tally.rows, width)
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": stated}
            )
        for number, record in enumerate(map(json.loads, lines), 1):
            try:
                data = base64.b64decode(record["values"], validate=True)
            except (KeyError, TypeError, ValueError):
                data = b""
            if len(data) != 4 * width:
                raise RlxError(f"line {number} of {kept} is damaged; cut the file there")
            file.write(data if is_npy else _Readable(task).text(None, record).encode())
