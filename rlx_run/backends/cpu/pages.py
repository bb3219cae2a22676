"""The CPU's pages of keys and values."""

from rlx_run.backends.cache.store import HostStore
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.native import core


class Page(core.Page):
    """The native code checks a page once, when it is made, and not in each step."""

    def __init__(self, memory: Bytes, own_bytes: int) -> None:
        super().__init__(memory)
        self.memory = memory
        self.for_drafts = core.Page(memory[own_bytes:]) if own_bytes < len(memory) else None


class PageStore(HostStore):
    def __init__(self, own_bytes: int, draft_bytes: int) -> None:
        """A draft block's keys and values follow the model's, so every cache holds both."""
        super().__init__(own_bytes + draft_bytes)
        self._own_bytes = own_bytes

    def new(self) -> Page:
        return Page(super().new(), self._own_bytes)

    def read(self, entry: Page) -> Bytes:
        return entry.memory
