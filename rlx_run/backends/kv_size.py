"""How much memory keys and values take. Layers with a sliding window have pages of their own."""

import math
from dataclasses import dataclass

from rlx_run.model import ops
from rlx_run.native import core

PAGE_TOKENS = core.PAGE_TOKENS
# A step may start so far before the last one, when the tokens of a draft are taken back.
LONGEST_RETREAT = PAGE_TOKENS


@dataclass(frozen=True)
class Window:
    tokens: int
    page_bytes: int
    most_pages: int  # that one sequence holds at a time

    @classmethod
    def of(cls, program: list[ops.Op], prefill_chunk: int) -> "Window":
        if not (sliding := [op for op in program if isinstance(op, ops.Attention) and op.window]):
            return NO_WINDOW
        tokens = max(op.window for op in sliding)
        held = LONGEST_RETREAT + tokens + max(prefill_chunk, PAGE_TOKENS)
        page_bytes = PAGE_TOKENS * sum(op.token_bytes for op in sliding)
        return cls(tokens, page_bytes, math.ceil(held / PAGE_TOKENS) + 1)

    def pages_seen(self, start: int, end: int) -> range:
        """The numbers of those that the tokens from `start` up to `end` read or write."""
        first = max(0, start - self.tokens + 1) // PAGE_TOKENS
        return range(first, math.ceil(end / PAGE_TOKENS)) if self.tokens else range(0)

    def pages_held(self, length: int) -> int:
        """At most, by a sequence of so many tokens."""
        return min(math.ceil(length / PAGE_TOKENS), self.most_pages)


NO_WINDOW = Window(0, 0, 0)


@dataclass(frozen=True)
class KvSize:
    """How the keys and values of one sequence grow with its length."""

    token_bytes: int  # in the layers that keep every token
    window: Window

    @classmethod
    def of(cls, program: list[ops.Op], window: Window) -> "KvSize":
        return cls(ops.kv_bytes(program) - window.page_bytes // PAGE_TOKENS, window)

    @property
    def page_bytes(self) -> int:
        """Never 0, since the cache counts its memory in pages."""
        return PAGE_TOKENS * max(self.token_bytes, 1)

    def bytes_for(self, tokens: int) -> int:
        in_window = self.window.pages_held(tokens) * self.window.page_bytes
        return math.ceil(tokens / PAGE_TOKENS) * self.page_bytes + in_window

    def tokens_in(self, size: float) -> int:
        unslid = int(size) // (self.page_bytes + self.window.page_bytes)
        slid = (int(size) - self.window.most_pages * self.window.page_bytes) // self.page_bytes
        return max(unslid, slid) * PAGE_TOKENS
