"""The pages of sliding-window layers that are kept, so that other prompts can go on from them.

A sequence frees these pages as its window passes them, and so a prompt can resume only where a
whole window was kept. That is the last one of each sequence, the end of its prompt, and the place
where that prompt parted from an earlier one.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from rlx_run.backends.kv_size import PAGE_TOKENS, Window
from rlx_run.backends.memory import allocate
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.engine.cache.disk import DiskCache

if TYPE_CHECKING:
    from rlx_run.engine.cache.prefixes import Lease, Node

# A prompt that differs from an earlier one only in so many of its last tokens can resume at once.
LONGEST_QUESTION = 512


class KeptWindows:
    def __init__(self, window: Window, disk: DiskCache | None) -> None:
        self._window, self._disk = window, disk
        self.pages: OrderedDict[Node, Bytes] = OrderedDict()  # least recently used first

    def resume(self, lease: "Lease", root: "Node", tokens: list[int], held: int) -> int:
        """Gives the lease the last window that is whole within the first `held` tokens, whose
        nodes it has already, and returns the end of that window."""
        parents, end, pages = [root, *lease.nodes], held, dict[int, Bytes]()
        for at in reversed(range(self._window.pages_seen(end, end).stop)):
            if at < self._window.pages_seen(end, end).start:
                break
            wanted = min(PAGE_TOKENS, end - at * PAGE_TOKENS)
            own = tuple(tokens[at * PAGE_TOKENS : (at + 1) * PAGE_TOKENS])
            found, page = self._best(parents[at], own)
            if found < wanted:
                end, pages = at * PAGE_TOKENS + found, {}
            if page is not None:
                pages[at] = page if found == wanted == PAGE_TOKENS else copy_of(page)
        lease.sequence.window_pages = pages
        lease.offered = self._window.pages_seen(end, end).start
        lease.worth_keeping = (
            self._window.pages_seen(held - PAGE_TOKENS, held),
            self._window.pages_seen(len(tokens) - LONGEST_QUESTION, len(tokens)),
        )
        return end

    def offer(self, lease: "Lease", filled: int) -> None:
        """Keeps those of the lease's first pages that are new, and likely to be of use."""
        new = range(lease.offered, min(filled, len(lease.nodes)))
        self.keep(lease, [at for at in new if any(at in run for run in lease.worth_keeping)])
        lease.offered = max(lease.offered, new.stop)

    def keep(self, lease: "Lease", numbers: Sequence[int]) -> None:
        """The lease must never write these pages again."""
        for at in numbers:
            if (page := lease.sequence.window_pages.get(at)) is not None:
                self.pages.setdefault(lease.nodes[at], page)
                self.pages.move_to_end(lease.nodes[at])

    def trim(self, count: int) -> None:
        while len(self.pages) > max(count, 0):
            self.pages.popitem(last=False)

    def _best(self, parent: "Node", wanted: tuple[int, ...]) -> tuple[int, Bytes | None]:
        """The page that starts with the most of these tokens, and their number."""
        kept = ((count, self.pages[n]) for count, n in parent.matches(wanted) if n in self.pages)
        found, page = next(kept, (0, None))
        if self._disk and (stored := self._disk.load(parent.key, wanted, found, in_window=True)):
            return stored[0], copy_of(stored[1])
        return found, page


def copy_of(page: Bytes) -> Bytes:
    copy = allocate(len(page))
    copy[:] = page
    return copy
