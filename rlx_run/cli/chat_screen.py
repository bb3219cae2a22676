"""The terminal's side of a chat: an editor for messages, and replies as Markdown."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown

from rlx_run.cli import terminal
from rlx_run.engine.request import Token
from rlx_run.files import accessing

# HTML stays text, where rich would drop it.
PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
LOCAL_MODES = 3  # among a terminal's attributes


def messages_typed(history: str | None) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("enter")(lambda event: event.current_buffer.validate_and_handle())
    for combination in (("escape", "enter"), ("c-j",)):
        keys.add(*combination)(lambda event: event.current_buffer.insert_text("\n"))
    if history:
        with accessing(history, "write"):
            Path(history).touch(0o600)
    session: PromptSession[str] = PromptSession(
        [("bold", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        history=FileHistory(history) if history else None,
    )
    with suppress(EOFError):
        while True:
            with suppress(KeyboardInterrupt):  # which discards what was being typed
                yield session.prompt()


def show_reply(tokens: Iterable[Token], quiet: bool) -> None:
    texts = _after_reasoning(tokens, quiet)
    if sys.stdout is not None and sys.stdout.isatty():
        with _without_echo():
            _show_markdown(texts)
        return
    for text in texts:
        terminal.write(text)
    terminal.write("\n")


@contextmanager
def _without_echo() -> Iterator[None]:
    """Keys typed during a reply wait for the editor, and do not scramble the screen."""
    with ExitStack() as restore:
        if sys.platform != "win32" and os.isatty(0):
            import termios

            restore.callback(termios.tcsetattr, 0, termios.TCSANOW, termios.tcgetattr(0))
            quiet = termios.tcgetattr(0)
            quiet[LOCAL_MODES] &= ~termios.ECHO
            termios.tcsetattr(0, termios.TCSANOW, quiet)
        yield


def _after_reasoning(tokens: Iterable[Token], quiet: bool) -> Iterator[str]:
    is_reasoning = False
    try:
        for token in tokens:
            if token.reasoning and not quiet:
                is_reasoning = True
                terminal.write_aside(token.reasoning)
            if token.text:
                if is_reasoning:
                    is_reasoning = False
                    terminal.write_aside("\n")
                yield token.text
    finally:
        if is_reasoning:
            terminal.write_aside("\n")


def _show_markdown(texts: Iterator[str]) -> None:
    """Only the last block is drawn again, since what has scrolled away cannot be."""
    console, pending = Console(), ""
    texts = itertools.chain([next(texts, "")], texts)  # a progress bar has the screen until then
    with Live(
        console=console, transient=True, refresh_per_second=15, redirect_stderr=False
    ) as live:
        try:
            for text in texts:
                pending += terminal.harmless(text.replace("\r", ""))
                if finished := _finished_blocks(pending):
                    pending = pending.removeprefix(finished)
                    live.update(rendered(pending))
                    console.print(rendered(finished), "")
                live.update(rendered(pending))
        finally:
            live.update("")  # or a block taller than the screen would be left there twice
            console.print(rendered(pending), "")


def _finished_blocks(text: str) -> str:
    lines = re.findall(r".*\n", text)
    starts = [t.map[0] for t in PARSER.parse("".join(lines)) if t.level == 0 and t.map]
    return "".join(lines[: starts[-1]]) if len(starts) > 1 else ""


def rendered(text: str) -> Markdown:
    markdown = Markdown("", hyperlinks=False)
    markdown.parsed = PARSER.parse(text)
    for inline in (child for block in markdown.parsed for child in block.children or ()):
        if inline.type == "softbreak":  # as in a poem
            inline.type = "hardbreak"
        elif inline.markup in ("_", "__") and inline.nesting:  # as in __init__
            inline.type, inline.tag, inline.content = "text", "", inline.markup
    return markdown
