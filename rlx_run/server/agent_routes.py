"""OpenAI's Responses API, and Anthropic's Messages API."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from rlx_run.errors import RlxError, UsageError
from rlx_run.files import to_json
from rlx_run.protocol.anthropic import CountRequest, MessagesRequest, MessageWriter
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.errors import error_body
from rlx_run.protocol.openai_responses import ResponsesRequest, messages_of
from rlx_run.protocol.openai_responses_replies import ResponseWriter
from rlx_run.protocol.reply_blocks import Blocks
from rlx_run.protocol.request import Choice
from rlx_run.protocol.responses_tools import Toolbox, tools_in
from rlx_run.runner.results import Token
from rlx_run.server.guard import API_KEY
from rlx_run.server.replies import JsonReply, dialect_of, event, status_of, streamed
from rlx_run.server.response_store import ResponseStore
from rlx_run.server.running import Running, Visit
from rlx_run.server.service import Service

Writer = MessageWriter | ResponseWriter


def routes(service: Service) -> APIRouter:
    router, store = APIRouter(prefix="/v1"), ResponseStore()

    @router.post("/responses", tags=["OpenAI"])
    async def create_response(request: ResponsesRequest, http: Request) -> Response:
        """Answers a list of items, after those of any previous response."""
        key, messages, toolbox = http.scope[API_KEY], list[Json](), Toolbox()

        def prepare(visit: Visit) -> list[Choice]:
            items = store.resolved(key, request.items)
            toolbox.add([*request.tools, *tools_in(items)])
            if request.previous_response_id is not None:
                previous = store.find(key, request.previous_response_id)
                messages.extend(previous.conversation())
                messages.extend(messages_of(json.loads(previous.output), toolbox))
            messages.extend(messages_of(items, toolbox))
            return visit.choices(request.neutral(messages, toolbox))

        running = await service.start(http, request.model, prepare)
        blocks = Blocks(running.choices[0].prompt.ids, request.stream)
        writer = ResponseWriter(running.model, request, blocks, toolbox)

        def keep() -> None:
            if request.store:
                store.add(key, messages, writer.body)

        return await _answer(running, blocks, writer, request.stream, keep)

    @router.get("/responses/{response_id}", tags=["OpenAI"])
    async def stored_response(response_id: str, http: Request, stream: bool = False) -> Response:
        if stream:
            raise UsageError("a stored response cannot be streamed")
        return Response(
            store.find(http.scope[API_KEY], response_id).body, media_type="application/json"
        )

    @router.delete("/responses/{response_id}", tags=["OpenAI"])
    async def delete_response(response_id: str, http: Request) -> Json:
        store.remove(http.scope[API_KEY], response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    @router.post("/messages", tags=["Anthropic"])
    async def create_message(request: MessagesRequest, http: Request) -> Response:
        """Answers a conversation, or continues the assistant's last message."""
        running = await service.start(
            http, request.model, lambda visit: visit.choices(request.neutral())
        )
        blocks = Blocks(ids := running.choices[0].prompt.ids, request.streams_calls)
        writer = MessageWriter(running.model, request, blocks, len(ids))
        return await _answer(running, blocks, writer, request.stream)

    @router.post("/messages/count_tokens", tags=["Anthropic"])
    async def count_tokens(request: CountRequest, http: Request) -> Response:
        """Of the prompt, with its template and tools."""
        async with service.visit(http, request.model, "generate") as visit:
            count = await run_in_threadpool(
                lambda: len(visit.choices(request.neutral())[0].prompt.ids)
            )
        return JsonReply({"input_tokens": count}, headers=visit.headers)

    return router


async def _answer(
    running: Running,
    blocks: Blocks,
    writer: Writer,
    is_streamed: bool,
    on_end: Callable[[], Any] = lambda: None,
) -> Response:
    async def events() -> AsyncIterator[Json]:
        for one in writer.start():
            yield one
        async for _, what in running.events():
            for change in blocks.push(what) if isinstance(what, Token) else blocks.close():
                for one in writer.change(change):
                    yield one
            if not isinstance(what, Token):
                last = list(writer.end(what, running.streams[0].stop_string))
                on_end()  # before the client can learn of the end
                for one in last:
                    yield one

    def failure(error: RlxError) -> str:
        body = error_body(error, dialect=dialect_of(running.scope))
        return _framed(writer.failure(body, status_of(error)))

    if is_streamed:
        pieces = (_framed(one) async for one in events())
        return streamed(pieces, lambda: _framed(writer.heartbeat()), failure, running.headers)
    async for _ in events():
        pass
    return JsonReply(writer.body, headers=running.headers)


def _framed(one: Json) -> str:
    return event(to_json(one), one["type"])
