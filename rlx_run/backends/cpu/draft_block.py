"""Runs a model's draft block, which needs keys and values of its own for every position.

Those of a position depend on its token and on the hidden state before it. The last hidden state is
therefore carried from step to step, as the start of the sequence's state. Those of tentative tokens
follow its journal.
"""

import numpy as np

from rlx_run.backends.base import not_finite
from rlx_run.backends.cache.states import States
from rlx_run.backends.cpu.lowering import Lowering
from rlx_run.backends.span import MOST_TENTATIVE, Sequence, Span
from rlx_run.backends.threads import ThreadPool
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.native import core

ALIGNMENT = 64  # of the rest of the state


class CpuDraftBlock:
    def __init__(
        self,
        op: ops.DraftBlock,
        matrices: dict[Tensor, list[core.Matrix]],
        tier: str,
        states: States,
        pool: ThreadPool,
    ) -> None:
        self.lowered = Lowering(op.program, matrices, tier, emitted=op.results.hidden)
        self.width, self._states, self._pool = op.width, states, pool
        self.carried_bytes = 4 * op.width + -4 * op.width % ALIGNMENT
        self.journal_bytes = 4 * op.width * MOST_TENTATIVE

    def last_hidden(self, sequence: Sequence, end: int) -> Floats:
        carried, journal = self._memory(sequence)
        kept = end - self._states.part(sequence).settled
        return np.zeros_like(carried) if end == 0 else journal[kept - 1] if kept > 0 else carried

    def follow(self, spans: list[Span], hidden: Floats) -> None:
        """Takes in a step of the model, and the hidden state of each of its tokens."""
        previous, at = np.empty_like(hidden), 0
        for span in spans:
            own, settled = hidden[at : at + len(span.tokens)], len(span.tokens) - span.tentative
            previous[at] = self.last_hidden(span.sequence, span.start)
            previous[at + 1 : at + len(own)] = own[:-1]
            carried, journal = self._memory(span.sequence)
            carried[:] = own[settled - 1] if settled else previous[at]
            journal[: span.tentative] = own[settled:]
            at += len(own)
        self._run([span._replace(wanted=0) for span in spans], previous)  # a NaN spoils only drafts

    def step(
        self, sequence: Sequence, token: int, position: int, previous: Floats
    ) -> tuple[Floats, Floats]:
        if (results := self._run([Span(sequence, [token], position, 1)], previous[None])) is None:
            raise not_finite()
        return results[0][0], results[1][0]

    def _run(self, spans: list[Span], previous: Floats) -> tuple[Floats, Floats] | None:
        wanted, result = sum(span.wanted for span in spans), self.lowered.result
        logits, hidden = (np.empty((wanted, n), np.float32) for n in (result.width, self.width))
        parts: list[core._Span] = []
        for span in spans:
            pages = [page.for_drafts for page in span.sequence.pages]
            parts.append((span.tokens, span.start, span.wanted, pages, None, 0, 0, 0, [], 0, None))
        with self._pool.turn() as threads:
            is_finite = self.lowered.program.run(threads, parts, result, logits, previous, hidden)
        return (logits, hidden) if is_finite else None

    def _memory(self, sequence: Sequence) -> tuple[Floats, Floats]:
        floats: Floats = self._states.part(sequence).entry.view(np.float32)
        return floats[: self.width], floats[-self.journal_bytes // 4 :].reshape(-1, self.width)
