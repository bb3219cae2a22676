"""Chooses the work of each step, and gives it pages. It knows nothing of logits or text."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice

from rlx_run.backends.base import Backend
from rlx_run.backends.cache.group import Occasion
from rlx_run.backends.span import PAGE_TOKENS, Span, page_start
from rlx_run.engine.cache.disk import DiskCache
from rlx_run.engine.cache.prefixes import PrefixCache
from rlx_run.engine.task import Task
from rlx_run.errors import RlxError

# While any reply is under way, a step takes no more of prompts than this, so that it goes on.
PROMPT_TOKENS_BESIDE_REPLIES = 64
MOST_RUNNING = 64
MOST_SCORED_TOKENS = 48  # in a step, since each has a row of logits
NO_MEMORY = (RlxError, MemoryError)


class Scheduler:
    """Every reply gets a token in each step. Prompts share one chunk: the oldest is sure of half,
    so that none starves, and the shortest take the rest, so that none waits for a long one.

    A prompt's part of a step ends where a cache group that cannot rewind should keep a copy.

    When pages run out, the youngest task gives up its own, and is computed again later.
    """

    def __init__(self, backend: Backend, prefill_chunk: int, disk: DiskCache | None) -> None:
        self._backend, self._prefill_chunk, self._disk = backend, prefill_chunk, disk
        self.cache = PrefixCache(backend, disk)
        self.requests: list[Task] = []  # in order of arrival; any thread may append
        self.totals = Counter[str]()
        self.cache_tokens = self.cache.tokens  # any thread may set it, for the next sweep
        self._to_save: set[Task] = set()  # whose part of this step ends at such a place

    def pick(self) -> dict[Task, Span]:
        tasks, self._to_save = self.tasks(), set()
        ends = {t: len(t.tokens) for t in tasks if t.is_decoding and self._make_room(t, tasks)}
        if prompts := [t for t in tasks if not (t in ends or t.branches or t.done)]:
            ends |= self._share_chunk(prompts, beside_replies=bool(ends))
            # Otherwise, the pages are held by requests that wait for their branches.
            if not ends and not any(task.awaited for task in prompts):
                self._preempt(tasks)
        return {task: _span(task, end) for task, end in ends.items()}

    def with_draft(self, task: Task, span: Span, draft: list[int]) -> Span:
        """The span as it was, if there are no pages for the draft."""
        if not (draft and self.grow(task, span.end + len(draft))):
            return span
        tokens, wanted = span.tokens + draft, span.wanted + len(draft)
        return span._replace(tokens=tokens, wanted=wanted, tentative=len(draft))

    def grow(self, task: Task, length: int) -> bool:
        """Only with pages that no other task needs to give up."""
        with suppress(*NO_MEMORY):
            return self.cache.grow(task.lease, length)
        return False

    def publish(self, task: Task) -> None:
        occasion: Occasion = "step"
        if task in self._to_save:
            occasion = "reply" if task.computed == task.reply_start else "stop"
        self.cache.publish(task.lease, task.tokens, task.shareable, occasion)

    def sweep(self) -> None:
        """Takes back the pages of tasks that have ended, and queues the branches that are due."""
        for request in self.requests.copy():
            if request.done:
                for task in (*request.branches, request):
                    self._release(task)
                self.requests.remove(request)
            elif request.later_branches:
                for branch in [branch for branch in request.branches if branch.done]:
                    self._release(branch)
                    request.branches.remove(branch)
                room = MOST_SCORED_TOKENS - len(request.branches)
                request.branches += islice(request.later_branches, room)
        if (tokens := self.cache_tokens) != self.cache.tokens:
            self.cache.resize(tokens)
            for _ in (tasks := self.tasks()):
                if self.cache.is_overdrawn:
                    self._preempt(tasks)
        if self._disk:
            self._disk.save_some()

    def start_over(self) -> None:
        """Forgets every page. Tasks that go on are computed again."""
        self.cache = PrefixCache(self._backend, self._disk)
        if self._disk:
            self._disk.start_over()
        for task in self.tasks():
            task.computed, task.lease = 0, task.lease.renewed()

    def tasks(self) -> list[Task]:
        """Oldest first."""
        return [task for request in self.requests.copy() for task in (request, *request.branches)]

    def _share_chunk(self, prompts: list[Task], beside_replies: bool) -> dict[Task, int]:
        """Where each prompt's part of this step ends."""
        tokens, rows, oldest = self._prefill_chunk, MOST_SCORED_TOKENS, prompts[0]
        if beside_replies:
            tokens = min(tokens, PROMPT_TOKENS_BESIDE_REPLIES)
        if not (oldest.lease.pages or self._admit(oldest)):  # no new request may overtake it
            prompts = [task for task in prompts if task.lease.pages or task.parent]
        running = [task for task in prompts if task.lease.pages]
        turns = [(task, 2) for task in running[:1]]
        turns += [(task, 1) for task in sorted(prompts, key=self._tokens_left)]
        ends: dict[Task, int] = {}
        for task, divisor in turns:
            if tokens <= 0:
                break
            if (task.is_scored and rows == 0) or task.done or task in self._to_save:
                continue
            if not task.lease.pages:
                if any(_will_serve(other, task) for other in running) or not self._admit(task):
                    continue
                running.append(task)
            start = ends.get(task, task.computed)
            # A chunk of one token goes to the oldest in every other step.
            end = min(
                len(task.tokens), start + (tokens + self.totals["steps"] % divisor) // divisor
            )
            if task.is_indivisible:
                end = len(task.tokens)
            first_row = max(start, task.first_wanted) if task.is_scored else end
            end = min(end, first_row + rows // divisor, task.ready_until)
            if task.layout and end > start:
                end = task.layout.whole_until(end)
            if place := self._place_to_save(task, start, end, prompts):
                self._to_save.add(task)
                end = place
            rows = max(0, rows - max(0, end - first_row))
            if end > start:
                ends[task], tokens = end, tokens - (end - start)
        return ends

    def _place_to_save(self, task: Task, start: int, end: int, prompts: list[Task]) -> int | None:
        """The first position after `start`, and up to `end`, from which another prompt may go on.

        That is the start of the reply, a checkpoint before it, or the last page that an earlier or
        a waiting prompt shares.
        """
        if self._backend.groups.can_rewind:
            return None
        places = [task.reply_start, *self.cache.stops(task.lease, task.reply_start)]
        first = page_start(start) + PAGE_TOKENS
        for other in prompts:
            if not other.lease.pages and _are_alike(task, other, 0, first):
                pages = range(first, end + 1, PAGE_TOKENS)
                partings = (at for at in pages if not _are_alike(task, other, at, at + PAGE_TOKENS))
                places += islice(partings, 1)
        return min((at for at in places if start < at <= end), default=None)

    def _tokens_left(self, task: Task) -> int:
        """For one that waits, this is as the cache was when it came."""
        if not task.lease.pages and task.lease.expected is None:
            parent, lease = task.parent, task.lease
            lease.expected = len(parent.tokens) if parent else self.cache.peek(lease, task.tokens)
        return len(task.tokens) - (task.computed if task.lease.pages else task.lease.expected or 0)

    def _admit(self, task: Task) -> bool:
        parent, found = task.parent, None
        if not parent and sum(bool(r.lease.pages) for r in self.requests) >= MOST_RUNNING:
            return False
        # Requests hold their memory while they wait for their branches, which need as much.
        if not self.cache.can_run_another(2 if parent else 1):
            return False
        with self._on_behalf_of(task):
            if parent and parent.lease.pages:
                found = self.cache.fork(task.lease, parent.lease, parent.computed, len(task.tokens))
            else:
                found = self.cache.open(task.lease, task.tokens, task.reusable)
        if found is not None and task.begin(found):
            self.totals.update(prompt_tokens=len(task.tokens), cached_tokens=found)
        return found is not None

    def _make_room(self, task: Task, tasks: list[Task]) -> bool:
        """False if the task has failed, or was itself the youngest and now waits."""
        with self._on_behalf_of(task):
            while task.lease.pages and not self.cache.grow(task.lease, len(task.tokens)):
                self._preempt(tasks)
        return bool(task.lease.pages)

    @contextmanager
    def _on_behalf_of(self, task: Task) -> Iterator[None]:
        """A page that the system refuses fails the task that needed it, and no other."""
        try:
            yield
        except NO_MEMORY as error:
            task.fail(error)
            self._release(task)

    def _preempt(self, tasks: list[Task]) -> None:
        if youngest := next((task for task in reversed(tasks) if task.lease.pages), None):
            self._release(youngest)
            self.totals["preemptions"] += 1

    def _release(self, task: Task) -> None:
        if task.parent or not task.lease.pages:
            self.cache.let_go(task.lease)
        else:
            self.cache.close(task.lease, task.tokens[: task.computed])
        task.computed = 0


def without_draft(task: Task, span: Span) -> Span:
    return _span(task, span.end - span.tentative)


def _span(task: Task, end: int) -> Span:
    start = task.computed
    wanted = max(0, end - max(start, task.first_wanted))
    tokens = task.tokens[start:end]
    return Span(task.lease.sequence, tokens, start, wanted, second=task.second, layout=task.layout)


def _will_serve(running: Task, waiting: Task) -> bool:
    """Whether the next page of one's prompt is also the other's, which can then wait for it."""
    return _are_alike(running, waiting, 0, page_start(running.computed) + PAGE_TOKENS)


def _are_alike(running: Task, waiting: Task, start: int, end: int) -> bool:
    is_due = end <= min(len((running.parent or running).tokens), waiting.reusable)
    may_share = is_due and running.lease.salt == waiting.lease.salt
    return may_share and running.tokens[start:end] == waiting.tokens[start:end]
