"""The files of the disk cache.

An entry of a cache group is a file, named for the tokens before it and for its own. It appears
whole and is checked when it is read, so processes need no lock: whatever is missing or damaged is
a miss.
"""

import hashlib
import heapq
import os
import re
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlx_run.backends.cache.group import CacheGroup, Place
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import Message, RlxError, UsageError
from rlx_run.files import PARTIAL, accessing, reachable, replacing
from rlx_run.model.vision.layout import PictureToken

LAYOUT_VERSION = 1  # of a file, and of the page in it
DEFAULT_SIZE = 2_000_000_000
HEADER = struct.Struct(f"<I{PAGE_TOKENS}i")  # a checksum of the name and all that follows; tokens
ABANDONED_AFTER_S = 3600
LONGEST_OWN_PATH = 175  # our folder, a model's, and a page's file
# Other processes' files are counted again each time that this share of the size has been written.
RESCAN_SHARE = 1 / 8


class Stored(NamedTuple):
    used_at_ns: int
    size: int
    path: str


def root_key(salt: str) -> bytes:
    return hashlib.sha256(salt.encode(errors="surrogatepass")).digest() if salt else b""


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    pictures = b"".join(token.key for token in tokens if isinstance(token, PictureToken))
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}i", *tokens) + pictures).digest()[
        :16
    ]


def file_name(tag: int, place: Place) -> str:
    """A tag is no token, so the files of another group have a parent that no page has."""
    parent = page_key(place.page, [tag]) if tag else place.page
    return f"{parent.hex()}-{page_key(parent, place.tokens).hex()}.kv"


def own_folder(cache_dir: str) -> Path:
    """Nothing outside it is ever read or removed."""
    return Path(reachable(cache_dir, LONGEST_OWN_PATH)) / "rlx-prompts"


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
        self,
        cache_dir: str,
        size: int | None,
        model: str,
        identity: str,
        groups: CacheGroups,
    ) -> None:
        """`identity` stands for everything that changes the content of a page."""
        self._root, self._size = own_folder(cache_dir), size or DEFAULT_SIZE
        digest = hashlib.sha256(f"{LAYOUT_VERSION} {identity}".encode()).hexdigest()
        self._folder = self._root / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model)[:60]}-{digest[:32]}"
        self._pages = groups.pages
        self._file_bytes = {
            group: HEADER.size + group.kept_bytes for group in (groups.pages, *groups.others)
        }
        with accessing(self._root, "use the cache folder"):
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._root.mkdir(0o700, exist_ok=True)
            status = self._root.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise RlxError(
                Message("others can write to {}; choose a {cache_dir} of your own", self._root)
            )
        if (least := sum(self._file_bytes.values())) > self._size:  # as after a forgotten unit
            problem = "{cache_size} must hold a page of {} tokens, which takes {:,} bytes"
            raise UsageError(Message(problem, PAGE_TOKENS, least))
        self._scan()
        self._trim(self._size)

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def capacity(self, group: CacheGroup[Any]) -> int:
        """How many of one sequence's entries fit, beside what they need of the other groups."""
        sizes = self._file_bytes
        if group is self._pages:
            return 1 + (self._size - sum(sizes.values())) // sizes[group]
        return self._size // (sizes[self._pages] + sizes[group])

    def touch(self, name: str, used_at_ns: int) -> None:
        try:
            os.utime(self._folder / name, ns=(used_at_ns, used_at_ns))
        except OSError:
            self._names.discard(name)

    def write(self, name: str, tokens: tuple[int, ...], content: Bytes, used_at_ns: int) -> None:
        if self._written > self._size * RESCAN_SHARE:
            self._scan()
        size = HEADER.size + len(content)
        self._trim(self._size - size)
        header = HEADER.pack(0, *tokens, *[-1] * (PAGE_TOKENS - len(tokens)))[4:]
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        path = self._folder / name
        with replacing(path, 0o600, durable=False) as draft, draft.open("wb") as file:
            file.writelines([self._sum(name, header, content.data), header, content.data])
        self._names.add(name)
        self.touch(name, used_at_ns)
        heapq.heappush(self._by_age, Stored(used_at_ns, size, str(path)))
        self._bytes += size
        self._written += size

    def _scan(self) -> None:
        files, names, own = list[Stored](), set[str](), f"{self._folder}{os.sep}"
        for file in sorted(stored_files(self._root)):
            if file.path.endswith(PARTIAL):
                if time.time() - file.used_at_ns / 1e9 > ABANDONED_AFTER_S:
                    remove(file)
                    continue
            elif (name := file.path.removeprefix(own)) != file.path:
                names.add(name)
            files.append(file)
        self._names, self._by_age = names, files  # a sorted list is a heap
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
                self._names.discard(path.name)
            remove(file)
            self._bytes -= file.size

    def read(self, name: str, size: int, first_tokens: tuple[int, ...]) -> Bytes | None:
        """The content of a file. One that is damaged is removed."""
        with suppress(OSError):
            with (path := self._folder / name).open("rb") as file:
                data = memoryview(file.read(HEADER.size + size + 1))
            is_whole = len(data) == HEADER.size + size and data[:4] == self._sum(name, data[4:])
            ids = tuple(map(int, first_tokens))  # The name tells which picture a token is of.
            if is_whole and HEADER.unpack_from(data)[1:][: len(ids)] == ids:
                return np.frombuffer(data, np.uint8, offset=HEADER.size)
            self._names.discard(name)
            path.unlink()
        return None

    def _sum(self, name: str, *parts: bytes | memoryview) -> bytes:
        checksum = zlib.crc32(f"{self._folder.name}/{name}".encode())
        for part in parts:
            checksum = zlib.crc32(part, checksum)
        return checksum.to_bytes(4, "little")
