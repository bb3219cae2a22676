"""Markdown that would cost far more than its length."""

import asyncio
import itertools
import json
from html import escape

import pytest
from fastapi import FastAPI

from rlx_run.server import page_routes
from rlx_run.text import markdown

SHORT_ROWS = "x|" * 250 + "\n" + "-|" * 250 + "\n" + "x\n" * 250 + "\n"
COSTLY = {
    "tables with short rows": SHORT_ROWS * 132,
    "one very wide table": "x|" * 49_000 + "\n" + "-|" * 49_000 + "\n" + "x\n" * 1000,
    "one address used often": f"[a]: http://{'x' * 100_000}\n\n" + "[a]" * 100,
    "one title used often": f"[a]: http://b '{'x' * 100_000}'\n\n" + "[a]" * 100,
    "quotes in quotes": ">" * 30 + " <deep>",
    "lists in lists": "".join(f"{'  ' * depth}- item\n" for depth in range(12)),
    "brackets in brackets": "[" * 199_000,
}


def html_of(text):
    return page_routes.to_html(text, lambda: False)


@pytest.mark.parametrize("name", COSTLY)
def test_costly_markdown_is_shown_as_it_is(monkeypatch, name):
    monkeypatch.setattr(markdown, "thread_time", lambda: 0)  # these are refused on any machine
    assert html_of(COSTLY[name]) == f'<p class="plain">{escape(COSTLY[name])}</p>'


def test_a_long_table_a_deep_list_and_references_are_still_drawn(monkeypatch):
    monkeypatch.setattr(markdown, "thread_time", lambda: 0)
    assert html_of("|a|b|c|\n|-|-|-|\n" + "|1|2|3|\n" * 2000).count("<td>") == 6000
    assert html_of("".join(f"{'  ' * depth}- item\n" for depth in range(8))).count("<ul>") == 8
    assert html_of("[a] " * 100 + "\n\n[a]: http://b").count('href="http://b"') == 100


@pytest.mark.parametrize("text", ["[a]: b '" + "c\n" * 999, "[a](" * 999, "> # a\nb\n" * 999])
def test_parsing_stops_when_its_time_is_up(monkeypatch, text):
    clock = itertools.count()
    monkeypatch.setattr(markdown, "thread_time", lambda: next(clock) / 100)
    assert markdown.parse(markdown.new_parser(), text) is None
    assert next(clock) < 100


@pytest.mark.parametrize("has_left", [False, True])
def test_nothing_is_parsed_for_a_client_that_has_left(has_left):
    page_routes.add_to(app := FastAPI())
    body, sent = json.dumps({"text": "*a* " * 2000}).encode(), []
    headers = [(b"content-type", b"application/json")]
    scope = {"type": "http", "method": "POST", "path": "/markdown", "query_string": b""}

    async def call():
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        if has_left:
            messages.put_nowait({"type": "http.disconnect"})
        await app(scope | {"headers": headers}, messages.get, send)

    async def send(message):
        sent.append(message)

    asyncio.run(call())
    assert (sent[0]["status"], b"<em>" in sent[1]["body"]) == (200, not has_left)
