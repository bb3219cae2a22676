"""Answers in an API whose stream is a series of like chunks: OpenAI's, Ollama's or llama.cpp's."""

from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Protocol

from fastapi import Response
from fastapi.concurrency import run_in_threadpool

from rlx_run.files import to_json
from rlx_run.protocol.bodies import Json
from rlx_run.runner.results import Generation, Token
from rlx_run.server.replies import EVENTS, JsonReply, event, shaped_error, status_of, streamed
from rlx_run.server.running import Running


class Writer(Protocol):
    def whole(self, results: Sequence[Generation]) -> Json: ...

    def first_chunks(self) -> Iterator[Json]: ...

    def chunks(self, index: int, event: Token | Generation) -> Iterator[Json]: ...

    def last_chunks(self, results: Sequence[Generation]) -> Iterator[Json]: ...

    def heartbeat(self) -> Json:
        """A chunk that adds nothing."""


async def answer(
    running: Running, writer: Writer, stream: bool, media_type: str = EVENTS, ending: str = ""
) -> Response:
    if not stream:
        results = await running.results()  # and a large body takes a while to write
        return await run_in_threadpool(
            lambda: JsonReply(writer.whole(results), headers=running.headers)
        )

    def framed(chunk: Json) -> str:
        return event(to_json(chunk)) if media_type == EVENTS else to_json(chunk) + "\n"

    async def pieces() -> AsyncIterator[str]:
        for chunk in writer.first_chunks():
            yield framed(chunk)
        async for index, what in running.events():
            for chunk in writer.chunks(index, what):
                yield framed(chunk)
        for chunk in writer.last_chunks(await running.results()):
            yield framed(chunk)
        if ending:
            yield event(ending)

    return streamed(
        pieces(),
        lambda: framed(writer.heartbeat()),
        lambda error: framed(shaped_error(running.scope, error, status_of(error))),
        running.headers,
        media_type,
    )
