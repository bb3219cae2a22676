"""What the models of one process share."""

from typing import NamedTuple

from rlx_run.backends.threads import ThreadPool


class Resources(NamedTuple):
    pool: ThreadPool | None = None  # or else a model starts its own
    free_memory: float | None = None  # that a model plans for, in place of what is free now

    def less_memory(self, size: int) -> "Resources":
        return self if self.free_memory is None else Resources(self.pool, self.free_memory - size)


UNSHARED = Resources()
