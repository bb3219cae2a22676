"""What a step runs: some tokens of each of several sequences."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rlx_run.model.vision.layout import Layout
from rlx_run.native import core

PAGE_TOKENS, MOST_TENTATIVE = core.PAGE_TOKENS, core.MOST_TENTATIVE


@dataclass(eq=False)
class Sequence:
    """What a backend remembers of one sequence of tokens."""

    pages: list[Any] = field(default_factory=list)  # of the layers that keep every token
    parts: dict[object, Any] = field(default_factory=dict)  # of each other cache group


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever it held from `start` on."""

    sequence: Sequence  # a step adds any memory that it lacks
    tokens: list[int]
    start: int
    wanted: int  # how many of the last tokens' logits to return
    tentative: int = 0  # how many of the last tokens the next span may replace
    second: int = 0  # in a pair of texts for an encoder, the position at which the second begins
    layout: Layout | None = None  # of the sequence's pictures, whose vectors must be ready

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def page_start(position: int) -> int:
    return position - position % PAGE_TOKENS
