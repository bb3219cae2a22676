"""Finds out whether a GPU is worth using. An integrated one is often slower than its CPU."""

import time

from rlx_run.backends.base import Backend
from rlx_run.backends.cpu.bandwidth import read_bandwidth
from rlx_run.backends.span import Sequence, Span
from rlx_run.errors import RlxError
from rlx_run.machine import usable_cores
from rlx_run.model.ops import Op
from rlx_run.model.programs import shares_read

STEPS = 4  # the first also compiles and warms up
CPU_EFFICIENCY = 0.8  # decoding reads weights at about this share of a plain read's rate
LEAST_READ, MOST_READ = 1 << 20, 256 << 20


def refuse_if_slower(gpu: Backend, program: list[Op], threads: int | None) -> None:
    """The CPU's time is estimated, since loading the model there too would take seconds."""
    size = int(sum(matrix.nbytes * share for matrix, share in shares_read(program).items()))
    bandwidth = read_bandwidth(threads or usable_cores(), min(max(size, LEAST_READ), MOST_READ))
    on_cpu, sequence = size / bandwidth / CPU_EFFICIENCY, Sequence()
    on_gpu = min(_seconds(gpu, Span(sequence, [0], 0, 1)) for _ in range(STEPS))
    if on_gpu > on_cpu:
        raise RlxError(
            f"the GPU is slower: it takes {on_gpu * 1e3:.1f} ms for a token, and the CPU about "
            f"{on_cpu * 1e3:.1f} ms"
        )


def _seconds(backend: Backend, span: Span) -> float:
    started = time.perf_counter()
    backend.step([span])
    return time.perf_counter() - started
