"""Everything that the CLI writes: results to stdout; progress, notes and errors to stderr."""

import logging
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import typer

from rlx_run.errors import RlxError, log, shortened
from rlx_run.files import to_json

if TYPE_CHECKING:
    from rich.progress import Progress

READER_GONE = 141
SECONDS_BEFORE_A_BAR = 0.3
MOST_WARNINGS = 1000
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """Text from a model or a file, with nothing left in it that a terminal would act on."""
    return CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def write(text: str) -> None:
    if sys.stdout is None:
        raise typer.Exit(READER_GONE)
    try:
        shown = harmless(text.replace("\r", "")) if sys.stdout.isatty() else text
        sys.stdout.buffer.write(shown.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes again
        if isinstance(error, BrokenPipeError):
            raise typer.Exit(READER_GONE) from None
        raise RlxError(f"cannot write the output: {error.strerror}") from None


def write_json(value: Any) -> None:
    write(to_json(value) + "\n")


def write_table(rows: list[tuple[str, object]]) -> None:
    width = max(len(name) for name, _ in rows)
    write("".join(f"{name:{width}}  {value}\n" for name, value in rows))


def write_aside(text: str, style: str | None = "dim") -> None:
    """To stderr, in colour on a terminal."""
    progress.clear()
    if sys.stderr is None:
        return
    text = harmless(text)
    if style and _is_terminal() and not os.environ.get("NO_COLOR"):
        text = typer.style(text, dim=True) if style == "dim" else typer.style(text, fg=style)
    with suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def write_error(message: str) -> None:
    write_aside(f"error: {shortened(harmless(' '.join(message.splitlines())))}\n", "red")


def _is_terminal() -> bool:
    return sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


class ProgressBar:
    """One bar at a time, on a terminal only, for tasks that turn out to be slow."""

    def __init__(self) -> None:
        self.enabled = False
        self._task, self._started = "", 0.0
        self._bar: Progress | None = None

    def __call__(self, task: str, done: int, total: int) -> None:
        if not self.enabled:  # as in a server, whose threads all call this
            return
        if task != self._task:
            self.clear()
            self._task, self._started = task, time.monotonic()
        if done >= total:
            self.clear()
        elif time.monotonic() - self._started > SECONDS_BEFORE_A_BAR:
            bar = self._bar or self._show(task)
            rate = f"{done:,} of {total:,}, {done / (time.monotonic() - self._started):,.1f}/s"
            description = f"{task}: {rate}" if task == "Rows" else task
            bar.update(bar.task_ids[0], completed=done, total=total, description=description)

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show(self, task: str) -> "Progress":
        from rich.console import Console
        from rich.progress import Progress

        self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._bar.add_task(task)
        self._bar.start()
        return self._bar


progress = ProgressBar()


class _Notes(logging.Handler):
    """With `once`, as for the rows of a batch, a warning is not repeated."""

    def __init__(self, level: int, once: bool) -> None:
        super().__init__(level)
        self._once, self._said = once, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            write_aside(f"{record.getMessage()}\n")
        elif (message := shortened(record.getMessage())) not in self._said:
            if len(self._said) > MOST_WARNINGS:
                return
            if len(self._said) == MOST_WARNINGS:  # a server's clients could fill its log
                message += "; no more warnings are shown"
            self._said |= {message} if self._once else set()
            write_aside(f"warning: {message}\n", "yellow")


@contextmanager
def reporting(quiet: bool, once: bool) -> Iterator[None]:
    """Shows the library's warnings and progress while a command runs."""
    notes = _Notes(logging.ERROR if quiet else logging.INFO, once)
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    progress.enabled = _is_terminal() and not quiet
    try:
        yield
    finally:
        progress.clear()
        log.removeHandler(notes)
