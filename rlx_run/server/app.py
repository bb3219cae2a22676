"""Puts the routes together, and runs them."""

import os
import signal
import socket
from functools import partial
from types import FrameType

import uvicorn
from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException

from rlx_run import __version__
from rlx_run.errors import RlxError, log
from rlx_run.files import accessing
from rlx_run.options.commands import ServerOptions
from rlx_run.protocol.errors import invalid_body
from rlx_run.server import (
    agent_routes,
    body_size,
    connections,
    embedding_routes,
    ollama_routes,
    openai_routes,
    page_routes,
    plain_routes,
)
from rlx_run.server.guard import Guard
from rlx_run.server.models.catalog import Catalog
from rlx_run.server.models.residency import Residency
from rlx_run.server.replies import JsonReply, dialect_of, error_reply, status_of
from rlx_run.server.service import Service

WARM_UP_TOKENS = 16
# One process cannot send SIGTERM to another on Windows, where services send Ctrl-Break.
STOP_SIGNAL = getattr(signal, "SIGBREAK", signal.SIGTERM)
BACKLOG = 2048


def make_app(catalog: Catalog, residency: Residency, options: ServerOptions) -> FastAPI:
    app = FastAPI(
        title="rlx-run",
        version=__version__,
        default_response_class=JsonReply,
        docs_url=None,  # its script would come from a CDN, and could read the page's chats
        redoc_url=None,
        dependencies=[Depends(body_size.check_parsed)],
    )
    service = Service(catalog, residency, options.max_requests)
    app.include_router(openai_routes.routes(service))
    app.include_router(agent_routes.routes(service))
    app.include_router(embedding_routes.routes(service, options.truncate))
    app.include_router(ollama_routes.routes(service))
    app.include_router(plain_routes.routes(service))
    page_routes.add_to(app)
    app.add_middleware(Guard, options=options, responses=service.metrics.responses)
    if options.cors_origin:
        everything = {key: ["*"] for key in ("allow_methods", "allow_headers", "expose_headers")}
        app.add_middleware(CORSMiddleware, allow_origins=options.cors_origin, **everything)  # type: ignore[arg-type]

    @app.get("/docs", include_in_schema=False)
    async def docs() -> RedirectResponse:
        return RedirectResponse("openapi.json")

    @app.exception_handler(RlxError)
    async def refused(http: Request, error: RlxError) -> JsonReply:
        return error_reply(http.scope, error, status_of(error))

    @app.exception_handler(HTTPException)
    async def not_served(http: Request, error: HTTPException) -> JsonReply:
        message, route = error.detail, f"{http.method} {http.scope['path']:.100}"
        if message in ("Not Found", "Method Not Allowed"):
            listed = ", ".join(
                f"{method.upper()} {path}"
                for path, methods in app.openapi()["paths"].items()
                for method in methods
            )
            message = f"this server has no {route}; it has {listed}"
        return error_reply(http.scope, message, error.status_code, error.headers)

    @app.exception_handler(RequestValidationError)
    async def invalid(http: Request, error: RequestValidationError) -> JsonReply:
        return JsonReply(dialect_of(http.scope).reshape(invalid_body(error.errors()), 400), 400)

    return app


def bind(options: ServerOptions) -> socket.socket:
    """Takes the port before a model is loaded, and does not listen yet."""
    try:
        found = socket.getaddrinfo(options.host, options.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found)  # IPv4, if the name has both
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        why = getattr(error, "strerror", None) or error
        raise RlxError(f"cannot listen on {options.host}, port {options.port}: {why}") from None
    return listener


class _Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in sockets or ():  # asyncio has one number for this and for its batches
            listener.listen(BACKLOG)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            os._exit(128 + sig)  # with no unwinding, since a thread may be inside a step
        is_first = not self.should_exit
        super().handle_exit(sig, frame)
        if is_first and self.server_state.tasks:
            log.info("answering the requests under way; Ctrl-C stops at once")


def serve(
    listener: socket.socket,
    catalog: Catalog,
    residency: Residency,
    options: ServerOptions,
) -> None:
    """Returns after SIGTERM, once the requests under way have been answered."""
    app = make_app(catalog, residency, options)
    for entry, runner in residency.loaded():
        if entry.card.use == "generate":
            runner.prefill([0] * min(WARM_UP_TOKENS, runner.max_seq))
    config = uvicorn.Config(
        app,
        http=partial(connections.Connection, connections.connection_limit(), {}),  # type: ignore[arg-type]
        ws="none",
        backlog=connections.ACCEPTED_AT_ONCE,
        timeout_keep_alive=connections.IDLE_SECONDS,
        access_log=False,  # it would hold the prompts of GET requests
        log_level="error",
    )
    server = _Server(config)
    signal.signal(STOP_SIGNAL, server.handle_exit)  # uvicorn raises it again when it is done
    with accessing(f"port {options.port}", "listen on"):
        listener.listen(BACKLOG)
    host = f"[{options.host}]" if ":" in options.host else options.host
    names = ", ".join(entry.name for entry in catalog.served) or "your models"
    log.info("serving %s on http://%s:%d", names, host, listener.getsockname()[1])
    server.run([listener])
