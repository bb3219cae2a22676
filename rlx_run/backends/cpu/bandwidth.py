"""How fast this machine reads memory, which is what limits decoding on its CPU."""

import statistics
import time

from rlx_run.backends.cache.store import allocate
from rlx_run.native import chosen_tier, core

PASSES = 5


def read_bandwidth(threads: int, size: int = 512 << 20) -> float:
    """Bytes a second, for the median of several plain reads. The usual size is past any cache."""
    memory, pool, rates = allocate(size), core.Pool(threads), []
    memory.fill(1)
    for _ in range(PASSES):
        started = time.perf_counter()
        core.read_through(chosen_tier(), pool, memory)
        rates.append(len(memory) / (time.perf_counter() - started))
    return statistics.median(rates)
