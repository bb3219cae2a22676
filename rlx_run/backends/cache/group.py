"""What the engine may ask of the memory of any kind of layer."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar, cast

from rlx_run.backends.cache.store import HostStore, Store
from rlx_run.backends.span import PAGE_TOKENS, Sequence, Span
from rlx_run.checkpoint.blocks import Bytes

# Unless the cache has a given size, each group keeps finished prompts up to the lesser of these.
KEPT_BYTES, KEPT_TOKENS = 512_000_000, 16384
MOST_KEPT_TOKENS = 1 << 20  # if their pages are empty, because every layer has a window
# Why a group is asked to keep something: a step has run, or has reached a prefix that prompts
# share, a checkpoint along a prompt or the start of a reply, or the sequence has ended.
Occasion = Literal["step", "stop", "reply", "end"]


class Place(NamedTuple):
    """A prefix of a sequence, which names whatever is kept for it."""

    page: bytes  # the key of some whole pages
    tokens: tuple[int, ...]  # that follow them


class Prefix(NamedTuple):
    """The first `length` tokens of a sequence."""

    tokens: list[int]
    length: int
    prompt_end: int
    key_of: Callable[[int], bytes]  # so many of its first pages

    def place(self, page: int, end: int) -> Place:
        return Place(self.key_of(page), tuple(self.tokens[page * PAGE_TOKENS : end]))

    def places_of(self, page: int) -> list[Place]:
        """A page is also named for the end of the prompt, where a later one may part from it."""
        start, end = page * PAGE_TOKENS, min((page + 1) * PAGE_TOKENS, self.length)
        ends = [end, self.prompt_end] if start < self.prompt_end < end else [end]
        return [self.place(page, one) for one in ends]


class Disk(Protocol):
    def load(self, group: "CacheGroup[Any]", place: Place) -> Bytes | None: ...

    def save(self, group: "CacheGroup[Any]", place: Place, content: Bytes) -> None:
        """The content must never change."""


@dataclass
class Part:
    """What one sequence has of a group."""

    reserved: int = 0  # entries


P = TypeVar("P", bound=Part)


class CacheGroup(Generic[P]):
    """The layers of one kind. Their memory comes in entries, of which some are kept for reuse."""

    NAME: ClassVar[str]  # of its entries, in the statistics
    DISK_TAG: ClassVar[int]  # that sets its files apart
    # If not, it resumes only where a step ended and it was asked to keep a copy.
    CAN_REWIND: ClassVar[bool] = True
    new_part: Callable[[], P]

    def __init__(self, entry_bytes: int) -> None:
        """A backend may replace the store. The budget counts `entry_bytes`."""
        self.entry_bytes, self.store = entry_bytes, cast(Store, HostStore(entry_bytes))
        self.cost, self.most_kept, self.most_running = 1, 0, math.inf  # the cost is in pages
        self.start_over(None)

    def start_over(self, disk: Disk | None) -> None:
        self.disk, self.in_use = disk, 0
        self.kept: OrderedDict[Place, Any] = OrderedDict()  # the first to go is first

    def part(self, sequence: Sequence) -> P:
        part: P = sequence.parts.get(self) or sequence.parts.setdefault(self, self.new_part())
        return part

    @property
    def kept_bytes(self) -> int:
        """The size of an entry that is kept, or on disk."""
        return self.store.size

    # Its share of the memory.

    def entries_for(self, length: int) -> int:
        """The most that a sequence of so many tokens holds."""
        return math.ceil(length / PAGE_TOKENS)

    def set_limits(self, pages: int, cache_size: int | None) -> None:
        """Sizes the group for a memory that holds `pages` beside one sequence's entries."""

    def needed(self, sequence: Sequence, length: int) -> int:
        """How many entries must be free for it to grow to this length."""
        return max(0, self.entries_for(length) - self.part(sequence).reserved)

    def reserve(self, sequence: Sequence, length: int) -> None:
        """Entries that sequences share are counted for each."""
        part = self.part(sequence)
        more = max(0, self.entries_for(length) - part.reserved)
        part.reserved, self.in_use = part.reserved + more, self.in_use + more

    @property
    def spare(self) -> int:
        """How many kept entries may be dropped before any page is."""
        return 0

    def trim(self, count: int) -> None:
        while len(self.kept) > max(count, 0):
            self.kept.popitem(last=False)

    # A step.

    def can_resume_at(self, sequence: Sequence, position: int) -> bool:
        return True

    def extend(self, span: Span) -> None:
        """Adds the memory that the span will write."""

    def settle(self, span: Span, has_run: bool) -> None:
        """After a step, which may have failed."""

    # Sharing.

    def fork(self, source: Sequence, target: Sequence, shared_pages: int) -> None:
        """The first `shared_pages` will never be written again."""

    def resume(self, sequence: Sequence, prefix: Prefix) -> int:
        """Gives it what was kept for as much of the prefix as can be, and returns that length."""
        return prefix.length

    def stops(self, sequence: Sequence, reply_start: int) -> list[int]:
        """Where a step should end, so that the group can keep a prefix that others may share."""
        return []

    def keep(self, sequence: Sequence, prefix: Prefix, occasion: Occasion, room: int) -> None:
        """The sequence has computed the prefix. `room` is the most entries that may be kept."""

    def forget(self, place: Place) -> None:
        """The engine has dropped the page that ends here."""

    def for_disk(self, prefix: Prefix) -> Iterator[tuple[Place, Any]]:
        """Kept entries that are yet to be saved for a finished sequence, most useful first."""
        return iter(())


def most_kept_tokens(token_bytes: int, cache_size: int | None) -> int:
    if cache_size:
        return cache_size // token_bytes if token_bytes else MOST_KEPT_TOKENS
    return min(KEPT_TOKENS, KEPT_BYTES // max(token_bytes, 1))
