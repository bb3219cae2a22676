"""The chat page, in Chromium."""

import json
import shutil

import pytest
from served import serving, wait_for
from support import LLAMA32

playwright = pytest.importorskip("playwright.sync_api", reason="needs the clients extra")
expect = playwright.expect
REPLY = """# Title
Some **bold**, *slanted*, `<b>code</b>`, snake_case_name and 2 * 3 * 4.
<img src=x onerror="window.ran = 1"> [bad](javascript:alert(1)) [good](https://site.example/)

```python
if a < b:

    print("**")
```
1. one
   - nested
2. two

| a | b |
|---|---|
| 1 | 2 |
"""


@pytest.fixture(scope="module")
def server():
    with serving("-w", LLAMA32) as served:
        yield served


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, server):
    with browser.new_context(viewport={"width": 375, "height": 667}) as context:
        page, errors, urls = context.new_page(), [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(server.url)
        expect(page.locator("#model")).to_have_text(LLAMA32.name)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert errors == []
    assert all(url.startswith(server.url) for url in urls)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def set_up(page, **settings):
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    page.keyboard.press("Escape")


def test_a_chat_is_sent_with_its_settings_and_kept(page):
    set_up(page, system="S", max_tokens=5, temperature=0)
    say(page, "<b>one</b>")
    expect(page.locator("small")).to_contain_text("cut short")
    page.reload()
    expect(page.locator("article.user")).to_have_text("<b>one</b>")
    with page.expect_request("**/completions") as sent:
        page.get_by_role("button", name="Regenerate").click()
    body = json.loads(sent.value.post_data)
    assert ([m["content"] for m in body["messages"]], body["max_tokens"]) == (
        ["S", "<b>one</b>"],
        5,
    )
    page.get_by_role("button", name="New").click()
    expect(page.locator("article")).to_have_count(0)
    page.get_by_label("Chat", exact=True).select_option(label="<b>one</b>")
    expect(page.locator("article")).to_have_count(2)


def test_markdown_is_drawn_and_html_is_text(page):
    deltas = [{"reasoning_content": "<i>hm</i>"}, *({"content": letter} for letter in REPLY)]
    body = "".join(f"data: {json.dumps({'choices': [{'delta': delta}]})}\n\n" for delta in deltas)
    page.route("**/completions", lambda route: route.fulfill(body=body + "data: [DONE]\n\n"))
    say(page, "x")
    reply = page.locator("article.assistant")
    for selector, text in {
        "h2": ["Title"],
        "strong, em": ["bold", "slanted"],
        "p code": ["<b>code</b>"],
        "a": ["good"],
        "ol > li li": ["nested"],
        "td": ["1", "2"],
        "details:not([open]) div": ["<i>hm</i>"],
        "img, b, i": [],
    }.items():
        expect(reply.locator(selector)).to_have_text(text)
    assert reply.locator("pre").text_content() == 'if a < b:\n\n    print("**")'
    expect(reply).to_contain_text("<img src=x")


def test_escape_stops_a_reply(page, server):
    def endless(route):
        route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})

    page.route("**/completions", endless)
    set_up(page, max_tokens=100_000, temperature=0)
    say(page, "x")
    expect(page.locator("small")).to_contain_text("tokens/s")
    page.keyboard.press("Escape")
    expect(page.locator("small")).to_contain_text("stopped")
    wait_for(lambda: server.metrics()["requests_running"] == 0)


def test_a_refusal_is_shown_and_the_message_is_not_lost(page):
    set_up(page, top_p=7)
    say(page, "precious")
    expect(page.get_by_role("alert")).to_contain_text("top_p must")
    expect(page.get_by_label("Message")).to_have_value("precious")
