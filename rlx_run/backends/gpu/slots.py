"""The memory of sequences, on the device. An entry is the same slot in the buffer of each layer."""

import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.model.ops import Attention, DeltaNet, Op


@dataclass(frozen=True, eq=False)
class Slot:
    index: int


class Slots:
    """The store of one cache group."""

    def __init__(self, device: Device, shares: Mapping[Buffer, int]) -> None:
        """`shares` has the bytes of an entry that each buffer holds, in the entry's order."""
        self._device, self._shares = device, {b: size for b, size in shares.items() if size}
        self.size = sum(shares.values())
        self.most = device.largest_buffer // max(self._shares.values(), default=1)
        self._count, self._taken, self._free = 0, 0, list[int]()

    def reserve(self, count: int) -> None:
        for buffer, size in self._shares.items():
            buffer.grow(count * size)
        self._count = count

    def new(self) -> Slot:
        if not self._free:
            if self._taken == self._count:
                with self._device.working():
                    self.reserve(max(self._count + 1, min(self._count * 3 // 2, self.most)))
            self._free.append(self._taken)
            self._taken += 1
        slot = Slot(self._free.pop())
        weakref.finalize(slot, self._free.append, slot.index)
        return slot

    def read(self, entry: Slot) -> Bytes:
        with self._device.working():
            parts = [staged.read(0, size) for staged, size in self._staged(entry)]
        return np.concatenate([np.empty(0, np.uint8), *parts])

    def write(self, entry: Slot, content: Bytes) -> None:
        with self._device.working():
            for buffer, size in self._shares.items():
                if len(part := content[:size]):
                    buffer.write(entry.index * size, part)
                content = content[size:]

    def copy(self, source: Slot, target: Slot) -> None:
        with self._device.working():
            passing = Buffer(self._device, max(self._shares.values(), default=0))
            with self._device.copying() as copy:  # WebGPU cannot copy within one buffer.
                for buffer, size in self._shares.items():
                    copy(buffer.raw, source.index * size, passing.raw, 0, size)
                    copy(passing.raw, 0, buffer.raw, target.index * size, size)

    def _staged(self, entry: Slot) -> Iterator[tuple[Buffer, int]]:
        """Gathers an entry into as few buffers as will hold it, since each read has to wait."""
        shares, left = list(self._shares.items()), self.size
        while left:
            staged, at = Buffer(self._device, min(left, self._device.largest_buffer)), 0
            with self._device.copying() as copy:
                while shares and at + shares[0][1] <= staged.raw.size:
                    buffer, size = shares.pop(0)
                    copy(buffer.raw, entry.index * size, staged.raw, at, size)
                    at += size
            yield staged, at
            left -= at


def place_groups(
    device: Device, program: list[Op], groups: CacheGroups
) -> dict[Op, dict[str, Buffer]]:
    """Gives each group a store, and returns each layer's buffers by their names in shaders."""
    buffers: dict[Op, dict[str, Buffer]] = {}

    def share(op: Op, name: str) -> Buffer:
        return buffers.setdefault(op, {}).setdefault(name, Buffer(device, 0))

    for group, slides in ((groups.pages, False), (groups.windows, True)):
        layers = (op for op in program if isinstance(op, Attention) and op.slides == slides)
        pages = {share(op, "pages"): PAGE_TOKENS * op.token_bytes for op in layers}
        group.store = Slots(device, pages)

    states, journals = dict[Buffer, int](), dict[Buffer, int]()
    for net in (op for op in program if isinstance(op, DeltaNet)):
        states[share(net, "state")] = 4 * (net.key_dim + -net.key_dim % 4) * net.width
        states[share(net, "history")] = 4 * (net.state_size - net.key_dim * net.width)
        journals[share(net, "journal")] = 4 * net.journal_size
    groups.states.store = Slots(device, states | journals)
    groups.states.state_bytes = sum(states.values())
    return buffers
