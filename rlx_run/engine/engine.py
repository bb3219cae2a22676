"""The generation loop: pick work, run it, record the results."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rlx_run.backends.base import Backend, Span
from rlx_run.backends.budget import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.disk_cache import DiskCache
from rlx_run.engine.prefix_cache import Lease, PrefixCache
from rlx_run.engine.request import Request
from rlx_run.errors import RlxError

# Up to this many tokens, a step waits mostly for memory, and so guesses are cheap to add.
CHEAP_TOKENS = 12
# While any reply is under way, a step takes no more of prompts than this, so that it goes on.
PROMPT_TOKENS_BESIDE_REPLIES = 64
MOST_RUNNING = 64
MOST_SCORED_TOKENS = 48  # in a step, since each has a row of logits


class Engine:
    """Owns no thread. One thread at a time may `step` or `sweep`; any may `add` meanwhile.

    Older requests come first. When pages run out, the youngest gives up its own, and is computed
    again later, to the same bits.
    """

    def __init__(self, backend: Backend, prefill_chunk: int, disk: DiskCache | None) -> None:
        self.backend, self.prefill_chunk, self._disk = backend, prefill_chunk, disk
        self._cache = PrefixCache(backend, disk)
        self._leases: dict[Request, Lease] = {}  # in order of arrival; a waiting one has no pages
        self._totals = Counter[str]()

    def add(self, request: Request) -> None:
        self._leases[request] = Lease(request.keeps)

    def stats(self) -> dict[str, int]:
        leases, cache = list(self._leases.values()), self._cache
        running = sum(bool(lease.pages) for lease in leases)
        totals = ("steps", "shared_steps", "prompt_tokens", "cached_tokens", "generated_tokens")
        return {
            "running": running,
            "waiting": len(leases) - running,
            "pages_in_use": cache.in_use,
            "pages_kept": len(cache.idle),
            "pages_allowed": cache.capacity,
        } | {name: self._totals[name] for name in (*totals, "preemptions")}

    def step(self) -> None:
        self.sweep()
        with self._changing_pages():
            work = self._pick()
        if not work:
            return
        try:
            logits = self.backend.step(list(work.values()))
        except Exception as error:  # it belongs to these requests, not to the thread that stepped
            for request in work:
                request.fail(error)
            return
        self._totals.update(steps=1, shared_steps=len(work) > 1)
        for request, span in work.items():
            self._record(request, span, logits[: span.wanted])
            logits = logits[span.wanted :]
        with self._changing_pages():
            for request in work:
                self._cache.publish(self._leases[request], request.tokens, request.computed)

    def sweep(self) -> None:
        """Takes back the pages of requests that have ended."""
        with self._changing_pages():
            for request in [request for request in self._leases.copy() if request.done]:
                self._release(request)
                del self._leases[request]

    def fail_all(self, error: Exception) -> None:
        for request in self._leases.copy():
            request.fail(error)

    def start_over(self) -> None:
        """Forgets every page. Requests that go on are computed again."""
        self._cache = PrefixCache(self.backend, self._disk)
        for request, lease in self._leases.copy().items():
            request.computed, lease.pages, lease.nodes = 0, [], []

    @contextmanager
    def _changing_pages(self) -> Iterator[None]:
        try:
            yield
        except BaseException:  # Ctrl-C may have left a page with two owners
            self.start_over()
            raise

    def _record(self, request: Request, span: Span, logits: Floats) -> None:
        before = len(request.tokens)
        try:
            request.record(span.tokens, logits)
        except Exception as error:
            request.fail(error)
        except BaseException:  # Ctrl-C leaves this request half updated; the rest repeat their step
            request.fail(RlxError("this generation was interrupted"))
            raise
        self._totals["generated_tokens"] += len(request.tokens) - before

    def _pick(self) -> dict[Request, Span]:
        """A token for each request that is decoding, and one chunk shared among the prompts."""
        work: dict[Request, Span] = {}
        leases, budget = self._leases.copy(), self.prefill_chunk
        if any(request.is_decoding for request in leases):
            budget = min(budget, PROMPT_TOKENS_BESIDE_REPLIES)
        for request, lease in leases.items():
            if not lease.pages and (budget == 0 or not self._admit(request, work)):
                break
            start, end = request.computed, len(request.tokens)
            if not request.is_decoding:
                is_scored = request.first_wanted < end - 1
                end = min(end, start + (min(budget, MOST_SCORED_TOKENS) if is_scored else budget))
                budget -= end - start
            if not self._make_room(request, end):
                break
            if start < end:
                wanted = max(0, end - max(start, request.first_wanted))
                work[request] = Span(lease.pages, request.tokens[start:end], start, wanted)
        return self._with_drafts(work)

    def _admit(self, request: Request, work: dict[Request, Span]) -> bool:
        if len(work) >= MOST_RUNNING or any(_will_serve(other, request) for other in work):
            return False
        reusable = request.tokens[: request.first_wanted]
        found = self._cache.open(self._leases[request], reusable, len(request.tokens))
        if found is not None and request.begin(found):
            self._totals.update(prompt_tokens=len(request.prompt.ids), cached_tokens=found)
        return found is not None

    def _make_room(self, request: Request, length: int) -> bool:
        """False if the request was itself the youngest, and now waits."""
        while not self._cache.grow(self._leases[request], length):
            youngest = [other for other, lease in self._leases.copy().items() if lease.pages][-1]
            self._release(youngest)
            self._totals["preemptions"] += 1
            if youngest is request:
                return False
        return True

    def _release(self, request: Request) -> None:
        if (lease := self._leases[request]).pages:
            self._cache.close(lease, request.tokens[: request.computed])
        request.computed = 0

    def _with_drafts(self, work: dict[Request, Span]) -> dict[Request, Span]:
        spare = CHEAP_TOKENS - sum(len(span.tokens) for span in work.values())
        for request, span in work.items():
            is_at_end = span.start + len(span.tokens) == len(request.tokens)
            draft = request.draft(spare) if spare > 0 and is_at_end else []
            if draft and self._cache.grow(self._leases[request], len(request.tokens) + len(draft)):
                work[request] = span._replace(
                    tokens=[*span.tokens, *draft], wanted=span.wanted + len(draft)
                )
                spare -= len(draft)
        return work


def _will_serve(running: Request, waiting: Request) -> bool:
    """Whether the next page of one's prompt is also the other's, which can then wait for it."""
    end = (running.computed // PAGE_TOKENS + 1) * PAGE_TOKENS
    is_due = end <= min(len(running.tokens), waiting.first_wanted) and not running.is_decoding
    return is_due and running.tokens[:end] == waiting.tokens[:end]
