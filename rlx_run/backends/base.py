"""What the engine asks of a backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rlx_run.backends.budget import PAGE_TOKENS, Budget
from rlx_run.checkpoint.blocks import Bytes, Floats
from rlx_run.errors import ModelError, RlxError


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever it held from `start` on."""

    pages: list[Any]  # the sequence's keys and values. A step adds any pages that it lacks
    tokens: Sequence[int]
    start: int
    wanted: int  # how many of the last tokens' logits to return


class Backend(Protocol):
    name: str
    budget: Budget
    page_bytes: int

    def new_page(self) -> Any:
        """Memory for PAGE_TOKENS positions, which is freed with its last reference."""

    def read_page(self, page: Any) -> Bytes: ...

    def write_page(self, page: Any, content: Bytes) -> None: ...

    def step(self, spans: Sequence[Span]) -> Floats:
        """Runs a ragged batch, and returns the wanted rows of logits, in order."""

    def seconds_by_op(self) -> dict[str, float]:
        """Where the time has gone so far."""


def add_pages(backend: Backend, spans: Sequence[Span]) -> None:
    for pages, tokens, start, _ in spans:
        while len(pages) * PAGE_TOKENS < start + len(tokens):
            pages.append(backend.new_page())


def not_finite() -> RlxError:
    return ModelError("the model computed NaN or infinity; its weights or config are damaged")
