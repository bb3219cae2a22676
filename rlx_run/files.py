"""Reading the text files that users give us, and writing files that appear whole."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from rlx_run.errors import RlxError

MAX_TEXT_BYTES = 64 << 20
PARTIAL = ".partial"


@contextmanager
def accessing(path: Path | str, verb: str = "read") -> Iterator[None]:
    """Turns what the operating system says of a file into a refusal."""
    try:
        yield
    except OSError as error:
        raise RlxError(f"cannot {verb} {path}: {error.strerror or error}") from None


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


def parse_json(text: str | bytes, name: Path | str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RlxError(f"{name} is not valid JSON: {error}") from None


def read_json_object(path: Path) -> dict[str, Any]:
    value = parse_json(read_text(path), path)
    if not isinstance(value, dict):
        raise RlxError(f"{path} should hold a JSON object")
    return value


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path` or, on failure, vanishes."""
    partial = path.with_name(f".{os.urandom(8).hex()}{PARTIAL}")
    with accessing(path, "write"), ExitStack() as cleanup:
        cleanup.callback(partial.unlink, missing_ok=True)
        draft = partial
        with suppress(AttributeError, OSError):  # with no name, not even a kill leaves it behind
            handles = os.open("/proc/self/fd", os.O_RDONLY)
            cleanup.callback(os.close, handles)
            unnamed = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, mode)
            cleanup.callback(os.close, unnamed)
            draft = Path(f"/proc/self/fd/{unnamed}")
        if draft == partial:
            partial.touch(mode)
        yield draft
        with draft.open("ab") as file:
            os.fsync(file.fileno())
        if draft != partial:
            os.link(draft.name, partial, src_dir_fd=handles)
        partial.replace(path)
