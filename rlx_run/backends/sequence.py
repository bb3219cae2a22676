"""What a backend remembers of one sequence of tokens.

Attention keeps each token's keys and values in pages, so it can go on from any position. A
recurrent layer keeps one state for all the tokens, which cannot be taken back. Tokens that may yet
be rejected therefore wait in a journal, and the next step adds to the state those that were kept.
Layers with a sliding window have pages of their own, and only for the latest tokens.
"""

from dataclasses import dataclass, field
from typing import Any

from rlx_run.checkpoint.blocks import Bytes


@dataclass(eq=False)
class Sequence:
    pages: list[Any] = field(default_factory=list)
    state: Bytes | None = None  # of the recurrent layers, if there are any, and then the journal
    settled: int = 0  # how many tokens the state has taken in
    journaled: int = 0  # how many more are in the journal
    window_pages: dict[int, Bytes] = field(default_factory=dict)  # by their number

    def can_resume_at(self, position: int) -> bool:
        is_known = self.settled <= position <= self.settled + self.journaled
        return self.state is None or position == 0 or is_known

    def restore(self, saved: Bytes, settled: int, journaled: int = 0) -> None:
        """Takes a copy of a state, and of a journal if `saved` has one."""
        assert self.state is not None
        self.state[: len(saved)] = saved
        self.settled, self.journaled = settled, journaled
