"""A whole job: its input, where its rows run, and its output."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from rlx_run.families import SAMPLING_BY_TYPE
from rlx_run.files import accessing, to_json
from rlx_run.jobs.batch import identity, output
from rlx_run.jobs.batch.on_ray import records_on_ray
from rlx_run.jobs.batch.records import records
from rlx_run.jobs.batch.rows import Job, Record, Row, read_rows
from rlx_run.options import BatchOptions, ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource
from rlx_run.text.prompt import user_prompt


def run_batch(
    model: ModelOptions,
    job: Job,
    options: BatchOptions,
    stream: BinaryIO,
    target: Path | Callable[[str], None],
    progress: Progress,
) -> output.Tally:
    """`target` is a file that can be resumed, or else takes each line as it comes."""
    tally, name = output.Tally(), str(options.input)
    source = ModelSource(model, progress, sampling_by_type=SAMPLING_BY_TYPE)
    digest = identity.of_model(source, model) if isinstance(target, Path) or options.ray else ""

    def only_loading(task: str, done: int, total: int) -> None:
        if task == "Loading":
            progress(task, done, total)

    def answer(rows: Iterator[Row]) -> Iterator[Record]:
        if runner:
            return records(runner, job, rows)
        return records_on_ray(str(options.ray), model, digest, job, rows)

    with ExitStack() as stack:
        # Whatever would fail every row fails here, before an output is touched.
        runner = (
            None
            if options.ray
            else stack.enter_context(LlamaBaseRunner(source, model, only_loading))
        )
        _check(source, job)
        parts = {"model": digest, "set of options": identity.of_options(job, model)}
        parts["tokenizer"] = identity.of_later_tokenizer_keys(source)
        if isinstance(target, Path) and not stream.seekable():  # resuming compares all the input
            with accessing("a copy of the input", "keep"):
                pipe, stream = stream, stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(pipe, stream)
                stream.seek(0)
        total = None
        if stream.seekable():
            start = stream.tell()
            parts["input"], total = identity.of_input(read_rows(stream, name))
            stream.seek(start)

        rows = read_rows(stream, name)
        if isinstance(target, Path):
            target = stack.enter_context(
                output.continuing(target, parts, options.resume, rows, tally)
            )
        tally.kept = tally.rows
        for record in answer(rows):
            target(to_json(record) + "\n")
            tally.count(record)
            if total:
                progress("Rows", tally.rows - tally.kept, total - tally.kept)
    return tally


def _check(source: ModelSource, job: Job) -> None:
    _ = source.program
    if len(source.tokenizer) > 0:
        options = replace(job.options, continue_final_message=False)
        prompt = user_prompt(source.tokenizer, "?", options, job.framing.system, job.framing.raw)
        if job.options.is_bound and not job.options.choice:
            from rlx_run.text.grammar import grammar_for

            grammar_for(job.options, prompt.tool_form or "bare")
