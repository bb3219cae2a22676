"""JSON, errors and event streams as HTTP responses."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Scope

from rlx_run.errors import ModelError, ModelNotFoundError, RlxError, SchemaNotMetError
from rlx_run.files import to_json
from rlx_run.protocol.anthropic import MESSAGES
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.errors import OPENAI, Dialect, error_body, in_field_names
from rlx_run.protocol.ollama import OLLAMA
from rlx_run.protocol.openai_responses import RESPONSES

MAX_WARNINGS_LENGTH = 1000
HEARTBEAT_SECONDS = 10  # Clients hang up on a silent stream, and proxies do so sooner.
EVENTS, LINES = "text/event-stream", "application/x-ndjson"


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_reply(
    scope: Scope, cause: RlxError | str, status: int, headers: Mapping[str, str] | None = None
) -> JsonReply:
    return JsonReply(shaped_error(scope, cause, status), status, headers)


def shaped_error(scope: Scope, cause: RlxError | str, status: int) -> Json:
    """As the clients of that route expect it."""
    dialect = dialect_of(scope)
    return dialect.reshape(error_body(cause, status, dialect=dialect), status)


def warning_headers(scope: Scope, warnings: list[logging.LogRecord]) -> dict[str, str]:
    named = (in_field_names(warning, dialect_of(scope).names) for warning in warnings)
    text = "; ".join(dict.fromkeys(named)).encode("unicode_escape").decode()
    return {"Rlx-Warning": text[:MAX_WARNINGS_LENGTH].strip()} if text else {}


def dialect_of(scope: Scope) -> Dialect:
    path: str = scope["path"]
    if path.startswith("/v1/messages"):
        return MESSAGES
    if path.startswith("/api/") and not path.startswith("/api/llama2/"):
        return OLLAMA
    return RESPONSES if path == "/v1/responses" else OPENAI


def status_of(error: RlxError) -> int:
    if isinstance(error, ModelError):
        return 500
    if isinstance(error, ModelNotFoundError):
        return 404
    return 422 if isinstance(error, SchemaNotMetError) else 400


def event(data: str, name: str | None = None) -> str:
    """A reader takes one space off each line, and joins the lines again with newlines."""
    lines = "".join(f"data: {line}\n" for line in re.split(r"\r\n?|\n", data))
    return f"event: {name}\n{lines}\n" if name else f"{lines}\n"


def streamed(
    pieces: AsyncIterator[str],
    heartbeat: Callable[[], str],
    failure: Callable[[RlxError], str],
    headers: Mapping[str, str],
    media_type: str = EVENTS,
) -> StreamingResponse:
    """`failure` writes an error that comes too late for a status."""

    async def without_silence() -> AsyncIterator[str]:
        while True:
            upcoming = asyncio.ensure_future(anext(pieces, None))
            try:
                while not (await asyncio.wait([upcoming], timeout=HEARTBEAT_SECONDS))[0]:
                    yield heartbeat()
                if (piece := upcoming.result()) is None:
                    return
            except RlxError as error:
                yield failure(error)
                return
            finally:
                upcoming.cancel()
            yield piece

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **headers}
    return StreamingResponse(without_silence(), headers=headers, media_type=media_type)
