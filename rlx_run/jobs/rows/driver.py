"""Takes any job from its rows to its output: checks them, runs them here or on Ray, and resumes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from rlx_run.jobs.rows import identity
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.job_file import JobFile
from rlx_run.jobs.rows.on_ray import Answer, records_on_ray
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import Tally
from rlx_run.jobs.rows.work import Run, Work
from rlx_run.options.commands import JobOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource

Target = Path | Callable[[str], None]  # a file that can be resumed, or what takes each record


def run_rows(
    work: Work,
    given: Input,
    source: ModelSource,
    model: ModelOptions,
    options: JobOptions,
    target: Target,
    progress: Progress,
) -> Tally:
    """Whatever would fail every row fails before the target is touched."""
    tally, parts, total = Tally(work.watch), dict(work.parts), 0
    if not given.is_streamed:
        checked = work.checked(itertools.islice(given.rows(), options.limit))
        parts["input"], total = identity.of_input(checked)
    if isinstance(target, Path) or options.ray:
        parts["model"] = parts.get("model") or identity.of_model(source, model)
        parts["tokenizer"] = identity.of_later_tokenizer_keys(source)
    file = JobFile(target, work, given, parts, options, total) if isinstance(target, Path) else None
    if file and file.is_whole():
        return Tally(rows=total, kept=total)

    with ExitStack() as stack:
        run: Run
        if options.ray:
            run = partial(records_on_ray, options.ray, model, parts["model"])
        else:
            runner = LlamaBaseRunner(source, model, partial(_only_loading, progress))
            run = partial(_records_here, stack.enter_context(runner))
        answer = partial(run, work.prepare(run))
        if file:
            rows, write = stack.enter_context(file.continuing(answer, tally, progress))
        else:
            assert callable(target)
            rows, write = itertools.islice(given.rows(), options.limit), target
            write(work.form.header)

        rows, answered = itertools.tee(rows)
        progress("Rows", tally.rows, total)
        for record in answer(rows):
            write(work.form.text(row := next(answered), record))
            tally.count(row, record)
            if total:
                progress("Rows", tally.rows, total)
    return tally


def _records_here(runner: LlamaBaseRunner, answer: Answer, rows: Iterable[Row]) -> Iterator[Record]:
    return answer(runner, rows)


def _only_loading(progress: Progress, task: str, done: int, total: int) -> None:
    if task == "Loading":
        progress(task, done, total)
