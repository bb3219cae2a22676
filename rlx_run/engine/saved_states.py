"""Copies of a recurrent state, kept at the few places from which another prompt may go on."""

from collections import OrderedDict
from typing import NamedTuple

from rlx_run.checkpoint.blocks import Bytes
from rlx_run.engine.cache.disk import DiskCache

MOST_REPLIES_REMEMBERED = 4096


class Place(NamedTuple):
    """A prefix of a sequence."""

    page: bytes  # the key of its last full page
    tokens: tuple[int, ...]  # that follow that page


class SavedStates:
    """A state is at the start of a reply, or at the end of a prefix that prompts share."""

    def __init__(self, disk: DiskCache | None) -> None:
        self._disk = disk
        self._states: OrderedDict[Place, Bytes] = OrderedDict()  # the first to go is first
        self._replies: OrderedDict[Place, None] = OrderedDict()  # even if their states are gone

    def __len__(self) -> int:
        return len(self._states)

    def began_a_reply(self, place: Place) -> bool:
        return place in self._replies

    def find(self, place: Place) -> Bytes | None:
        if (state := self._states.get(place)) is None and self._disk:
            return self._disk.load_state(*place)
        return state

    def keep(self, place: Place, state: Bytes, begins_reply: bool) -> None:
        """Adds a state, which must never change, or marks one as used."""
        self._states[place] = state
        self._states.move_to_end(place)
        if begins_reply:
            self._replies[place] = None
            self._replies.move_to_end(place)
            if len(self._replies) > MOST_REPLIES_REMEMBERED:
                self._replies.popitem(last=False)
        if self._disk:
            self._disk.save_state(*place, state)

    def supersede(self, place: Place) -> None:
        """Once a conversation has gone on, its earlier reply is the least likely to be needed."""
        if place in self._states and place in self._replies:
            self._states.move_to_end(place, last=False)

    def trim(self, count: int) -> None:
        """Drops from the more numerous kind, so that many replies cannot push out a prefix."""
        while len(self._states) > max(count, 0):
            replies = [place for place in self._states if place in self._replies]
            prefixes = [place for place in self._states if place not in self._replies]
            del self._states[max(replies, prefixes, key=len)[0]]
