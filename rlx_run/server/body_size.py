"""How large a request's body may be. Pictures get more room than text, which costs far more."""

import string
from typing import Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from rlx_run.protocol.picture_parts import pictures_in

MAX_TEXT_BYTES, MAX_BYTES_WITH_PICTURES = 4 << 20, 64 << 20
MAX_BRACKETS = 250_000  # each list or object takes thirty times its bytes once it is parsed
PICTURE_ROUTES = (
    "/v1/chat/completions", "/v1/responses", "/v1/messages", "/v1/messages/count_tokens",
    "/api/chat", "/api/generate",
)  # fmt: skip
BASE64 = f"{string.ascii_letters}{string.digits}+/\\".encode()  # JSON may escape some of it


class BodySize:
    """Measures a body as it arrives, so that one that is costly to parse never is parsed."""

    def __init__(self, path: str) -> None:
        self._limit = MAX_BYTES_WITH_PICTURES if path in PICTURE_ROUTES else MAX_TEXT_BYTES
        self._bytes = self._surely_text = self._brackets = 0

    def check(self, size: int) -> None:
        if size > self._limit:
            raise HTTPException(
                413, f"the body is larger than the limit of {self._limit >> 20} MiB"
            )

    def add(self, data: bytes) -> None:
        self._bytes += len(data)
        self.check(self._bytes)
        self._surely_text += len(rest := data.translate(None, BASE64))
        self._brackets += rest.count(b"[") + rest.count(b"{")

    def check_whole(self) -> None:
        """Not sooner, or a client that is still sending would be reset."""
        if self._brackets > MAX_BRACKETS:
            raise HTTPException(413, f"the body has over {MAX_BRACKETS:,} opening brackets")
        _check_text(self._surely_text)


async def check_parsed(http: Request) -> None:
    """Only once a body is parsed can its letters be told from its pictures."""
    is_parsed = http.method == "POST" and http.scope["path"] in PICTURE_ROUTES
    if is_parsed and len(await http.body()) > MAX_TEXT_BYTES:
        _check_text(await run_in_threadpool(_text_size, await http.json()))


def _text_size(body: Any) -> int:
    size, unseen = 0, [body]
    while unseen:
        match unseen.pop():
            case str(text):
                size += len(text)
            case dict(fields):
                unseen += [*fields, *fields.values()]
            case list(items):
                unseen += items
    match body:
        case {"messages": list(messages)} | {"input": list(messages)}:
            pass
        case _:
            messages = [body]
    return size - sum(len(data) for message in messages for data in pictures_in(message))


def _check_text(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        limit = f"the limit of {MAX_TEXT_BYTES >> 20} MiB"
        raise HTTPException(413, f"apart from its pictures, the body is larger than {limit}")
