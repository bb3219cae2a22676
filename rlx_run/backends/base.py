"""What the engine asks of a backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from rlx_run.backends.budget import Budget
from rlx_run.backends.cpu.threads import ThreadPool
from rlx_run.backends.kv_size import LONGEST_RETREAT, PAGE_TOKENS, Window
from rlx_run.backends.memory import allocate
from rlx_run.backends.sequence import Sequence
from rlx_run.checkpoint.blocks import Bytes, Floats
from rlx_run.errors import ModelError, RlxError


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever it held from `start` on."""

    sequence: Sequence  # a step adds any memory that it lacks
    tokens: list[int]
    start: int
    wanted: int  # how many of the last tokens' logits to return
    tentative: int = 0  # how many of the last tokens the next span may replace
    second: int = 0  # in a pair of texts for an encoder, the position at which the second begins

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    @property
    def replayed(self) -> int:
        """How many tokens of the journal were kept."""
        has_past = self.start and self.sequence.state is not None
        return self.start - self.sequence.settled if has_past else 0


class Backend(Protocol):
    name: str
    budget: Budget
    page_bytes: int
    state_bytes: int  # of one sequence; 0 unless the model has recurrent layers
    journal_bytes: int

    @property
    def pool(self) -> ThreadPool | None:
        """Its threads, which are free between steps."""

    def new_page(self) -> Any:
        """Memory for PAGE_TOKENS positions, which is freed with its last reference."""

    def read_page(self, page: Any) -> Bytes: ...

    def write_page(self, page: Any, content: Bytes) -> None: ...

    def step(self, spans: list[Span]) -> Floats:
        """Runs a ragged batch, and returns the wanted rows of logits, in order."""

    def seconds_by_op(self) -> dict[str, float]:
        """Where the time has gone so far."""


def add_state(backend: Backend, sequence: Sequence) -> None:
    if backend.state_bytes and sequence.state is None:
        sequence.state = allocate(backend.state_bytes + backend.journal_bytes)


@contextmanager
def extending(backend: Backend, spans: list[Span]) -> Iterator[None]:
    """Surrounds a step. One that fails leaves states half updated, and so of no further use."""
    for span in spans:
        sequence = span.sequence
        add_state(backend, sequence)
        if not sequence.can_resume_at(span.start):
            raise RlxError("a failed step has spoilt this sequence's state; start it anew")
        while backend.page_bytes and len(sequence.pages) * PAGE_TOKENS < span.end:
            sequence.pages.append(backend.new_page())
        _slide(backend.budget.window, span)
    try:
        yield
        for span in spans:
            span.sequence.settled = span.end - span.tentative
            span.sequence.journaled = span.tentative
    except BaseException:
        for span in spans:
            span.sequence.settled = span.sequence.journaled = 0
        raise


def _slide(window: Window, span: Span) -> None:
    """Frees the pages behind the window, and adds those that the span will write."""
    pages = span.sequence.window_pages
    first_kept = window.pages_seen(span.start - LONGEST_RETREAT, span.end).start
    for at in [at for at in pages if at < first_kept]:
        del pages[at]
    for at in window.pages_seen(span.start, span.end):
        if at not in pages:
            assert at * PAGE_TOKENS >= span.start, "the window has left this page behind"
            pages[at] = allocate(window.page_bytes)


def prefill(backend: Backend, span: Span, chunk: int) -> Iterator[Floats]:
    """Runs a long span in steps of `chunk` tokens, and yields the logits of each."""
    for at in range(0, len(span.tokens), chunk):
        tokens = span.tokens[at : at + chunk]
        wanted = min(len(tokens), max(0, at + len(tokens) - len(span.tokens) + span.wanted))
        yield backend.step([Span(span.sequence, tokens, span.start + at, wanted)])


def not_finite() -> RlxError:
    return ModelError("the model computed NaN or infinity; its weights or config are damaged")
