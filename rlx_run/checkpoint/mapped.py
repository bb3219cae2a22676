"""A weights file mapped into memory. Every read is checked against its size."""

import hashlib
import math
import mmap
import os
import re
import sys
import weakref
from functools import cache, partial
from pathlib import Path

import numpy as np

from rlx_run.checkpoint.blocks import BlockType, Bytes
from rlx_run.checkpoint.tensor import Origin, Tensor
from rlx_run.errors import ModelLostError, RlxError
from rlx_run.files import accessing
from rlx_run.native import core

if sys.platform == "win32":
    from rlx_run import windows

HASHED_AT_ONCE = 16 << 20

# What people have in place of weights.
IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "an HTML page, not the weights; download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "a zip or pickle file; use the GGUF or safetensors weights",
    rb"lmgg|fmgg|tjgg": "in the old GGML format; use a GGUF",
}


class TruncatedError(RlxError):
    """A file ends before something that it should hold."""


class _Mapping(mmap.mmap):
    guard: core.TruncationGuard  # lives as long as any view of the memory


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        opener = None
        if sys.platform == "win32":
            opener = windows.open_unchanging
        with accessing(path), open(path, "rb", opener=opener) as stream:
            if not stream.peek(1):
                raise RlxError(f"{path} is empty; download it again")
            self._map = _Mapping(stream.fileno(), 0, access=mmap.ACCESS_READ)
            self._handle = os.dup(stream.fileno())
            weakref.finalize(self, os.close, self._handle)
            self._status = status = os.fstat(self._handle)
        self.bytes: Bytes = np.frombuffer(self._map, np.uint8)
        self._map.guard = core.TruncationGuard(self.bytes)
        # No write leaves the time of the last change as it was, and no program can set it.
        times = (status.st_mtime_ns, status.st_ctime_ns)
        self._origin: Origin = (status.st_ino, status.st_size, *times)
        if sys.platform == "win32":  # There a program can set every time, and some writes set none.
            self._origin += (cache(partial(_digest, self.bytes)),)

    def check_unchanged(self) -> None:
        """Called after reading. A file that was renamed or removed is still the one mapped."""
        now, then = os.fstat(self._handle), self._status
        is_same = (now.st_size, now.st_mtime_ns) == (then.st_size, then.st_mtime_ns)
        if not is_same or self._map.guard.has_faulted:
            raise ModelLostError(
                f"{self.path} was changed while in use; load it again. To replace a model that is "
                "running, write the new one under another name, and then rename it"
            )

    def damaged(self, why: str) -> RlxError:
        return RlxError(f"{self.path} is damaged: {why}")

    def truncated(self, what: str) -> RlxError:
        return TruncatedError(
            f"{self.path} is truncated or damaged: {what} runs past its {len(self.bytes)} bytes; "
            "download it again"
        )

    def span(self, offset: int, size: int, what: str) -> Bytes:
        if offset + size > len(self.bytes):
            raise self.truncated(what)
        return self.bytes[offset : offset + size]

    def tensor(self, name: str, kind: BlockType, shape: tuple[int, ...], offset: int) -> Tensor:
        if not shape or min(shape) < 1 or shape[-1] % kind.weights:
            raise self.damaged(f"tensor {name} of type {kind.name} has the shape {list(shape)}")

        def read(start: int, stop: int) -> Bytes:
            return data.reshape(math.prod(shape[:-1]), -1)[start:stop]

        def release() -> None:
            if sys.platform == "win32":
                windows.release_pages(data.ctypes.data, len(data))
            elif hasattr(mmap, "MADV_DONTNEED"):
                slack = offset % mmap.PAGESIZE
                self._map.madvise(mmap.MADV_DONTNEED, offset - slack, len(data) + slack)

        data = self.span(offset, kind.bytes_for(math.prod(shape)), f"tensor {name}")
        return Tensor(name, kind, shape, read, release, True, self._origin, self.check_unchanged)


def _digest(data: Bytes) -> bytes:
    from concurrent.futures import ThreadPoolExecutor

    def of_part(start: int) -> bytes:
        part = data[start : start + HASHED_AT_ONCE]
        digest = hashlib.sha256(part.data).digest()
        if sys.platform == "win32":
            windows.release_pages(part.ctypes.data, len(part))
        return digest

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        parts = threads.map(of_part, range(0, len(data), HASHED_AT_ONCE))
        return hashlib.sha256(b"".join(parts)).digest()


def first_bytes(file: Path) -> bytes:
    with accessing(file):
        if file.exists() and not file.is_file():
            raise RlxError(f"{file} is not a regular file, and so cannot be mapped")
        with file.open("rb") as stream:
            return stream.read(64)


def not_weights(file: Path) -> RlxError:
    """Says what a file of no known format is."""
    start = first_bytes(file)
    usual = "empty or truncated" if len(start) < 9 else "no GGUF, safetensors or llama2.c file"
    known = (what for pattern, what in IMPOSTORS.items() if re.match(pattern, start))
    return RlxError(f"{file} is {next(known, usual)}")
