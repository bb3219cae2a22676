"""One text that is being embedded or ranked."""

from collections.abc import Sequence

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.task import Task


class Embedding(Task):
    """It wants one row, which the model gives at the text's last token."""

    def __init__(self, ids: list[int], lease: Lease, is_indivisible: bool, second: int) -> None:
        super().__init__(ids, lease)
        self.is_indivisible, self.second = is_indivisible, second
        self.row: Floats | None = None

    @property
    def done(self) -> bool:
        return self.row is not None or self.error is not None or self.cancelled

    @property
    def first_wanted(self) -> int:
        return len(self.tokens) - 1

    def begin(self, cached: int) -> bool:
        super().begin(cached)
        return True

    def record(self, ran: Sequence[int], logits: Floats) -> None:
        self.computed += len(ran)
        if len(logits):
            self.row = logits[0]
