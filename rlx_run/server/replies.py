"""JSON, errors and event streams as HTTP responses."""

import asyncio
import logging
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Scope

from rlx_run.errors import ModelError, RlxError, SchemaNotMetError
from rlx_run.files import to_json
from rlx_run.protocol.anthropic import MESSAGES_NAMES, anthropic_error
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.errors import OPENAI_NAMES, error_body, in_field_names
from rlx_run.protocol.openai_responses import RESPONSES_NAMES

MAX_WARNINGS_LENGTH = 1000


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_reply(
    scope: Scope, cause: RlxError | str, status: int, headers: Mapping[str, str] | None = None
) -> JsonReply:
    body = error_body(cause, status, names=field_names(scope))
    return JsonReply(in_shape_for(scope, body, status), status, headers)


def warning_headers(scope: Scope, warnings: list[logging.LogRecord]) -> dict[str, str]:
    named = (in_field_names(warning, field_names(scope)) for warning in warnings)
    text = "; ".join(dict.fromkeys(named)).encode("unicode_escape").decode()
    return {"Rlx-Warning": text[:MAX_WARNINGS_LENGTH].strip()} if text else {}


def field_names(scope: Scope) -> Mapping[str, str]:
    """What a route's requests call each flag."""
    if _is_anthropic(scope):
        return MESSAGES_NAMES
    return RESPONSES_NAMES if scope["path"] == "/v1/responses" else OPENAI_NAMES


def in_shape_for(scope: Scope, body: Json, status: int) -> Json:
    """An error's body, as the clients of that route expect it."""
    return anthropic_error(body["error"]["message"], status) if _is_anthropic(scope) else body


def _is_anthropic(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith("/v1/messages")


def status_of(error: RlxError) -> int:
    if isinstance(error, ModelError):
        return 500
    return 422 if isinstance(error, SchemaNotMetError) else 400


def event(data: str, name: str | None = None) -> str:
    """A reader takes one space off each line, and joins the lines again with newlines."""
    lines = "".join(f"data: {line}\n" for line in re.split(r"\r\n?|\n", data))
    return f"event: {name}\n{lines}\n" if name else f"{lines}\n"


def event_stream(
    events: AsyncIterator[str], headers: Mapping[str, str], error_name: str | None = None
) -> StreamingResponse:
    async def with_errors() -> AsyncIterator[str]:
        try:
            async for one in events:
                yield one
                await asyncio.sleep(0)  # in a burst, other streams and hang-ups get their turn
        except RlxError as error:  # too late for a status
            yield event(to_json(error_body(error, status_of(error))), error_name)

    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **headers}
    return StreamingResponse(with_errors(), headers=headers, media_type="text/event-stream")
