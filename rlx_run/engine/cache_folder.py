"""The files of the disk cache.

A page is a file, named for the tokens before it and for its own. It appears whole, and is checked
when it is read, so processes need no lock: whatever is missing or damaged is a miss.
"""

import hashlib
import heapq
import os
import re
import struct
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlx_run.backends.budget import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import RlxError, UsageError
from rlx_run.files import PARTIAL, accessing, replacing

LAYOUT_VERSION = 1  # of a file, and of the page in it
DEFAULT_SIZE = 2_000_000_000
HEADER = struct.Struct(f"<I{PAGE_TOKENS}i")  # a checksum of the name and all that follows; tokens
MOST_SIBLINGS = 256  # that are looked at for a page that matches in part
ABANDONED_AFTER_S = 3600
# Other processes' files are counted again each time that this share of the size has been written.
RESCAN_SHARE = 1 / 8


class Stored(NamedTuple):
    used_at_ns: int
    size: int
    path: str


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}i", *tokens)).digest()[:16]


def page_name(parent: bytes, tokens: Sequence[int]) -> str:
    return f"{parent.hex()}-{page_key(parent, tokens).hex()}.kv"


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def own_folder(cache_dir: str) -> Path:
    """Nothing outside it is ever read or removed."""
    return Path(cache_dir) / "rlx-prompts"


def stored_files(root: Path) -> Iterator[Stored]:
    """Every model's pages, and any file that a writer has left unfinished."""
    for folder in root.glob("*"):
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):  # another process has removed it
                    if entry.name.endswith((".kv", PARTIAL)):
                        status = entry.stat()
                        yield Stored(status.st_mtime_ns, status.st_size, entry.path)


def remove(file: Stored) -> None:
    with suppress(OSError):
        (path := Path(file.path)).unlink()
        path.parent.rmdir()  # if that was its last


class CacheFolder:
    """One model's pages, and an index of them. One thread may `read` while another changes it."""

    def __init__(
        self, cache_dir: str, size: int | None, model: str, identity: str, page_bytes: int
    ) -> None:
        """`identity` stands for everything that changes the content of a page."""
        self._root, self._size = own_folder(cache_dir), size or DEFAULT_SIZE
        digest = hashlib.sha256(f"{LAYOUT_VERSION} {identity}".encode()).hexdigest()
        self._folder = self._root / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model)[:60]}-{digest[:32]}"
        self._file_bytes = HEADER.size + page_bytes
        self.capacity = self._size // self._file_bytes
        with accessing(self._root, "use the cache folder"):
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._root.mkdir(0o700, exist_ok=True)
            status = self._root.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise RlxError(f"others can write to {self._root}; choose a --cache-dir of your own")
        if self.capacity == 0:  # a forgotten unit would empty the cache
            raise UsageError(f"--cache-size must hold a page, which is {self._file_bytes:,} bytes")
        self._scan()
        self._trim(self._size)

    def __contains__(self, name: str) -> bool:
        return name in self._siblings(name)

    def read(
        self, parent: bytes, wanted: tuple[int, ...], more_than: int
    ) -> tuple[int, Bytes] | None:
        """The page that starts with the most of these tokens, and their number."""
        if more_than == len(wanted):
            return None
        found, name = len(wanted), page_name(parent, wanted)
        with suppress(OSError):
            if not (self._folder / name).exists():
                latest = islice(reversed(list(self._siblings(name))), MOST_SIBLINGS)
                matches = [(common_length(self._tokens_in(one), wanted), one) for one in latest]
                found, name = max(matches, default=(0, name))
            if found > more_than:
                with (path := self._folder / name).open("rb") as file:
                    data = memoryview(file.read(self._file_bytes + 1))
                is_whole = len(data) == self._file_bytes and data[:4] == self._sum(name, data[4:])
                if is_whole and common_length(HEADER.unpack_from(data)[1:], wanted) == found:
                    return found, np.frombuffer(data, np.uint8, offset=HEADER.size)
                self._siblings(name).pop(name, None)
                path.unlink()
        return None

    def touch(self, name: str, used_at_ns: int) -> None:
        try:
            os.utime(self._folder / name, ns=(used_at_ns, used_at_ns))
        except OSError:
            self._siblings(name).pop(name, None)

    def write(self, name: str, tokens: tuple[int, ...], content: bytes, used_at_ns: int) -> None:
        if self._written > self._size * RESCAN_SHARE:
            self._scan()
        self._trim(self._size - self._file_bytes)
        body = HEADER.pack(0, *tokens, *[-1] * (PAGE_TOKENS - len(tokens)))[4:] + content
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        path = self._folder / name
        with replacing(path, 0o600, durable=False) as draft, draft.open("wb") as file:
            file.writelines([self._sum(name, body), body])
        self._by_parent[name.partition("-")[0]][name] = tokens
        self.touch(name, used_at_ns)
        heapq.heappush(self._by_age, Stored(used_at_ns, self._file_bytes, str(path)))
        self._bytes += self._file_bytes
        self._written += self._file_bytes

    def _scan(self) -> None:
        files, own = list[Stored](), f"{self._folder}{os.sep}"
        # Each page's name, with its tokens once they have been read.
        by_parent = defaultdict[str, dict[str, tuple[int, ...]]](dict)
        for file in sorted(stored_files(self._root)):
            if file.path.endswith(PARTIAL):
                if time.time() - file.used_at_ns / 1e9 > ABANDONED_AFTER_S:
                    remove(file)
                    continue
            elif (name := file.path.removeprefix(own)) != file.path:
                by_parent[name.partition("-")[0]][name] = ()
            files.append(file)
        self._by_parent, self._by_age = by_parent, files  # a sorted list is a heap
        self._bytes, self._written = sum(file.size for file in files), 0

    def _trim(self, size: int) -> None:
        """Removes the pages used longest ago, until the rest fit."""
        while self._bytes > size:
            path = Path((file := heapq.heappop(self._by_age)).path)
            with suppress(OSError):
                if (used_at_ns := path.stat().st_mtime_ns) > file.used_at_ns:
                    heapq.heappush(self._by_age, file._replace(used_at_ns=used_at_ns))
                    continue
            if path.parent == self._folder:
                self._siblings(path.name).pop(path.name, None)
            remove(file)
            self._bytes -= file.size

    def _siblings(self, name: str) -> dict[str, tuple[int, ...]]:
        return self._by_parent.get(name.partition("-")[0], {})

    def _tokens_in(self, name: str) -> tuple[int, ...]:
        if not (siblings := self._siblings(name)).get(name):
            with suppress(OSError, struct.error), (self._folder / name).open("rb", 0) as file:
                siblings[name] = HEADER.unpack(file.read(HEADER.size))[1:]
        return siblings.get(name, ())

    def _sum(self, name: str, body: bytes | memoryview) -> bytes:
        start = zlib.crc32(f"{self._folder.name}/{name}".encode())
        return zlib.crc32(body, start).to_bytes(4, "little")
