"""What the engine asks of a backend."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from rlx_run.backends.budget import Budget
from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import RlxError


class Span(NamedTuple):
    """Consecutive tokens of one sequence. They replace whatever it held from `start` on."""

    memory: Any  # from `Backend.new_sequence`
    tokens: Sequence[int]
    start: int
    wanted: int  # how many of the last tokens' logits to return


class Backend(Protocol):
    name: str
    budget: Budget

    def new_sequence(self) -> Any:
        """Memory for one sequence. It grows with use, and is freed with its last reference."""

    def step(self, spans: Sequence[Span]) -> Floats:
        """Runs a ragged batch, and returns the wanted rows of logits, in order."""

    def seconds_by_op(self) -> dict[str, float]:
        """Where the time has gone so far."""


def not_finite() -> RlxError:
    return RlxError("the model computed NaN or infinity; its weights or config are damaged")
