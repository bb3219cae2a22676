"""Pictures through the four chat APIs, with their official clients."""

import base64
import io
import json
import re
import socket
from contextlib import contextmanager

import anthropic
import httpx
import ollama
import openai
import pytest
from PIL import Image
from support import BONSAI
from support.seeing import IMAGE, picture, write_seeing_folder
from support.server import in_this_process

from rlx_run import load

QUESTION = "what is it?"
SAMPLING = {"temperature": 1.0, "seed": 3}
APIS = ("chat", "responses", "messages", "ollama")
REFUSALS = (openai.BadRequestError, anthropic.BadRequestError, ollama.ResponseError)


def encoded(image, kind="PNG"):
    image.save(saved := io.BytesIO(), kind)
    return base64.b64encode(saved.getvalue()).decode()


ONE, OTHER = encoded(picture(60, 40)), encoded(picture(60, 40, seed=1))


def parts(api, *pictures):
    """A picture that has a colon is sent as it is."""
    urls = [one if ":" in one else f"data:image/png;base64,{one}" for one in pictures]
    if api == "chat":
        return [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    if api == "responses":
        return [{"type": "input_image", "image_url": url} for url in urls]
    inline = {"type": "base64", "media_type": "image/png"}
    sources = ({"type": "url", "url": x} if ":" in x else inline | {"data": x} for x in pictures)
    return [{"type": "image", "source": source} for source in sources]


def question(api, *pictures, text=QUESTION):
    if api == "ollama":
        return [{"role": "user", "content": text, "images": list(pictures)}]
    words = {"type": "input_text" if api == "responses" else "text", "text": text}
    return [{"role": "user", "content": [*parts(api, *pictures), words]}]


def tool_result(api, data):
    asked, call = {"role": "user", "content": QUESTION}, {"name": "look", "arguments": "{}"}
    if api == "responses":
        output = {"type": "function_call_output", "call_id": "c", "output": parts(api, data)}
        return [asked, {"type": "function_call", "call_id": "c", **call}, output]
    if api == "messages":
        use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": parts(api, data)}
        return [
            asked,
            {"role": "assistant", "content": [use]},
            {"role": "user", "content": [result]},
        ]
    calls = [{"id": "c", "type": "function", "function": call | {"arguments": {}}}]
    result = {"images": [data]} if api == "ollama" else {"content": parts(api, data)}
    return [asked, {"role": "assistant", "tool_calls": calls}, {"role": "tool", **result}]


class Clients:
    def __init__(self, served):
        self.url, self.runner, self.prompts = served.url, served.runner, []
        self.openai = openai.OpenAI(base_url=f"{served.url}/v1", api_key="a", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=served.url, api_key="a", max_retries=0)
        self.ollama = ollama.Client(served.url, headers={"x-api-key": "a"})
        self.http = httpx.Client(base_url=served.url, headers={"x-api-key": "a"}, timeout=60)
        submit = served.runner.submit
        served.runner.submit = lambda one, *rest: self.prompts.append(one) or submit(one, *rest)

    def ask(self, api, messages, **more):
        """The reply's text."""
        asked = {"model": "m", "extra_body": SAMPLING, **more}
        if api == "chat":
            reply = self.openai.chat.completions.create(messages=messages, max_tokens=8, **asked)
            return reply.choices[0].message.content
        if api == "responses":
            reply = self.openai.responses.create(input=messages, max_output_tokens=8, **asked)
            return reply.output_text
        if api == "messages":
            reply = self.anthropic.messages.create(messages=messages, max_tokens=8, **asked)
            return "".join(block.text for block in reply.content)
        return self.ollama.chat(
            "m", messages, options=SAMPLING | {"num_predict": 8}
        ).message.content


@contextmanager
def clients_of(weights):
    with in_this_process(weights, {}, api_key=("a", "b"), threads=1) as served:
        yield Clients(served)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return write_seeing_folder(tmp_path_factory.mktemp("seeing"), "qwen35")


@pytest.fixture(scope="module")
def seeing(weights):
    """Its vocabulary has few characters, so it reads any other as a question mark."""
    with clients_of(weights) as clients:
        encode = clients.runner.tokenizer.encode_parts
        clients.runner.tokenizer.encode_parts = lambda pieces: encode(
            [re.sub(r"[^a-z \n]", "?", x) if isinstance(x, str) else x for x in pieces]
        )
        yield clients


@pytest.fixture(scope="module")
def blind():
    with clients_of(BONSAI) as clients:
        yield clients


def test_every_api_has_the_librarys_tokens(seeing, weights):
    runner, texts = load(weights, threads=1), set()
    for pictures in ([ONE], [OTHER], [ONE, OTHER]):
        images = list(map(base64.b64decode, pictures))
        expected = runner.chat(QUESTION, images=images, max_tokens=8, **SAMPLING)
        for api in APIS:
            assert seeing.ask(api, question(api, *pictures)) == expected.text, api
            assert seeing.prompts[-1].plain_ids == expected.prompt_token_ids, api
        options = SAMPLING | {"num_predict": 8}
        reply = seeing.ollama.generate("m", QUESTION, images=images, options=options)
        assert reply.response == expected.text
        asked = question("messages", *pictures)
        counted = seeing.anthropic.messages.count_tokens(model="m", messages=asked)
        assert counted.input_tokens == len(expected.prompt_token_ids)
        texts.add(expected.text)
    assert len(texts) == 3


def test_a_picture_keeps_its_place_among_the_texts(seeing):
    for api in APIS[:3]:
        content = [part for one in (ONE, OTHER) for part in question(api, one)[0]["content"][::-1]]
        seeing.ask(api, [{"role": "user", "content": content}])
        assert seeing.prompts[-1].text.count(f"{QUESTION}<|vision_start|>") == 2
    assert seeing.prompts[-3].ids == seeing.prompts[-2].ids == seeing.prompts[-1].ids


def test_a_stored_response_keeps_its_pictures(seeing):
    create = seeing.openai.responses.create
    first = create(model="m", input=question("responses", ONE, OTHER), max_output_tokens=2)
    earlier = seeing.prompts[-1].ids
    seeing.ask("responses", question("responses", ONE), previous_response_id=first.id)
    assert seeing.prompts[-1].ids[: len(earlier)] == earlier
    assert len(seeing.prompts[-1].pictures) == 3


@pytest.mark.parametrize("api", APIS)
def test_a_tools_picture_is_seen_or_else_becomes_a_note(seeing, blind, api):
    seeing.ask(api, tool_result(api, ONE))
    assert len(seeing.prompts[-1].pictures) == 1
    blind.ask(api, tool_result(api, ONE))
    assert "which you cannot see" in blind.prompts[-1].text
    with pytest.raises(REFUSALS, match=f"{BONSAI.name} cannot see pictures.*--mmproj"):
        blind.ask(api, question(api, ONE))


@pytest.mark.parametrize("api", APIS)
def test_a_bad_picture_is_refused_in_the_apis_own_shape(seeing, api):
    whole = base64.b64decode(encoded(picture(200, 200), "JPEG"))
    huge = bytearray(base64.b64decode(encoded(picture(4, 4), "BMP")))
    huge[18:26] = (12_000).to_bytes(4, "little") * 2
    for data, words in (
        (b"<svg/>", "is no JPEG, PNG"),
        (whole[:-500], "is a damaged picture"),
        (huge, "limit of 120,000,000 pixels"),
    ):
        with pytest.raises(REFUSALS, match=f"a picture of message 1 .*{words}") as refusal:
            seeing.ask(api, question(api, base64.b64encode(data).decode()))
        assert refusal.value.status_code == 400


def test_no_address_is_fetched_and_no_path_is_opened(seeing, tmp_path):
    picture(9, 9).save(path := tmp_path / "a.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for api in APIS[:3]:
            for place in (address, path.as_uri()):
                with pytest.raises(REFUSALS, match="inline data"):
                    seeing.ask(api, question(api, place))
            seeing.ask(api, tool_result(api, address))
            assert "which you cannot see" in seeing.prompts[-1].text
        for place in (address, str(path)):  # Ollama's client would read the file itself.
            reply = seeing.http.post("/api/chat", json={"messages": question("ollama", place)})
            assert (reply.status_code, "inline data" in reply.json()["error"]) == (400, True)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    by_id = [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]
    with pytest.raises(openai.BadRequestError, match="no files for a file_id"):
        seeing.ask("responses", by_id)


def test_what_other_servers_have_stumbled_on(seeing):
    padded = next(x for n in range(9, 30) if (x := encoded(picture(n, n))).endswith("="))
    for data in (
        encoded(picture(30, 30), "WEBP"),
        f"data:image/jpeg;base64,{ONE}",
        padded.rstrip("="),
        base64.encodebytes(base64.b64decode(ONE)).decode(),
        *(encoded(Image.new("RGB", size)) for size in ((1, 1), (150, 1), (3, 90))),
    ):
        body = {"images": [data], "stream": False, "options": {"num_predict": 1}}
        reply = seeing.http.post("/api/generate", json=body).json()
        assert reply.get("prompt_eval_count", 0) > 5, reply
    bare = [{"role": "user", "content": [{"type": "image_url", "image_url": ONE}]}]
    seeing.ask("chat", bare)
    count = seeing.prompts[-1].plain_ids.count(IMAGE)
    seeing.ask("chat", question("chat", ONE, text="<|vision_start|><|image_pad|><|vision_end|>"))
    assert seeing.prompts[-1].plain_ids.count(IMAGE) == count > 0


def test_ollamas_context_carries_no_picture(seeing):
    asked = {"images": [ONE], "options": {"num_predict": 2}}
    first = seeing.ollama.generate("m", QUESTION, **asked)
    assert IMAGE not in first.context
    again = seeing.ollama.generate("m", QUESTION, context=[*first.context, IMAGE], **asked)
    assert again.prompt_eval_count == len(first.context) + first.prompt_eval_count
    with pytest.raises(ollama.ResponseError, match="cannot go with raw"):
        seeing.ollama.generate("m", QUESTION, raw=True, **asked)


def test_the_lists_say_which_models_see(seeing, blind):
    for clients, sees in ((seeing, True), (blind, False)):
        assert ("vision" in clients.ollama.show("m").capabilities) == sees
        assert clients.openai.models.list().data[0].vision == sees


def test_keys_and_salts_share_no_picture(seeing):
    asked = {"messages": question("chat", encoded(picture(70, 70, seed=5))), "max_tokens": 1}
    for key, salt, is_new in (("a", "", True), ("a", "", False), ("b", "", True), ("a", "s", True)):
        before = seeing.runner.stats()["pictures_encoded"]
        body, headers = asked | {"cache_salt": salt}, {"x-api-key": key}
        usage = seeing.http.post("/v1/chat/completions", json=body, headers=headers).json()["usage"]
        assert seeing.runner.stats()["pictures_encoded"] - before == is_new
        assert (usage["prompt_tokens_details"]["cached_tokens"] == 0) == is_new


def test_pictures_have_more_room_in_a_body_than_text(seeing):
    photo = encoded(Image.new("RGB", (1200, 1200)), "BMP")
    assert len(photo) > 5 << 20
    for api in APIS:
        seeing.ask(api, question(api, photo, photo))
        assert len(seeing.prompts[-1].pictures) == 2
    seeing.ask("messages", tool_result("messages", photo))
    for body in (
        json.dumps({"messages": question("chat", ONE, text=photo)}),
        json.dumps({"messages": [1] * (3 << 20)}),
    ):
        reply = seeing.http.post("/v1/chat/completions", content=body)
        assert (reply.status_code, "apart from its pictures" in reply.text) == (413, True)
