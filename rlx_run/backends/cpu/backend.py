"""One native call a step, over sequences kept in pages."""

from collections import defaultdict

import numpy as np

from rlx_run.backends.base import not_finite
from rlx_run.backends.budget import plan
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.cache.store import HostStore
from rlx_run.backends.cpu.draft_block import CpuDraftBlock
from rlx_run.backends.cpu.lowering import Lowering
from rlx_run.backends.cpu.packing import pack, tiled_bytes
from rlx_run.backends.cpu.pages import PageStore
from rlx_run.backends.resources import UNSHARED, Resources
from rlx_run.backends.span import Span
from rlx_run.backends.threads import ThreadPool
from rlx_run.backends.widening import runnable
from rlx_run.checkpoint.blocks import Floats
from rlx_run.model.ops import DraftBlock, Op
from rlx_run.native import chosen_tier, core
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress


class CpuBackend:
    def __init__(
        self,
        program: list[Op],
        options: ModelOptions,
        context: int,
        progress: Progress,
        shared: Resources = UNSHARED,
    ) -> None:
        tier = chosen_tier()
        self.name = f"cpu-{tier}"
        sources = {m: runnable(m, options.packed) for op in program for m in op.matrices}
        sizes = {matrix: tiled_bytes(source) for matrix, source in sources.items()}
        mappable = {matrix for matrix, source in sources.items() if source.mapped}
        self.groups = groups = CacheGroups.of(program, options.prefill_chunk)
        self.budget = plan(sizes, mappable, program, groups, context, options, shared.free_memory)
        self.pool = shared.pool or ThreadPool(options.threads)
        matrices = pack(sources, self.budget.left_in_file, tier, self.pool, progress)
        self._file_checks = {matrix.check_unchanged for matrix in self.budget.left_in_file}
        self._lowered = Lowering(program, matrices, tier)
        blocks = (op for op in program if isinstance(op, DraftBlock))
        self.draft_block = block = next(
            (CpuDraftBlock(op, matrices, tier, groups.states, self.pool) for op in blocks), None
        )
        native, self._carried_bytes = self._lowered.program, block.carried_bytes if block else 0
        groups.pages.store = PageStore(
            native.page_bytes, block.lowered.program.page_bytes if block else 0
        )
        groups.windows.store = HostStore(native.window_page_bytes)
        groups.states.state_bytes = self._carried_bytes + native.state_bytes
        journal_bytes = native.journal_bytes + (block.journal_bytes if block else 0)
        groups.states.store = HostStore(groups.states.state_bytes + journal_bytes)

    def step(self, spans: list[Span]) -> Floats:
        program = self._lowered.program
        logits = np.empty(
            (sum(span.wanted for span in spans), self._lowered.result.width), np.float32
        )
        hidden = None
        if block := self.draft_block:
            hidden = np.empty((sum(len(span.tokens) for span in spans), block.width), np.float32)
        with self.groups.extending(spans):
            parts = list(map(self._fields, spans))
            with self.pool.turn() as threads:
                is_finite = program.run(threads, parts, self._lowered.result, logits, None, hidden)
            for check_unchanged in self._file_checks:
                check_unchanged()
            if not is_finite:
                raise not_finite()
            if block and hidden is not None:
                block.follow(spans, hidden)
        return logits

    def seconds_by_op(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for label, seconds in zip(self._lowered.labels, self._lowered.program.seconds, strict=True):
            totals[label] += seconds
        if self.draft_block:
            totals["draft block"] = sum(self.draft_block.lowered.program.seconds)
        return dict(totals)

    def _fields(self, span: Span) -> "core._Span":
        sequence, windows, states = span.sequence, self.groups.windows, self.groups.states
        seen, pages = windows.pages_seen(span.start, span.end), windows.part(sequence).pages
        entry = states.part(sequence).entry
        recurrent = (
            entry[self._carried_bytes :] if self._carried_bytes else entry,
            states.replayed(span),
            span.tentative,
        )
        window, layout = (seen.start, [pages[at] for at in seen]), span.layout
        return (
            layout.ids_of(span.tokens) if layout else span.tokens,
            span.start,
            span.wanted,
            sequence.pages,
            *recurrent,
            *window,
            span.second,
            (layout.inserts(span.start, span.end), *layout.geometry) if layout else None,
        )
