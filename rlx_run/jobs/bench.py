"""Times prefill and decode on this machine."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.backends.base import prefill
from rlx_run.backends.cpu.bandwidth import read_bandwidth
from rlx_run.backends.span import PAGE_TOKENS, Sequence, Span
from rlx_run.backends.widening import runnable
from rlx_run.errors import Message, RlxError, log
from rlx_run.machine import usable_cores
from rlx_run.model.ops import Attention, DeltaNet
from rlx_run.model.programs import shares_read
from rlx_run.native import chosen_tier, core
from rlx_run.options.commands import BenchOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.checks import check_memory
from rlx_run.runner.source import ModelSource


class Workload:
    """Sequences of random tokens. Each phase starts from `depth` tokens of context."""

    def __init__(self, model: ModelOptions, shape: BenchOptions, progress: Progress) -> None:
        self.source, self._shape = ModelSource(model, progress), shape
        self.source.require("generate")
        longest = shape.depth + max(shape.prompt_tokens, shape.decode_tokens)
        if longest > (context := self.source.context_limit(model.max_seq)):
            raise RlxError(
                Message(
                    "this benchmark needs {} tokens, but the context holds {}; lower {depth}, "
                    "{prompt_tokens} or {decode_tokens}",
                    longest,
                    context,
                )
            )
        self.backend = self.source.load(model, progress)
        groups = self.backend.groups
        check_memory(groups.tokens_in(shape.parallel * groups.bytes_for(longest)), self.backend)
        self._chunk = model.prefill_chunk
        size = (shape.parallel, longest)
        self._tokens = np.random.default_rng(0).integers(self.source.config.vocab_size, size=size)
        self._sequences = [Sequence() for _ in range(shape.parallel)]
        for index in range(shape.parallel):
            self._prefill(index, 0, max(shape.depth, 1))  # which also warms up
        self._at_depth = {sequence: Sequence() for sequence in self._sequences if shape.depth}
        for sequence, copy in self._at_depth.items():
            groups.fork(sequence, copy, shape.depth // PAGE_TOKENS)

    def prefill(self) -> int:
        """Each phase returns the number of tokens that it ran."""
        depth, count = self._shape.depth, self._shape.prompt_tokens
        self._rewind()
        self._prefill(0, depth, depth + count)
        return count

    def decode(self) -> int:
        shape, tokens = self._shape, self._tokens[:, -1].tolist()
        self._rewind()
        for position in range(shape.depth, shape.depth + shape.decode_tokens):
            spans = [
                Span(s, [t], position, 1) for s, t in zip(self._sequences, tokens, strict=True)
            ]
            tokens = self.backend.step(spans).argmax(axis=1).tolist()
        return shape.decode_tokens * shape.parallel

    def _prefill(self, index: int, start: int, end: int) -> None:
        span = Span(self._sequences[index], self._tokens[index, start:end].tolist(), start, 1)
        list(prefill(self.backend, span, self._chunk))

    def _rewind(self) -> None:
        for sequence, copy in self._at_depth.items():
            self.backend.groups.fork(copy, sequence, self._shape.depth // PAGE_TOKENS)


def bench_each(
    models: Iterable[ModelOptions], shape: BenchOptions, progress: Progress
) -> list[dict[str, Any]]:
    reports = [_timed(model, shape, progress) for model in models]
    for report in reports:  # last, so that its buffer counts in no peak memory
        report["read_gb_s"] = report["threads"] and read_bandwidth(report["threads"]) / 1e9
    return reports


def _timed(model: ModelOptions, shape: BenchOptions, progress: Progress) -> dict[str, Any]:
    if model.draft_weights:
        log.warning(Message("{draft_weights} has no effect on bench, which writes no reply"))
    work, threads = Workload(model, shape, progress), model.threads or usable_cores()
    phases: dict[str, Callable[[], int]] = {"prefill": work.prefill, "decode": work.decode}
    rates: dict[str, list[float]] = {name: [] for name in phases}
    profile: dict[str, Counter[str]] = {name: Counter() for name in phases}
    pool = work.backend.pool.native if work.backend.pool else None
    sharing = {name: np.zeros(3) for name in phases}

    def clocks() -> tuple[float, float, float]:
        return time.perf_counter(), pool.shared_seconds if pool else 0, pool.barriers if pool else 0

    for repeat in range(shape.repeats):
        for name, phase in phases.items():
            profile[name].subtract(work.backend.seconds_by_op())
            before, tokens, after = clocks(), phase(), clocks()
            rates[name].append(tokens / (after[0] - before[0]))
            sharing[name] += np.subtract(after, before)
            profile[name].update(work.backend.seconds_by_op())
        progress("Timing", repeat + 1, shape.repeats)

    prefill, decode = (statistics.median(rates[name]) for name in phases)
    is_gpu = work.backend.name.startswith("gpu")
    report: dict[str, Any] = {
        "backend": work.backend.name,
        "tier": core.exact_tier(chosen_tier()) if pool else None,
        "threads": None if is_gpu else threads,
        "prompt_tokens": shape.prompt_tokens,
        "decode_tokens": shape.decode_tokens,
        "depth": shape.depth,
        "parallel": shape.parallel,
        "prefill_tok_s": prefill,
        "decode_tok_s": decode,
        "decode_gb_s": _bytes_per_step(work.source, model, shape) * decode / shape.parallel / 1e9,
        "peak_memory_bytes": peak_memory(),
    }
    if shape.profile and pool:
        layers_run = shape.repeats * shape.decode_tokens * work.source.config.num_layers
        report["barriers_per_layer"] = sharing["decode"][2] / layers_run
        report["serial_share"] = {name: 1 - sums[1] / sums[0] for name, sums in sharing.items()}
    if shape.profile:
        report["profile"] = {
            name: {op: seconds / shape.repeats for op, seconds in totals.most_common()}
            for name, totals in profile.items()
        }
    return report


def _bytes_per_step(source: ModelSource, model: ModelOptions, shape: BenchOptions) -> float:
    """What a step of decoding must read: each multiplied matrix, and each sequence's memory."""
    program, depth = source.program, shape.depth + shape.decode_tokens / 2
    weights = sum(
        runnable(matrix, model.packed).nbytes * (1 - (1 - share) ** shape.parallel)
        for matrix, share in shares_read(program).items()
    )
    states = sum(4 * op.state_size for op in program if isinstance(op, DeltaNet))
    attentions = [op for op in program if isinstance(op, Attention)]
    pages = sum(op.token_bytes * min(depth, op.window or depth) for op in attentions)
    return weights + shape.parallel * (states + pages)


def peak_memory() -> int:
    """The most that this process has had resident, in bytes."""
    if sys.platform == "win32":
        from rlx_run import windows

        return windows.peak_memory()
    if sys.platform == "linux":  # whose getrusage also counts the process that started this one
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
