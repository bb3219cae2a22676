"""All the cache groups of one model."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from rlx_run.backends.cache.group import CacheGroup, Part
from rlx_run.backends.cache.states import States
from rlx_run.backends.cache.windows import Windows
from rlx_run.backends.span import MOST_TENTATIVE, PAGE_TOKENS, Sequence, Span
from rlx_run.model import ops
from rlx_run.model.programs import with_inner


class Pages(CacheGroup[Part]):
    """Layers that keep every token. The engine shares and keeps their pages, in its tree."""

    NAME, DISK_TAG = "pages", 0
    new_part = Part

    def extend(self, span: Span) -> None:
        pages = span.sequence.pages
        while self.store.size and len(pages) * PAGE_TOKENS < span.end:
            pages.append(self.store.new())


class CacheGroups:
    def __init__(self, pages: Pages, windows: Windows, states: States) -> None:
        """A group whose entries have no size has no layers."""
        self.pages, self.windows, self.states = pages, windows, states
        self.optional: list[CacheGroup[Any]] = [states, windows]
        self.others = [group for group in self.optional if group.entry_bytes]
        self.can_rewind = all(group.CAN_REWIND for group in self.others)
        self.page_bytes = max(pages.entry_bytes, PAGE_TOKENS)  # Memory is counted in pages.
        for group in self.others:
            group.cost = math.ceil(group.entry_bytes / self.page_bytes)

    @classmethod
    def of(cls, program: list[ops.Op], prefill_chunk: int | None) -> Self:
        """Without a `prefill_chunk`, layers with a window keep every token too."""
        attentions = [op for op in with_inner(program) if isinstance(op, ops.Attention)]
        sliding = [op for op in attentions if op.slides and prefill_chunk]
        nets = [op for op in program if isinstance(op, ops.Recurrent)]
        # A draft block needs the last hidden state, which is as much a part of the state.
        carried = sum(op.width for op in program if isinstance(op, ops.DraftBlock))
        state = carried + sum(op.state_size for op in nets)
        journal = MOST_TENTATIVE * carried + sum(op.journal_size for op in nets)
        window_bytes = PAGE_TOKENS * sum(op.token_bytes for op in sliding)
        return cls(
            Pages(PAGE_TOKENS * sum(op.token_bytes for op in attentions) - window_bytes),
            Windows(
                window_bytes, max((op.window for op in sliding), default=0), prefill_chunk or 0
            ),
            States(4 * state, 4 * journal),
        )

    def bytes_for(self, tokens: int) -> int:
        """The memory that one sequence of this length takes."""
        others = sum(group.entries_for(tokens) * group.entry_bytes for group in self.others)
        return self.pages.entries_for(tokens) * self.page_bytes + others

    def tokens_in(self, size: float) -> int:
        lengths = range(PAGE_TOKENS, (int(size) // self.page_bytes + 1) * PAGE_TOKENS, PAGE_TOKENS)
        return bisect_right(lengths, size, key=self.bytes_for) * PAGE_TOKENS

    def can_resume_at(self, sequence: Sequence, position: int) -> bool:
        return all(group.can_resume_at(sequence, position) for group in self.others)

    def fork(self, source: Sequence, target: Sequence, shared_pages: int) -> None:
        """Copies every group but the pages, which the engine shares itself."""
        for group in self.others:
            group.fork(source, target, shared_pages)

    @contextmanager
    def extending(self, spans: list[Span]) -> Iterator[None]:
        """Surrounds a step."""
        for span, group in itertools.product(spans, (self.pages, *self.others)):
            group.extend(span)
        has_run = False
        try:
            yield
            has_run = True
        finally:
            for span, group in itertools.product(spans, self.others):
                group.settle(span, has_run)
