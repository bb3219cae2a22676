"""Drafts by the model's own draft block, whose memory is a part of each request's."""

from rlx_run.backends.base import DraftBlock
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.draft_model.model import DraftModel
from rlx_run.engine.request import Request


class OwnBlock(DraftModel):
    _hidden: Floats  # from the step that made the last proposal

    def __init__(self, block: DraftBlock) -> None:
        self._block = block
        super().__init__()

    def _catch_up(self, request: Request, most: int) -> int | None:
        return 1  # It has followed each step of the model.

    def _next_logits(self, request: Request, draft: list[int]) -> Floats:
        sequence, last = request.lease.sequence, len(request.tokens) - 1
        previous = self._hidden if draft else self._block.last_hidden(sequence, last)
        token = (draft or request.tokens)[-1]
        logits, self._hidden = self._block.step(sequence, token, last + len(draft), previous)
        return logits
