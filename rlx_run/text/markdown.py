"""Parses a reply's Markdown, in time and memory that grow no faster than its length.

A few kilobytes can describe millions of table cells, or keep a parser busy for minutes. Such a
text is not parsed, and is to be shown as it is.
"""

from collections.abc import Callable
from time import thread_time
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

SPARE_CHARACTERS = 50_000  # every text may cost as much as one that is longer by this many
SECONDS_PER_CHARACTER = 10e-6  # of processor time; prose takes a tenth of it
CHARACTERS_PER_TOKEN = 2
LINK_BYTES_PER_CHARACTER = 10  # one long address can be defined once and used many times
MAX_DEPTH = 17  # a list takes two levels, and the parser drops whatever lies at the twentieth


class _GiveUpError(Exception):
    pass


def new_parser() -> MarkdownIt:
    """CommonMark, with tables. HTML stays text, images stay links, and addresses stay encoded."""
    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"]).disable("image")
    parser.normalizeLinkText = lambda link: link  # type: ignore[method-assign]
    # The rules named in `alt` ask at each line whether their block ends, as does each table row.
    interrupted = ["paragraph", "reference", "blockquote", "list"]
    parser.block.ruler.before("table", "limits", _check_limits, {"alt": interrupted})
    parser.inline.ruler.before("text", "limits", _check_limits)
    return parser


def parse(
    parser: MarkdownIt, text: str, is_abandoned: Callable[[], bool] = lambda: False
) -> list[Token] | None:
    """None if the text would cost too much, or once nobody waits for it."""
    size = len(text) + SPARE_CHARACTERS
    deadline = thread_time() + size * SECONDS_PER_CHARACTER

    def is_over(tokens: int) -> bool:
        return tokens * CHARACTERS_PER_TOKEN > size or thread_time() > deadline or is_abandoned()

    try:
        blocks = parser.parse(text, {"is_over": is_over})
    except _GiveUpError:
        return None
    attributes = (child.attrs.values() for block in blocks for child in block.children or ())
    link_bytes = sum(len(str(value)) for values in attributes for value in values)
    return blocks if link_bytes <= size * LINK_BYTES_PER_CHARACTER else None


def _check_limits(state: Any, *position: int) -> bool:
    """A rule that matches nothing, and that the parser tries first wherever it goes."""
    if state.level > MAX_DEPTH or state.env["is_over"](len(state.tokens)):
        raise _GiveUpError
    return False
