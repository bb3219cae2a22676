"""Admits requests, finds their models, and runs the steps."""

import asyncio
import hashlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.types import Scope

from rlx_run.errors import Message, UsageError, log
from rlx_run.options.generation import Use
from rlx_run.protocol.request import Choice
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.checks import check_memory, check_prompt
from rlx_run.runner.source import require
from rlx_run.server.guard import API_KEY, CLIENT_GONE
from rlx_run.server.metrics import Metrics
from rlx_run.server.models.catalog import Catalog
from rlx_run.server.models.entry import Entry
from rlx_run.server.models.residency import Hold, Residency
from rlx_run.server.running import Running, Visit

RETRY_AFTER_S = 2
Prepare = Callable[[Visit], list[Choice]]
_warnings = ContextVar[list[logging.LogRecord] | None]("warnings", default=None)


class _ToTheClient(logging.Handler):
    """A warning about a request is of more use to its sender than in the server's log."""

    def emit(self, record: logging.LogRecord) -> None:
        if (warnings := _warnings.get()) is not None:
            warnings.append(record)


log.addHandler(_ToTheClient(logging.WARNING))


class Service:
    """One thread runs the steps, however many requests and models there are."""

    def __init__(self, catalog: Catalog, residency: Residency, most_choices: int) -> None:
        self.catalog, self.residency, self.metrics = catalog, residency, Metrics(residency)
        self._most_choices, self._choices = most_choices, 0
        self._running: list[Running] = []
        self._stepper = ThreadPoolExecutor(1, "rlx-steps")
        self._last_run: Future[None] | None = None  # one that has not begun sees any new request
        self._watchers: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly
        # A small file can hold pixels that take a gigabyte, so requests decode theirs in turn.
        self._decoding = asyncio.Lock()

    async def find(self, name: str, use: Use | None) -> Entry:
        entry = self.catalog.served_as(name) or await run_in_threadpool(
            self.catalog.find, name, use
        )
        require(entry.name, entry.card.use, use or entry.card.use)
        return entry

    @asynccontextmanager
    async def visit(
        self, http: Request, name: str, use: Use | None, count: int = 1
    ) -> AsyncIterator[Visit]:
        """Waits for the model of this name. The request takes `count` places in the queue."""
        self._check_room(count)
        self._choices += count
        hold = None
        try:
            hold = Hold(await self.find(name, use))
            await _unless_gone(http, self.residency.acquire(hold))
            _warnings.set(warnings := list[logging.LogRecord]())
            yield Visit(http.scope, hold, warnings)
        finally:
            self._choices -= count
            if hold:
                self.residency.release(hold)

    async def reserve(self, http: Request, visit: Visit, lengths: Sequence[int]) -> None:
        """Waits until there is memory for sequences of these lengths."""
        visit.hold.needs = list(map(visit.runner.cache_memory.needed_for, lengths))
        await _unless_gone(http, self.residency.acquire(visit.hold))

    async def start(self, http: Request, name: str, prepare: Prepare, count: int = 1) -> Running:
        """`prepare` makes `count` choices, off the event loop: a long prompt takes a while."""
        arrived_at, first_token_s = time.perf_counter(), self.metrics.first_token_s
        async with AsyncExitStack() as stack:
            visit = await stack.enter_async_context(self.visit(http, name, "generate", count))
            choices, lengths = await run_in_threadpool(_prepared, visit, prepare)
            shown = next((one for prompt, _ in choices for one in prompt.pictures), None)
            visit.hold.encoder_bytes = shown.encoder.weight_bytes if shown else 0
            await self.reserve(http, visit, lengths)
            running = Running(
                visit, choices, lambda: first_token_s.observe(time.perf_counter() - arrived_at)
            )
            async with self._decoding if shown else nullcontext():
                await run_in_threadpool(_submit, running)
            for stream in running.streams:
                stack.callback(stream.close)
            watcher = asyncio.create_task(_close_on_hang_up(http, stack.pop_all()))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)
        self._running.append(running)
        if self._last_run is None or self._last_run.running() or self._last_run.done():
            self._last_run = self._stepper.submit(self._run_steps, asyncio.get_running_loop())
        return running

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

    def _run_steps(self, loop: asyncio.AbstractEventLoop) -> None:
        """In its own thread, which never waits for the loop to send a step's tokens."""
        # One call waits at most. More would fill the pipe that also wakes the loop for Ctrl-C.
        is_called = threading.Event()
        with suppress(RuntimeError):  # the loop has stopped
            has_work = True
            while has_work:
                has_work = False
                for runner in dict.fromkeys(running.runner for running in self._running.copy()):
                    try:
                        has_work |= runner.step()
                    except Exception as error:
                        loop.call_soon_threadsafe(self._fail_all, runner, error)
                    if not is_called.is_set():
                        is_called.set()
                        loop.call_soon_threadsafe(self._collect, is_called)

    def _collect(self, is_called: threading.Event) -> None:
        is_called.clear()
        self._running = [running for running in self._running if not running.collect()]

    def _fail_all(self, runner: LlamaBaseRunner, error: Exception) -> None:
        for running in self._running:
            if running.runner is runner:
                running.fail(error)
        self._running = [running for running in self._running if running.runner is not runner]


def _prepared(visit: Visit, prepare: Prepare) -> tuple[list[Choice], list[int]]:
    """The choices, and the most tokens that each may come to hold."""
    runner, choices, lengths = visit.runner, prepare(visit), []
    for prompt, options in choices:
        check_prompt(prompt, runner.config, runner.max_seq)  # before any model makes way for it
        check_memory(len(prompt.ids), runner.cache_memory.backend)
        label = max(
            (len(label.encode(errors="replace")) for label in options.choice or ()), default=0
        )
        lengths.append(min(len(prompt.ids) + options.max_tokens + label, runner.max_length))
    return [_salted(choice, visit.scope) for choice in choices], lengths


def _submit(running: Running) -> None:
    with ExitStack() as on_failure:
        for choice in running.choices:
            running.streams.append(on_failure.enter_context(running.runner.submit(*choice)))
        on_failure.pop_all()


async def _hang_up(http: Request) -> None:
    """The end of the response counts as one."""
    with suppress(HTTPException):  # a GET may bring a body too, and go past a limit
        while (await http.receive())["type"] != "http.disconnect":
            pass


async def _close_on_hang_up(http: Request, stack: AsyncExitStack) -> None:
    async with stack:
        await _hang_up(http)


async def _unless_gone(http: Request, waiting: Awaitable[None]) -> None:
    """No model is unloaded for a client that has given up."""
    work = asyncio.ensure_future(waiting)
    await asyncio.sleep(0)  # which is all that it takes, unless the model is not ready
    if not work.done():
        gone = asyncio.ensure_future(_hang_up(http))
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            gone.cancel()
            has_left = work.cancel()
        if has_left:
            raise HTTPException(CLIENT_GONE, "the client has gone")
    work.result()


def _salted(choice: Choice, scope: Scope) -> Choice:
    """Clients share cached prompts only if their keys, addresses and salts are all the same."""
    address = scope["client"][0] if scope.get("client") else ""
    salt = hashlib.sha256(ascii((scope[API_KEY], address, choice.options.cache_salt)).encode())
    return Choice(choice.prompt, replace(choice.options, cache_salt=salt.hexdigest()))
