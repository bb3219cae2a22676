"""Embeddings and reranking, in each API."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from rlx_run.checkpoint.blocks import Floats
from rlx_run.protocol.embeddings import EmbeddingRequest, RerankRequest
from rlx_run.protocol.ollama import EmbedRequest, OneEmbeddingRequest
from rlx_run.server.guard import CLIENT_GONE
from rlx_run.server.replies import JsonReply
from rlx_run.server.service import Service

AnyRequest = EmbeddingRequest | RerankRequest | EmbedRequest | OneEmbeddingRequest


def routes(service: Service, truncate: str | None) -> APIRouter:
    router = APIRouter(tags=["Embeddings"])

    async def answer(request: AnyRequest, http: Request) -> Response:
        texts, options = request.task(truncate)
        async with service.visit(http, request.model, options.USE) as visit:
            framed = await run_in_threadpool(visit.runner.embedder.frame, texts, options)
            await service.reserve(http, visit, [len(one.ids) for one in framed])
            embedder = visit.runner.embedder
            steps, done = embedder.steps(framed, options), list[Floats]()
            # These threads wait for steps, so they come from a pool that no other route needs.
            while (rows := await asyncio.to_thread(lambda: next(steps, None))) is not None:
                if await http.is_disconnected():
                    await asyncio.to_thread(steps.close)
                    return Response(status_code=CLIENT_GONE)
                done.append(rows)
            result = embedder.joined(framed, done, options)
            return await run_in_threadpool(  # a large body takes a while to write
                lambda: JsonReply(request.response(visit.entry.name, result), headers=visit.headers)
            )

    @router.post("/v1/embeddings")
    async def embeddings(request: EmbeddingRequest, http: Request) -> Response:
        """A vector for each text."""
        return await answer(request, http)

    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    @router.post("/rerank")
    async def rerank(request: RerankRequest, http: Request) -> Response:
        """Scores each document against the query, and lists the best first."""
        return await answer(request, http)

    @router.post("/api/embed")
    async def embed(request: EmbedRequest, http: Request) -> Response:
        """A vector for each text, as in Ollama."""
        return await answer(request, http)

    @router.post("/api/embeddings")
    async def one_embedding(request: OneEmbeddingRequest, http: Request) -> Response:
        return await answer(request, http)

    return router
