"""The flags that give a command its input, and the rules for stdin."""

import os
import re
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlx_run.errors import UsageError, log
from rlx_run.files import accessing, decode_text, parse_json, read_text
from rlx_run.kinds import FLAG, TEXT, Kind, path, repeatable
from rlx_run.options import Options, option

STDIN = "-"


def _ids(text: str) -> list[int]:
    return [int(word) for word in re.split(r"\s*,\s*|\s+", text.strip("[] \t\r\n"))]


IDS = Kind(str, "1,2,3", "whole numbers with commas between", _ids)


@dataclass(frozen=True)
class TextOptions(Options):
    prompt: tuple[str, ...] = option(
        (), repeatable(TEXT), "The input. Without any, it is piped stdin. Repeatable.", "-p"
    )
    prompt_file: tuple[str, ...] = option(
        (), repeatable(path()), "A file of input ('-' is stdin), after any --prompt. Repeatable."
    )
    raw: bool = option(False, FLAG, "Use no chat template, and read control tokens' spellings.")

    def read(self) -> str:
        if not self.prompt and not self.prompt_file:
            if sys.stdin is None or sys.stdin.isatty() or not (text := read_input(STDIN)):
                raise UsageError("no prompt was given; pass --prompt, or pipe text to stdin")
            return text
        files = [read_input(name) for name in self.prompt_file]
        text = "\n\n".join(filter(None, (*self.prompt, *files)))
        if text and "" in files:
            log.warning("--prompt-file is empty: %s", self.prompt_file[files.index("")])
        return text


@dataclass(frozen=True)
class PromptOptions(TextOptions):
    prompt_ids: list[int] | None = option(None, IDS, "The input as token ids, taken as they are.")
    messages: str | None = option(None, path(), "The input as a JSON list of chat messages.")
    system: str | None = option(None, TEXT, "A system message, for the chat template.")
    show_prompt: bool = option(False, FLAG, "Print the rendered prompt, and stop.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for one, others in (
            ("prompt_ids", ("prompt", "prompt_file", "messages", "system")),
            ("messages", ("prompt", "prompt_file", "raw")),
            ("system", ("raw",)),
        ):
            if self.changed(one) and (clash := self.changed(*others)):
                raise UsageError(f"{self.changed(one)[0]} cannot be used with {clash[0]}")

    def read_messages(self) -> Any:
        from rlx_run.runner.conversation import messages_in

        assert self.messages is not None
        return messages_in(parse_json(read_input(self.messages), self.messages), self.messages)


def read_input(name: str) -> str:
    if name != STDIN:
        return read_text(Path(name))
    if sys.stdin is None:
        raise UsageError("stdin is closed")
    with accessing("stdin"):
        return decode_text(sys.stdin.buffer, "stdin")


def warn_of_unread_stdin() -> bool:
    """Looks without reading or waiting. Input that was read is no longer there."""
    waiting = 0
    with suppress(OSError):
        status = os.fstat(0)
        if stat.S_ISREG(status.st_mode):
            waiting = status.st_size - os.lseek(0, 0, os.SEEK_CUR)
        elif sys.platform != "win32" and not os.isatty(0):
            import fcntl
            import termios

            waiting = int.from_bytes(fcntl.ioctl(0, termios.FIONREAD, bytes(4)), sys.byteorder)
    if waiting > 0:
        log.warning("there is input on stdin, which was not read; add --prompt-file - to use it")
    return waiting > 0
