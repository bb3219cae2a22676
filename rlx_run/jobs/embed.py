"""Embeds or ranks every row of a file.

The results go to a file of records beside the output, which a later run can continue as it does a
batch job's. Only when they are whole does the output appear.
"""

import base64
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlx_run.errors import RlxError, UsageError, log
from rlx_run.files import PARTIAL, accessing, check_not_an_input, replacing, to_json
from rlx_run.jobs.rows import output
from rlx_run.jobs.rows.driver import Target, Work, run_rows
from rlx_run.jobs.rows.inputs import noting_gaps, reading
from rlx_run.jobs.rows.output_formats import JsonLines
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.row_template import Column
from rlx_run.options.commands import TextFileOptions
from rlx_run.options.generation import EmbeddingOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource


def unfinished_file(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


def read_texts(stream: BinaryIO, name: str, column: str | None) -> tuple[list[str], list[str]]:
    """All at once, with what to call each in an error."""
    with reading(stream, name, Column(column)) as given:
        rows = list(_readable_rows(given.rows(), name))
    return [row.given["prompt"] for row in rows], [f"line {row.line}" for row in rows]


def embed_file(
    model: ModelOptions,
    task: EmbeddingOptions,
    options: TextFileOptions,
    name: str,
    stream: BinaryIO,
    target: Target,
    progress: Progress,
) -> output.Tally:
    """`target` is a .npy or JSON Lines file, or else takes each line as it comes."""
    with reading(stream, name, Column(options.column)) as given:
        source = ModelSource(model, progress)
        width, parts = source.width_for(task), {"set of options": _digest(task, model)}
        checked = partial(_checked, source, task, name)
        work = Work(partial(records, task), _Readable(task), parts, checked)
        if not isinstance(target, Path):
            return run_rows(work, given, source, model, options, target, progress)
        check_not_an_input(target, "output")
        work = replace(work, form=JsonLines(), finish=partial(_finish, target, task, width))
        tally = run_rows(work, given, source, model, options, unfinished_file(target), progress)
    output.remove(unfinished_file(target))
    return tally


def records(
    task: EmbeddingOptions, runner: LlamaBaseRunner, rows: Iterable[Row]
) -> Iterator[Record]:
    frame = runner.embedder.framer.for_options(task)
    pairs, answered = itertools.tee(
        (row, frame(row.given["prompt"], f"line {row.line}")) for row in rows
    )
    steps = runner.embedder.steps((framed for _, framed in pairs), task)
    for values, (row, framed) in zip(itertools.chain.from_iterable(steps), answered, strict=True):
        record = {"id": row.id, "line": row.line}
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
            frame(text, f"line {row.line}")
        yield row


def _readable_rows(rows: Iterator[Row], name: str) -> Iterator[Row]:
    """An array has no place for an error, so a row that cannot be read stops the job."""
    blanks, row = output.Lines(), None
    for row in noting_gaps(rows):
        if row.error:
            raise RlxError(f"line {row.line}: {row.error}")
        if row.is_blank:
            blanks.add(row.line)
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
        values = np.frombuffer(base64.b64decode(record.pop("values")), "<f4").tolist()
        result = {"relevance_score": values[0]} if self._is_score else {"embedding": values}
        return to_json(record | result) + "\n"


def _finish(target: Path, task: EmbeddingOptions, width: int, tally: output.Tally) -> None:
    kept, is_npy = unfinished_file(target), target.suffix.lower() == ".npy"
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
