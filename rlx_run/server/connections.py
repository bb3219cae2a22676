"""Connections that stall, or are too many, are closed, so that they cannot harm the others."""

import asyncio
import sys
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

# Longer than clients' pools keep a connection, so that they, and not we, close an idle one.
IDLE_SECONDS = 120
HEADER_SECONDS = 10
UNREAD_SECONDS, UNREAD_SECONDS_AT_EXIT = 30, 3
MOST_CONNECTIONS = 8192
# asyncio accepts a batch before any is counted, and the caches and the page need files too.
ACCEPTED_AT_ONCE, SPARE_FILES = 8, 64


def connection_limit() -> int:
    """Also raises the limit on open files, as far as the system lets it."""
    if sys.platform == "win32":
        return MOST_CONNECTIONS
    import resource

    wanted = MOST_CONNECTIONS + SPARE_FILES
    soft, hard = (wanted if n < 0 else n for n in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < min(wanted, hard):
        with suppress(OSError, ValueError):
            unchanged = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), unchanged))
            soft = min(wanted, hard)
    return max(min(soft, wanted) - SPARE_FILES, soft // 4)


class Connection(H11Protocol):
    """uvicorn times only the silence between requests."""

    def __init__(self, limit: int, between_requests: dict["Connection", None], **rest: Any) -> None:
        """`between_requests` is shared, and has the one that has waited longest first."""
        super().__init__(**rest)
        self._limit, self._between_requests = limit, between_requests
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._unread_seconds = UNREAD_SECONDS

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that any byte left unread starts the timer
        self._between_requests[self] = None
        self._start("idle", IDLE_SECONDS)
        if len(self.connections) > self._limit:
            next(iter(self._between_requests)).abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._between_requests.pop(self, None)
        self._stop(*self._timers)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self in self._between_requests and "headers" not in self._timers:
            self._start("headers", HEADER_SECONDS)

    def handle_events(self) -> None:
        super().handle_events()
        if self.cycle and not self.cycle.response_complete:
            self._between_requests.pop(self, None)
            self._stop("idle", "headers")

    def on_response_complete(self) -> None:
        if not self.transport.is_closing():
            self._between_requests[self] = None
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(self.transport.get_write_buffer_size())

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop("unread")

    def shutdown(self) -> None:
        super().shutdown()
        self._unread_seconds = UNREAD_SECONDS_AT_EXIT
        if "unread" in self._timers:
            self._watch_reader(self.transport.get_write_buffer_size())

    def abort(self) -> None:
        self._between_requests.pop(self, None)
        self.transport.abort()

    def _watch_reader(self, unsent: int) -> None:
        def check() -> None:
            if (left := self.transport.get_write_buffer_size()) < unsent:
                self._watch_reader(left)  # it is slow, but it reads
            else:
                self.abort()

        self._stop("unread")
        self._timers["unread"] = self.loop.call_later(self._unread_seconds, check)

    def _start(self, name: str, seconds: float) -> None:
        self._timers[name] = self.loop.call_later(seconds, self.abort)

    def _stop(self, *names: str) -> None:
        for name in names:
            if timer := self._timers.pop(name, None):
                timer.cancel()
