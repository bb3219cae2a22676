"""Finds the calls of a model that made them before it closed its reasoning.

A model also drafts calls as it thinks. So they count only if they are its last words.
"""

from collections.abc import Callable

from rlx_run.text.tools.calls import ToolCall
from rlx_run.text.tools.finder import CallFinder

MOST_CALLS = 16  # that are looked for at the end


class CallsInReasoning:
    """Holds the reasoning back from its first call on, until that is known to be a draft."""

    def __init__(self, opening: str, new_finder: Callable[[], CallFinder]) -> None:
        self._opening, self._new_finder, self._held = opening, new_finder, ""

    def push(self, text: str) -> str:
        held, opening = self._held + text, self._opening
        if (at := held.find(opening)) < 0:
            at = len(held) - next(
                n for n in range(len(opening), -1, -1) if held.endswith(opening[:n])
            )
        self._held = held[at:]
        return held[:at]

    def release(self) -> str:
        held, self._held = self._held, ""
        return held

    def finish(self) -> tuple[str, tuple[ToolCall, ...]]:
        """The rest of the reasoning and its calls, for a reply that ended with no answer."""
        before, *bodies = self.release().split(self._opening)
        blocks = [self._opening + body for body in bodies]
        for first in range(max(0, len(blocks) - MOST_CALLS), len(blocks)):
            text, calls = self._new_finder().push("".join(blocks[first:]), last=True)
            if calls and not text.strip():
                return before + "".join(blocks[:first]), calls
        return before + "".join(blocks), ()
