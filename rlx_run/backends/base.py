"""What the engine asks of a backend."""

from collections.abc import Iterator
from typing import Protocol

from rlx_run.backends.budget import Budget
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.span import Sequence, Span
from rlx_run.backends.threads import ThreadPool
from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import ModelError, RlxError


class DraftBlock(Protocol):
    def last_hidden(self, sequence: Sequence, end: int) -> Floats:
        """The model's hidden state after the first `end` tokens, from which it can resume."""

    def step(
        self, sequence: Sequence, token: int, position: int, previous: Floats
    ) -> tuple[Floats, Floats]:
        """The next token's logits, and a hidden state for a further step. The page must exist."""


class Backend(Protocol):
    name: str
    budget: Budget
    groups: CacheGroups

    @property
    def pool(self) -> ThreadPool | None:
        """Its threads, which are free between steps."""

    @property
    def draft_block(self) -> DraftBlock | None: ...

    def step(self, spans: list[Span]) -> Floats:
        """Runs a ragged batch, and returns the wanted rows of logits, in order."""

    def seconds_by_op(self) -> dict[str, float]:
        """Where the time has gone so far."""


def prefill(backend: Backend, span: Span, chunk: int) -> Iterator[Floats]:
    """Runs a long span in steps of `chunk` tokens, and yields the logits of each."""
    start = span.start
    while start < span.end:
        end = min(start + chunk, span.end)
        end = span.layout.whole_until(end) if span.layout else end
        tokens = span.tokens[start - span.start : end - span.start]
        wanted = min(len(tokens), max(0, end - span.end + span.wanted))
        part, start = Span(span.sequence, tokens, start, wanted, layout=span.layout), end
        yield backend.step([part])


def not_finite() -> RlxError:
    return ModelError("the model computed NaN or infinity; its weights or config are damaged")
