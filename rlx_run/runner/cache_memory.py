"""A runner's memory for sequences, as a server that shares memory among models sees it."""

from rlx_run.backends.base import Backend
from rlx_run.runner.driver import Driver


class CacheMemory:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    @property
    def backend(self) -> Backend:
        return self._driver.engine.backend

    @property
    def held(self) -> int:
        return self._driver.engine.cache_bytes

    def needed_for(self, tokens: int) -> int:
        """By one sequence. One that is too long to run counts as the longest that can."""
        return self.backend.groups.bytes_for(min(tokens, self.backend.budget.kv_tokens))

    def limit(self, size: float) -> None:
        self._driver.limit_cache(size)
