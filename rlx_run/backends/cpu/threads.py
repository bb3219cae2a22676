"""The threads that run the kernels. Two models that take turns may share them."""

import os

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

    def _start(self) -> None:
        try:
            self._native, self._process = core.Pool(self._threads), os.getpid()
        except RuntimeError as error:
            raise RlxError(f"cannot start {self._threads} threads: {error}") from None
