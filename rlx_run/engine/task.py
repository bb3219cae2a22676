"""What the scheduler runs: a sequence of tokens, some of whose logits are wanted."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.sampling import Sampler
from rlx_run.model.vision.layout import Encoding, Layout


class Task(ABC):
    # A task that continues another's tokens starts from a copy of that one's pages.
    parent: "Task | None" = None
    error: Exception | None = None
    cancelled = False  # Any thread may set it.
    # Each token of such a task sees the later ones too, so one step runs all, and none is reused.
    is_indivisible = False
    second = 0  # in a pair of texts for an encoder, the position at which the second begins
    layout: Layout | None = None  # of its pictures
    reply_start = 0  # how many of its first tokens the next turn of a conversation will repeat

    def __init__(self, tokens: list[int], lease: Lease) -> None:
        self.tokens = tokens
        self.computed = 0  # how many of them the backend holds
        self.lease = lease
        self.branches: list[Task] = []  # that are running or waiting; it is paused meanwhile
        self.later_branches: Iterator[Task] | None = None  # made as there is room for them

    @property
    @abstractmethod
    def done(self) -> bool: ...

    @property
    @abstractmethod
    def first_wanted(self) -> int:
        """The place of the first token whose logits are still needed."""

    @property
    def has_news(self) -> bool:
        """Whether its owner has something to read."""
        return self.done

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the cache."""
        return 0 if self.is_indivisible else self.first_wanted

    @property
    def ready_until(self) -> int:
        """How far it can be computed before another picture must be encoded."""
        run = self.layout and self.layout.first_unready(self.computed)
        return max(run.start, self.computed) if run else len(self.tokens)

    @property
    def awaited(self) -> Encoding | None:
        """The picture without which it cannot go on, now that it has its memory."""
        if not (self.layout and self.lease.pages) or self.done:
            return None
        run = self.layout.first_unready(self.computed)
        return run.encoding if run and run.start <= self.computed else None

    @property
    def is_decoding(self) -> bool:
        return False

    @property
    def ready_sampler(self) -> Sampler | None:
        """The one that will draw a token from the next row of logits, just as that row is."""
        return None

    @property
    def is_scored(self) -> bool:
        """Whether it wants rows of logits for tokens that are known already."""
        return self.parent is not None or self.first_wanted < len(self.tokens) - 1

    @property
    def shareable(self) -> int:
        """How many of its tokens are computed, and worth keeping for other tasks."""
        return min(self.computed, len(self.parent.tokens)) if self.parent else self.computed

    def begin(self, cached: int) -> bool:
        """Goes on from so many tokens. True if this is the start of a request."""
        self.computed = cached
        return False

    def draft(self, most: int) -> list[int]:
        """Likely next tokens, for a step to run after the last one."""
        return []

    @abstractmethod
    def record(self, ran: Sequence[int], logits: Floats) -> None:
        """Takes the tokens that a step ran, and the rows of logits for the last of them."""

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error
