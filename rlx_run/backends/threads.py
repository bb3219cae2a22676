"""The threads that run the kernels. Several models may share them, a step at a time."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rlx_run.errors import RlxError
from rlx_run.machine import usable_cores
from rlx_run.native import core


class ThreadPool:
    def __init__(self, threads: int | None) -> None:
        self._threads = threads or usable_cores()
        self._start()

    @property
    def native(self) -> core.Pool:
        if self._process != os.getpid():  # threads do not survive a fork
            self._start()
        return self._native

    @contextmanager
    def turn(self) -> Iterator[core.Pool]:
        native = self.native
        with self._lock:
            yield native

    def _start(self) -> None:
        self._lock = threading.RLock()  # so that a thread never waits for itself after Ctrl-C
        try:
            self._native, self._process = core.Pool(self._threads), os.getpid()
        except RuntimeError as error:
            raise RlxError(f"cannot start {self._threads} threads: {error}") from None
