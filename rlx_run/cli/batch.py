"""`batch`."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from rlx_run.cli import terminal
from rlx_run.cli.inputs import STDIN
from rlx_run.errors import CutShortError, Message, RlxError, UsageError, log
from rlx_run.files import accessing
from rlx_run.options.commands import BatchOptions, FramingOptions, QuietOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.loading import ModelOptions

if TYPE_CHECKING:
    from rlx_run.jobs.rows.output import Tally


def batch(
    model: ModelOptions,
    options: BatchOptions,
    framing: FramingOptions,
    defaults: GenerationOptions,
    output: QuietOptions,
) -> None:
    """Answer every row of a CSV or JSON Lines file, many at a time.

    rlx-run batch MODEL -i in.csv -o out.csv --template "Spam? {text}" --choice yes --choice no
    rlx-run batch MODEL -i in.csv -o out.csv --template "Extract: {text}" --schema fields.json
    rlx-run batch MODEL -i prompts.jsonl -o answers.jsonl

    # After Ctrl-C, the same command with --resume goes on where it stopped.
    """
    model.required_weights()
    if options.input is None or options.output is None:
        raise UsageError(Message("batch needs {input} and {output}; either may be - for a pipe"))
    from rlx_run.jobs.batch.run import run_batch
    from rlx_run.jobs.rows.output import check_free
    from rlx_run.jobs.rows.row import Job

    started = time.perf_counter()
    target = None if options.output == STDIN else Path(options.output)
    with job_files(options.input, target, options.resume, options.overwrite) as stream:
        if target:
            check_free(target, options.resume, options.overwrite)
        job, write = Job(defaults, framing), target or terminal.write
        tally = run_batch(model, job, options, stream, write, terminal.progress)
    log_rows(tally, started)
    if tally.at_the_limit.count:
        log.warning(
            "an answer stopped before its end on %s; raise --max-tokens", tally.at_the_limit
        )
    if tally.truncated:
        log.warning("--truncate cut %s of the prompts", f"{tally.truncated:,}")
    if tally.failed:
        kind = CutShortError if tally.cut_short == tally.failed else RlxError
        raise kind(
            f"{tally.failed:,} of {tally.rows:,} rows failed, the first at {tally.first_error}"
        )


@contextmanager
def job_files(
    source: str, target: Path | None = None, resume: bool = False, overwrite: bool = False
) -> Iterator[BinaryIO]:
    """Opens a job's input, and checks its output, which is None for stdout."""
    if resume and (overwrite or not target):
        raise UsageError(Message("{resume} cannot be used with {overwrite}, nor with {output} -"))
    with ExitStack() as stack:
        with accessing(Path(source)):
            is_piped = source == STDIN and sys.stdin is not None
            stream = sys.stdin.buffer if is_piped else stack.enter_context(Path(source).open("rb"))
        if target:
            _check_target(target, source)
        terminal.progress.enabled &= bool(target) or not sys.stdout.isatty()
        try:
            yield stream
        except KeyboardInterrupt:
            if target:
                flag = "--resume" + " in place of --overwrite" * overwrite
                log.info("stopped; the same command with %s goes on from here", flag)
            raise


def log_rows(tally: "Tally", started: float) -> None:
    new, seconds = tally.rows - tally.kept, time.perf_counter() - started
    kept = f", after {tally.kept:,} from before" if tally.kept else ""
    log.info("%s in %.1f s%s", "1 row" if new == 1 else f"{new:,} rows", seconds, kept)


def _check_target(target: Path, source: str) -> None:
    with accessing(target, "write"):
        if target.exists() and not target.is_file():
            raise RlxError(Message("{} is not a regular file; for a pipe, pass {output} -", target))
        status = os.fstat(0) if source == STDIN else Path(source).stat()
        if target.exists() and os.path.samestat(target.stat(), status):
            raise RlxError(Message("{} is the input; choose another {output}", target))
