"""Splits a long text into passages that each fit a model, where a reader would pause."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator

# In order of preference: a blank line, the end of a sentence, the end of a line, and a space.
PAUSES = [re.compile(one) for one in (r"\n[ \t]*\n", r"[.!?]\s|[\u3002\uff01\uff1f]", r"\n", r"\s")]
TEXT = re.compile(r"\S")
FIRST_GUESS = 512  # characters
STEPS = 64  # in which the longest passage that fits is looked for


def passages(text: str, fits: Callable[[str], bool]) -> Iterator[tuple[int, int]]:
    """The start and end of each. They do not overlap, and only white space is between them."""
    end, size = 0, FIRST_GUESS
    while found := TEXT.search(text, end):
        start = found.start()
        passage = _first_passage(text, start, size, fits)
        end, size = start + len(passage), max(2 * len(passage), FIRST_GUESS)
        yield start, end


def _first_passage(text: str, start: int, size: int, fits: Callable[[str], bool]) -> str:
    while fits((window := text[start : start + size]).rstrip()):
        if start + size >= len(text):
            return window.rstrip()
        size *= 2
    sizes = range(1, len(window), 1 + len(window) // STEPS)
    too_long = bisect_left(sizes, True, key=lambda size: not fits(window[:size].rstrip()))
    longest = sizes[too_long - 1] if too_long else 1
    for pause in PAUSES:
        ends = [match.end() for match in pause.finditer(window, longest // 2, longest)]
        if ends and fits(passage := window[: ends[-1]].rstrip()):
            return passage
    return window[:longest].rstrip()
