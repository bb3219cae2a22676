"""A weights file mapped into memory. Every read is checked against its size."""

import mmap
import os
from pathlib import Path

import numpy as np

from rlx_run.checkpoint.blocks import BlockType, Bytes
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import accessing


class MappedFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        with accessing(path), path.open("rb") as stream:
            if not stream.peek(1):
                raise RlxError(f"{path} is empty; download it again")
            self._map = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
            status = os.fstat(stream.fileno())
        # No write leaves the time of the last change as it was, and no program can set it.
        self._origin = (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        self.bytes: Bytes = np.frombuffer(self._map, np.uint8)

    def damaged(self, why: str) -> RlxError:
        return RlxError(f"{self.path} is damaged: {why}")

    def truncated(self, what: str) -> RlxError:
        return RlxError(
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
            return data.reshape(tensor.rows, -1)[start:stop]

        def release() -> None:
            if hasattr(mmap, "MADV_DONTNEED"):
                slack = offset % mmap.PAGESIZE
                self._map.madvise(mmap.MADV_DONTNEED, offset - slack, len(data) + slack)

        tensor = Tensor(name, kind, shape, read, release, mapped=True, origin=self._origin)
        data = self.span(offset, tensor.nbytes, f"tensor {name}")
        return tensor
