"""Drafts by a smaller model of the same family, which reads each request's text for itself."""

from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import numpy as np

from rlx_run.backends.base import Backend
from rlx_run.backends.span import Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.prefixes import PrefixCache
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.draft_model.model import DraftModel
from rlx_run.engine.request import Request

# Reading about so many tokens costs the small model what its drafts save on one token of a reply.
READ_PER_TOKEN_SAVED = 32
# It reads a chunk in each step, and must gain on the reply.
LEAST_CHUNK = 32


@dataclass
class Follower:
    """The small model's own sequence for one request."""

    lease: Lease
    computed: int  # of the request's tokens
    tentative: list[int] = field(default_factory=list)  # the proposals that it has run after them


class SmallModel(DraftModel):
    def __init__(self, backend: Backend, vocab_sizes: tuple[int, int], prefill_chunk: int) -> None:
        """`vocab_sizes` are the small model's and the large one's. Their spare rows may differ."""
        self._backend, self._prefill_chunk = backend, max(prefill_chunk, LEAST_CHUNK)
        self._shared_size = min(vocab_sizes)
        self._logits = np.full(vocab_sizes[1], -np.inf, np.float32)
        super().__init__()

    def start_over(self) -> None:
        super().start_over()
        self._cache, self._followers = PrefixCache(self._backend, None), dict[Request, Follower]()

    def sweep(self) -> None:
        """Keeps, for later prompts, the pages of requests that no longer run."""
        super().sweep()
        for request in [request for request in self._followers if not request.lease.pages]:
            follower = self._followers.pop(request)
            self._cache.close(follower.lease, request.tokens[: follower.computed])

    def _catch_up(self, request: Request, most: int) -> int | None:
        tokens = request.tokens
        if not (follower := self._followers.get(request)):
            lease = request.lease.renewed()
            if (found := self._cache.open(lease, tokens, len(tokens) - 1)) is None:
                return None
            follower = self._followers[request] = Follower(lease, found)
        if len(tokens) == follower.computed:  # the last step has not been recorded
            return None
        right = sum(takewhile(bool, map(eq, follower.tentative, tokens[follower.computed :])))
        follower.computed, follower.tentative = min(follower.computed + right, len(tokens) - 1), []
        unread = len(tokens) - follower.computed
        if unread > READ_PER_TOKEN_SAVED * request.longest_draft:
            return None
        if not self._cache.grow(follower.lease, len(tokens) + most):
            return None
        if unread > self._prefill_chunk:
            self._read(request, follower, follower.computed + self._prefill_chunk, wanted=0)
            return None
        return unread

    def _next_logits(self, request: Request, draft: list[int]) -> Floats:
        follower = self._followers[request]
        if draft:
            # Where a proposal could not be taken back, the whole draft runs again as tentative.
            again = draft[-1:] if self._backend.groups.can_rewind else list(draft)
            start, follower.tentative = follower.computed + len(draft) - len(again), list(draft)
            logits = self._backend.step(
                [Span(follower.lease.sequence, again, start, 1, len(again))]
            )
        else:
            logits = self._read(request, follower, len(request.tokens), wanted=1)
        self._logits[: self._shared_size] = logits[0, : self._shared_size]
        return self._logits

    def _read(self, request: Request, follower: Follower, end: int, wanted: int) -> Floats:
        start, last = follower.computed, self._shared_size - 1
        tokens = [min(token, last) for token in request.tokens[start:end]]
        logits = self._backend.step([Span(follower.lease.sequence, tokens, start, wanted)])
        follower.computed = end
        self._cache.publish(follower.lease, request.tokens, end)
        return logits
