"""One request under way, between the thread that runs steps and the event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable

from fastapi.concurrency import run_in_threadpool
from starlette.types import Scope

from rlx_run.checkpoint.locate import without_downloads
from rlx_run.errors import log
from rlx_run.protocol.request import Choice, NeutralRequest
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.results import Generation, Token
from rlx_run.runner.stream import Stream
from rlx_run.server.models.residency import Hold
from rlx_run.server.replies import warning_headers

Event = tuple[int, Token | Generation]  # of the choice with this index


class Visit:
    """A request that has a place in the queue, and a model that stays loaded for it."""

    def __init__(self, scope: Scope, hold: Hold, warnings: list[logging.LogRecord]) -> None:
        self.scope, self.hold, self.entry, self._warnings = scope, hold, hold.entry, warnings

    @property
    def runner(self) -> LlamaBaseRunner:
        return self.hold.runner

    @property
    def headers(self) -> dict[str, str]:
        return warning_headers(self.scope, self._warnings)

    def choices(self, request: NeutralRequest) -> list[Choice]:
        for name in self.entry.unused:
            log.warning(
                "the server does not take %s, which the alias %s sets", name, self.entry.name
            )
        with without_downloads():  # The first picture makes the model look for its encoder.
            return request.choices(self.runner, self.entry.defaults)


class Running:
    """The choices of one request."""

    def __init__(
        self, visit: Visit, choices: list[Choice], on_first_token: Callable[[], None]
    ) -> None:
        self.scope, self.model, self.runner = visit.scope, visit.entry.name, visit.runner
        self.choices, self.streams, self._visit = choices, list[Stream](), visit
        self._on_first_token = on_first_token
        self._begun, self._ended = set[int](), set[int]()
        self._results: dict[int, Generation] = {}
        self._events: asyncio.Queue[tuple[int, Token | Exception | None]] = asyncio.Queue()

    def collect(self) -> bool:
        """Takes the tokens that are ready. True once every choice has ended."""
        for index, stream in enumerate(self.streams):
            if index not in self._ended:
                tokens, is_done = stream.poll()
                if tokens and index not in self._begun:
                    self._begun.add(index)
                    self._on_first_token()
                for token in [*tokens, *[None] * is_done]:
                    self._events.put_nowait((index, token))
                self._ended |= {index} if is_done else set()
        return len(self._ended) == len(self.streams)

    def fail(self, error: Exception) -> None:
        self._events.put_nowait((0, error))

    async def events(self) -> AsyncIterator[Event]:
        while len(self._results) < len(self.streams):
            index, event = await self._events.get()
            if isinstance(event, Exception):
                raise event
            if event is None:
                self._results[index] = await run_in_threadpool(self.streams[index].result)
            yield index, event or self._results[index]

    async def results(self) -> list[Generation]:
        async for _ in self.events():
            pass
        return [result for _, result in sorted(self._results.items())]

    @property
    def headers(self) -> dict[str, str]:
        headers = self._visit.headers
        if dropped := self.choices[0].prompt.dropped_messages:
            headers["Rlx-Dropped-Messages"] = str(dropped)
        return headers
