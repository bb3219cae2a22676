"""Pages of keys and values, and saved states, on disk for later processes to reuse.

The engine copies a few pages between steps, and a thread of the cache's own writes them, so that
no request waits for another's disk.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rlx_run.backends.base import Backend
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.engine.cache.folder import CacheFolder, page_name, state_name, window_parent
from rlx_run.errors import RlxError, log

COPIED_AT_ONCE_BYTES = 4 << 20
MAX_QUEUED_BYTES = 64 << 20  # past this, a page that is about to be overwritten is not saved
MAX_QUEUED_STATES = 2


class Entry(NamedTuple):
    parent: bytes
    tokens: tuple[int, ...]
    page: Any
    in_window: bool = False  # and then the page is plain memory, which is never overwritten


class DiskCache:
    def __init__(self, folder: CacheFolder, backend: Backend) -> None:
        self._folder, self._backend = folder, backend
        self.load, self.load_state = folder.read, folder.read_state
        self._page_bytes = max(backend.page_bytes, backend.budget.window.page_bytes, 1)
        self._has_warned = False
        self.start_over()

    def start_over(self) -> None:
        """After a fork, the writer is gone."""
        self._writer = ThreadPoolExecutor(1, "rlx-disk-cache")
        self._queued: deque[Future[None]] = deque()
        self._states_to_write: set[str] = set()
        # By the id of the page, and then by each name that it is to be saved under.
        self._unsaved: dict[int, dict[str, tuple[int, Entry]]] = {}

    def note_use(self, chain: Sequence[Entry], in_window: Sequence[Entry] = ()) -> None:
        """A sequence's pages, from its first. Each is marked as used just before its parent, since
        it is of no use without that. The pages of its windows come from its last, and go sooner."""
        now, stored = time.time_ns(), []
        entries = [*chain[: self._folder.capacity], *in_window[: self._folder.window_capacity]]
        for depth, entry in enumerate(entries):
            parent = window_parent(entry.parent) if entry.in_window else entry.parent
            name, used_at = page_name(parent, entry.tokens), now - 1000 * depth
            if name in self._folder:
                stored.append((name, used_at))
            else:
                self._unsaved.setdefault(id(entry.page), {})[name] = used_at, entry
        if stored:
            self._queue(lambda: self._touch(stored))

    def save_state(self, parent: bytes, tokens: tuple[int, ...], state: Bytes) -> None:
        """Needs no copy, since a saved state never changes."""
        name, used_at, pending = state_name(parent, tokens), time.time_ns(), self._states_to_write

        def write() -> None:
            self._write(name, tokens, state, used_at)
            pending.discard(name)

        if name not in pending and len(pending) < MAX_QUEUED_STATES:
            pending.add(name)
            self._queue(write)

    def save_some(self) -> None:
        for _ in range(1 + COPIED_AT_ONCE_BYTES // self._page_bytes):
            if not self._unsaved or self._is_behind():
                break
            self._save(self._unsaved.pop(next(iter(self._unsaved))))

    def before_overwriting(self, page: Any) -> None:
        if (unsaved := self._unsaved.pop(id(page), None)) and not self._is_behind():
            self._save(unsaved)

    def wait(self) -> bool:
        """For what is queued. True if there are more pages for `save_some`."""
        wait(self._queued.copy())
        return bool(self._unsaved)

    def _touch(self, pages: list[tuple[str, int]]) -> None:
        for name, used_at in pages:
            self._folder.touch(name, used_at)

    def _save(self, unsaved: dict[str, tuple[int, Entry]]) -> None:
        for name, (used_at, entry) in unsaved.items():
            page = entry.page if entry.in_window else self._backend.read_page(entry.page).copy()
            self._queue(partial(self._write, name, entry.tokens, page, used_at))

    def _write(self, name: str, tokens: tuple[int, ...], content: Bytes, used_at: int) -> None:
        try:
            if name in self._folder:
                self._folder.touch(name, used_at)
            else:
                self._folder.write(name, tokens, content, used_at)
        except (RlxError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("the prompt was not cached: %s", error)

    def _queue(self, job: Callable[[], None]) -> None:
        self._is_behind()  # which forgets the jobs that are done
        with suppress(RuntimeError):  # the interpreter is shutting down
            self._queued.append(self._writer.submit(job))

    def _is_behind(self) -> bool:
        while self._queued and self._queued[0].done():
            self._queued.popleft()
        return len(self._queued) * self._page_bytes > MAX_QUEUED_BYTES
