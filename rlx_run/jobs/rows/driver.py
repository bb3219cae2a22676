"""Takes any job from its rows to its output: checks them, runs them here or on Ray, and resumes."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from rlx_run.files import check_not_an_input
from rlx_run.jobs.rows import identity, output
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.on_ray import Answer, records_on_ray
from rlx_run.jobs.rows.output_formats import OutputFormat
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.upgrade import upgrade
from rlx_run.options.commands import JobOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource

Target = Path | Callable[[str], None]  # a file that can be resumed, or what takes each record


@dataclass(frozen=True)
class Work:
    """What one kind of job does with its rows."""

    answer: Answer
    form: OutputFormat
    parts: dict[str, str]  # what its records depend on, besides the model and the input
    checked: Callable[[Iterator[Row]], Iterator[Row]]  # sees all rows before any is run
    finish: Callable[[output.Tally], None] | None = None  # makes the real output from the target
    old_parts: dict[str, str] = field(default_factory=dict)  # as a release may have spelled them


def run_rows(
    work: Work,
    given: Input,
    source: ModelSource,
    model: ModelOptions,
    options: JobOptions,
    target: Target,
    progress: Progress,
) -> output.Tally:
    """Whatever would fail every row fails before the target is touched."""
    tally, parts, total = output.Tally(), dict(work.parts), 0
    if not given.is_streamed:
        parts["input"], total = identity.of_input(work.checked(given.rows()))
    if isinstance(target, Path) or options.ray:
        parts["model"] = identity.of_model(source, model)
        parts["tokenizer"] = identity.of_later_tokenizer_keys(source)
    with ExitStack() as stack:
        answer: Callable[[Iterator[Row]], Iterator[Record]]
        if options.ray:
            answer = partial(records_on_ray, options.ray, model, parts["model"], work.answer)
        else:
            runner = LlamaBaseRunner(source, model, partial(_only_loading, progress))
            answer = partial(work.answer, stack.enter_context(runner))

        if isinstance(target, Path):
            for path in (target, output.note_of(target)):
                check_not_an_input(path, "output")
            if options.resume:
                upgrade(target, work.form, parts, work.old_parts, given, answer)
            rows, is_private = given.rows(), work.finish is not None
            write = stack.enter_context(
                output.continuing(target, work.form, parts, options.resume, rows, tally, is_private)
            )
        else:
            rows, write = given.rows(), target
            write(work.form.header)
        tally.kept = tally.rows

        rows, answered = itertools.tee(rows)
        progress("Rows", tally.rows, total)
        for record in answer(rows):
            write(work.form.text(row := next(answered), record))
            tally.count(row, record)
            if total:
                progress("Rows", tally.rows, total)
        if work.finish:
            work.finish(tally)
    return tally


def _only_loading(progress: Progress, task: str, done: int, total: int) -> None:
    if task == "Loading":
        progress(task, done, total)
