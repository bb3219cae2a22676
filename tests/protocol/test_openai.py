"""OpenAI's own client, against a real server process."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from served import serving
from support import BONSAI
from support.requests import WEATHER

from rlx_run import load

HELLO = [{"role": "user", "content": "Hello"}]
RUNNER = load(BONSAI)


@pytest.fixture(scope="module")
def server():
    with serving("-w", BONSAI, "--only-named") as served:
        yield served


def client_of(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="none", max_retries=0, http_client=direct
    )


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


@pytest.fixture
def chat(client):
    return lambda **fields: client.chat.completions.create(
        **{"model": "m", "messages": HELLO} | fields
    )


def test_chat(client, chat):
    expected = RUNNER.chat(HELLO, max_tokens=2, logprobs=2)
    assert expected.finish_reason == "length"
    for limit in ({"max_tokens": 2}, {"max_completion_tokens": 2}):
        reply = chat(temperature=0, logprobs=True, top_logprobs=2, user="u", **limit)
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (
            expected.text,
            expected.finish_reason,
        )
        assert [[t.logprob for t in e.top_logprobs] for e in choice.logprobs.content] == [
            [candidate.logprob for candidate in entry.top] for entry in expected.logprobs
        ]
    prompt = len(expected.prompt_token_ids)
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (
        prompt + len(expected.token_ids),
        prompt - 6,  # The reply's empty reasoning is not kept.
    )
    assert [model.id for model in client.models.list()] == [reply.model] == [BONSAI.name]


def test_choices_seeds_stops_and_biases(chat):
    reply = chat(n=3, seed=7, max_tokens=12)
    recommended = {"temperature": 0.5, "top_p": 0.85, "top_k": 20, "max_tokens": 12}
    assert [c.message.content for c in reply.choices] == [
        RUNNER.chat(HELLO, seed=s, **recommended).text for s in (7, 8, 9)
    ]
    assert chat(logit_bias={"65": 100}, max_tokens=3).choices[0].message.content == "AAA"
    assert chat(logit_bias={"65": 100}, stop="AA").choices[0].finish_reason == "stop"


def test_a_stream_joins_to_the_whole(chat):
    fields = {"n": 2, "seed": 1, "temperature": 2, "max_tokens": 40, "logprobs": True}
    *chunks, last = chat(stream=True, stream_options={"include_usage": True}, **fields)
    whole = chat(**fields)
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    for choice in whole.choices:
        own = [c.choices[0] for c in chunks if c.choices[0].index == choice.index]
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", choice.finish_reason)
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [e for c in own if c.logprobs for e in c.logprobs.content] == choice.logprobs.content


def test_reasoning_has_a_field_of_its_own(chat):
    thinking = {"chat_template_kwargs": {"enable_thinking": True}}
    message = chat(temperature=0, max_tokens=9, extra_body=thinking).choices[0].message
    assert (message.content, message.reasoning_content) == (
        "",
        RUNNER.chat(HELLO, max_tokens=9, think=True).reasoning,
    )


def test_completions(client):
    def complete(**fields):
        return client.completions.create(model="m", temperature=0, **fields)

    texts = [RUNNER.generate(prompt, max_tokens=16).text for prompt in ("one", "two")]
    assert [choice.text for choice in complete(prompt=["one", "two"]).choices] == texts
    assert complete(prompt=[*b"one"]).choices[0].text == texts[0]
    assert (
        "".join(c.choices[0].text for c in complete(prompt="one", stream=True, echo=True))
        == "one" + texts[0]
    )

    (scored,) = complete(prompt="a time", echo=True, logprobs=1, max_tokens=0).choices
    assert (scored.text, scored.logprobs.tokens, scored.logprobs.text_offset) == (
        "a time",
        ["a", " time"],
        [0, 1],
    )
    assert scored.logprobs.token_logprobs == [None, RUNNER.score("a time")[0].logprob]


def test_parse_with_a_pydantic_class(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        is_old: bool

    reply = client.chat.completions.parse(model="m", messages=HELLO, response_format=Pet)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(model="m", messages=HELLO, response_format=Pet, max_tokens=2)


def test_a_tool_round_trip_through_the_stream_helper():
    with serving("-w", BONSAI, "--chat-template", "chatml") as server:
        completions = client_of(server).chat.completions
        fields = {
            "model": "m",
            "tools": [WEATHER],
            "seed": 1,
            "stream_options": {"include_usage": True},
        }
        fields |= {"logit_bias": {"10": 2}, "temperature": 1}  # a newline leads to another call
        with completions.stream(messages=HELLO, tool_choice="required", **fields) as stream:
            first = stream.get_final_completion()
        (choice,) = first.choices
        assert (choice.finish_reason, first.usage.completion_tokens > 0) == ("tool_calls", True)
        results = []
        for call in choice.message.tool_calls:
            assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")
            results.append({"role": "tool", "tool_call_id": call.id, "content": "warm"})
        second = completions.create(
            messages=[*HELLO, choice.message, *results], max_tokens=3, **fields
        )
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2


@pytest.mark.parametrize(
    ("fields", "word"),
    [
        ({"temperature": -1}, "temperature must"),
        ({"top_p": 2}, "top_p must"),
        ({"n": 65}, "n:"),
        ({"logit_bias": {"99999": 1}}, "99999"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "differ"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "but the context holds"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "inline data"),
        ({"tool_choice": "required"}, "needs tools"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "n", "schema": {"not": {}}},
                }
            },
            "enforced",
        ),
        ({"reasoning_effort": "utter"}, "reasoning_effort"),
        ({"audio": {"voice": "x"}}, "not supported"),
        ({"extra_body": {"chat_template": "pyproject.toml"}}, "not supported"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_field_is_honoured_or_refused(chat, fields, word, stream):
    with pytest.raises(openai.BadRequestError, match=word) as refusal:
        chat(stream=stream, **fields)
    assert refusal.value.type == "invalid_request_error"
    assert refusal.value.code == ("context_length_exceeded" if "context" in word else None)


def test_concurrent_requests_get_the_bits_of_the_command_line(cli, server, chat):
    def options(n):
        return {"temperature": n % 3 / 2, "seed": n, "max_tokens": 150 + n}

    def ask(n):
        shape = {"response_format": {"type": "json_object"}} if n % 4 == 0 else {}
        messages = [{"role": "user", "content": "Hello " * (1 + 9 * n)}]
        reply = chat(messages=messages, logprobs=True, stream=n % 2 == 1, **options(n), **shape)
        choices = [chunk.choices[0] for chunk in reply] if n % 2 else reply.choices
        return [(e.id, e.logprob) for c in choices if c.logprobs for e in c.logprobs.content]

    def by_command(n):
        flags = [word for k, v in options(n).items() for word in ("--" + k.replace("_", "-"), v)]
        flags += ["--schema", '{"type": "object"}'] if n % 4 == 0 else []
        out = cli(
            "run", "-w", BONSAI, "-p", "Hello " * (1 + 9 * n), "--json", "--logprobs", 0, *flags
        ).out
        return [(entry["id"], entry["logprob"]) for entry in json.loads(out)["logprobs"]]

    before = server.metrics()["shared_steps_total"]
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert server.metrics()["shared_steps_total"] > before
    assert together == [ask(n) for n in range(16)] == [by_command(n) for n in range(16)]


@pytest.mark.parametrize(
    ("sent", "meant"),
    [
        ({"repetition_penalty": 1.5}, {"repeat_penalty": 1.5}),
        ({"top_p": 0, "temperature": 2}, {}),
        ({"verbosity": "medium", "prompt_cache_options": {"mode": "implicit"}}, {}),
        ({"cache_prompt": True, "id_slot": -1, "top_k": -1, "seed": -1, "grammar": ""}, {}),
        ({"max_tokens": -1, "regex": "a{40}"}, {"max_tokens": 99, "regex": "a{40}"}),
        ({"max_tokens": None, "n_predict": 3}, {"max_tokens": 3}),
        ({"grammar": 'root ::= "ab"'}, {"regex": "ab"}),
        ({"guided_choice": ["spam", "ham"]}, {"choice": ["spam", "ham"]}),
        ({"json_schema": {"type": "boolean"}, "stop": "e"}, {"schema": {"type": "boolean"}}),
    ],
)
def test_fields_that_other_servers_take(chat, sent, meant):
    (choice,) = chat(extra_body={"temperature": 0, "max_tokens": 20} | sent).choices
    expected = RUNNER.chat(HELLO, **{"max_tokens": 20} | meant)
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert getattr(choice, "choice_probabilities", None) == expected.choice_probabilities


def test_a_seed_of_minus_one_is_any_seed(chat):
    assert len({chat(seed=-1, max_tokens=1).choices[0].seed for _ in range(3)}) > 1


def test_a_grammar_is_never_the_name_of_a_file(chat, tmp_path):
    (file := tmp_path / "g").write_text('root ::= "secret"')
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        chat(extra_body={"grammar": str(file)})


def test_a_required_call_with_stop_strings_and_allowed_tools(chat):
    other = {"type": "function", "function": {"name": "other"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [other]}}
    reply = chat(tools=[WEATHER, other], tool_choice=allowed, stop=["Observation:", "\n"])
    assert {call.function.name for call in reply.choices[0].message.tool_calls} == {"other"}
    with pytest.raises(openai.BadRequestError, match="from among tools"):
        chat(tools=[WEATHER], tool_choice=allowed)


def test_the_older_functions_are_answered_in_their_own_form(chat):
    fields = {"functions": [WEATHER["function"]], "function_call": {"name": "weather"}, "seed": 1}
    (choice,) = chat(**fields).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name) == ("function_call", "weather")
    *streamed, last = (chunk.choices[0] for chunk in chat(stream=True, **fields))
    pieces = [one.delta.function_call.arguments for one in streamed if one.delta.function_call]
    assert ("".join(pieces), last.finish_reason) == (call.arguments, "function_call")


def test_a_warning_reaches_the_client(server):
    body = {"messages": [*HELLO, {"role": "assistant", "content": "It is"}], "max_tokens": 2}
    for stream in (False, True):
        answer = server.call("/v1/chat/completions", body | {"stream": stream, "verbosity": "low"})
        assert re.search("verbosity.*last message", answer.headers["Rlx-Warning"])
    body |= {"continue_final_message": True, "add_generation_prompt": False, "temperature": 0}
    answer = server.call("/v1/chat/completions", body)
    expected = RUNNER.chat(body["messages"], max_tokens=2, continue_final_message=True)
    assert answer.headers["Rlx-Warning"] is None
    assert answer.json["usage"]["prompt_tokens"] == len(expected.prompt_token_ids)


def test_a_reply_that_misses_its_schema_is_an_error(server):
    twins = {"const": [1, 1], "uniqueItems": True}
    body = {"messages": HELLO, "json_schema": twins}
    answer = server.call("/v1/chat/completions", body)
    assert (answer.status, answer.json["error"]["code"]) == (422, "schema_not_met")
    streamed = server.call("/v1/chat/completions", body | {"stream": True}).text
    assert ("schema_not_met" in streamed, '"stop"' in streamed) == (True, False)
