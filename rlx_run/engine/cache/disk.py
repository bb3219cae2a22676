"""The entries of cache groups, on disk for later processes to reuse.

The engine copies a few entries between steps, and a thread of the cache's own writes them, so that
no request waits for another's disk.
"""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rlx_run.backends.cache.group import CacheGroup, Place
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.engine.cache.folder import CacheFolder, file_name
from rlx_run.errors import Message, RlxError, log

COPIED_AT_ONCE_BYTES = 4 << 20
MAX_QUEUED_BYTES = 64 << 20  # past this, a page that is about to be overwritten is not saved
MAX_QUEUED_COPIES = 2  # that groups hand over whole, and which may be large


class Unsaved(NamedTuple):
    group: CacheGroup[Any]
    place: Place
    entry: Any
    used_at_ns: int


class DiskCache:
    def __init__(self, folder: CacheFolder) -> None:
        self._folder, self._has_warned = folder, False
        self.start_over()

    def start_over(self) -> None:
        """After a fork, the writer is gone."""
        self._writer = ThreadPoolExecutor(1, "rlx-disk-cache")
        self._queued: deque[tuple[Future[None], int]] = deque()  # with the bytes copied for each
        self._queued_bytes = 0
        self._copies_to_write: set[str] = set()
        # By the id of the entry, and then by each name that it is to be saved under.
        self._unsaved: dict[int, dict[str, Unsaved]] = {}

    def load(self, group: CacheGroup[Any], place: Place) -> Bytes | None:
        return self._folder.read(file_name(group.DISK_TAG, place), group.kept_bytes, place.tokens)

    def save(self, group: CacheGroup[Any], place: Place, content: Bytes) -> None:
        name, used_at = file_name(group.DISK_TAG, place), time.time_ns()
        pending = self._copies_to_write

        def write() -> None:
            self._write(name, place.tokens, content, used_at)
            pending.discard(name)

        if name not in pending and len(pending) < MAX_QUEUED_COPIES:
            pending.add(name)
            self._queue(write)

    def note_use(self, entries: Mapping[CacheGroup[Any], list[tuple[Place, Any]]]) -> None:
        """Each is marked as a little older than the one before, without which it is useless."""
        used_at, stored = time.time_ns(), []
        for group, own in entries.items():
            for place, entry in own[: self._folder.capacity(group)]:
                if (name := file_name(group.DISK_TAG, place)) in self._folder:
                    stored.append((name, used_at))
                else:
                    self._unsaved.setdefault(id(entry), {})[name] = Unsaved(
                        group, place, entry, used_at
                    )
                used_at -= 1000
        if stored:
            self._queue(lambda: self._touch(stored))

    def save_some(self) -> None:
        copied = 0
        while self._unsaved and copied <= COPIED_AT_ONCE_BYTES and not self._is_behind():
            copied += self._save(self._unsaved.pop(next(iter(self._unsaved))))

    def before_overwriting(self, page: Any) -> None:
        if (unsaved := self._unsaved.pop(id(page), None)) and not self._is_behind():
            self._save(unsaved)

    def wait(self) -> bool:
        """For what is queued. True if there are more pages for `save_some`."""
        wait([job for job, _ in self._queued.copy()])
        return bool(self._unsaved)

    def _touch(self, pages: list[tuple[str, int]]) -> None:
        for name, used_at in pages:
            self._folder.touch(name, used_at)

    def _save(self, unsaved: dict[str, Unsaved]) -> int:
        """One entry, under each of its names. Returns its size."""
        for name, (group, place, entry, used_at) in unsaved.items():
            content = group.store.read(entry).copy()
            self._queue(partial(self._write, name, place.tokens, content, used_at), len(content))
        return len(content)

    def _write(self, name: str, tokens: tuple[int, ...], content: Bytes, used_at: int) -> None:
        try:
            if name in self._folder:
                self._folder.touch(name, used_at)
            else:
                self._folder.write(name, tokens, content, used_at)
        except (RlxError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(Message("the prompt was not cached: {}", error))

    def _queue(self, job: Callable[[], None], size: int = 0) -> None:
        self._is_behind()  # which forgets the jobs that are done
        with suppress(RuntimeError):  # the interpreter is shutting down
            self._queued.append((self._writer.submit(job), size))
            self._queued_bytes += size

    def _is_behind(self) -> bool:
        while self._queued and self._queued[0][0].done():
            self._queued_bytes -= self._queued.popleft()[1]
        return self._queued_bytes > MAX_QUEUED_BYTES
