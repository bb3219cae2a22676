"""The chat page's files, and the Markdown that it shows."""

import asyncio
import mimetypes
import re
from collections.abc import Callable, Sequence
from functools import cache
from html import escape
from pathlib import Path
from typing import Annotated, Any

from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from markdown_it import MarkdownIt
from pydantic import Field

from rlx_run.protocol.bodies import Strict
from rlx_run.text import markdown

PAGE = Path(__file__).with_name("page")
HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}
MAX_MARKDOWN_LENGTH = 200_000  # the page shows a longer reply as plain text


class Markdown(Strict):
    text: Annotated[str, Field(max_length=MAX_MARKDOWN_LENGTH)]


def add_to(app: FastAPI) -> None:
    # In Windows' registry, scripts are often text/plain, which browsers refuse to run.
    mimetypes.add_type("text/javascript", ".js")
    mimetypes.add_type("text/css", ".css")
    app.mount("/page", StaticFiles(directory=PAGE))
    one_at_a_time = asyncio.Lock()  # which bounds the memory, and leaves threads for the model

    @app.head("/", include_in_schema=False)  # which is how Ollama's clients look for a server
    @app.get("/", include_in_schema=False)
    async def chat_page() -> FileResponse:
        return FileResponse(PAGE / "index.html", headers=HEADERS)

    @app.post("/markdown", include_in_schema=False)
    async def markdown_html(request: Markdown, http: Request) -> dict[str, str]:
        hang_up = asyncio.ensure_future(http.receive())  # the only message that follows a body
        try:
            async with one_at_a_time:
                return {"html": await run_in_threadpool(to_html, request.text, hang_up.done)}
        finally:
            hang_up.cancel()


def to_html(text: str, is_abandoned: Callable[[], bool]) -> str:
    parser = _parser()
    if (tokens := markdown.parse(parser, text, is_abandoned)) is None:
        return f'<p class="plain">{escape(text)}</p>'
    return str(parser.renderer.render(tokens, parser.options, {}))


@cache
def _parser() -> MarkdownIt:
    """Links go only to the web."""
    parser = markdown.new_parser()
    parser.validateLink = lambda url: bool(re.match(r"https?://|mailto:", url, re.I))  # type: ignore[method-assign]
    for name in ("fence", "code_block"):
        parser.add_render_rule(name, _code)
    for name in ("link_open", "th_open", "td_open"):
        parser.add_render_rule(name, _opening)
    return parser


def _code(renderer: Any, tokens: Sequence[Any], at: int, *rest: Any) -> str:
    language = escape("".join(tokens[at].info.split()[:1]))
    caption = f'<figcaption><span>{language}</span><button type="button">Copy</button></figcaption>'
    code = f'<pre tabindex="0"><code>{escape(tokens[at].content)}</code></pre>'
    return f"<figure>{caption}{code}</figure>"


def _opening(renderer: Any, tokens: Sequence[Any], at: int, *rest: Any) -> str:
    attributes = tokens[at].attrs
    if href := attributes.get("href"):
        attributes |= {"title": href, "target": "_blank", "rel": "noreferrer"}
    if style := attributes.pop("style", None):  # which the page's policy forbids
        attributes["class"] = style.removeprefix("text-align:")
    return str(renderer.renderToken(tokens, at, *rest))
