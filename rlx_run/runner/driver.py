"""Lets any number of threads share one engine. Whichever needs a token runs a step for all."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlx_run.engine.engine import Engine
from rlx_run.engine.request import Request
from rlx_run.engine.task import Task
from rlx_run.errors import RlxError
from rlx_run.native import standard_floats
from rlx_run.progress import Progress


class Driver:
    _busy: bool  # some thread has the engine
    _process: int

    def __init__(self, engine: Engine) -> None:
        self._engine: Engine | None = engine
        self._start_in_this_process()

    def submit(self, request: Task) -> None:
        self.engine.add(request)

    def wait_for(self, request: Request, progress: Progress) -> bool:
        """Runs steps until it has a token to read. False if it has ended instead."""
        while not request.has_news:
            before = min(request.computed, request.prompt_length)
            self.step(request)
            read = (
                request.prompt_length
                if request.done
                else min(request.computed, request.prompt_length)
            )
            if read > before:
                progress("Reading the prompt", read, request.prompt_length)
        if request.output:
            return True
        self._save_prompts()
        if request.error:
            raise request.error
        return False

    def step(self, request: Task | None = None) -> None:
        """Runs one, unless another thread's serves `request` first."""
        with self.turn(request) as engine:
            if engine:
                engine.step()

    def withdraw(self, request: Task) -> None:
        """From any thread. Its pages are free at once, or at the end of the step under way."""
        request.cancelled = True
        self._sweep_soon()

    def limit_cache(self, size: float) -> None:
        """From any thread. The rest is free at once, or at the end of the step under way."""
        self.engine.limit_cache(size)
        self._sweep_soon()

    @contextmanager
    def turn(self, request: Task | None = None) -> Iterator[Engine | None]:
        """Waits for sole use of the engine, or (None) for another thread to serve `request`."""

        def served() -> bool:
            return request is not None and request.has_news

        engine, mine = self.engine, False
        try:
            with self._changed:
                self._changed.wait_for(lambda: served() or not self._busy)
                if not served():
                    self._busy = mine = True
            with standard_floats():
                yield engine if mine else None
        finally:
            if mine:
                with self._changed:
                    self._end_turn()

    def close(self) -> None:
        if engine := self._engine:
            engine.fail_all(closed := RlxError("this runner has been closed"))
            try:
                self._save_prompts()
            finally:
                self._engine = None
                engine.fail_all(closed)  # any that came meanwhile

    @property
    def engine(self) -> Engine:
        if (engine := self._engine) is None:
            raise RlxError("this runner has been closed")
        if self._process != os.getpid():  # the threads that held the lock are gone
            self._start_in_this_process()
            engine.fail_all(RlxError("a generation cannot continue across a fork"))
            engine.start_over()
        return engine

    def _save_prompts(self) -> None:
        """Waits for the disk cache. While other requests run, their steps keep it busy."""
        with suppress(RlxError):  # another thread has closed the runner
            while (disk := self.engine.disk) and self.engine.is_idle:
                with self.turn():
                    pass  # the end of a turn hands over more pages
                if not disk.wait():
                    break

    def _sweep_soon(self) -> None:
        if self._process == os.getpid():
            with self._changed:
                if not self._busy:
                    self._busy = True
                    self._end_turn()

    def _end_turn(self) -> None:
        try:
            if self._engine:
                self._engine.sweep()
        finally:
            self._busy = False
            self._changed.notify_all()

    def _start_in_this_process(self) -> None:
        self._changed, self._busy, self._process = threading.Condition(), False, os.getpid()
