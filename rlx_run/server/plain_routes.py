"""Routes for curl, for editors and for monitors."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import AliasChoices, Field

from rlx_run.errors import RlxError
from rlx_run.files import to_json
from rlx_run.options.generation import GenerationOptions
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Json, ModelName, PlainOptions, Strict
from rlx_run.protocol.infill import InfillRequest, InfillResponse
from rlx_run.protocol.request import Choice, NeutralRequest
from rlx_run.runner.results import Token
from rlx_run.server import chunks
from rlx_run.server.replies import JsonReply, event, shaped_error, status_of, streamed
from rlx_run.server.running import Running, Visit
from rlx_run.server.service import Service
from rlx_run.text.chat.inputs import make_prompt, user_prompt
from rlx_run.text.tokenizer.base import Tokenizer

USUAL_SYSTEM = "You are a helpful assistant."


class GenerateQuery(PlainOptions):  # type: ignore[misc]
    model: ModelName = ""
    prompt: str = "Once upon a time"


class ChatQuery(GenerateQuery):
    system: str | None = Field(None, alias="system_prompt")


class TokenizeRequest(Strict):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content", "text"))
    raw: bool = Field(False, description="Read the spellings of control tokens as those tokens.")
    model: ModelName = ""


def routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Plain"])

    @router.get("/api/llama2/generate")
    async def generate(query: Annotated[GenerateQuery, Query()], http: Request) -> Response:
        """Streams the prompt, and then each piece of text that continues it."""

        def prepare(visit: Visit) -> list[Choice]:
            options = _neutral(query, None).generation_options(visit.runner, visit.entry.defaults)
            tokenizer = visit.runner.tokenizer
            return [Choice(make_prompt(tokenizer, query.prompt, options, special=False), options)]

        return _event_stream(await service.start(http, query.model, prepare), echo=query.prompt)

    @router.get("/api/llama2/chat")
    async def chat(query: Annotated[ChatQuery, Query()], http: Request) -> Response:
        """Streams each piece of the reply. A model without a chat template gets Llama 2's."""

        def prepare(visit: Visit) -> list[Choice]:
            defaults, tokenizer = dict(visit.entry.defaults), visit.runner.tokenizer
            if not visit.entry.has_template:
                defaults["chat_template"] = "llama2"
            options = _neutral(query, []).generation_options(visit.runner, defaults)
            given = defaults.get("system") if query.system is None else query.system
            system = USUAL_SYSTEM if given is None else given or None
            return [Choice(user_prompt(tokenizer, query.prompt, options, system), options)]

        return _event_stream(await service.start(http, query.model, prepare), echo="")

    @router.post("/infill")
    async def infill(request: InfillRequest, http: Request) -> Response:
        """Writes what belongs between a prefix and a suffix, as llama.cpp's route does."""
        running = await service.start(
            http, request.model, lambda visit: visit.choices(request.neutral())
        )
        return await chunks.answer(running, InfillResponse(running.model, request), request.stream)

    @router.post("/tokenize")
    async def tokenize(request: TokenizeRequest, http: Request) -> JsonReply:
        """The ids of the text alone, with no start token or template."""
        async with service.visit(http, request.model, None, count=0) as visit:
            return await run_in_threadpool(_tokenized, visit.runner.tokenizer, request)

    @router.get("/health")
    @router.head("/health", include_in_schema=False)
    async def health(response: Response) -> dict[str, str]:
        """The server listens only once its first model is loaded and warm."""
        if service.metrics.stats()["model_lost"]:
            response.status_code = 503
            return {"status": "the model's device or file was lost; restart the server"}
        return {"status": "ok"}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _tokenized(tokenizer: Tokenizer, request: TokenizeRequest) -> JsonReply:
    ids = tokenizer.encode(request.prompt, special=request.raw)
    pieces = {i: tokenizer.piece(i) for i in set(ids)}
    return JsonReply({"token_ids": ids, "pieces": [pieces[i] for i in ids]})


def _neutral(query: GenerateQuery, messages: list[Json] | None) -> NeutralRequest:
    options = query.model_dump(include=set(PLAIN_OPTIONS))
    return NeutralRequest(options, messages, usual_max_tokens=GenerationOptions.max_tokens)


def _event_stream(running: Running, echo: str) -> Response:
    def failure(error: RlxError) -> str:
        return event(to_json(shaped_error(running.scope, error, status_of(error))), "error")

    return streamed(_pieces(running, echo), lambda: ":\n\n", failure, running.headers)


async def _pieces(running: Running, echo: str) -> AsyncIterator[str]:
    if echo:
        yield event(echo)
    async for _, what in running.events():
        if not isinstance(what, Token):
            if what.out_of_memory:
                yield event("the memory is full", "out_of_memory")
            steps, seconds = len(what.token_ids) - 1, what.timings.decode_s
            yield event(f"{steps / seconds if seconds else 0:.1f}", "speed")
            continue
        if what.reasoning:
            yield event(what.reasoning, "reasoning")
        if what.text:
            yield event(what.text)
