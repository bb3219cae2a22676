"""The chat page, in Chromium."""

import json
import mimetypes

import pytest
from fastapi import FastAPI
from served import serving, wait_for
from support import BONSAI, FIXTURES, LLAMA32

from rlx_run.server import page_routes

playwright = pytest.importorskip("playwright.sync_api", reason="needs the clients extra")
expect = playwright.expect
# A sampled reply would sometimes end before its fourth token.
SMALL = ("-c", 200, "-n", 4, "--temperature", 0, "--only-named")
REPLY = """# Title
Some **bold**, *slanted*, `<b>code</b>`, snake_case_name and 2 * 3 * 4.
<img src=x onerror="window.ran = 1"> [bad](javascript:alert(1)) [good](https://site.example/)
![x](https://site.example/x.png) [wiki](https://site.example/A_(b))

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

>     indented
"""


@pytest.fixture(scope="module")
def server():
    with serving("-w", LLAMA32, "--only-named") as served:
        yield served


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


class Scripted:
    """Takes the place of the model, so that a test decides when each piece of a reply arrives."""

    STUB = """() => {
      const real = fetch;
      window.sent = [];
      window.fetch = async (path, options) => {
        if (!path.endsWith("completions")) return real(path, options);
        sent.push(JSON.parse(options.body));
        const stream = new ReadableStream({ start: (controller) => (window.reply = controller) });
        options.signal.onabort = () => (reply.error(new Error("aborted")), (window.reply = null));
        return new Response(stream.pipeThrough(new TextEncoderStream()));
      };
    }"""

    def __init__(self, page):
        self._page = page
        page.evaluate(self.STUB)

    @property
    def sent(self):
        return [[m["content"] for m in body["messages"]] for body in self._page.evaluate("sent")]

    def wait_for_request(self):
        self._page.wait_for_function("() => window.reply")

    def write(self, text, field="content"):
        self._send([{"choices": [{"delta": {field: text}}]}], "")

    def end(self, *pieces):
        self._send([{"choices": [{"delta": {"content": x}}]} for x in pieces], "data: [DONE]\n\n")
        self._wait_for_end()

    def fail(self, message):
        self._send([{"error": {"message": message}}], "")
        self._wait_for_end()

    def _wait_for_end(self):
        self._page.evaluate("window.reply = null")
        expect(button(self._page, "Send")).to_be_enabled()

    def _send(self, chunks, last):
        self.wait_for_request()
        text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + last
        self._page.evaluate("text => reply.enqueue(text)", text)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def texts(page):
    return page.locator("article.user, article.assistant > div")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def set_up(page, **settings):
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))
    with page.expect_response("**/models"):  # which it asks for once the settings are in effect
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
    model = Scripted(page)
    say(page, "x")
    model.write("<i>hm</i>", "reasoning_content")
    model.end(*REPLY)
    reply = page.locator("article.assistant")
    for selector, text in {
        "h1": ["Title"],
        "strong, em": ["bold", "slanted"],
        "blockquote code": ["indented\n"],
        "p > code": ["<b>code</b>"],
        "a": ["good", "x", "wiki"],
        "ol > li li": ["nested"],
        "td": ["1", "2"],
        "details:not([open]) div": ["<i>hm</i>"],
        "img, b, i": [],
    }.items():
        expect(reply.locator(selector)).to_have_text(text)
    assert reply.locator("pre").first.text_content() == 'if a < b:\n\n    print("**")\n'
    expect(reply).to_contain_text("<img src=x")
    expect(reply.get_by_text("wiki")).to_have_attribute("href", "https://site.example/A_(b)")


def test_a_wide_table_scrolls_and_keeps_its_words_whole(page):
    model = Scripted(page)
    say(page, "x")
    model.end("|".join(["unbreakable"] * 9) + "\n" + "|".join(["--:"] * 9))
    expect(page.locator("th").first).to_have_css("text-align", "right")
    assert page.locator("th").first.bounding_box()["height"] < 40
    assert page.locator("table").evaluate("table => table.scrollWidth > 2 * table.clientWidth")


def endless(route):
    route.continue_(post_data=route.request.post_data_json | {"ignore_eos": True})


def test_escape_stops_a_reply(page, server):
    page.route("**/completions", endless)
    set_up(page, max_tokens=100_000, temperature=0)
    say(page, "x")
    expect(page.locator("small")).to_contain_text("tokens/s")
    page.keyboard.press("Escape")
    expect(page.locator("small")).to_contain_text("stopped")
    wait_for(lambda: server.metrics()["requests_running"] == 0)


def test_a_reload_keeps_the_question_and_the_reply_so_far(page):
    model = Scripted(page)
    say(page, "question")
    model.write("half a")
    model.write(" reply")
    expect(texts(page)).to_have_text(["question", "half a reply"])
    page.reload()
    expect(texts(page)).to_have_text(["question", "half a reply"])
    expect(page.locator("small")).to_contain_text("unfinished")


def test_two_tabs_keep_both_their_turns(page, server):
    first = Scripted(page)
    say(page, "zero")
    first.end("0")
    (other := page.context.new_page()).goto(server.url)
    expect(texts(other)).to_have_count(2)
    second = Scripted(other)
    say(page, "one")
    say(other, "two")
    second.end("2")
    first.end("1")
    for tab in (page, other):
        expect(texts(tab)).to_have_text(["zero", "0", "one", "1", "two", "2"])
    other.reload()
    expect(texts(other)).to_have_text(["zero", "0", "one", "1", "two", "2"])


def test_the_reply_before_a_stopped_one_can_be_had_back(page):
    model = Scripted(page)
    say(page, "x")
    model.end("whole")
    for start in ("", "hal"):
        button(page, "Regenerate").click()
        model.write(start)
        expect(texts(page).last).to_have_text(start)
        button(page, "Stop").click()
        expect(texts(page).last).to_have_text(start or "whole")
    page.reload()
    button(page, "Other reply").click()
    expect(page.locator("small")).to_contain_text("reply 1 of 2")
    model = Scripted(page)
    say(page, "y")
    model.end("later")
    button(page, "Other reply").click()
    say(page, "z")
    model.wait_for_request()
    assert model.sent == [["x", "whole", "y"], ["x", "hal", "y", "later", "z"]]


def test_two_tabs_that_regenerate_at_once_keep_both_replies(page, server):
    first = Scripted(page)
    say(page, "x")
    first.end("zero")
    (other := page.context.new_page()).goto(server.url)
    second = Scripted(other)
    button(page, "Regenerate").click()
    first.write("o")
    expect(other.locator("small")).to_contain_text("reply 2 of 2")
    button(other, "Regenerate").click()
    second.end("two")
    first.end("ne")
    other.close()
    page.reload()
    for reply in ("two", "one", "zero", "two"):
        expect(texts(page)).to_have_text(["x", reply])
        button(page, "Other reply").click()


def test_a_server_that_is_down_is_named_and_can_be_tried_again(page):
    set_up(page, max_tokens=3)
    page.route("**/completions", lambda route: route.abort())
    say(page, "precious")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.get_by_label("Message")).to_have_value("precious")
    page.unroute("**/completions")
    button(page, "Try again").click()
    expect(page.locator("small")).to_contain_text("tokens/s")
    expect(page.locator("article.user")).to_have_text(["precious"])


def test_a_wrong_key_and_a_full_context(browser):
    with (
        serving("-w", LLAMA32, "--api-key", "right", *SMALL) as served,
        browser.new_page() as page,
    ):
        page.goto(served.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        set_up(page, key="wrong")
        say(page, "a" * 90)
        expect(page.get_by_role("alert")).to_contain_text("refused the API key")
        set_up(page, key="right")
        expect(page.get_by_role("alert")).to_be_empty()
        button(page, "Send").click()
        expect(page.locator("small")).to_contain_text("cut short: it reached the most tokens")
        for dropped in (2, 4):
            say(page, "b" * 90)
            expect(page.locator("small").last).to_contain_text(
                f"first {dropped} messages were left out"
            )
            expect(button(page, "Send")).to_be_enabled()
        say(page, "c" * 900)
        expect(page.get_by_role("alert")).to_contain_text("Shorten it")


def test_selecting_and_copying_work_while_a_reply_streams(page):
    """With no navigator.clipboard, as on a LAN address over plain HTTP."""
    page.evaluate("() => { delete Navigator.prototype.clipboard }")
    model = Scripted(page)
    say(page, "x")
    model.write("```\nfirst line")
    page.locator("code").evaluate(
        "({ firstChild: text }) => getSelection().setBaseAndExtent(text, 0, text, 5)"
    )
    model.write("\nsecond")
    expect(page.locator("code")).to_contain_text("second")
    assert page.evaluate("String(getSelection())") == "first"
    button(page, "Copy").hover()
    page.mouse.down()
    model.write("\nthird")
    expect(page.locator("code")).to_contain_text("third")
    page.mouse.up()
    expect(button(page, "Copied")).to_be_visible()
    page.get_by_label("Message").press("Control+V")
    expect(page.get_by_label("Message")).to_have_value("first line\nsecond\nthird")


def test_a_double_click_sends_once(page):
    model = Scripted(page)
    page.get_by_label("Message").fill("x")
    for name in ("Send", "Regenerate"):
        button(page, name).dblclick(delay=30)
        model.end(name)
        expect(texts(page)).to_have_text(["x", name])
    assert model.sent == [["x"], ["x"]]


def test_enter_does_not_send_during_a_composition(page):
    page.get_by_label("Message").fill("にほん")
    for event in ({"isComposing": True}, {"keyCode": 229}):
        page.get_by_label("Message").dispatch_event("keydown", {"key": "Enter"} | event)
    expect(page.get_by_label("Message")).to_have_value("にほん")


def test_invalid_settings_are_not_saved(page):
    set_up(page, top_p=0.5)
    set_up(page, top_p=7)
    expect(page.get_by_role("alert")).to_contain_text("not changed")
    page.reload()
    expect(page.locator("[name=top_p]")).to_have_value("0.5")


def test_a_new_tab_has_the_draft_and_keeps_the_settings_of_another(page, server):
    page.get_by_label("Message").fill("draft")
    (other := page.context.new_page()).goto(server.url)
    expect(other.get_by_label("Message")).to_have_value("draft")
    set_up(page, system="Be brief.")
    expect(other.locator("[name=system]")).to_have_value("Be brief.")


def test_a_chat_that_found_no_room_is_stored_once_there_is_some(page):
    page.evaluate("""() => {
      const chat = (text) => JSON.stringify([{ content: "old" }, { content: "x", pad: text }]);
      for (let size = 0, step = 1 << 23; step; step >>= 1)
        try { localStorage["rlx-run.v1.chat.1"] = chat("x".repeat(size + step)); size += step }
        catch {}
    }""")
    model = Scripted(page)
    say(page, "precious")
    model.end("reply")
    expect(page.get_by_role("alert")).to_contain_text("make room")
    page.get_by_label("Chat", exact=True).select_option(label="old")
    page.on("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    page.reload()
    expect(texts(page)).to_have_text(["precious", "reply"])


def test_replies_are_rendered_once_the_server_is_back(page):
    model = Scripted(page)
    say(page, "x")
    model.end("**bold**")
    say(page, "unanswered")
    for path in ("**/markdown", "**/models"):
        page.route(path, lambda route: route.abort())
    page.reload()
    expect(page.locator(".plain")).to_have_text("**bold**")
    expect(page.locator("small").last).to_contain_text("left out of later prompts")
    page.unroute_all()
    button(page, "Try again").click()
    expect(page.locator("strong")).to_have_text("bold")


def test_released_chats_open_and_a_reload_keeps_the_draft_and_the_place(page):
    reply = {"role": "assistant", "content": "**a**\n\n" * 60, "reasoning": "r", "note": "9 tokens"}
    chats = {
        f"rlx-run.v1.chat.{n}": [{"role": "user", "content": f"old {n}"}, reply] for n in (1, 2)
    }
    page.evaluate(
        "chats => { for (const key in chats) localStorage[key] = JSON.stringify(chats[key]) }",
        chats,
    )
    page.reload()
    page.get_by_label("Chat", exact=True).select_option(label="old 1")
    expect(page.locator("strong")).to_have_count(60)
    page.get_by_label("Message").fill("draft")
    page.evaluate("() => { scroller.scrollTop = 300 }")
    page.reload()
    expect(page.locator("article.user")).to_have_text("old 1")
    expect(page.locator("small")).to_have_text("9 tokens")
    expect(page.get_by_label("Message")).to_have_value("draft")
    expect(page.locator("#scroller")).to_have_js_property("scrollTop", 300)


@pytest.mark.parametrize("release", ["without_ids", "with_ids"])
def test_what_an_earlier_release_stored_opens_whole(page, server, release):
    """Each file is the browser's storage after that release's page had these chats."""
    stored = json.loads((FIXTURES / "page" / f"{release}.json").read_text(encoding="utf-8"))
    page.evaluate("stored => { Object.assign(localStorage, stored) }", stored)
    (page := page.context.new_page()).goto(server.url)
    expect(page.locator("#chats option")).to_have_text(["second chat", "one"])
    expect(texts(page)).to_have_text(["second chat", "žluťoučký 😀"])
    expect(page.get_by_label("Message")).to_have_value("unsent" if release == "with_ids" else "")
    page.get_by_label("Chat", exact=True).select_option(label="one")
    expect(page.locator("strong")).to_have_text("bold")
    expect(page.locator("details div").first).to_have_text("thought")
    model = Scripted(page)
    say(page, "three")
    model.end("3")
    assert model.sent == [["Be brief.", "one", "**bold**", "two", "again", "three"]]
    assert page.evaluate("[sent[0].temperature, sent[0].seed]") == [0.25, 7]
    page.reload()
    expect(texts(page)).to_have_text(["one", "bold", "two", "again", "three", "3"])
    if release == "with_ids":
        button(page, "Other reply").click()
        expect(texts(page).nth(3)).to_have_text("at first")


def test_trying_again_asks_the_question_that_failed(page, server):
    first = Scripted(page)
    say(page, "mine")
    first.write("half")
    first.fail("broken")
    (other := page.context.new_page()).goto(server.url)
    second = Scripted(other)
    say(other, "theirs")
    second.end("their reply")
    expect(texts(page)).to_have_count(4)
    button(page, "Try again").click()
    first.end("whole")
    assert first.sent == [["mine"], ["mine"]]
    expect(texts(page)).to_have_text(["mine", "whole", "theirs", "their reply"])


def test_turns_that_were_left_out_return_when_there_is_room(page):
    def sent_after(question):
        with page.expect_request("**/completions") as sent:
            say(page, question)
        expect(page.locator("small").last).to_contain_text("tokens/s")
        expect(button(page, "Send")).to_be_enabled()
        return [message["content"][0] for message in sent.value.post_data_json["messages"][::2]]

    with serving("-w", LLAMA32, *SMALL) as small:
        # The same address, as if the server were then started again with a longer context.
        def from_small(route):
            path, body = route.request.url.partition("/v1/")[2], route.request.post_data_buffer
            answer = small.call(f"/v1/{path}", body)
            route.fulfill(headers=dict(answer.headers), body=answer.text)

        page.route("**/v1/**", from_small)
        asked = [sent_after(question) for question in ("a" * 90, "b" * 90, "c")]
        assert asked == [["a"], ["a", "b"], ["b", "c"]]
        page.unroute_all()
    assert sent_after("d") == ["a", "b", "c", "d"]
    expect(page.locator("small").last).not_to_contain_text("left out")


def test_a_reply_that_fills_the_context_says_so(browser):
    with serving("-w", LLAMA32, "-c", 100, "--only-named") as served, browser.new_page() as page:
        page.route("**/completions", endless)
        page.goto(served.url)
        say(page, "x")
        expect(page.locator("small")).to_contain_text(
            "cut short: the context is full", timeout=60_000
        )


def test_a_chat_that_another_tab_is_writing_to_stays_deleted(page, server):
    model = Scripted(page)
    say(page, "secret")
    model.write("half")
    (other := page.context.new_page()).goto(server.url)
    other.on("dialog", lambda dialog: dialog.accept())
    button(other, "Delete").click()
    expect(button(page, "Send")).to_be_enabled()
    say(page, "next")
    model.end("reply")
    for tab in (page, other):
        tab.reload()
        expect(tab.locator("#chats option", has_text="next")).to_have_count(1)
        assert "secret" not in tab.evaluate("JSON.stringify(localStorage)")


def test_each_tab_s_draft_outlasts_what_other_tabs_do(page, server):
    def new_tab():
        (tab := page.context.new_page()).goto(server.url)
        return tab

    first = new_tab()
    first.get_by_label("Message").fill("first")
    second = new_tab()
    expect(second.get_by_label("Message")).to_have_value("first")
    second.get_by_label("Message").fill("second")
    model = Scripted(page)
    say(page, "sent")
    model.end("reply")
    first.close()
    second.close()
    drafts = [new_tab().get_by_label("Message").input_value() for _ in range(3)]
    assert set(drafts) == {"first", "second"}


def test_settings_that_two_tabs_change_at_once_are_both_kept(page, server):
    (other := page.context.new_page()).goto(server.url)
    button(other, "Settings").click()
    set_up(page, system="Be brief.")
    other.locator("[name=top_k]").fill("3")
    button(other, "Done").click()
    expect(page.locator("[name=top_k]")).to_have_value("3")
    expect(page.locator("[name=system]")).to_have_value("Be brief.")


def test_a_reply_is_followed_until_the_reader_scrolls_up_however_little(page):
    def gap_after(word):
        model.write(f"\n\n{word}")
        expect(page.locator("p", has_text=word).last).to_have_text(word)
        return view.evaluate("view => view.scrollHeight - view.scrollTop - view.clientHeight")

    model, view = Scripted(page), page.locator("#scroller")
    say(page, "x")
    model.write("line\n\n" * 60)
    assert gap_after("one") == 0
    top = view.evaluate("view => (view.scrollTop -= 3)")
    assert 3 < gap_after("two") < gap_after("three")
    expect(view).to_have_js_property("scrollTop", top)
    view.evaluate("view => (view.scrollTop = view.scrollHeight)")
    assert gap_after("four") == 0


def test_replies_can_be_read_while_the_server_hangs(page):
    model, waiting = Scripted(page), []
    say(page, "x")
    model.write("**one**")
    expect(page.locator("strong")).to_have_text("one")
    page.route("**/markdown", lambda route: waiting.append(route))
    model.end(" two")
    expect(texts(page)).to_have_text(["x", "**one** two"])
    page.reload()
    expect(texts(page)).to_have_text(["x", "**one** two"])
    waiting[-1].continue_()
    expect(texts(page)).to_have_text(["x", "one two"])


@pytest.mark.parametrize(
    ("typed", "seed"), [(2**53 + 1, 2**53 + 1), (2**64 - 1, 2**64 - 1), ("007", 7), ("1e3", 1000)]
)
def test_a_seed_is_sent_with_all_its_digits(page, typed, seed):
    set_up(page, seed=typed, temperature=".5", max_tokens=1)
    page.reload()
    with page.expect_response("**/completions") as answered:
        say(page, "x")
    body = json.loads(answered.value.request.post_data)
    assert (answered.value.status, body["seed"], body["temperature"]) == (200, seed, 0.5)


def test_scripts_have_their_type_whatever_the_system_says():
    mimetypes.add_type("text/plain", ".js")
    page_routes.add_to(FastAPI())
    assert mimetypes.guess_type("chat.js")[0] == "text/javascript"


def test_the_picker_chooses_the_model_and_keeps_it(browser):
    with (
        serving("-w", LLAMA32, "-w", BONSAI, "--only-named", "-n", 3) as server,
        browser.new_context(viewport={"width": 375, "height": 667}) as context,
    ):
        (page := context.new_page()).goto(server.url)
        expect(page.locator("#models")).to_have_value(LLAMA32.name)
        page.select_option("#models", BONSAI.name)
        page.reload()
        expect(page.locator("#models")).to_have_value(BONSAI.name)
        page.fill("#input", "Hello")
        with page.expect_response("**/completions") as answer:
            page.press("#input", "Enter")
        assert answer.value.request.post_data_json["model"] == BONSAI.name
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
