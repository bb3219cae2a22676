"""OpenAI's completions and its list of models."""

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from rlx_run.protocol.bodies import Json
from rlx_run.protocol.openai_chat import ChatRequest, CompletionRequest
from rlx_run.protocol.openai_chat_replies import response_to
from rlx_run.server import chunks
from rlx_run.server.models.entry import Entry
from rlx_run.server.service import Service


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])

    async def answer(request: ChatRequest | CompletionRequest, http: Request) -> Response:
        running = await service.start(
            http, request.model, lambda visit: visit.choices(request.neutral()), request.count
        )
        writer = response_to(running.model, request, running.choices)
        return await chunks.answer(running, writer, request.stream, ending="[DONE]")

    def described(entry: Entry) -> Json:
        loaded = (runner for one, runner in service.residency.loaded() if one.key == entry.key)
        return {
            "id": entry.name,
            "object": "model",
            "created": int(entry.card.modified_at),
            "owned_by": "rlx-run",
            "use": entry.card.use,
            "vision": entry.sees,
            "max_model_len": next((runner.max_length for runner in loaded), entry.card.context),
        }

    @router.post("/chat/completions")
    async def chat_completions(request: ChatRequest, http: Request) -> Response:
        """Answers a conversation, through the chat template."""
        return await answer(request, http)

    @router.post("/completions")
    async def completions(request: CompletionRequest, http: Request) -> Response:
        """Continues raw text or token ids."""
        return await answer(request, http)

    @router.get("/models")
    async def models() -> Json:
        """The default model comes first."""
        entries = await run_in_threadpool(service.catalog.entries)
        return {"object": "list", "data": list(map(described, entries))}

    @router.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        return described(await run_in_threadpool(service.catalog.named, name))

    return router
