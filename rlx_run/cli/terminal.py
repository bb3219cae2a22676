"""Everything that the CLI writes: results to stdout; progress, notes and errors to stderr."""

import errno
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import typer

from rlx_run.errors import RlxError, log, shortened, spelled
from rlx_run.files import is_terminal, to_json

if TYPE_CHECKING:
    from rich.progress import Progress

READER_GONE = 141
SECONDS_BEFORE_A_BAR = 0.3
SECONDS_BETWEEN_LINES = 30
COUNTED = ("Rows", "Calibrating")  # tasks that may take hours, and so are noted in a log too
MOST_WARNINGS = 1000
# A lone surrogate is written as a raw byte, which may be a control character too.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def harmless(text: str) -> str:
    """Text from a model or a file, with nothing left in it that a terminal would act on."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def write(text: str) -> None:
    if sys.stdout is None:
        raise typer.Exit(READER_GONE)
    try:
        shown = harmless(text.replace("\r", "")) if is_terminal(sys.stdout) else text
        sys.stdout.buffer.write(shown.encode(errors="surrogateescape"))
        sys.stdout.buffer.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exiting flushes again
        # On Windows, a pipe that has lost its reader is an invalid argument.
        if error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL):
            raise typer.Exit(READER_GONE) from None
        raise RlxError(f"cannot write the output: {error.strerror}") from None


def write_json(value: Any) -> None:
    write(to_json(value) + "\n")


def size(count: int) -> str:
    unit, scale = ("GB", 1e9) if count >= 1e9 else ("MB", 1e6) if count >= 1e6 else ("kB", 1e3)
    return f"{count / scale:,.1f} {unit}"


def write_table(rows: Sequence[tuple[str, object]]) -> None:
    width = max(len(name) for name, _ in rows)
    write("".join(f"{name:{width}}  {value}\n" for name, value in rows))


def write_aside(text: str, style: str | None = "dim") -> None:
    """To stderr, in colour on a terminal."""
    progress.clear()
    if sys.stderr is None:
        return
    text = harmless(text)
    if style and _can_draw() and not os.environ.get("NO_COLOR"):
        text = typer.style(text, dim=True) if style == "dim" else typer.style(text, fg=style)
    with suppress(OSError):
        print(text, end="", file=sys.stderr, flush=True)


def write_error(message: str) -> None:
    write_aside(f"error: {shortened(harmless(' '.join(message.splitlines())))}\n", "red")


def _can_draw() -> bool:
    return is_terminal(sys.stderr) and os.environ.get("TERM") != "dumb"


class ProgressBar:
    """One bar at a time, for tasks that turn out to be slow. Off a terminal, only a batch reports,
    with a line now and then."""

    def __init__(self) -> None:
        self.enabled = False
        self._task, self._first, self._started, self._noted = "", 0, 0.0, 0.0
        self._bar: Progress | None = None

    def __call__(self, task: str, done: int, total: int) -> None:
        if not self.enabled:  # as in a server, whose threads all call this
            return
        now = time.perf_counter()  # `monotonic` ticks only every 16 ms on Windows.
        if task != self._task:
            self.clear()
            self._task, self._first, self._started, self._noted = task, done, now, now
        if done >= total:
            self.clear()
        elif now - self._started > SECONDS_BEFORE_A_BAR:
            rate = (done - self._first) / (now - self._started)
            left = f"{_duration((total - done) / rate)} left" if rate > 0 else ""
            label = f"{task}: {done:,} of {total:,}, {rate:,.1f}/s" if task in COUNTED else task
            if _can_draw():
                bar = self._bar or self._show()
                bar.update(
                    bar.task_ids[0], completed=done, total=total, description=label, left=left
                )
            elif task in COUNTED and now - self._noted > SECONDS_BETWEEN_LINES:
                self._noted = now
                write_aside(f"{label}, {left}\n")

    def clear(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _show(self) -> "Progress":
        from rich.console import Console
        from rich.progress import BarColumn, Progress

        columns = "{task.description}", BarColumn(), "{task.percentage:.0f}% {task.fields[left]}"
        console = Console(stderr=True)
        self._bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
        self._bar.add_task("", left="")
        self._bar.start()
        return self._bar


progress = ProgressBar()


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


class _Notes(logging.Handler):
    """With `once`, as for the rows of a batch, a warning is not repeated."""

    def __init__(self, level: int, once: bool) -> None:
        super().__init__(level)
        self._once, self._said = once, set[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            write_aside(f"{spelled(record)}\n")
        elif (message := spelled(record)) not in self._said:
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
    progress.enabled = not quiet
    try:
        yield
    finally:
        progress.clear()
        log.removeHandler(notes)
