"""Copies of a recurrent state, kept at the few places from which another prompt may go on."""

from collections import OrderedDict
from typing import NamedTuple

from rlx_run.checkpoint.blocks import Bytes
from rlx_run.engine.disk_cache import DiskCache


class Place(NamedTuple):
    """A prefix of a sequence."""

    page: bytes  # the key of its last full page
    tokens: tuple[int, ...]  # that follow that page


class SavedStates:
    def __init__(self, disk: DiskCache | None) -> None:
        self._disk = disk
        self._states: OrderedDict[Place, Bytes] = OrderedDict()  # least recently used first

    def __len__(self) -> int:
        return len(self._states)

    def find(self, place: Place) -> Bytes | None:
        if (state := self._states.get(place)) is None and self._disk:
            return self._disk.load_state(*place)
        return state

    def keep(self, place: Place, state: Bytes) -> None:
        """Adds a state, which must never change, or marks one as used."""
        self._states[place] = state
        self._states.move_to_end(place)
        if self._disk:
            self._disk.save_state(*place, state)

    def trim(self, count: int) -> None:
        """Shared prefixes end with a page. Many replies must not push one out, nor the reverse."""
        while len(self._states) > max(count, 0):
            replies = [place for place in self._states if place.tokens]
            prefixes = [place for place in self._states if not place.tokens]
            del self._states[max(replies, prefixes, key=len)[0]]
