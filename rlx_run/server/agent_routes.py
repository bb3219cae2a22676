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
from rlx_run.protocol.openai_responses import ResponsesRequest, ResponseWriter, messages_of
from rlx_run.protocol.reply_blocks import Blocks
from rlx_run.protocol.request import Choice
from rlx_run.runner.results import Token
from rlx_run.server.guard import API_KEY
from rlx_run.server.replies import (
    JsonReply,
    event,
    event_stream,
    field_names,
    status_of,
    warning_headers,
)
from rlx_run.server.response_store import ResponseStore
from rlx_run.server.service import Running, Service

Writer = MessageWriter | ResponseWriter


def routes(service: Service) -> APIRouter:
    router, runner, store = APIRouter(prefix="/v1"), service.runner, ResponseStore()

    @router.post("/responses", tags=["OpenAI"])
    async def create_response(request: ResponsesRequest, http: Request) -> Response:
        """Answers a list of items, after those of any previous response."""
        key, messages = http.scope[API_KEY], list[Json]()

        def prepare() -> list[Choice]:
            if request.previous_response_id is not None:
                previous = store.find(key, request.previous_response_id)
                messages.extend(json.loads(previous.messages))
                messages.extend(messages_of(json.loads(previous.output)))
            messages.extend(messages_of(store.resolved(key, request.items)))
            return service.choices(request.neutral(messages))

        running = await service.start(http, prepare)
        blocks = Blocks(running.choices[0].prompt.ids, request.stream)
        writer = ResponseWriter(runner.name, request, blocks)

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
        running = await service.start(http, lambda: service.choices(request.neutral()))
        blocks = Blocks(ids := running.choices[0].prompt.ids, request.streams_calls)
        writer = MessageWriter(runner.name, request, blocks, len(ids))
        return await _answer(running, blocks, writer, request.stream)

    @router.post("/messages/count_tokens", tags=["Anthropic"])
    async def count_tokens(request: CountRequest, http: Request) -> Response:
        """Of the prompt, with its template and tools."""
        runner.require("generate")
        with service.admitted() as warnings:
            count = await run_in_threadpool(
                lambda: len(service.choices(request.neutral())[0].prompt.ids)
            )
        return JsonReply({"input_tokens": count}, headers=warning_headers(http.scope, warnings))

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

    async def written() -> AsyncIterator[str]:
        try:
            async for one in events():
                yield event(to_json(one), one["type"])
        except RlxError as error:  # too late for a status
            body = error_body(error, names=field_names(running.scope))
            one = writer.failure(body["error"], status_of(error))
            yield event(to_json(one), one["type"])

    if is_streamed:
        return event_stream(written(), running.headers)
    async for _ in events():
        pass
    return JsonReply(writer.body, headers=running.headers)
