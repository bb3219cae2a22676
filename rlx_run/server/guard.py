"""Who may call the server, and with how much. Any web page can send requests to loopback."""

import asyncio
import hmac
import ipaddress
import re
from dataclasses import dataclass

from prometheus_client import Counter
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rlx_run.options.commands import ServerOptions
from rlx_run.server.body_size import BodySize
from rlx_run.server.replies import error_reply

MAX_BODY_SECONDS = 30  # or an upload that stalls would keep the server from stopping
CLIENT_GONE = 499
API_KEY = "rlx_run.api_key"  # where a request's scope has the key that it came with
# These need no key, and a link on any site may lead to them.
PUBLIC = re.compile(r"/|/page/[\w.]+|/health|/docs|/openapi\.json")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


@dataclass
class _Body:
    receive: Receive
    deadline: float | None  # until it is whole
    size: BodySize
    is_gone: bool = False

    async def receive_within_limits(self) -> Message:
        try:
            async with asyncio.timeout_at(self.deadline):
                message = await self.receive()
        except TimeoutError:
            raise HTTPException(408, f"the body did not come in {MAX_BODY_SECONDS} s") from None
        self.size.add(message.get("body", b""))
        self.is_gone = message["type"] == "http.disconnect"
        if not message.get("more_body"):
            self.deadline = None
            self.size.check_whole()
        return message


@dataclass
class Guard:
    app: ASGIApp
    options: ServerOptions
    responses: Counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        deadline = asyncio.get_running_loop().time() + MAX_BODY_SECONDS
        body = _Body(receive, deadline, BodySize(scope["path"]))

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.responses.labels(CLIENT_GONE if body.is_gone else message["status"]).inc()
            await send(message)

        try:
            headers, is_public = Headers(scope=scope), bool(PUBLIC.fullmatch(scope["path"]))
            self._check_origin(headers, is_public)
            scope[API_KEY] = "" if is_public else self._key_in(headers)
            body.size.check(int(headers.get("content-length", 0)))
        except HTTPException as refusal:
            reply = error_reply(scope, refusal.detail, refusal.status_code, refusal.headers)
            return await reply(scope, receive, send_counted)
        MutableHeaders(scope=scope)["content-type"] = "application/json"  # curl -d says otherwise
        return await self.app(scope, body.receive_within_limits, send_counted)

    def _check_origin(self, headers: Headers, is_public: bool) -> None:
        options, host = self.options, headers.get("host", "").lower()
        name = re.sub(r":\d+$", "", host)
        # A site can point its own name at loopback, and would then be of the same origin.
        is_checked = is_loopback(options.host) or options.allow_host
        if is_checked and not is_loopback(name) and name not in options.allow_host:
            raise HTTPException(403, "this Host is not the server's; see --allow-host")
        if (origin := headers.get("origin")) is None:  # as for an image, or a link
            is_foreign = (
                headers.get("sec-fetch-site") in ("cross-site", "same-site") and not is_public
            )
        else:
            is_own = origin.lower() in (f"http://{host}", f"https://{host}")
            is_foreign = not is_own and not {origin.lower(), "*"} & {*options.cors_origin}
        if is_foreign:
            raise HTTPException(403, "pages of other origins are refused; see --cors-origin")

    def _key_in(self, headers: Headers) -> str:
        """Empty if the server has none."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        sent = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for key in self.options.api_key:
            if any(
                hmac.compare_digest(one.strip().encode("latin-1"), key.encode()) for one in sent
            ):
                return key
        if not self.options.api_key:
            return ""
        raise HTTPException(401, "the API key is missing or wrong", {"WWW-Authenticate": "Bearer"})
