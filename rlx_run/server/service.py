"""Between the event loop and the runner: admits requests, and relays their tokens."""

import asyncio
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Scope

from rlx_run.errors import Message, UsageError, log
from rlx_run.options.generation import Use
from rlx_run.protocol.request import Choice, NeutralRequest
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.results import Generation, Token
from rlx_run.runner.stream import Stream
from rlx_run.server.guard import API_KEY
from rlx_run.server.metrics import Metrics
from rlx_run.server.replies import warning_headers

RETRY_AFTER_S = 2
Event = tuple[int, Token | Generation]  # of the choice with this index
_warnings = ContextVar[list[logging.LogRecord] | None]("warnings", default=None)


class _ToTheClient(logging.Handler):
    """A warning about a request is of more use to its sender than in the server's log."""

    def emit(self, record: logging.LogRecord) -> None:
        if (warnings := _warnings.get()) is not None:
            warnings.append(record)


log.addHandler(_ToTheClient(logging.WARNING))


class Running:
    """The choices of one request."""

    def __init__(self, scope: Scope, on_first_token: Callable[[], None]) -> None:
        self.scope = scope
        self.choices: list[Choice] = []
        self.streams: list[Stream] = []
        self.warnings: list[logging.LogRecord] = []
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
        headers = warning_headers(self.scope, self.warnings)
        if dropped := self.choices[0].prompt.dropped_messages:
            headers["Rlx-Dropped-Messages"] = str(dropped)
        return headers


class Service:
    """One thread runs the steps, however many requests there are."""

    def __init__(
        self,
        runners: dict[Use, LlamaBaseRunner],
        most_choices: int,
        defaults: Mapping[str, Any],
    ) -> None:
        """The first of the `runners` is the main one. `defaults` fill omitted fields."""
        self.defaults = defaults
        self.runners, self.runner = runners, next(iter(runners.values()))
        self.metrics = Metrics(list(runners.values()))
        self._most_choices, self._choices = most_choices, 0
        self._running: list[Running] = []
        self._stepper = ThreadPoolExecutor(1, "rlx-steps")
        self._last_run: Future[None] | None = None  # one that has not begun sees any new request
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    async def start(
        self, http: Request, prepare: Callable[[], list[Choice]], count: int = 1
    ) -> Running:
        """`prepare` makes `count` choices, off the event loop: a long prompt takes a while."""
        self.runner.require("generate")
        self._check_room(count)
        arrived_at, first_token_s = time.perf_counter(), self.metrics.first_token_s
        running = Running(
            http.scope, lambda: first_token_s.observe(time.perf_counter() - arrived_at)
        )
        self._choices += count
        _warnings.set(running.warnings)
        try:
            await run_in_threadpool(self._submit, running, prepare)
        except BaseException:
            self._choices -= count
            raise
        self._running.append(running)
        if self._last_run is None or self._last_run.running() or self._last_run.done():
            self._last_run = self._stepper.submit(self._run_steps, asyncio.get_running_loop())
        watcher = asyncio.create_task(self._close_on_hang_up(http, running, count))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        return running

    def choices(self, request: NeutralRequest) -> list[Choice]:
        return request.choices(self.runner, self.defaults)

    @contextmanager
    def admitted(self) -> Iterator[list[logging.LogRecord]]:
        """A place in the queue, for a request that runs its own steps. Yields its warnings."""
        self._check_room(1)
        self._choices += 1
        _warnings.set(warnings := list[logging.LogRecord]())
        try:
            yield warnings
        finally:
            self._choices -= 1

    def _check_room(self, count: int) -> None:
        if count > self._most_choices:
            raise UsageError(
                Message(
                    "this request has {} choices (n, times the prompts), and the server's "
                    "{max_requests} is {}",
                    count,
                    self._most_choices,
                )
            )
        if self._choices + count > self._most_choices:
            raise HTTPException(429, "the queue is full", {"Retry-After": str(RETRY_AFTER_S)})

    def _submit(self, running: Running, prepare: Callable[[], list[Choice]]) -> None:
        running.choices = [_salted(choice, running.scope) for choice in prepare()]
        with ExitStack() as on_failure:
            for choice in running.choices:
                running.streams.append(on_failure.enter_context(self.runner.submit(*choice)))
            on_failure.pop_all()

    def _run_steps(self, loop: asyncio.AbstractEventLoop) -> None:
        """In its own thread, which never waits for the loop to send a step's tokens."""
        with suppress(RuntimeError):  # the loop has stopped
            has_work = True
            while has_work:
                try:
                    has_work = self.runner.step()
                except Exception as error:
                    loop.call_soon_threadsafe(self._fail_all, error)
                    return
                loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._running = [running for running in self._running if not running.collect()]

    def _fail_all(self, error: Exception) -> None:
        while self._running:
            self._running.pop().fail(error)

    async def _close_on_hang_up(self, http: Request, running: Running, count: int) -> None:
        """The end of the response counts as one, so this also tidies up after an error."""
        try:
            with suppress(HTTPException):  # a GET may bring a body too, and go past a limit
                while (await http.receive())["type"] != "http.disconnect":
                    pass
        finally:
            self._choices -= count
            for stream in running.streams:
                stream.close()


def _salted(choice: Choice, scope: Scope) -> Choice:
    """Clients share cached prompts only if their keys, addresses and salts are all the same."""
    address = scope["client"][0] if scope.get("client") else ""
    salt = hashlib.sha256(ascii((scope[API_KEY], address, choice.options.cache_salt)).encode())
    return Choice(choice.prompt, replace(choice.options, cache_salt=salt.hexdigest()))
