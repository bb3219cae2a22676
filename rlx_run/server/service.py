"""Between the event loop and the runner: admits requests, and relays their tokens."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, suppress

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from rlx_run.engine.request import Token
from rlx_run.options import TemplateOptions
from rlx_run.protocol.requests import Choice
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.results import Generation, Stream
from rlx_run.server.metrics import Metrics

RETRY_AFTER_S = 2
Event = tuple[int, Token | Generation]  # of the choice with this index


class Running:
    """The choices of one request. Each has a thread, which takes its turn at running steps."""

    def __init__(
        self, choices: list[Choice], streams: list[Stream], on_first_token: Callable[[], None]
    ) -> None:
        self.choices, self._streams, self._on_first_token = choices, streams, on_first_token
        self._results: dict[int, Generation] = {}
        self._events: asyncio.Queue[Event | Exception] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        for index in range(len(streams)):
            threading.Thread(target=self._relay, args=(index,)).start()

    async def events(self) -> AsyncIterator[Event]:
        while len(self._results) < len(self._streams):
            if isinstance(event := await self._events.get(), Exception):
                raise event
            if isinstance(event[1], Generation):
                self._results[event[0]] = event[1]
            yield event

    async def results(self) -> list[Generation]:
        async for _ in self.events():
            pass
        return [result for _, result in sorted(self._results.items())]

    async def close_on_hang_up(self, http: Request) -> None:
        """The end of the response counts as one, so this also tidies up after an error."""
        try:
            with suppress(HTTPException):  # a GET may bring a body too, and go past a limit
                while (await http.receive())["type"] != "http.disconnect":
                    pass
        finally:
            for stream in self._streams:
                stream.close()

    def _relay(self, index: int) -> None:
        def send(event: Event | Exception) -> None:
            with suppress(RuntimeError):  # the server has stopped
                self._loop.call_soon_threadsafe(self._events.put_nowait, event)

        try:
            for count, token in enumerate(self._streams[index].tokens()):
                if count == 0:
                    self._on_first_token()
                send((index, token))
            send((index, self._streams[index].result()))
        except Exception as error:
            send(error)


class Service:
    def __init__(
        self, runner: LlamaBaseRunner, template: TemplateOptions, most_requests: int
    ) -> None:
        self.runner, self.template, self.metrics = runner, template, Metrics(runner)
        self._most_requests, self._preparing = most_requests, 0
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    async def start(self, http: Request, prepare: Callable[[], list[Choice]]) -> Running:
        """`prepare` runs off the event loop, since a long prompt takes a while to tokenize."""
        stats, arrived_at = self.runner.stats(), time.perf_counter()
        if self._preparing + stats["running"] + stats["waiting"] >= self._most_requests:
            raise HTTPException(429, "the queue is full", {"Retry-After": str(RETRY_AFTER_S)})
        self._preparing += 1
        try:
            choices, streams = await run_in_threadpool(self._submit, prepare)
        finally:
            self._preparing -= 1
        running = Running(
            choices,
            streams,
            lambda: self.metrics.first_token_s.observe(time.perf_counter() - arrived_at),
        )
        watcher = asyncio.create_task(running.close_on_hang_up(http))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return running

    def _submit(self, prepare: Callable[[], list[Choice]]) -> tuple[list[Choice], list[Stream]]:
        choices = prepare()
        with ExitStack() as on_failure:
            streams = [on_failure.enter_context(self.runner.submit(*choice)) for choice in choices]
            on_failure.pop_all()
        return choices, streams
