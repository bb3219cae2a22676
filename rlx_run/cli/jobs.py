"""What the commands that work through a file of rows share."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rlx_run.cli import terminal
from rlx_run.errors import Message, Option, RlxError, UsageError, log
from rlx_run.files import STDIN, accessing, is_terminal
from rlx_run.options.commands import JobOptions

if TYPE_CHECKING:
    from rlx_run.jobs.rows.driver import Target
    from rlx_run.jobs.rows.tally import Tally


@contextmanager
def job_target(source: str, output: str | None, options: JobOptions) -> Iterator["Target"]:
    """Checks where a job writes. With no `output`, its records go nowhere."""
    target = None if output in (None, STDIN) else Path(str(output))
    goes_on = [Option(x) for x in ("resume", "retry_failed") if getattr(options, x, False)]
    if goes_on and (options.overwrite or not target):
        problem = "{} needs a file as its {output}, and cannot be used with {overwrite}"
        raise UsageError(Message(problem, goes_on[0]))
    if target:
        _check_target(target, source)
    terminal.progress.enabled &= output != STDIN or not is_terminal(sys.stdout)
    try:
        yield target or (terminal.write if output else lambda text: None)
    except KeyboardInterrupt:
        if target:
            flag = "--resume" + " in place of --overwrite" * options.overwrite
            log.info(
                "stopped; the same command%s goes on from here", "" if goes_on else f" with {flag}"
            )
        raise


def log_rows(tally: "Tally", started: float) -> None:
    new, seconds = tally.rows - tally.kept, time.perf_counter() - started
    kept = f", after {tally.kept:,} from before" if tally.kept else ""
    log.info("%s in %.1f s%s", "1 row" if new == 1 else f"{new:,} rows", seconds, kept)


def _check_target(target: Path, source: str) -> None:
    with accessing(Path(source)):
        status = os.fstat(0) if source == STDIN else Path(source).stat()
    with accessing(target, "write"):
        if target.exists() and not target.is_file():
            raise RlxError(Message("{} is not a regular file; for a pipe, pass {output} -", target))
        if target.exists() and os.path.samestat(target.stat(), status):
            raise RlxError(Message("{} is the input; choose another {output}", target))
