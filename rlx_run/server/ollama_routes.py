"""Ollama's routes for text and for its list of models."""

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from rlx_run import __version__
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.ollama import ChatRequest, GenerateRequest, PullRequest, ShowRequest
from rlx_run.protocol.ollama_replies import OllamaResponse, timestamp
from rlx_run.server import chunks
from rlx_run.server.models.entry import Entry
from rlx_run.server.replies import LINES, JsonReply
from rlx_run.server.service import Prepare, Service

# Apps compare it with the release of Ollama that they need. This one's routes are followed here.
API_VERSION = "0.12.11"
NEVER = "2200-01-01T00:00:00Z"  # A model is unloaded when memory runs short, and not after a time.


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["Ollama"])

    async def answer(
        request: ChatRequest | GenerateRequest, http: Request, prepare: Prepare
    ) -> Response:
        if request.is_empty and request.unloads:
            entry = await run_in_threadpool(service.catalog.named, request.model)
            service.residency.unload(entry)
            return JsonReply(OllamaResponse(entry.name, request).without_text("unload"))
        if request.is_empty:
            async with service.visit(http, request.model, None) as visit:
                return JsonReply(OllamaResponse(visit.entry.name, request).without_text("load"))
        running = await service.start(http, request.model, prepare)
        writer = OllamaResponse(running.model, request, running.runner.tokenizer)
        return await chunks.answer(running, writer, request.stream, LINES)

    @router.post("/chat")
    async def ollama_chat(request: ChatRequest, http: Request) -> Response:
        """Answers a conversation. With no messages, it loads the model."""
        return await answer(request, http, lambda visit: visit.choices(request.neutral()))

    @router.post("/generate")
    async def ollama_generate(request: GenerateRequest, http: Request) -> Response:
        """Answers one prompt, continues raw text, or fills in the middle."""
        return await answer(
            request, http, lambda visit: visit.choices(request.neutral(visit.entry.has_template))
        )

    @router.get("/tags")
    async def tags() -> Json:
        return {"models": list(map(_listed, await run_in_threadpool(service.catalog.entries)))}

    @router.get("/ps")
    async def loaded() -> Json:
        more = {"expires_at": NEVER, "size_vram": 0}
        return {
            "models": [
                _listed(entry)
                | more
                | {"size": entry.card.loaded_bytes, "context_length": runner.max_length}
                for entry, runner in service.residency.loaded()
            ]
        }

    @router.post("/show")
    async def show(request: ShowRequest) -> Json:
        entry = await service.find(request.model or request.name, None)
        card, architecture = entry.card, entry.card.architecture
        return {
            "model": entry.name,
            "modified_at": timestamp(card.modified_at),
            "template": card.chat_template,
            "system": entry.defaults.get("system") or "",
            "details": _details(entry),
            "capabilities": _capabilities(entry),
            "model_info": {
                "general.architecture": architecture,
                "general.basename": entry.name,
                "general.parameter_count": card.parameters,
                f"{architecture}.context_length": card.context,
                f"{architecture}.embedding_length": card.width,
            },
        }

    @router.post("/pull")
    async def pull(request: PullRequest) -> Json:
        """Downloads nothing, and succeeds if the model is here. Apps call it before they start."""
        await run_in_threadpool(service.catalog.named, request.model or request.name)
        return {"status": "success"}

    @router.get("/version")
    async def version() -> Json:
        return {"version": API_VERSION, "rlx_run": __version__}

    return router


def _listed(entry: Entry) -> Json:
    return {
        "name": entry.name,
        "model": entry.name,
        "modified_at": timestamp(entry.card.modified_at),
        "size": entry.card.file_bytes,
        "digest": entry.card.digest,
        "details": _details(entry),
        "capabilities": _capabilities(entry),
    }


def _details(entry: Entry) -> Json:
    card, count = entry.card, entry.card.parameters
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.architecture,
        "families": [card.architecture],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.2f}M",
        "quantization_level": card.weight_type,
    }


def _capabilities(entry: Entry) -> list[str]:
    if (card := entry.card).use != "generate":
        return ["embedding" if card.use == "embed" else "rerank"]
    more = {"tools": entry.has_template, "thinking": card.can_reason, "insert": card.can_infill}
    more["vision"] = entry.sees
    return ["completion", *(name for name, has in more.items() if has)]
