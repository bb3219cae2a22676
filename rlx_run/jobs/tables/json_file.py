"""Reads a table from one JSON document: a list of objects, or another layout that pandas writes."""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from rlx_run.errors import Message, RlxError
from rlx_run.files import MAX_TEXT_BYTES, accessing, decode_text, finite, parse_json
from rlx_run.text.row_template import folded

SPACE = re.compile(r"[ \t\r\n]*")
BLOCK = 1 << 16  # characters


def list_items(stream: BinaryIO, name: str) -> Iterator[Any]:
    """One at a time, so that memory does not grow with the file. NaN is read as null."""
    text = io.TextIOWrapper(stream, "utf-8-sig")
    try:
        with accessing(name):
            yield from _ListReader(text, name).items()
    except UnicodeError:
        raise RlxError(Message("{} is not UTF-8 text; name its {encoding}", name)) from None
    finally:
        with suppress(ValueError):  # it is closed already
            text.detach()


class _ListReader:
    def __init__(self, text: io.TextIOWrapper, name: str) -> None:
        self._text, self._name, self._buffer, self._at, self._count = text, name, "", 0, 0
        self._decoder = json.JSONDecoder(parse_float=finite, parse_constant=lambda _: None)

    def items(self) -> Iterator[Any]:
        self._take("[")
        mark = self._take("]") if self._peek() == "]" else ","
        while mark == ",":
            yield self._item()
            mark = self._take(",]")
        if self._peek():
            raise RlxError(f"{self._name} is not valid JSON: there is more after its list")

    def _item(self) -> Any:
        self._peek()
        self._count += 1
        while True:
            try:
                item, end = self._decoder.raw_decode(self._buffer, self._at)
                if end < len(self._buffer) or not self._read_more():  # a number may go on
                    self._at = end
                    return item
            except (ValueError, RecursionError) as error:
                if isinstance(error, RecursionError) or not self._read_more():
                    cause = getattr(error, "msg", "it is too deep or too large")
                    raise RlxError(
                        f"item {self._count} of {self._name} is not valid JSON: {cause}"
                    ) from None

    def _peek(self) -> str:
        while True:
            self._at = SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _take(self, marks: str) -> str:
        if not (mark := self._peek()) or mark not in marks:
            expected = " or ".join(map(repr, marks))
            raise RlxError(
                f"{self._name} is not valid JSON: {expected} should follow item {self._count}"
            )
        self._at += 1
        return mark

    def _read_more(self) -> bool:
        left = len(self._buffer) - self._at
        if left > MAX_TEXT_BYTES or not (more := self._text.read(max(left, BLOCK))):
            return False
        self._buffer, self._at = self._buffer[self._at :] + more, 0
        return True


def object_rows(stream: BinaryIO, name: str, wanted: Sequence[str]) -> list[Any] | None:
    """The rows of a file that is one object. None if it is JSON Lines, or that object is a row."""
    start = stream.tell()
    lines = filter(bytes.strip, iter(lambda: stream.readline(MAX_TEXT_BYTES + 1), b""))
    first, second = next(lines, b""), next(lines, b"")
    stream.seek(start)
    if second and first.rstrip().endswith(b"}"):
        return None
    try:
        document = parse_json(decode_text(stream, name), name)
    except RlxError:
        if second.startswith(b"{"):  # only the first of its lines is broken
            return None
        raise
    finally:
        stream.seek(start)
    return _rows_in(document, {*map(folded, wanted)}) if isinstance(document, dict) else None


def _rows_in(document: dict[str, Any], wanted: set[str]) -> list[Any] | None:
    has_columns, values = wanted <= {*map(folded, document)}, list(document.values())
    match document:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):
            objects = [dict(zip(map(str, names), row, strict=False)) for row in rows]
            return _indexed(objects, document.get("index"))
        case {"schema": dict(), "data": [*rows]}:
            return rows
    if values and all(isinstance(value, dict) for value in values):
        if not has_columns:  # by index
            return _indexed(values, list(document))
        indices = dict.fromkeys(index for column in values for index in column)
        objects = [{name: cells.get(at) for name, cells in document.items()} for at in indices]
        return _indexed(objects, list(indices))
    lists = [value for value in values if isinstance(value, list)]
    if has_columns and len(lists) == len(values) and len({*map(len, lists)}) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*lists, strict=True)]
    return lists[0] if len(lists) == 1 and not has_columns else None


def _indexed(rows: list[dict[str, Any]], index: Any) -> list[dict[str, Any]]:
    """An index that only counts the rows is left out."""
    if not isinstance(index, list) or [*map(str, index)] == [*map(str, range(len(rows)))]:
        return rows
    return [{"index": name} | row for name, row in zip(index, rows, strict=False)] + rows[
        len(index) :
    ]
