"""Where a group's entries live, which may be on a device."""

import mmap
import sys
from contextlib import suppress
from typing import Any, Protocol, cast

import numpy as np

from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import ModelError


class Store(Protocol):
    """Only its store can look inside an entry. One is freed with its last reference."""

    size: int  # of an entry, in bytes

    def new(self) -> Any: ...

    def read(self, entry: Any) -> Bytes:
        """It may change when the entry does."""

    def write(self, entry: Any, content: Bytes) -> None:
        """From the start of the entry."""

    def copy(self, source: Any, target: Any) -> None: ...


class HostStore:
    def __init__(self, size: int) -> None:
        self.size = size

    def new(self) -> Any:
        return allocate(max(self.size, 1))[: self.size]

    def read(self, entry: Any) -> Bytes:
        return cast(Bytes, entry)

    def write(self, entry: Any, content: Bytes) -> None:
        self.read(entry)[: len(content)] = content

    def copy(self, source: Any, target: Any) -> None:
        self.write(target, self.read(source))


def entry_with(store: Store, content: Bytes) -> Any:
    store.write(entry := store.new(), content)
    return entry


def allocate(size: int) -> Bytes:
    """Zeros that cost nothing until touched, and are freed with the array's last reference."""
    # A forked child needs its own copy. Windows has no fork, and would count a copy's bytes twice.
    access = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
    try:
        memory = mmap.mmap(-1, size, access=access)
    except OSError as error:
        raise ModelError(f"cannot allocate {size / 1e6:,.0f} MB: {error.strerror}") from None
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with suppress(OSError):  # a hint that some kernels lack
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
