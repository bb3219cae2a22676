"""Keys and values on the device. A page is the same place in the buffer of each attention."""

import weakref
from dataclasses import dataclass

import numpy as np

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.model.ops import Attention, Op


@dataclass(frozen=True, eq=False)
class Page:
    index: int


class PageBuffers:
    def __init__(self, device: Device, program: list[Op]) -> None:
        attentions = [op for op in program if isinstance(op, Attention)]
        self._device = device
        self._shares = {op: PAGE_TOKENS * op.token_bytes for op in attentions}  # of a page's bytes
        self.buffers = {op: Buffer(device, 0) for op in attentions}
        self.size = sum(self._shares.values())
        self.most = device.largest_buffer // max(self._shares.values(), default=1)
        self._count, self._free = 0, list[int]()

    def reserve(self, count: int) -> None:
        for op, buffer in self.buffers.items():
            buffer.grow(count * self._shares[op])
        self._free += reversed(range(self._count, count))
        self._count = count

    def new(self) -> Page:
        if not self._free:
            with self._device.working():
                self.reserve(max(self._count + 1, min(self._count * 3 // 2, self.most)))
        page = Page(self._free.pop())
        weakref.finalize(page, self._free.append, page.index)
        return page

    def read(self, entry: Page) -> Bytes:
        with self._device.working():
            whole, at = Buffer(self._device, self.size), 0  # so as to wait only once
            encoder = self._device.raw.create_command_encoder()
            for op, size in self._shares.items():
                source = self.buffers[op].raw
                encoder.copy_buffer_to_buffer(source, entry.index * size, whole.raw, at, size)
                at += size
            self._device.raw.queue.submit([encoder.finish()])
            return whole.read(0, self.size)

    def write(self, entry: Page, content: Bytes) -> None:
        parts = np.split(content, np.cumsum(list(self._shares.values()))[:-1])
        with self._device.working():
            for buffer, part in zip(self.buffers.values(), parts, strict=True):
                buffer.write(entry.index * len(part), part)
