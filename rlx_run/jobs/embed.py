"""Embeds or ranks every row of a file.

The results go to a file of records beside the output, which a later run can continue as it does a
batch job's. Only when they are whole does the output appear.
"""

import base64
import hashlib
import itertools
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rlx_run.command_options import TextFileOptions
from rlx_run.errors import RlxError, UsageError, log
from rlx_run.files import PARTIAL, accessing, check_not_an_input, replacing, to_json
from rlx_run.jobs.batch import identity, output
from rlx_run.jobs.batch.inputs import Input, open_texts
from rlx_run.jobs.batch.on_ray import records_on_ray
from rlx_run.jobs.batch.output_formats import JsonLines
from rlx_run.jobs.batch.rows import Record, Row
from rlx_run.jobs.batch.run import copy_of, noting_blanks, only_loading
from rlx_run.options import EmbeddingOptions, ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource


def unfinished_file(target: Path) -> Path:
    return target.with_name(target.name + PARTIAL)


def read_texts(stream: BinaryIO, name: str, column: str | None) -> tuple[list[str], list[str]]:
    """All at once, with what to call each in an error."""
    with nullcontext(stream) if stream.seekable() else copy_of(stream) as seekable:
        rows = list(_readable_rows(open_texts(seekable, name, column), name))
    return [row.given["prompt"] for row in rows], [f"line {row.line}" for row in rows]


def embed_file(
    model: ModelOptions,
    task: EmbeddingOptions,
    options: TextFileOptions,
    name: str,
    stream: BinaryIO,
    target: Path | Callable[[str], None],
    progress: Progress,
) -> output.Tally:
    """`target` is a .npy or JSON Lines file, or else takes each line as it comes."""
    tally = output.Tally()
    with ExitStack() as stack:
        if not stream.seekable():
            stream = stack.enter_context(copy_of(stream))
        given = open_texts(stream, name, options.column)
        source = ModelSource(model, progress)
        width = source.width_for(task)
        parts = {"set of options": _digest(task, model)}
        parts["input"], total = identity.of_input(
            _checked(_readable_rows(given, name), source, task)
        )
        parts["model"] = identity.of_model(source, model)
        parts["tokenizer"] = identity.of_later_tokenizer_keys(source)
        answer: Callable[[Iterable[Row]], Iterator[Record]]
        if options.ray:
            answer = partial(
                records_on_ray, options.ray, model, parts["model"], partial(records, task)
            )
        else:
            runner = LlamaBaseRunner(source, model, partial(only_loading, progress))
            answer = partial(records, task, stack.enter_context(runner))

        rows, write = given.rows(), target
        if isinstance(target, Path):
            check_not_an_input(target, "--output")
            kept = unfinished_file(target)
            write = stack.enter_context(
                output.continuing(kept, JsonLines(), parts, options.resume, rows, tally)
            )
        assert not isinstance(write, Path)
        tally.kept = tally.rows
        progress("Rows", tally.rows, total)
        for record in answer(rows):
            write(to_json(record if isinstance(target, Path) else _readable(record, task)) + "\n")
            tally.count(record)
            progress("Rows", tally.rows, total)
        if isinstance(target, Path):
            _finish(target, task, (tally.rows, width))
    if isinstance(target, Path):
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


def _checked(rows: Iterable[Row], source: ModelSource, task: EmbeddingOptions) -> Iterator[Row]:
    """A row that would fail does so before any is run."""
    frame = source.framer.for_options(task)
    for row in rows:
        text = row.given["prompt"]
        may_be_too_long = (
            task.USE == "rerank" or len(text.encode(errors="replace")) > source.framer.limit // 2
        )
        if may_be_too_long and not task.truncate:
            frame(text, f"line {row.line}")
        yield row


def _readable_rows(given: Input, name: str) -> Iterator[Row]:
    after_a_gap, row = 0, None
    for row in noting_blanks(given.rows(), "--column"):
        if row.error:
            raise RlxError(f"line {row.line}: {row.error}")
        if row.follows_a_gap or (not given.dialect and row.line > row.place + 1):
            after_a_gap = after_a_gap or row.line
        yield row
    if row is None:  # as after a command that failed in a pipe
        raise UsageError(f"there is no text in {'stdin' if name == '-' else name}")
    if after_a_gap:
        log.warning("blank lines are skipped, so the rows move up from line %d on", after_a_gap)


def _digest(task: EmbeddingOptions, model: ModelOptions) -> str:
    given = [
        item for item in (vars(task) | {"max_seq": model.max_seq}).items() if item[1] is not None
    ]
    return hashlib.sha256(ascii(sorted(given)).encode()).hexdigest()


def _readable(record: Record, task: EmbeddingOptions) -> Record:
    values = np.frombuffer(base64.b64decode(record.pop("values")), "<f4").tolist()
    is_score = task.USE == "rerank"
    return record | ({"relevance_score": values[0]} if is_score else {"embedding": values})


def _finish(target: Path, task: EmbeddingOptions, shape: tuple[int, int]) -> None:
    kept, is_npy = unfinished_file(target), target.suffix.lower() == ".npy"
    with (
        accessing(kept),
        kept.open("rb") as lines,
        replacing(target) as draft,
        draft.open("wb") as file,
    ):
        if is_npy:
            stated = shape[:1] if task.USE == "rerank" else shape
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": False, "shape": stated}
            )
        for number, record in enumerate(map(json.loads, lines), 1):
            try:
                data = base64.b64decode(record["values"], validate=True)
            except (KeyError, TypeError, ValueError):
                data = b""
            if len(data) != 4 * shape[1]:
                raise RlxError(f"line {number} of {kept} is damaged; cut the file there")
            file.write(data if is_npy else (to_json(_readable(record, task)) + "\n").encode())
