"""The terminal's side of a chat: an editor for messages, and replies as Markdown."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from time import monotonic, thread_time

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from rich.cells import chop_cells
from rich.console import Console, JustifyMethod
from rich.live import Live
from rich.markdown import Markdown, TableDataElement
from rich.text import Text

from rlx_run.cli import terminal
from rlx_run.files import accessing, is_terminal
from rlx_run.runner.results import Token
from rlx_run.text import markdown

# Blocks are drawn one by one, so a link's definition would vanish and no link would get it.
PARSER = markdown.new_parser().disable("reference")
DRAWING_SHARE = 0.05  # of the time that a reply takes; the model needs the processor
HEAD_START_S = 0.2  # for loading a language's highlighter
MARGIN_ROWS = 4  # that Markdown adds around a block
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
    if is_terminal(sys.stdout):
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
    started_at, drawing_s = monotonic(), 0.0
    with Live(console=console, transient=True, auto_refresh=False, redirect_stderr=False) as live:
        try:
            for text in texts:
                pending += terminal.harmless(text.replace("\r", ""))
                if drawing_s > HEAD_START_S + DRAWING_SHARE * (monotonic() - started_at):
                    continue
                before = thread_time()
                finished = _finished_blocks(pending)
                pending = pending.removeprefix(finished)
                live.update(_preview(pending, *console.size), refresh=True)
                if finished:
                    console.print(rendered(finished), "")
                drawing_s += thread_time() - before
        finally:
            live.update("", refresh=True)
            console.print(rendered(pending), "")


def _finished_blocks(text: str) -> str:
    whole_lines = text[: text.rfind("\n") + 1]
    blocks = markdown.parse(PARSER, whole_lines) or ()
    starts = [block.map[0] for block in blocks if block.level == 0 and block.map]
    lines = whole_lines.split("\n")
    return "".join(f"{line}\n" for line in lines[: starts[-1]]) if len(starts) > 1 else ""


def _preview(text: str, width: int, height: int) -> Markdown | Text:
    """Of a block that is taller than the screen, its newest rows, as they were written."""
    lines = text.expandtabs().split("\n")[-height:]
    rows = [row for line in lines for row in chop_cells(line, width) or [""]]
    room = max(1, height - MARGIN_ROWS)
    return rendered(text) if len(rows) <= room else Text("\n".join(rows[-room:]), no_wrap=True)


class _WholeCell(TableDataElement):
    """rich would cut a word that is wider than its column."""

    def __init__(self, justify: JustifyMethod) -> None:
        super().__init__(justify)
        self.content.overflow = "fold"


class _Markdown(Markdown):
    elements = Markdown.elements | {"th_open": _WholeCell, "td_open": _WholeCell}


def rendered(text: str) -> Markdown | Text:
    if (blocks := markdown.parse(PARSER, text)) is None:
        return Text(text)
    for inline in (child for block in blocks for child in block.children or ()):
        inline.content = terminal.harmless(inline.content)  # entities have been decoded
        if inline.type == "softbreak":  # as in a poem
            inline.type = "hardbreak"
        elif inline.markup in ("_", "__") and inline.nesting:  # as in __init__
            inline.type, inline.tag, inline.content = "text", "", inline.markup
    drawn = _Markdown("", hyperlinks=False)
    drawn.parsed = blocks
    return drawn
