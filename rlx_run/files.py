"""Reading the text files that users give us, and writing files that appear whole."""

import codecs
import io
import itertools
import json
import math
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO

from rlx_run.errors import Message, Option, RlxError

if sys.platform == "win32":
    from rlx_run import windows

MAX_TEXT_BYTES = 64 << 20
PARTIAL = ".partial"
STDIN = "-"
WINDOWS_PATH_LIMIT = 247  # for a folder, which is a little less than for a file
SECONDS_TO_WAIT_FOR_READERS = 2
_inputs = ContextVar[set[Path] | None]("inputs", default=None)


@contextmanager
def remembering_inputs() -> Iterator[None]:
    """Notes each file that a command reads, so that `check_not_an_input` knows them all."""
    token = _inputs.set(set())
    try:
        yield
    finally:
        _inputs.reset(token)


def check_not_an_input(target: Path, option: str) -> None:
    for path in _inputs.get() or ():
        with suppress(OSError, ValueError):
            if target.samefile(path):
                alias = "" if path == target else f" {path}"
                raise RlxError(
                    Message(
                        "{} is the input{} of this command; choose another {}",
                        target,
                        alias,
                        Option(option),
                    )
                )


@contextmanager
def accessing(path: Path | str, verb: str = "read") -> Iterator[None]:
    """Turns what the operating system says of a file into a refusal."""
    if verb == "read" and isinstance(path, Path) and (inputs := _inputs.get()) is not None:
        inputs.add(path)
    if "\0" in str(path):
        raise RlxError(f"cannot {verb} {str(path)!r}: no file has such a name")
    try:
        yield
    except OSError as error:
        raise RlxError(f"cannot {verb} {path}: {error.strerror or error}") from None


def expanded(name: str | os.PathLike[str]) -> Path:
    """A shell leaves the ~ in --flag=~/file as it is."""
    name = os.path.expanduser(name)  # noqa: PTH111 - which raises for an unknown user
    return Path(reachable(name))


def reachable(name: str, room: int = 40) -> str:
    """The name itself or, if it is too long for Windows, a spelling of it that has no limit.

    `room` is for the names that will be made from it, such as those of a folder's files.
    """
    if sys.platform == "win32" and "\0" not in name:
        whole = os.path.abspath(name)  # noqa: PTH100 - which also removes each ".."
        if len(whole) + room > WINDOWS_PATH_LIMIT and not whole.startswith(("\\\\?", "\\\\.")):
            return rf"\\?\UNC{whole[1:]}" if whole.startswith("\\\\") else rf"\\?\{whole}"
    return name


def can_seek(stream: BinaryIO) -> bool:
    """On Windows a pipe says that it can, and then stays where it is."""
    with suppress(OSError, AttributeError):  # A stream in memory or in an archive has no file.
        if stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
            return False
    return stream.seekable()


def is_terminal(stream: IO[str] | None) -> bool:
    if stream is None or not stream.isatty():
        return False
    if sys.platform == "win32":  # There NUL says that it is one too.
        with suppress(OSError, AttributeError):  # A stream that stands in for one has no file.
            return not os.isatty(descriptor := stream.fileno()) or windows.is_console(descriptor)
    return True


def decode_text(stream: BinaryIO, name: Path | str) -> str:
    """UTF-8 with universal newlines, less a BOM and one final newline."""
    data = stream.read(MAX_TEXT_BYTES + 1)
    if len(data) > MAX_TEXT_BYTES:
        raise RlxError(f"{name} is larger than the limit of {MAX_TEXT_BYTES >> 20} MiB for text")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise RlxError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    return text.removesuffix("\n")


def read_text(path: Path) -> str:
    with accessing(path), path.open("rb") as stream:
        return decode_text(stream, path)


def read_lines(stream: BinaryIO, name: Path | str) -> Iterator[tuple[int, Callable[[], str]]]:
    """Each line that is not blank, with its number. One that is no text fails when decoded."""
    for number in itertools.count(1):
        with accessing(name):
            line = rest = stream.readline(MAX_TEXT_BYTES + 1)
            while rest and not rest.endswith(b"\n") and len(line) > MAX_TEXT_BYTES:
                rest = stream.readline(1 << 20)
        if not line:
            return
        if line.removeprefix(codecs.BOM_UTF8).strip():
            yield number, partial(decode_text, io.BytesIO(line), f"line {number} of {name}")


def finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(f"{spelling:.20} is no finite number")
    return number


def parse_json(text: str | bytes, name: Path | str, number: Callable[[str], float] = float) -> Any:
    try:
        return json.loads(text, parse_float=number, parse_constant=number)
    except (ValueError, RecursionError) as error:
        raise RlxError(Message("{} is not valid JSON: {}", name, str(error))) from None


def to_json(value: Any, indent: int | None = None) -> str:
    """Readable UTF-8, with nothing in it that a terminal acts on or that ends a line."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda m: f"\\u{ord(m[0]):04x}", text)


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise RlxError(f"{path} should hold a JSON object")
    return value


def line_end(path: Path) -> str:
    """The one that a file uses, or LF if it has none, so that a new file is alike everywhere."""
    with suppress(OSError), path.open(encoding="latin-1", newline="") as file:
        if found := re.search(r"\r\n?|\n", file.readline(MAX_TEXT_BYTES)):
            return found[0]
    return "\n"


@contextmanager
def replacing(path: Path, mode: int = 0o666, durable: bool = True) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` or, on failure, vanishes.

    `mode` is for a new file. One that exists keeps its permissions.
    """
    with accessing(path, "write"), ExitStack() as cleanup:
        if (exists := path.exists()) and not path.is_file():
            raise RlxError(f"cannot write {path}: it is not a regular file")
        mode = 0o600 if exists else mode
        real = os.path.realpath(path) if path.is_symlink() else str(path)  # A link stays one.
        path = Path(reachable(real))
        hidden = path.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
        cleanup.callback(_discard, hidden)
        draft = hidden
        with suppress(AttributeError, OSError):  # with no name, not even a kill leaves it behind
            handles = os.open("/proc/self/fd", os.O_RDONLY)
            cleanup.callback(os.close, handles)
            unnamed = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, mode)
            cleanup.callback(os.close, unnamed)
            draft = Path(f"/proc/self/fd/{unnamed}")
        if draft == hidden:
            hidden.touch(mode)
        if exists:
            _copy_permissions(path, draft)
        yield draft
        if durable:
            with draft.open("ab") as file:
                os.fsync(file.fileno())
        if draft != hidden:
            os.link(draft.name, hidden, src_dir_fd=handles)
        when_closed(partial(hidden.replace, path))


def when_closed(change: Callable[[], object]) -> None:
    """Windows neither replaces nor removes an open file. A virus scanner holds one briefly."""
    deadline = time.monotonic() + SECONDS_TO_WAIT_FOR_READERS
    while True:
        try:
            change()
            return
        except PermissionError as error:
            if sys.platform != "win32" or not windows.may_be_in_use(error):
                raise
            if time.monotonic() > deadline:
                raise OSError(error.errno, "it is open in a program, or is protected") from None
        time.sleep(0.05)


def _discard(draft: Path) -> None:
    with suppress(FileNotFoundError):
        if sys.platform == "win32":  # It may have been made read-only, like the file it replaces.
            draft.chmod(stat.S_IWRITE)
        when_closed(draft.unlink)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (-1, status.st_uid):  # only root may give a file away
        with suppress(AttributeError, OSError):
            os.chown(new, owner, status.st_gid)
    with suppress(OSError):  # some file systems have no permissions
        shutil.copystat(old, new)  # with any access control list
        if new.stat().st_gid != status.st_gid:
            new.chmod(status.st_mode & ~stat.S_IRWXG)
