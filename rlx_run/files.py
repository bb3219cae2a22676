"""Reading the text files that users give us."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rlx_run.errors import RlxError

MAX_TEXT_BYTES = 64 << 20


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
