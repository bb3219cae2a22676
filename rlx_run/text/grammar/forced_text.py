"""Finds where a grammar forces text without end, before llguidance follows it for ever.

Its terminals are greedy. In `A A`, with `A: "x"+`, the first never ends, so an x is always due.
"""

import time

from llguidance import LLMatcher, LLTokenizer

from rlx_run.errors import Message, RlxError
from rlx_run.text.grammar.compiler import LIMITS

MAX_FORCED_BYTES = 10_000  # beyond those that the grammar spells out
MAX_SECONDS = 0.5  # of processor time; in an ambiguous grammar, each byte costs more than the last


class ForcedTextWatch:
    """Follows the reply byte by byte, in a matcher that never skips ahead."""

    def __init__(self, grammar: str) -> None:
        unforced = f'{grammar}\n%llguidance {{"no_forcing": true}}'
        self._matcher = LLMatcher(LLTokenizer("byte"), unforced, log_level=0, limits=LIMITS)
        if self._matcher.is_error():  # as with llguidance's own JSON form
            raise RlxError(Message("{grammar} must be the text of a GBNF or Lark grammar"))
        self._limit, self._at = MAX_FORCED_BYTES + len(grammar), 0

    def look_ahead(self, written: bytes | bytearray) -> None:
        self._matcher.consume_tokens(list(written[self._at :]))
        self._at = max(self._at, len(written))
        deadline = time.thread_time() + MAX_SECONDS
        for _ in range(self._limit):
            if time.thread_time() > deadline:
                break
            allowed = int.from_bytes(self._matcher.compute_bitmask(), "little")
            if allowed.bit_count() != 1 or allowed >> 256:  # a choice, or the end
                return
            self._matcher.consume_token(allowed.bit_length() - 1)
            self._at += 1
        raise RlxError(
            Message(
                "{grammar} forces too much text, or text without end. A repeated item takes all "
                "that it can, so what follows it must begin with another character"
            )
        )
