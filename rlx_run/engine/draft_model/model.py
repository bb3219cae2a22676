"""Proposes the next tokens of a large model, which checks them in one step.

Like every proposal, these never choose a token, and so change only the time that a reply takes.
"""

import time
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import NamedTuple

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.draft_model.policy import Chances, Costs
from rlx_run.engine.request import Request
from rlx_run.errors import Message, RlxError, log


class Proposal(NamedTuple):
    position: int
    token: int
    confidence: float


class DraftModel(ABC):
    def __init__(self) -> None:
        self.costs = Costs()
        self._chances = defaultdict[bool, Chances](Chances)  # by whether the request samples
        self._has_failed = False
        self.start_over()

    def start_over(self) -> None:
        self._proposals: dict[Request, list[Proposal]] = {}  # of each one's last draft

    def sweep(self) -> None:
        self._proposals = {one: made for one, made in self._proposals.items() if not one.done}

    def draft(self, request: Request, most: int) -> list[int]:
        """The request must have pages for so many more tokens."""
        chances = self._chances[request.options.temperature > 0]
        self._learn(request, chances)
        if self._has_failed or most < 1 or not self.costs.should_start(chances.overall.value):
            return []
        try:
            unread = self._catch_up(request, most)
            return [] if unread is None else self._propose(request, chances, most, unread)
        except (RlxError, MemoryError) as error:
            log.warning(Message("the draft model has failed, and is no longer used: {}", error))
            self._has_failed = True
            self.start_over()
            return []
        except BaseException:  # Ctrl-C may have left a page with two owners
            self.start_over()
            raise

    @abstractmethod
    def _catch_up(self, request: Request, most: int) -> int | None:
        """How many tokens its first step reads. None while it is far behind, or lacks memory."""

    @abstractmethod
    def _next_logits(self, request: Request, draft: list[int]) -> Floats:
        """After the request's tokens and this draft, which grows by a token between calls."""

    def _learn(self, request: Request, chances: Chances) -> None:
        """From the last proposals, up to the first that was wrong."""
        for position, token, confidence in self._proposals.pop(request, ()):
            if position >= len(request.tokens):
                break
            chances.learn(confidence, is_right := request.tokens[position] == token)
            if not is_right:
                break

    def _propose(self, request: Request, chances: Chances, most: int, unread: int) -> list[int]:
        draft, chance, proposals = list[int](), 1.0, self._proposals.setdefault(request, [])
        while True:
            started = time.perf_counter()
            token, confidence = request.sampler.propose(
                self._next_logits(request, draft), len(draft)
            )
            proposals.append(Proposal(len(request.tokens) + len(draft), token, confidence))
            self.costs.add_proposal(time.perf_counter() - started if draft or unread <= 2 else None)
            chance *= chances.at(confidence).value
            if not self.costs.pays_to_check(chance):
                return draft
            draft.append(token)
            if len(draft) == most or not self.costs.pays_to_propose(chance * chances.overall.value):
                return draft
