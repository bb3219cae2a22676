"""A whole job: its input, where its rows run, and its output."""

import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from rlx_run.command_options import BatchOptions
from rlx_run.errors import log
from rlx_run.families import SAMPLING_BY_TYPE
from rlx_run.files import accessing
from rlx_run.jobs.batch import identity, output
from rlx_run.jobs.batch.inputs import may_be_a_table, open_input
from rlx_run.jobs.batch.on_ray import absolute, records_on_ray
from rlx_run.jobs.batch.output_formats import Csv, format_for
from rlx_run.jobs.batch.records import records
from rlx_run.jobs.batch.rows import Job, Record, Row
from rlx_run.jobs.batch.template import Template
from rlx_run.options import ModelOptions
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
    """`target` is a file that can be resumed, or else takes each record as it comes."""
    tally, name, is_file = output.Tally(), str(options.input), isinstance(target, Path)
    with ExitStack() as stack:
        # Whatever would fail every row fails here, before an output is touched.
        if not stream.seekable() and (is_file or may_be_a_table(name, options.template)):
            stream = stack.enter_context(copy_of(stream))
        given = open_input(
            stream, name, None if options.template is None else Template(options.template)
        )
        form = format_for(str(options.output), given, job.options)
        source = ModelSource(model, progress, sampling_by_type=SAMPLING_BY_TYPE)
        source.require("generate")
        digest = identity.of_model(source, model) if is_file or options.ray else ""
        answer: Callable[[Iterator[Row]], Iterator[Record]]
        if options.ray:
            remote = replace(
                job, options=replace(job.options, **absolute(job.options, "chat_template"))
            )
            answer = partial(records_on_ray, options.ray, model, digest, partial(records, remote))
        else:
            runner = LlamaBaseRunner(source, model, partial(only_loading, progress))
            answer = partial(records, job, stack.enter_context(runner))
        _check(source, job)

        parts = {"model": digest, "set of options": identity.of_options(job, model)}
        parts["tokenizer"] = identity.of_later_tokenizer_keys(source)
        total = None
        if stream.seekable():
            parts["input"], total = identity.of_input(noting_blanks(given.rows()))
        if options.template is not None:  # which is part of the input's digest too
            parts["--template"] = options.template
        rows = given.rows()
        if isinstance(target, Path):
            continued = output.continuing(target, form, parts, options.resume, rows, tally)
            target = stack.enter_context(continued)
        else:
            target(form.header)
        tally.kept = tally.rows

        rows, answered = itertools.tee(rows)
        progress("Rows", tally.rows, total or 0)
        unfinished = _Lines("an answer stopped before its end on %s; raise --max-tokens")
        for record in answer(rows):
            target(form.text(row := next(answered), record))
            if isinstance(form, Csv) and record.get("finish_reason") == "length":
                unfinished.add(row.line)  # CSV has no column that shows it
            tally.count(record)
            if total:
                progress("Rows", tally.rows, total)
        unfinished.warn()
    return tally


@contextmanager
def copy_of(pipe: BinaryIO) -> Iterator[BinaryIO]:
    """A table is checked whole before it is run, and resuming compares all of the input."""
    with ExitStack() as stack:
        with accessing("a copy of the input", "keep"):
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, copy)
            copy.seek(0)
        yield copy


def only_loading(progress: Progress, task: str, done: int, total: int) -> None:
    if task == "Loading":
        progress(task, done, total)


@dataclass
class _Lines:
    """One warning about any number of the input's lines."""

    message: str
    first: int = 0
    count: int = 0

    def add(self, line: int) -> None:
        self.first, self.count = self.first or line, self.count + 1

    def warn(self) -> None:
        if self.count:
            more = f" and {self.count - 1:,} more" if self.count > 1 else ""
            log.warning(self.message, f"line {self.first}{more}")


def noting_blanks(rows: Iterator[Row], flag: str = "--template") -> Iterator[Row]:
    blanks = _Lines(f"the cells that {flag} uses are empty on %s")
    for row in rows:
        if row.is_blank:
            blanks.add(row.line)
        yield row
    blanks.warn()


def _check(source: ModelSource, job: Job) -> None:
    _ = source.program
    if len(source.tokenizer) > 0:
        options = replace(job.options, continue_final_message=False)
        prompt = user_prompt(source.tokenizer, "?", options, job.framing.system, job.framing.raw)
        if job.options.is_bound and not job.options.choice:
            from rlx_run.text.grammar import grammar_for

            grammar_for(job.options, prompt.tool_form or "bare")
