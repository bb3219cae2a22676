"""Recurrent layers. They have one state for all the tokens, which cannot be taken back.

Tokens that may yet be rejected therefore wait in a journal, and the next step adds to the state
those that were kept. Copies are saved at the start of a reply, where prompts part, and at
checkpoints along a prompt, for a later one that ends differently.
"""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from rlx_run.backends.cache.group import KEPT_BYTES, CacheGroup, Disk, Occasion, Part, Place, Prefix
from rlx_run.backends.span import PAGE_TOKENS, Sequence, Span, page_start
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import RlxError

FEWEST_KEPT, MOST_KEPT = 4, 64
# Each step reads and writes every running state, so past this more of them add little speed.
RUNNING_BYTES = 3_000_000_000
MOST_REPLIES_REMEMBERED = 4096
# How far before a reply the last checkpoint lies, give or take a page. Each earlier one is four
# times as far, so a prompt whose last n tokens change reads at most 256 more, or 3n.
NEAREST_CHECKPOINT, CHECKPOINT_SPACING = 224, 4


@dataclass
class StatePart(Part):
    entry: Any = None  # the state, and then the journal
    settled: int = 0  # how many tokens the state has taken in
    journaled: int = 0  # how many more are in the journal
    resumed_from: Place | None = None
    # How many tokens it shares with an earlier prompt that is no earlier turn of its conversation.
    shared: int = 0
    resumed_at: int = 0
    checkpoints: tuple[int, ...] = ()  # the nearest first


class States(CacheGroup[StatePart]):
    NAME, DISK_TAG, CAN_REWIND = "states", -1, False
    new_part = StatePart

    def __init__(self, state_bytes: int, journal_bytes: int) -> None:
        super().__init__(state_bytes + journal_bytes)
        self.state_bytes = state_bytes

    def start_over(self, disk: Disk | None) -> None:
        super().start_over(disk)
        self._replies: OrderedDict[Place, None] = OrderedDict()  # even if their states are gone
        self._checkpoints: set[Place] = set()  # of those that are kept

    @property
    def kept_bytes(self) -> int:
        return self.state_bytes

    def replayed(self, span: Span) -> int:
        """How many tokens of the journal were kept."""
        return (
            span.start - self.part(span.sequence).settled if span.start and self.entry_bytes else 0
        )

    def entries_for(self, length: int) -> int:
        return 1

    def set_limits(self, pages: int, cache_size: int | None) -> None:
        """Saved states take half of the memory at most, since each needs its pages too."""
        running = 1 + pages // self.cost
        kept = running // 2
        if not cache_size:
            running = min(running, max(1, RUNNING_BYTES // self.entry_bytes))
            kept = min(kept, max(FEWEST_KEPT, min(KEPT_BYTES // self.entry_bytes, MOST_KEPT)))
        self.most_running, self.most_kept = running, kept

    def needed(self, sequence: Sequence, length: int) -> int:
        """Sequences wait for each other before they take the last room for a saved state."""
        new = super().needed(sequence, length)
        has_company = self.in_use + new > 1
        return new + 1 if has_company and self.most_kept else new

    def trim(self, count: int) -> None:
        """Drops from the more numerous kind, so that many replies cannot push out a prefix.

        Checkpoints are only a guess, so they go first, until they hold a quarter of the room.
        """
        while len(self.kept) > max(count, 0):
            guesses = [place for place in self.kept if place in self._checkpoints]
            others = [place for place in self.kept if place not in self._checkpoints]
            replies = [place for place in others if place in self._replies]
            prefixes = [place for place in others if place not in self._replies]
            has_too_many = len(guesses) > len(self.kept) // 4 or not others
            oldest = (guesses if has_too_many else max(replies, prefixes, key=len))[0]
            del self.kept[oldest]
            self._checkpoints.discard(oldest)

    def can_resume_at(self, sequence: Sequence, position: int) -> bool:
        part = self.part(sequence)
        return position == 0 or part.settled <= position <= part.settled + part.journaled

    def extend(self, span: Span) -> None:
        self._allocated(span.sequence)
        if not self.can_resume_at(span.sequence, span.start):
            raise RlxError("a failed step has spoilt this sequence's state; start it anew")

    def settle(self, span: Span, has_run: bool) -> None:
        """A step that fails leaves the state half updated, and so of no further use."""
        part = self.part(span.sequence)
        part.settled = span.end - span.tentative if has_run else 0
        part.journaled = span.tentative if has_run else 0

    def fork(self, source: Sequence, target: Sequence, shared_pages: int) -> None:
        old, new = self._allocated(source), self._allocated(target)
        self.store.copy(old.entry, new.entry)
        new.settled, new.journaled = old.settled, old.journaled

    def resume(self, sequence: Sequence, prefix: Prefix) -> int:
        part = self._allocated(sequence)
        part.shared = prefix.length
        for position in range(prefix.length, 0, -1):
            if (place := prefix.place(position // PAGE_TOKENS, position)) in self._replies:
                part.shared = 0
            if (state := self.kept.get(place)) is None and self.disk:
                state = self.disk.load(self, place)
            if state is not None:
                # A state from the disk does not tell its kind, but a prefix ends with a page.
                self._save(place, state, begins_reply=bool(place.tokens))
                self.store.write(part.entry, state)
                part.settled, part.resumed_at, part.resumed_from = position, position, place
                return position
        return 0

    def stops(self, sequence: Sequence, reply_start: int) -> list[int]:
        part, distance, checkpoints = self.part(sequence), NEAREST_CHECKPOINT, list[int]()
        # None is needed just after the place from which this prompt could resume.
        while (at := page_start(reply_start - distance)) > part.resumed_at + PAGE_TOKENS:
            checkpoints.append(at)
            distance *= CHECKPOINT_SPACING
        part.checkpoints = tuple(checkpoints[: max(self.most_kept - 1, bool(self.disk))])
        return [page_start(part.shared), *part.checkpoints]

    def keep(self, sequence: Sequence, prefix: Prefix, occasion: Occasion, room: int) -> None:
        part = self.part(sequence)
        if occasion in ("step", "end") or not 0 < part.settled <= prefix.length:
            return
        # Once a conversation has gone on, its earlier reply is the least likely to be needed.
        earlier = part.resumed_from
        if occasion == "reply" and earlier and earlier in self.kept and earlier in self._replies:
            self.kept.move_to_end(earlier, last=False)
        self.trim(room - 1)
        is_guess = part.settled in part.checkpoints and part.settled != page_start(part.shared)
        goes_to_disk = not is_guess or part.settled == part.checkpoints[0]
        if room or (self.disk and goes_to_disk):
            state = self.store.read(part.entry)[: self.state_bytes].copy()
            place = prefix.place(part.settled // PAGE_TOKENS, part.settled)
            self._checkpoints -= {place}
            self._checkpoints |= {place} if is_guess else set()
            self._save(place, state, occasion == "reply", goes_to_disk)

    def _allocated(self, sequence: Sequence) -> StatePart:
        if (part := self.part(sequence)).entry is None:
            part.entry = self.store.new()
        return part

    def _save(self, place: Place, state: Bytes, begins_reply: bool, to_disk: bool = True) -> None:
        """Adds a copy, or marks one as used."""
        self.kept[place] = state
        self.kept.move_to_end(place)
        if begins_reply:
            self._replies[place] = None
            self._replies.move_to_end(place)
            if len(self._replies) > MOST_REPLIES_REMEMBERED:
                self._replies.popitem(last=False)
        if self.disk and to_disk:
            self.disk.save(self, place, state)
