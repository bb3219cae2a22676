"""JSON, errors and event streams as HTTP responses."""

import asyncio
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any

from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Scope

from rlx_run.errors import ModelError, RlxError, SchemaNotMetError
from rlx_run.files import to_json
from rlx_run.protocol.messages_api import anthropic_error
from rlx_run.protocol.responses import Json, error_body


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return to_json(content).encode()


def error_reply(
    scope: Scope, cause: RlxError | str, status: int, headers: Mapping[str, str] | None = None
) -> JsonReply:
    return JsonReply(in_shape_for(scope, error_body(cause, status), status), status, headers)


def in_shape_for(scope: Scope, body: Json, status: int) -> Json:
    """An error's body, as the clients of that route expect it."""
    is_anthropic = scope["path"].startswith("/v1/messages")
    return anthropic_error(body["error"]["message"], status) if is_anthropic else body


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
