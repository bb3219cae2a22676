"""Layers with a sliding window. A sequence frees their pages as its window passes them.

A prompt can therefore resume only where a whole window was kept. That is the last one of each
sequence, the end of its prompt, and the place where that prompt parted from an earlier one.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from rlx_run.backends.cache.group import (
    CacheGroup,
    Disk,
    Occasion,
    Part,
    Place,
    Prefix,
    most_kept_tokens,
)
from rlx_run.backends.cache.store import entry_with
from rlx_run.backends.span import PAGE_TOKENS, Sequence, Span

# A step may start so far before the last one, when the tokens of a draft are taken back.
LONGEST_RETREAT = PAGE_TOKENS
# A prompt that differs from an earlier one only in so many of its last tokens can resume at once.
LONGEST_QUESTION = 512
FEWEST_KEPT_WINDOWS = 2


@dataclass
class WindowPart(Part):
    pages: dict[int, Any] = field(default_factory=dict)  # by their numbers
    worth_keeping: tuple[range, ...] = ()
    offered: int = 0  # the pages before this one were kept or passed over


class Windows(CacheGroup[WindowPart]):
    NAME, DISK_TAG = "window_pages", -2
    new_part = WindowPart

    def __init__(self, entry_bytes: int, tokens: int, prefill_chunk: int) -> None:
        super().__init__(entry_bytes)
        self.tokens = tokens
        held = LONGEST_RETREAT + tokens + max(prefill_chunk, PAGE_TOKENS)
        self.most_pages = math.ceil(held / PAGE_TOKENS) + 1  # that one sequence holds at a time

    def start_over(self, disk: Disk | None) -> None:
        super().start_over(disk)
        # A kept page in which a prompt ended has that as a second name, and counts only once.
        self._endings = WeakValueDictionary[Place, Any]()

    def pages_seen(self, start: int, end: int) -> range:
        """The numbers of those that the tokens from `start` up to `end` read or write."""
        first = max(0, start - self.tokens + 1) // PAGE_TOKENS
        return range(first, math.ceil(end / PAGE_TOKENS)) if self.tokens else range(0)

    def entries_for(self, length: int) -> int:
        return min(super().entries_for(length), self.most_pages)

    def set_limits(self, pages: int, cache_size: int | None) -> None:
        usual = most_kept_tokens(self.entry_bytes // PAGE_TOKENS, cache_size) // PAGE_TOKENS
        self.most_kept = max(usual, FEWEST_KEPT_WINDOWS * self.most_pages)

    @property
    def spare(self) -> int:
        return len(self.kept) - self.most_pages  # One window outlasts the other layers' pages.

    def extend(self, span: Span) -> None:
        pages = self.part(span.sequence).pages
        first_kept = self.pages_seen(span.start - LONGEST_RETREAT, span.end).start
        for at in [at for at in pages if at < first_kept]:
            del pages[at]
        for at in self.pages_seen(span.start, span.end):
            if at not in pages:
                assert at * PAGE_TOKENS >= span.start, "the window has left this page behind"
                pages[at] = self.store.new()

    def fork(self, source: Sequence, target: Sequence, shared_pages: int) -> None:
        self.part(target).pages = {
            at: page if at < shared_pages else entry_with(self.store, self.store.read(page))
            for at, page in self.part(source).pages.items()
        }

    def resume(self, sequence: Sequence, prefix: Prefix) -> int:
        part, end, length = self.part(sequence), prefix.length, len(prefix.tokens)
        for at in reversed(range(self.pages_seen(end, end).stop)):
            if at < self.pages_seen(end, end).start:
                break
            wanted = min(PAGE_TOKENS, end - at * PAGE_TOKENS)
            found, page = self._longest_kept(prefix, at)
            if found < wanted:
                end, part.pages = at * PAGE_TOKENS + found, {}
            if page is not None:
                is_final = found == wanted == PAGE_TOKENS
                part.pages[at] = page if is_final else entry_with(self.store, self.store.read(page))
        part.offered = self.pages_seen(end, end).start
        part.worth_keeping = (
            self.pages_seen(prefix.length - PAGE_TOKENS, prefix.length),
            self.pages_seen(length - LONGEST_QUESTION, length),
        )
        return end

    def keep(self, sequence: Sequence, prefix: Prefix, occasion: Occasion, room: int) -> None:
        part = self.part(sequence)
        new = range(part.offered, prefix.length // PAGE_TOKENS)
        numbers = [at for at in new if any(at in run for run in part.worth_keeping)]
        if occasion == "end":
            numbers = [at for at in sorted(part.pages) if at * PAGE_TOKENS < prefix.length]
        part.offered = max(part.offered, new.stop)
        for at in filter(part.pages.__contains__, numbers):
            place, *endings = prefix.places_of(at)
            self._endings |= dict.fromkeys(endings, self.kept.setdefault(place, part.pages[at]))
            self.kept.move_to_end(place)

    def forget(self, place: Place) -> None:
        self.kept.pop(place, None)

    def for_disk(self, prefix: Prefix) -> Iterator[tuple[Place, Any]]:
        for at in reversed(range(math.ceil(prefix.length / PAGE_TOKENS))):
            if (page := self.kept.get((places := prefix.places_of(at))[0])) is not None:
                yield from ((place, page) for place in places)

    def _longest_kept(self, prefix: Prefix, at: int) -> tuple[int, Any]:
        """The page that holds the most of the tokens that belong in page `at`, and their number."""
        start = at * PAGE_TOKENS
        for end in range(min(start + PAGE_TOKENS, len(prefix.tokens)), start, -1):
            place = prefix.place(at, end)
            if (page := self.kept.get(place, self._endings.get(place))) is not None:
                return end - start, page
            if self.disk and (content := self.disk.load(self, place)) is not None:
                return end - start, entry_with(self.store, content)
        return 0, None
