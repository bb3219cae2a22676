"""/v1/embeddings and /v1/rerank."""

import asyncio

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool

from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import UsageError
from rlx_run.protocol.embeddings import EmbeddingRequest, RerankRequest
from rlx_run.server.guard import CLIENT_GONE
from rlx_run.server.replies import JsonReply, warning_headers
from rlx_run.server.service import Service

FLAGS = {"embed": "--embedding-weights", "rerank": "--rerank-weights"}


def routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["Embeddings"])

    async def answer(request: EmbeddingRequest | RerankRequest, http: Request) -> Response:
        texts, options = request.task()
        if (runner := service.runners.get(options.USE)) is None:
            flag = FLAGS[options.USE]
            raise UsageError(f"this server has no model for this route; start it with {flag}")
        with service.admitted() as warnings:
            framed = await run_in_threadpool(runner.embedder.frame, texts, options)
            steps, done = runner.embedder.steps(framed, options), list[Floats]()
            # These threads wait for steps, so they come from a pool that no other route needs.
            while (rows := await asyncio.to_thread(lambda: next(steps, None))) is not None:
                if await http.is_disconnected():
                    await asyncio.to_thread(steps.close)
                    return Response(status_code=CLIENT_GONE)
                done.append(rows)
            result = runner.embedder.joined(framed, done, options)
            headers = warning_headers(http.scope, warnings)
            return await run_in_threadpool(  # a large body takes a while to write
                lambda: JsonReply(request.response(runner.name, result), headers=headers)
            )

    @router.post("/embeddings")
    async def embeddings(request: EmbeddingRequest, http: Request) -> Response:
        """A vector for each text."""
        return await answer(request, http)

    @router.post("/rerank")
    async def rerank(request: RerankRequest, http: Request) -> Response:
        """Scores each document against the query, and lists the best first."""
        return await answer(request, http)

    return router
