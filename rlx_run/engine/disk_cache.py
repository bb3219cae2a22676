"""Pages of keys and values on disk, for later processes to reuse.

A page is a file, named for the tokens before it and for its own. It appears whole, and is checked
when it is read, so processes need no lock: whatever is missing or damaged is a miss.
"""

import hashlib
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

from rlx_run.backends.base import Backend
from rlx_run.backends.budget import PAGE_TOKENS
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.errors import RlxError, UsageError, log
from rlx_run.files import PARTIAL, accessing, replacing

LAYOUT_VERSION = 1  # of a file, and of the page in it
DEFAULT_SIZE = 2_000_000_000
HEADER = struct.Struct(f"<I{PAGE_TOKENS}i")  # a checksum of the name and all that follows; tokens
MOST_SIBLINGS = 256  # that are looked at for a page that matches in part
ABANDONED_AFTER_S = 3600


class Entry(NamedTuple):
    parent: bytes
    tokens: tuple[int, ...]
    page: Any


class Stored(NamedTuple):
    used_at_ns: int
    size: int
    path: Path


def page_key(parent: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + struct.pack(f"<{len(tokens)}i", *tokens)).digest()[:16]


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def own_folder(cache_dir: str) -> Path:
    """Nothing outside it is ever read or removed."""
    return Path(cache_dir) / "rlx-prompts"


def stored_files(root: Path) -> Iterator[Stored]:
    """Every model's pages, and any file that a writer has left unfinished."""
    for path in root.glob("*/*"):
        with suppress(OSError):  # another process has removed it
            if path.suffix in (".kv", PARTIAL):
                status = path.stat()
                yield Stored(status.st_mtime_ns, status.st_size, path)


def trim(root: Path, size: float) -> None:
    """Removes the pages used longest ago, until the rest fit."""
    files = sorted(stored_files(root), reverse=True)
    for file in files:
        size -= file.size
        abandoned = time.time() - file.used_at_ns / 1e9 > ABANDONED_AFTER_S
        if size < 0 or (file.path.suffix == PARTIAL and abandoned):
            with suppress(OSError):
                file.path.unlink()
                file.path.parent.rmdir()  # if that was its last


class DiskCache:
    def __init__(
        self, cache_dir: str, size: int | None, model: str, identity: str, backend: Backend
    ) -> None:
        """`identity` stands for everything that changes the content of a page."""
        self._root, self._size, self._backend = own_folder(cache_dir), size or DEFAULT_SIZE, backend
        digest = hashlib.sha256(f"{LAYOUT_VERSION} {identity}".encode()).hexdigest()
        self._folder = self._root / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', model)[:60]}-{digest[:32]}"
        self._file_bytes = HEADER.size + backend.page_bytes
        self._has_warned = False
        with accessing(self._root, "use the cache folder"):
            self._root.parent.mkdir(0o700, parents=True, exist_ok=True)
            self._root.mkdir(0o700, exist_ok=True)
            status = self._root.stat()
        if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o022):
            raise RlxError(f"others can write to {self._root}; choose a --cache-dir of your own")
        if self._size < self._file_bytes:  # a forgotten unit would empty the cache
            raise UsageError(f"--cache-size must hold a page, which is {self._file_bytes:,} bytes")
        trim(self._root, self._size)

    def load(
        self, parent: bytes, wanted: tuple[int, ...], more_than: int
    ) -> tuple[int, Bytes] | None:
        """The page that starts with the most of these tokens, and their number."""
        if more_than == len(wanted):
            return None
        found, path = len(wanted), self._path(parent, wanted)
        with suppress(OSError):
            if not path.exists():
                siblings = sorted(self._folder.glob(f"{parent.hex()}-*.kv"))[:MOST_SIBLINGS]
                matches = [(common_length(_tokens_in(file), wanted), file) for file in siblings]
                found, path = max(matches, default=(0, path))
            if found > more_than:
                with path.open("rb") as file:
                    data = file.read(self._file_bytes + 1)
                is_whole = len(data) == self._file_bytes and data[:4] == self._checksum(
                    path, memoryview(data)[4:]
                )
                if is_whole and common_length(HEADER.unpack_from(data)[1:], wanted) == found:
                    return found, np.frombuffer(data, np.uint8, offset=HEADER.size)
                path.unlink()
        return None

    def store(self, chain: Sequence[Entry]) -> None:
        """A sequence's pages, from its first. Each is marked as used just before its parent, since
        it is of no use without that."""
        now, new = time.time_ns(), []
        for depth, entry in enumerate(chain[: self._size // self._file_bytes]):
            path, used_at = self._path(entry.parent, entry.tokens), (now - 1000 * depth,) * 2
            try:
                os.utime(path, ns=used_at)
            except OSError:
                new.append((path, used_at, entry))
        if not new:
            return
        try:
            trim(self._root, self._size - len(new) * self._file_bytes)
            for path, used_at, entry in new:
                self._write(path, entry)
                with suppress(FileNotFoundError):
                    os.utime(path, ns=used_at)
            trim(self._root, self._size)  # another process may have written meanwhile
        except (RlxError, OSError) as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("the prompt was not cached: %s", error)

    def _write(self, path: Path, entry: Entry) -> None:
        padding = [-1] * (PAGE_TOKENS - len(entry.tokens))
        body = (
            HEADER.pack(0, *entry.tokens, *padding)[4:] + self._backend.read_page(entry.page).data
        )
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        self._folder.mkdir(0o700, exist_ok=True)
        with replacing(path, 0o600, durable=False) as draft, draft.open("wb") as file:
            file.writelines([self._checksum(path, body), body])

    def _checksum(self, path: Path, body: bytes | memoryview) -> bytes:
        name = f"{self._folder.name}/{path.name}".encode()
        return zlib.crc32(body, zlib.crc32(name)).to_bytes(4, "little")

    def _path(self, parent: bytes, tokens: Sequence[int]) -> Path:
        return self._folder / f"{parent.hex()}-{page_key(parent, tokens).hex()}.kv"


def _tokens_in(path: Path) -> tuple[int, ...]:
    with suppress(OSError, struct.error), path.open("rb", buffering=0) as file:
        return HEADER.unpack(file.read(HEADER.size))[1:]
    return ()
