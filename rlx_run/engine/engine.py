"""The generation loop: pick work, run it, record the results."""

from typing import Any

from rlx_run.backends.base import Backend, Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.request import Request
from rlx_run.errors import RlxError

# Up to this many tokens, a step waits mostly for memory, and so guesses are cheap to add.
CHEAP_TOKENS = 12


class Engine:
    """Owns no thread. One thread at a time may `step`; any may `add` or `remove` meanwhile."""

    def __init__(self, backend: Backend, prefill_chunk: int) -> None:
        self.backend = backend
        self.prefill_chunk = prefill_chunk
        self._memory: dict[Request, Any] = {}  # in order of arrival

    def add(self, request: Request) -> None:
        if not request.done:
            self._memory[request] = self.backend.new_sequence()

    def remove(self, request: Request) -> None:
        self._memory.pop(request, None)

    def fail_all(self, error: Exception) -> None:
        for request in self._memory.copy():
            self._fail(request, error)

    def step(self) -> None:
        work = self._pick()
        if not work:
            return
        try:
            logits = self.backend.step(list(work.values()))
        except Exception as error:  # it belongs to these requests, not to the thread that stepped
            for request in work:
                self._fail(request, error)
            return
        for request, span in work.items():
            self._record(request, span, logits[: span.wanted])
            logits = logits[span.wanted :]

    def _record(self, request: Request, span: Span, logits: Floats) -> None:
        try:
            request.record(span.tokens, logits)
            if request.done:
                self.remove(request)
        except Exception as error:
            self._fail(request, error)
        except BaseException:  # Ctrl-C leaves this request half updated; the rest repeat their step
            self._fail(request, RlxError("this generation was interrupted"))
            raise

    def _pick(self) -> dict[Request, Span]:
        """A token for each request that is decoding, and one chunk shared among the prompts."""
        work, budget = {}, self.prefill_chunk
        for request, memory in self._memory.copy().items():
            start, end = request.computed, len(request.tokens)
            if start < len(request.prompt.ids):
                end = min(end, start + budget)
                budget -= end - start
            if start < end:
                wanted = int(end == len(request.tokens))
                work[request] = Span(memory, request.tokens[start:end], start, wanted)
        return self._with_drafts(work)

    def _with_drafts(self, work: dict[Request, Span]) -> dict[Request, Span]:
        spare = CHEAP_TOKENS - sum(len(span.tokens) for span in work.values())
        for request, span in work.items():
            if spare > 0 and span.wanted and (draft := request.draft(spare)):
                work[request] = span._replace(tokens=[*span.tokens, *draft], wanted=1 + len(draft))
                spare -= len(draft)
        return work

    def _fail(self, request: Request, error: Exception) -> None:
        if not request.done:
            request.error = error
        self.remove(request)
