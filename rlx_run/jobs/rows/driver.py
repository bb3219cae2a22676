"""Takes any job from its rows to its output: checks them, runs them here or on Ray, and resumes."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rlx_run.files import accessing, check_not_an_input
from rlx_run.jobs.rows import identity, output
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.on_ray import Answer, records_on_ray
from rlx_run.jobs.rows.output_formats import OutputFormat
from rlx_run.jobs.rows.retry import retry_failed
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import Tally
from rlx_run.jobs.rows.upgrade import upgrade
from rlx_run.options.commands import JobOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource

Target = Path | Callable[[str], None]  # a file that can be resumed, or what takes each record
Run = Callable[[Answer, Iterable[Row]], Iterator[Record]]  # here or on Ray


@dataclass(frozen=True)
class Work:
    """What one kind of job does with its rows."""

    prepare: Callable[[Run], Answer]  # may first run rows of its own
    form: OutputFormat
    parts: dict[str, str]  # what its records depend on, besides the model and the input
    checked: Callable[[Iterator[Row]], Iterator[Row]]  # sees all rows before any is run
    # Writes the real output from the file of all records, which is then kept beside it meanwhile.
    finish: Callable[[Path, Tally], None] | None = None
    old_parts: dict[str, str] = field(default_factory=dict)  # as a release may have spelled them
    facts: dict[str, Any] = field(default_factory=dict)  # for the note
    watch: Callable[[Row, Record], None] | None = None
    retries: bool = False  # the rows that failed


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

    def wanted() -> Iterator[Row]:
        return itertools.islice(given.rows(), options.limit)

    tally, parts, total = Tally(work.watch), dict(work.parts), 0
    if not given.is_streamed:
        parts["input"], total = identity.of_input(work.checked(wanted()))
    if isinstance(target, Path) or options.ray:
        parts["model"] = parts.get("model") or identity.of_model(source, model)
        parts["tokenizer"] = identity.of_later_tokenizer_keys(source)
    is_limited = total == options.limit
    with ExitStack() as stack:
        if isinstance(target, Path):
            kept = output.unfinished_file(target) if work.finish else target
            for path in (target, kept, output.note_of(kept)):
                check_not_an_input(path, "output")
        run: Run
        if options.ray:
            run = partial(records_on_ray, options.ray, model, parts["model"])
        else:
            runner = LlamaBaseRunner(source, model, partial(_only_loading, progress))
            run = partial(_records_here, stack.enter_context(runner))
        answer, retried = partial(run, work.prepare(run)), 0

        if isinstance(target, Path):
            facts = work.facts | {"rows": total if is_limited else None}
            if (resumes := options.resume or work.retries) and output.read_note(kept):
                upgrade(kept, work.form, parts, work.old_parts, given, answer)
                _lift_limit(kept, parts, given, total, facts["rows"])
                if work.retries:
                    output.check_same(parts, kept)
                    retried = retry_failed(kept, work.form, wanted(), answer, progress)
            rows, is_private = wanted(), work.finish is not None
            write = stack.enter_context(
                output.continuing(kept, work.form, parts, facts, resumes, rows, tally, is_private)
            )
        else:
            rows, write = wanted(), target
            write(work.form.header)
        tally.kept = tally.rows - retried

        rows, answered = itertools.tee(rows)
        progress("Rows", tally.rows, total)
        for record in answer(rows):
            write(work.form.text(row := next(answered), record))
            tally.count(row, record)
            if total:
                progress("Rows", tally.rows, total)
        if work.finish and isinstance(target, Path):
            work.finish(kept, tally)
    if work.finish and isinstance(target, Path):
        if is_limited or tally.failed or tally.at_the_limit.count:
            with accessing(kept, "write"):
                kept.touch()  # A target that is newer than this has been edited.
        else:
            output.remove(kept)
    return tally


def _lift_limit(
    kept: Path, parts: dict[str, str], given: Input, total: int, limit: int | None
) -> None:
    """A job that `--limit` ended early may go on to more rows."""
    note = output.read_note(kept)
    if isinstance(count := note.get("rows"), int) and 0 <= count < total:
        first, _ = identity.of_input(itertools.islice(given.rows(), count))
        output.check_same(parts | {"input": first}, kept)
        output.write_note(note | {"input": parts["input"], "rows": limit}, kept)


def _records_here(runner: LlamaBaseRunner, answer: Answer, rows: Iterable[Row]) -> Iterator[Record]:
    return answer(runner, rows)


def _only_loading(progress: Progress, task: str, done: int, total: int) -> None:
    if task == "Loading":
        progress(task, done, total)
