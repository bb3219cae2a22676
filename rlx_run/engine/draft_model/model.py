"""A small model that proposes the next tokens of a large one, which checks them in one step.

Like every proposal, these never choose a token, and so change only the time that a reply takes.
"""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from rlx_run.backends.base import Backend
from rlx_run.backends.span import Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.prefixes import PrefixCache
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.draft_model.policy import Chances, Costs
from rlx_run.engine.request import Request
from rlx_run.errors import Message, RlxError, log

# Reading about so many tokens costs the small model what its drafts save on one token of a reply.
READ_PER_TOKEN_SAVED = 32
# It reads a chunk in each step, and must gain on the reply.
LEAST_CHUNK = 32


class Proposal(NamedTuple):
    token: int
    confidence: float


@dataclass
class Follower:
    """The small model's own sequence for one request."""

    lease: Lease
    computed: int  # of the request's tokens. It has also run all the proposals but the last
    proposals: list[Proposal] = field(default_factory=list)


class DraftModel:
    def __init__(self, backend: Backend, vocab_sizes: tuple[int, int], prefill_chunk: int) -> None:
        """`vocab_sizes` are the small model's and the large one's. Their spare rows may differ."""
        self._backend, self._prefill_chunk = backend, max(prefill_chunk, LEAST_CHUNK)
        self._shared_size = min(vocab_sizes)
        self._logits = np.full(vocab_sizes[1], -np.inf, np.float32)
        self.costs = Costs()
        self._chances = defaultdict[bool, Chances](Chances)  # by whether the request samples
        self._has_failed = False
        self.start_over()

    def start_over(self) -> None:
        self._cache, self._followers = PrefixCache(self._backend, None), dict[Request, Follower]()

    def draft(self, request: Request, most: int) -> list[int]:
        chances = self._chances[request.options.temperature > 0]
        if self._has_failed or most < 1 or not self.costs.should_start(chances.overall.value):
            return []
        try:
            follower = self._caught_up(request, chances, most)
            return self._propose(request, follower, chances, most) if follower else []
        except (RlxError, MemoryError) as error:
            log.warning(Message("the draft model has failed, and is no longer used: {}", error))
            self._has_failed = True
            self.start_over()
            return []
        except BaseException:  # Ctrl-C may have left a page with two owners
            self.start_over()
            raise

    def sweep(self) -> None:
        """Keeps, for later prompts, the pages of requests that no longer run."""
        for request in [request for request in self._followers if not request.lease.pages]:
            follower = self._followers.pop(request)
            self._cache.close(follower.lease, request.tokens[: follower.computed])

    def _caught_up(self, request: Request, chances: Chances, most: int) -> Follower | None:
        """None while it has a long prompt still to read, or lacks the memory."""
        tokens = request.tokens
        if not (follower := self._followers.get(request)):
            lease = request.lease.renewed()
            if (found := self._cache.open(lease, tokens, len(tokens) - 1)) is None:
                return None
            follower = self._followers[request] = Follower(lease, found)
        if len(tokens) == follower.computed:  # the last step has not been recorded
            return None
        if proposals := follower.proposals:
            pairs = zip(proposals, tokens[follower.computed :], strict=False)
            right = sum(takewhile(bool, (proposal.token == token for proposal, token in pairs)))
            for at, proposal in enumerate(
                proposals[: min(right + 1, len(tokens) - follower.computed)]
            ):
                chances.learn(proposal.confidence, at < right)
            follower.computed = min(
                follower.computed + min(right, len(proposals) - 1), len(tokens) - 1
            )
            proposals.clear()
        unread = len(tokens) - follower.computed
        if unread > READ_PER_TOKEN_SAVED * request.longest_draft:
            return None
        if not self._cache.grow(follower.lease, len(tokens) + most):
            return None
        if unread > self._prefill_chunk:
            self._read(request, follower, follower.computed + self._prefill_chunk, wanted=0)
            return None
        return follower

    def _propose(
        self, request: Request, follower: Follower, chances: Chances, most: int
    ) -> list[int]:
        draft, chance, sequence = list[int](), 1.0, follower.lease.sequence
        is_timed = len(request.tokens) - follower.computed <= 2
        started, logits = time.perf_counter(), self._read(request, follower, len(request.tokens), 1)
        while True:
            self._logits[: self._shared_size] = logits[0, : self._shared_size]
            proposal = Proposal(*request.sampler.propose(self._logits, len(draft)))
            follower.proposals.append(proposal)
            self.costs.add_proposal(time.perf_counter() - started if is_timed else None)
            chance *= chances.at(proposal.confidence).value
            if not self.costs.pays_to_check(chance):
                return draft
            draft.append(proposal.token)
            if len(draft) == most or not self.costs.pays_to_propose(chance * chances.overall.value):
                return draft
            # Where a proposal could not be taken back, the whole draft runs again as tentative.
            again = draft[-1:] if self._backend.groups.can_rewind else draft
            span = Span(sequence, again, follower.computed + len(draft) - len(again), 1, len(again))
            is_timed, started, logits = True, time.perf_counter(), self._backend.step([span])

    def _read(self, request: Request, follower: Follower, end: int, wanted: int) -> Floats:
        start, last = follower.computed, self._shared_size - 1
        tokens = [min(token, last) for token in request.tokens[start:end]]
        logits = self._backend.step([Span(follower.lease.sequence, tokens, start, wanted)])
        follower.computed = end
        self._cache.publish(follower.lease, request.tokens, end)
        return logits
