"""/v1."""

import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.concurrency import run_in_threadpool

from rlx_run.files import to_json
from rlx_run.protocol.openai_chat import ChatRequest, CompletionRequest
from rlx_run.protocol.openai_chat_replies import response_to
from rlx_run.server.replies import JsonReply, event, event_stream
from rlx_run.server.service import Service


def routes(service: Service) -> APIRouter:
    router, runner = APIRouter(prefix="/v1", tags=["OpenAI"]), service.runner
    models_by_name = {
        one.name: {
            "id": one.name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "rlx-run",
            "max_model_len": one.max_length,
        }
        for one in service.runners.values()
    }

    async def answer(request: ChatRequest | CompletionRequest, http: Request) -> Response:
        running = await service.start(
            http, lambda: service.choices(request.neutral()), request.count
        )
        response = response_to(runner, request, running.choices)
        if not request.stream:
            results = await running.results()  # and a large body takes a while to write
            return await run_in_threadpool(
                lambda: JsonReply(response.whole(results), headers=running.headers)
            )

        async def events() -> AsyncIterator[str]:
            for chunk in response.first_chunks():
                yield event(to_json(chunk))
            async for index, what in running.events():
                for chunk in response.chunks(index, what):
                    yield event(to_json(chunk))
            for chunk in response.last_chunks(await running.results()):
                yield event(to_json(chunk))
            yield event("[DONE]")

        return event_stream(events(), running.headers)

    @router.post("/chat/completions")
    async def chat_completions(request: ChatRequest, http: Request) -> Response:
        """Answers a conversation, through the chat template."""
        return await answer(request, http)

    @router.post("/completions")
    async def completions(request: CompletionRequest, http: Request) -> Response:
        """Continues raw text or token ids."""
        return await answer(request, http)

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(models_by_name.values())}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> dict[str, Any]:
        if name not in models_by_name:
            raise HTTPException(404, f"the model here is {' or '.join(models_by_name)}")
        return models_by_name[name]

    return router
