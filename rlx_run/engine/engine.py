"""The generation loop: pick work, run it, record the results."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rlx_run.backends.base import Backend, prefill
from rlx_run.backends.span import Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.disk import DiskCache
from rlx_run.engine.draft_model.model import DraftModel
from rlx_run.engine.pictures import Pictures
from rlx_run.engine.request import Request
from rlx_run.engine.sampling import Sampler
from rlx_run.engine.scheduler import Scheduler, without_draft
from rlx_run.engine.task import Task
from rlx_run.errors import ModelLostError, RlxError

# Up to this many tokens, a step waits mostly for memory, and so drafts are cheap to add.
CHEAP_TOKENS = 12
# A draft from the text itself costs nothing to make. From this length on, it is the better one too.
LONG_DRAFT = 3
TOTALS = (
    "steps", "shared_steps", "prompt_tokens", "cached_tokens", "generated_tokens", "preemptions",
)  # fmt: skip


class Engine:
    """Owns no thread. One thread at a time may `step` or `sweep`; any may `add` meanwhile."""

    def __init__(
        self,
        backend: Backend,
        prefill_chunk: int,
        disk: DiskCache | None,
        draft_model: DraftModel | None = None,
    ) -> None:
        self.draft_model = draft_model
        self.is_lost = False  # until a step succeeds again
        self.backend, self.prefill_chunk, self.disk = backend, prefill_chunk, disk
        self._scheduler = Scheduler(backend, prefill_chunk, disk)
        self.totals, self.pictures = self._scheduler.totals, Pictures()

    @property
    def is_idle(self) -> bool:
        return all(request.done for request in self._scheduler.requests.copy())

    def add(self, request: Task) -> None:
        self._scheduler.requests.append(request)

    @property
    def cache_bytes(self) -> int:
        """What running and finished sequences hold."""
        return self._scheduler.cache.held_bytes

    def limit_cache(self, size: float) -> None:
        """From the next sweep on. It must leave room for the longest task."""
        tokens, groups = self.backend.budget.kv_tokens, self.backend.groups
        is_less = size < groups.bytes_for(tokens)
        self._scheduler.cache_tokens = groups.tokens_in(size) if is_less else tokens

    def stats(self) -> dict[str, int]:
        requests, cache = self._scheduler.requests.copy(), self._scheduler.cache
        running = sum(bool(request.lease.pages) for request in requests)
        return {
            "running": running,
            "waiting": len(requests) - running,
            "model_lost": int(self.is_lost),
            "pictures_encoded": self.pictures.count,
            **cache.stats(),
        } | {name: self.totals[name] for name in TOTALS}

    def step(self) -> None:
        self.sweep()
        with self._changing_pages():
            work = self._scheduler.pick()
        if work:
            self._draft_and_run(work)
        with self._changing_pages():
            for task in work:
                self._scheduler.publish(task)
        if self.pictures.is_loaded:
            self.pictures.advance(self._scheduler.tasks())

    def sweep(self) -> None:
        """Takes back the pages of requests that have ended."""
        errors = (request.error for request in self._scheduler.requests.copy())
        self.is_lost |= any(isinstance(error, ModelLostError) for error in errors)
        with self._changing_pages():
            self._scheduler.sweep()
            if self.draft_model:
                self.draft_model.sweep()

    def fail_all(self, error: Exception) -> None:
        for request in self._scheduler.requests.copy():
            request.fail(error)

    def start_over(self) -> None:
        self._scheduler.start_over()
        self.pictures.start_over()
        if self.draft_model:
            self.draft_model.start_over()

    @contextmanager
    def _changing_pages(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C may have left a page with two owners
            self.start_over()
            raise

    def _draft_and_run(self, work: dict[Task, Span]) -> None:
        size = sum(len(span.tokens) for span in work.values())
        is_decoding, generated = (
            all(task.is_decoding for task in work),
            self.totals["generated_tokens"],
        )
        for task, span in work.items():
            if size < CHEAP_TOKENS and span.end == len(task.tokens):
                draft = self._draft(task, CHEAP_TOKENS - size)
                with self._changing_pages():
                    work[task] = self._scheduler.with_draft(task, span, draft)
                size += work[task].tentative
        started = time.perf_counter()
        self._run(work)
        if self.draft_model and is_decoding and size <= CHEAP_TOKENS:
            generated = self.totals["generated_tokens"] - generated
            self.draft_model.costs.learn(size, time.perf_counter() - started, generated)

    def _draft(self, task: Task, most: int) -> list[int]:
        draft, model = task.draft(most), self.draft_model
        if model and len(draft) < LONG_DRAFT and isinstance(task, Request) and task.is_decoding:
            most = min(most, task.longest_draft)
            with self._changing_pages():
                has_room = self._scheduler.grow(task, len(task.tokens) + most)
            return (model.draft(task, most) if has_room else []) or draft
        return draft

    def _run(self, work: dict[Task, Span]) -> None:
        try:
            for task, span in work.items():
                self._recover(task, span)
            logits = self.backend.step(list(work.values()))
        except Exception as error:
            # One sequence, or only its draft, may have met a NaN. Each is tried on its own.
            for task, span in work.items():
                if (alone := without_draft(task, span)).tokens == span.tokens and len(work) == 1:
                    task.fail(error)
                else:
                    self._run({task: alone})
            return
        self.is_lost = False
        self.totals.update(steps=1, shared_steps=len({t.parent or t for t in work}) > 1)
        rows: dict[Task, Floats] = {}
        for task, span in work.items():
            rows[task], logits = logits[: span.wanted], logits[span.wanted :]
        ready = {sampler: rows[task][0] for task in work if (sampler := task.ready_sampler)}
        if len(ready) > 1 and self.backend.pool:
            with self.backend.pool.turn() as threads:
                Sampler.draw_together(ready, threads)
        for task, span in work.items():
            self._record(task, span, rows[task])

    def _recover(self, task: Task, span: Span) -> None:
        """Some groups cannot take back a step that failed, or whose results Ctrl-C threw away."""
        if not self.backend.groups.can_resume_at(span.sequence, span.start):
            if task.layout:  # A cache may have spared it the pictures that it now needs.
                self.pictures.finish(task.layout)
            past = Span(span.sequence, task.tokens[: span.start], 0, 0, layout=task.layout)
            list(prefill(self.backend, past, self.prefill_chunk))

    def _record(self, task: Task, span: Span, logits: Floats) -> None:
        before = len(tokens := (task.parent or task).tokens)
        try:
            task.record(span.tokens, logits)
        except Exception as error:  # it belongs to this request, not to the thread that stepped
            task.fail(error)
        except BaseException:  # Ctrl-C leaves this request half updated; the rest repeat their step
            task.fail(RlxError("this generation was interrupted"))
            raise
        self.totals["generated_tokens"] += len(tokens) - before
