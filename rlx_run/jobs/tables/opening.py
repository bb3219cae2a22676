"""Opens a data file as plain bytes that can be read again: unpacked, and with its text in UTF-8."""

import bz2
import gzip
import io
import lzma
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any, BinaryIO, cast

from rlx_run.errors import Message, RlxError
from rlx_run.files import STDIN, accessing, can_seek

ZIP_START, PARQUET_START, OLD_OFFICE_START = b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"
# These write the same bytes each time, so an output can be compared with another.
PACKERS: dict[str, Callable[[Any, str], Any]] = {
    ".gz": lambda file, mode: gzip.GzipFile("", mode, 6, file, mtime=0),
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, RuntimeError)
# Text packs 10 to 100 times. A file that packs better than this is refused once it is large.
MOST_PACKED, LARGE = 500, 256 << 20


@dataclass(frozen=True)
class DataFile:
    name: str
    encoding: str | None = None
    sheet: str | None = None

    @property
    def is_folder(self) -> bool:
        with accessing(self.name):
            return self.name != STDIN and Path(self.name).is_dir()


def suffix_of(name: str) -> str:
    """That of the format, which comes before that of any compression."""
    path = PurePath(name.lower())
    return (PurePath(path.stem) if path.suffix in (*PACKERS, ".zip") else path).suffix


def start_of(stream: BinaryIO, size: int = 1 << 16) -> bytes:
    start = stream.tell()
    first = stream.read(size)
    stream.seek(start)
    return first


@contextmanager
def opening(file: DataFile, may_stream: bool = False) -> Iterator[BinaryIO]:
    """A pipe is copied, unless it `may_stream`, since rows are checked before any is run."""
    name = file.name
    with ExitStack() as stack:
        with accessing(Path(name)):
            is_piped = name == STDIN and sys.stdin is not None
            stream = sys.stdin.buffer if is_piped else stack.enter_context(Path(name).open("rb"))
        packing = PurePath(name.lower()).suffix
        is_packed, is_utf8 = packing in (*PACKERS, ".zip"), file.encoding in (None, "utf-8")
        if not can_seek(stream) and (is_packed or not is_utf8 or not may_stream):
            with _copy(stack) as copy:
                shutil.copyfileobj(stream, copy)
            stream = cast(BinaryIO, copy)
        if is_packed:
            stream = _unpacked(stream, name, packing, stack)
        if not is_utf8 and not start_of(stream).startswith((ZIP_START, PARQUET_START)):
            stream = _in_utf8(stream, file, stack)
        yield stream


@contextmanager
def _copy(stack: ExitStack) -> Iterator[IO[bytes]]:
    with accessing("a copy of the input", "keep"):
        yield (copy := stack.enter_context(tempfile.TemporaryFile()))  # noqa: SIM115
        copy.seek(0)


def _unpacked(packed: BinaryIO, name: str, packing: str, stack: ExitStack) -> BinaryIO:
    """It is read through once, so that any damage shows here."""
    most = max(LARGE, MOST_PACKED * packed.seek(0, io.SEEK_END))
    packed.seek(0)
    try:
        opened = _only_member(packed, name) if packing == ".zip" else PACKERS[packing](packed, "rb")
        stream = cast(BinaryIO, stack.enter_context(opened))
        while stream.read(1 << 20):
            if stream.tell() > most:
                raise RlxError(
                    f"{name} unpacks to over {MOST_PACKED} times its size; if you trust it, "
                    "unpack it first"
                )
        stream.seek(0)
    except DAMAGE as error:
        raise RlxError(f"{name} is damaged, or is no {packing} file: {error}") from None
    return stream


def _only_member(packed: BinaryIO, name: str) -> IO[bytes]:
    archive = zipfile.ZipFile(packed)
    names = [one for one in archive.namelist() if not re.search("^__MACOSX/|/$", one)]
    if len(names) != 1:
        raise RlxError(
            f"{name} holds {len(names):,} files; unpack it, and name a file or the folder"
        )
    return archive.open(names[0])


def _in_utf8(stream: BinaryIO, file: DataFile, stack: ExitStack) -> BinaryIO:
    """With a BOM, which a CSV output keeps, and by which a spreadsheet knows it for UTF-8."""
    text = io.TextIOWrapper(stream, file.encoding, newline="")
    try:
        with _copy(stack) as copy:
            copy.write(text.read(1).removeprefix("\ufeff").encode("utf-8-sig"))
            while part := text.read(1 << 20):
                copy.write(part.encode())
    except UnicodeError as error:
        cause = getattr(error, "reason", error)
        raise RlxError(
            Message(
                "{} is not {} text ({}); try another {encoding}", file.name, file.encoding, cause
            )
        ) from None
    finally:
        text.detach()
    return cast(BinaryIO, copy)
