"""A command's input, and the rules for stdin."""

import os
import select
import stat
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from rlx_run.cli.command import Invocation
from rlx_run.errors import UsageError, log
from rlx_run.files import STDIN, accessing, decode_text, is_terminal, read_text
from rlx_run.options.commands import PromptOptions, TextOptions

if TYPE_CHECKING:
    from rlx_run.pictures import Picture

if sys.platform == "win32":
    from rlx_run import windows

SECONDS_BEFORE_A_NOTE = 3


def read_prompt(given: TextOptions, invocation: Invocation) -> str:
    """The texts, then the files, then any stdin that goes with a prompt argument."""
    if not given.prompt and not given.prompt_file:
        if not (text := _piped_text()):
            raise UsageError(
                "no prompt was given; add one after the model, or pipe text to stdin. "
                "For a conversation, use `rlx-run chat`"
            )
        return text
    files = [read_input(name) for name in given.prompt_file]
    is_argument = bool(given.prompt) and invocation.values["prompt"].origin == "argument"
    piped = _piped_text() if is_argument else ""
    text = "\n\n".join(filter(None, (*given.prompt, *files, piped)))
    if text and "" in files:
        log.warning("--prompt-file is empty: %s", given.prompt_file[files.index("")])
    return text


def read_pictures(given: PromptOptions) -> "list[Picture]":
    if not given.image:
        return []
    from rlx_run.pictures import MAX_BYTES, from_user, is_picture_name

    for text in given.prompt:
        if is_picture_name(text) and os.path.isfile(text):  # noqa: PTH113 - never raises
            raise UsageError(f"{text} would be the prompt; put --image before each picture")

    def read(name: str) -> "Picture":
        if name not in (STDIN, "/dev/stdin"):
            return from_user(name)
        with accessing("stdin"):
            return from_user(_stdin().read(MAX_BYTES + 1), "stdin")

    return list(map(read, given.image))


def _piped_text() -> str:
    if sys.stdin is None or is_terminal(sys.stdin):
        return ""
    with suppress(OSError, ValueError):  # It may be no file at all.
        if not _can_be_read_soon(sys.stdin.fileno()):
            log.info("waiting for stdin to end; a prompt given with -p leaves stdin alone")
    return read_input(STDIN)


def _can_be_read_soon(descriptor: int) -> bool:
    if sys.platform == "win32":  # Its `select` takes only sockets.
        deadline = time.monotonic() + SECONDS_BEFORE_A_NOTE
        while not (waiting := windows.bytes_in_pipe(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.01)
        return waiting > 0
    return bool(select.select([descriptor], [], [], SECONDS_BEFORE_A_NOTE)[0])


def read_input(name: str) -> str:
    if name != STDIN:
        return read_text(Path(name))
    with accessing("stdin"):
        return decode_text(_stdin(), "stdin")


def _stdin() -> BinaryIO:
    if sys.stdin is None:
        raise UsageError("stdin is closed")
    return sys.stdin.buffer


def warn_of_unread_stdin() -> bool:
    """Looks without reading or waiting. Input that was read is no longer there."""
    waiting = 0
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            waiting = status.st_size - os.lseek(0, 0, os.SEEK_CUR)
        elif sys.platform == "win32":
            waiting = windows.bytes_in_pipe(0)
        elif not os.isatty(0):
            import fcntl
            import termios

            waiting = int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
    if waiting > 0:
        log.warning("there is input on stdin, which was not read; add --prompt-file - to use it")
    return waiting > 0
