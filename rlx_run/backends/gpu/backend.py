"""Runs a step on a GPU. Weights and sequences stay on the device, and logits come back."""

import math
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import numpy as np

from rlx_run.backends.base import not_finite
from rlx_run.backends.budget import USUAL_CONTEXT, Budget, plan
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.gpu.commands import Command, Recorder
from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.dispatch import (
    LONG_CONTEXT,
    MOST_TOKENS,
    MOST_WANTED,
    Result,
    StepSize,
    place_results,
)
from rlx_run.backends.gpu.lowering import Lowering
from rlx_run.backends.gpu.slots import Slots, place_groups
from rlx_run.backends.gpu.step import Cut, describe, passes
from rlx_run.backends.gpu.weights import FLOATS_IN, Piece, row_bytes, upload
from rlx_run.backends.span import PAGE_TOKENS, Span
from rlx_run.backends.widening import runnable, warn_of_widening
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.ops import Op
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress


class GpuBackend:
    pool = draft_block = None

    def __init__(
        self,
        device: Device,
        program: list[Op],
        options: ModelOptions,
        context: int,
        progress: Progress,
    ) -> None:
        self.name = "gpu-" + re.sub(r"\W+", "-", device.name.partition(" (")[0].lower())
        self._device, self._seconds = device, defaultdict[str, float](float)
        sources = {m: runnable(m, options.packed, FLOATS_IN) for op in program for m in op.matrices}
        sizes = {matrix: source.nbytes for matrix, source in sources.items()}
        free = math.inf if device.has_own_memory else None  # WebGPU does not say how much
        self.groups = CacheGroups.of(program, options.prefill_chunk)
        self.budget = plan(sizes, set(), program, self.groups, context, options, free)
        if options.packed:
            warn_of_widening(sources)
        with device.working():
            memory = place_groups(device, program, self.groups)
            pieces = self._upload(program, sources, progress)
            self._build(Lowering(device, program, pieces, memory))
            self._reserve(options.max_seq or min(context, USUAL_CONTEXT), options)
        self._width = program[-1].width

    @property
    def dispatches(self) -> int:
        """In a step of decoding, at a short context."""
        return len(self._recorder.commands(StepSize(1, 1, is_long=False)))

    def step(self, spans: list[Span]) -> Floats:
        with self.groups.extending(spans), self._device.working():
            parts = passes(spans, self.groups, self._most_rows[False], self._most_rows[True])
            logits = np.concatenate([self._run(part) for part in parts])
        if not np.isfinite(logits).all():
            raise not_finite()
        return logits

    def seconds_by_op(self) -> dict[str, float]:
        """The host's."""
        return dict(self._seconds)

    def _run(self, cuts: list[Cut]) -> Floats:
        spans = [cut.span for cut in cuts]
        tokens, wanted = sum(len(s.tokens) for s in spans), sum(s.wanted for s in spans)
        is_long = any(span.end >= LONG_CONTEXT for span in spans)
        with self._timed("submit"):
            description = describe(cuts, self.groups, self._rotations)
            self._step.grow(1 << description.nbytes.bit_length())
            self._step.write(0, description)
            for recording in self._recorder.take(StepSize(tokens, wanted, is_long)):
                self._device.raw.queue.submit([recording])
        with self._timed("record the next step"):  # while this one runs
            counts = (len(spans), len(spans)) if wanted else (tokens, 0)
            self._recorder.prepare(StepSize(*counts, is_long))
        with self._timed("wait"):
            stride, offset = self._logits.result.stride, self._logits.offset
            rows = self._logits_buffer.read(0, 4 * wanted * stride).view(np.float32)
        return rows.reshape(wanted, stride)[:, offset : offset + self._width]

    def _reserve(self, context: int, options: ModelOptions) -> None:
        """A model that leaves no room for a sequence fails now. Kept prompts add no pages."""
        device, groups = self._device, self.groups
        stores = {group: cast(Slots, group.store) for group in (groups.pages, *groups.others)}
        tokens, limit = self.budget.kv_tokens, self.budget.limit
        # Any one group may come to hold all of the memory, and must still fit in its buffers.
        pages = min(store.most * group.cost for group, store in stores.items())
        if (most := groups.tokens_in(pages * groups.page_bytes)) < tokens:
            tokens = most
            limit = f"{device.name} takes buffers of {device.largest_buffer / 1e6:,.0f} MB"
        reserved = tokens if options.kv_cache_size else min(context, tokens)
        stores[groups.pages].most = tokens // PAGE_TOKENS
        for group, store in stores.items():
            group.set_limits(tokens // PAGE_TOKENS, options.kv_cache_size)
            store.reserve(group.entries_for(reserved))
        self.budget = Budget(frozenset(), tokens, tokens, reserved, limit)

    def _upload(
        self, program: list[Op], sources: dict[Tensor, Tensor], progress: Progress
    ) -> dict[Tensor, list[Piece]]:
        pieces: dict[Tensor, list[Piece]] = {}
        total, done = sum(source.nbytes for source in sources.values()), 0
        for op in program:
            for matrix in op.matrices:
                if matrix not in pieces:
                    widest = max(row_bytes(sources[m]) for m in op.matrices)  # its gate's too
                    pieces[matrix] = upload(self._device, sources[matrix], widest)
                    progress("Loading", done := done + sources[matrix].nbytes, total)
        return pieces

    def _build(self, lowered: Lowering) -> None:
        device, dispatches = self._device, lowered.dispatches
        self._most_rows = {False: MOST_TOKENS, True: MOST_WANTED}  # by whether a result is short
        for dispatch in dispatches:
            if isinstance(out := dispatch.writes.get("out"), Result):
                fitting = max(1, device.largest_buffer // (4 * out.stride) - out.spare_rows)
                self._most_rows[out.is_short] = min(self._most_rows[out.is_short], fitting)
        places = place_results(dispatches, self._bytes_of, device)
        self._step, self._rotations = Buffer(device, 0), lowered.rotations
        self._logits, self._logits_buffer = lowered.logits, places[lowered.logits.result]
        self._recorder = Recorder(
            device, [Command(device, d, places, self._step) for d in dispatches]
        )

    def _bytes_of(self, result: Result) -> int:
        return 4 * result.stride * (self._most_rows[result.is_short] + result.spare_rows)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[phase] += time.perf_counter() - started
