"""Ollama's routes through its official client, and one tool loop through all four APIs."""

import json

import anthropic
import ollama
import openai
import pytest
from served import serving
from support import BONSAI, GRANITE, MINILM
from support.chats import script
from support.server import in_this_process

from rlx_run import load

HELLO = [{"role": "user", "content": "Hello"}]
OPTIONS = {"num_predict": 6, "temperature": 1.2, "top_k": 30, "seed": 4, "num_ctx": 8192}
OURS = {"max_tokens": 6, "temperature": 1.2, "top_k": 30, "seed": 4}
CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "get_weather", "description": "Get the weather in a city.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]


@pytest.fixture(scope="module")
def served():
    with in_this_process(BONSAI, {}) as served:
        yield served


@pytest.fixture(scope="module")
def client(served):
    return ollama.Client(served.url)


def test_a_chat_has_the_librarys_bits_whole_and_streamed(client):
    expected = load(BONSAI).chat(HELLO, think=False, logprobs=2, **OURS)
    request = {"options": OPTIONS, "think": False, "logprobs": True, "top_logprobs": 2}
    whole = client.chat("any:latest", HELLO, **request)
    *parts, last = client.chat("any", HELLO, stream=True, **request)
    assert whole.message.content == "".join(p.message.content for p in parts) == expected.text
    scores = [entry.logprob for entry in expected.logprobs]
    assert [e.logprob for e in whole.logprobs] == [p.logprobs[0].logprob for p in parts] == scores
    for reply in (whole, last):
        assert (reply.model, reply.done, reply.done_reason) == (BONSAI.name, True, "length")
        assert (reply.prompt_eval_count, reply.eval_count) == (len(expected.prompt_token_ids), 6)


def test_generate_is_templated_or_raw_and_goes_on_from_a_context(client):
    runner = load(BONSAI)
    first = client.generate("m", "Hello", system="S", think=False, options=OPTIONS)
    expected = runner.chat([{"role": "system", "content": "S"}, *HELLO], think=False, **OURS)
    assert first.context == expected.prompt_token_ids + expected.token_ids
    raw = client.generate("m", "Hello", raw=True, options=OPTIONS)
    assert raw.response == runner.generate("Hello", **OURS).text
    second = client.generate("m", "Hello", context=first.context, options=OPTIONS)
    assert second.context[: len(first.context)] == first.context


def test_format_holds_the_reply_to_a_schema(client):
    schema = {"properties": {"a": {"const": 5}}, "required": ["a"], "additionalProperties": False}
    reply = client.chat("m", HELLO, format={"type": "object"} | schema)
    assert json.loads(reply.message.content) == {"a": 5}


def test_thinking_and_calls_have_their_own_fields(served, client, monkeypatch):
    call = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    script(monkeypatch, served.runner, f"<think>Hm.</think>So.\n{call}\n{call}")
    whole = [client.chat("m", HELLO, tools=TOOLS, think=True)]
    for parts in (whole, list(client.chat("m", HELLO, tools=TOOLS, think="low", stream=True))):
        messages = [part.message for part in parts]
        assert "".join(m.thinking or "" for m in messages) == "Hm."
        assert "".join(m.content for m in messages) == "So."
        calls = [c.function.arguments for m in messages for c in m.tool_calls or ()]
        assert (calls, parts[-1].done_reason) == ([{"city": "Oslo"}] * 2, "stop")


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"model": "owner/absent"}, 404, "no model 'owner/absent'"),
        ({"options": {"top_p": 7}}, 400, "options.top_p"),
        ({"options": {"seed": "x"}}, 400, "options.seed"),
        ({"options": {"num_predict": "many"}}, 400, "options.num_predict"),
        ({"messages": [HELLO[0] | {"images": [b"x"]}]}, 400, "picture"),
    ],
)
def test_errors_have_ollamas_shape(client, fields, status, cause):
    with pytest.raises(ollama.ResponseError) as raised:
        client.chat(**{"model": "m", "messages": HELLO} | fields)
    assert (raised.value.status_code, cause in raised.value.error) == (status, True)


def test_models_are_listed_shown_loaded_and_unloaded(download):
    encoder = download(MINILM)
    with serving("-w", BONSAI, "-w", encoder, "--only-named") as server:
        client = ollama.Client(server.url)
        first, second = client.list().models
        assert (first.model, first.details.family, second.model) == (
            BONSAI.name,
            "qwen3",
            encoder.name,
        )
        shown = client.show(first.model)
        assert shown.capabilities == ["completion", "tools", "thinking"]
        assert shown.modelinfo["qwen3.context_length"] == load(BONSAI).max_seq
        assert client.show(second.model).capabilities == ["embedding"]
        assert client.pull(first.model).status == "success"

        texts = ["A cat.", "word " * 900]
        vectors = load(encoder).embed(texts, truncate=True).tolist()
        assert client.embed("nomic-embed-text", texts).embeddings == vectors
        assert client.embeddings("m", texts[0]).embedding == vectors[0]
        with pytest.raises(ollama.ResponseError, match="this model takes 256"):
            client.embed("m", texts, truncate=False)

        assert client.generate(first.model, keep_alive=0).done_reason == "unload"
        assert [model.name for model in client.ps().models] == [encoder.name]
        assert client.chat(first.model).done_reason == "load"
        assert len(client.ps().models) == 2


def test_the_real_granite_completes_a_tool_loop_with_the_same_tokens_in_each_api(
    download, monkeypatch
):
    question, result = [{"role": "user", "content": "What is the weather in Oslo?"}], "17 degrees"
    with in_this_process(download(GRANITE), {"temperature": 0, "max_tokens": 60}) as served:
        streams, submit = [], served.runner.submit
        monkeypatch.setattr(
            served.runner, "submit", lambda *a: streams.append(submit(*a)) or streams[-1]
        )
        gpt = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")

        def chat(messages):
            return (
                gpt.chat.completions.create(model="m", messages=messages, tools=TOOLS)
                .choices[0]
                .message
            )

        first = chat(question)
        given = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": result}
        answers = [chat([*question, first, given]).content]

        request = {"model": "m", "tools": [{"type": "function"} | WEATHER]}
        (call,) = gpt.responses.create(input=question, **request).output
        given = {"type": "function_call_output", "call_id": call.call_id, "output": result}
        answers.append(gpt.responses.create(input=[*question, call, given], **request).output_text)

        claude = anthropic.Anthropic(base_url=served.url, api_key="none").messages
        tool = {
            "name": WEATHER["name"],
            "description": WEATHER["description"],
            "input_schema": CITY,
        }
        request = {"model": "m", "max_tokens": 60, "tools": [tool]}
        (call,) = claude.create(messages=question, **request).content
        given = {"type": "tool_result", "tool_use_id": call.id, "content": result}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [given]}]
        answers.append(claude.create(messages=question + turns, **request).content[0].text)

        client = ollama.Client(served.url)
        first = client.chat("m", question, tools=TOOLS).message
        given = {"role": "tool", "tool_name": WEATHER["name"], "content": result}
        answers.append(client.chat("m", [*question, first, given], tools=TOOLS).message.content)

        tokens = [(r.prompt_token_ids, r.token_ids) for r in (one.result() for one in streams)]
    assert first.tool_calls[0].function.arguments == {"city": "Oslo"}
    assert tokens == tokens[:2] * 4
    assert answers == answers[:1] * 4
    assert "17" in answers[0]
