"""Routes for curl and for monitors."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import AliasChoices, Field

from rlx_run.options.generation import GenerationOptions
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Json, PlainOptions, Strict
from rlx_run.protocol.request import Choice, NeutralRequest
from rlx_run.runner.results import Token
from rlx_run.server.replies import JsonReply, event, event_stream
from rlx_run.server.service import Running, Service
from rlx_run.text.chat.inputs import make_prompt, user_prompt

USUAL_SYSTEM = "You are a helpful assistant."


class GenerateQuery(PlainOptions):  # type: ignore[misc]
    prompt: str = "Once upon a time"


class ChatQuery(GenerateQuery):
    system: str | None = Field(None, alias="system_prompt")


class TokenizeRequest(Strict):
    prompt: str = Field(validation_alias=AliasChoices("prompt", "content", "text"))
    raw: bool = Field(False, description="Read the spellings of control tokens as those tokens.")
    model: str = ""


def routes(service: Service) -> APIRouter:
    router, runner, tokenizer = APIRouter(tags=["Plain"]), service.runner, service.runner.tokenizer

    @router.get("/api/llama2/generate")
    async def generate(query: Annotated[GenerateQuery, Query()], http: Request) -> Response:
        """Streams the prompt, and then each piece of text that continues it."""

        def prepare() -> list[Choice]:
            options = _neutral(query, None).generation_options(runner, service.defaults)
            return [Choice(make_prompt(tokenizer, query.prompt, options, special=False), options)]

        return _event_stream(await service.start(http, prepare), echo=query.prompt)

    @router.get("/api/llama2/chat")
    async def chat(query: Annotated[ChatQuery, Query()], http: Request) -> Response:
        """Streams each piece of the reply. A model without a chat template gets Llama 2's."""

        def prepare() -> list[Choice]:
            defaults = dict(service.defaults)
            if not (tokenizer.chat_template or defaults.get("chat_template")):
                defaults["chat_template"] = "llama2"
            options = _neutral(query, []).generation_options(runner, defaults)
            given = defaults.get("system") if query.system is None else query.system
            system = USUAL_SYSTEM if given is None else given or None
            return [Choice(user_prompt(tokenizer, query.prompt, options, system), options)]

        return _event_stream(await service.start(http, prepare), echo="")

    @router.post("/tokenize")
    def tokenize(request: TokenizeRequest) -> JsonReply:
        """The ids of the text alone, with no start token or template."""
        ids = tokenizer.encode(request.prompt, special=request.raw)
        pieces = {i: tokenizer.piece(i) for i in set(ids)}
        return JsonReply({"token_ids": ids, "pieces": [pieces[i] for i in ids]})

    @router.get("/health")
    @router.head("/health", include_in_schema=False)
    async def health(response: Response) -> dict[str, str]:
        """The server listens only once its model is loaded and warm."""
        if service.metrics.stats()["model_lost"]:
            response.status_code = 503
            return {"status": "the model's device or file was lost; restart the server"}
        return {"status": "ok"}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _neutral(query: GenerateQuery, messages: list[Json] | None) -> NeutralRequest:
    options = query.model_dump(include=set(PLAIN_OPTIONS))
    return NeutralRequest(options, messages, usual_max_tokens=GenerationOptions.max_tokens)


def _event_stream(running: Running, echo: str) -> Response:
    return event_stream(_pieces(running, echo), running.headers, "error")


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
