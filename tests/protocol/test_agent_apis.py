"""The Responses and Messages APIs, through their official clients."""

import itertools
import json
from types import SimpleNamespace

import anthropic
import openai
import pytest
from served import serving
from support import BONSAI
from support.server import in_this_process

from rlx_run import load
from rlx_run.engine.sampling import Sampler
from rlx_run.errors import UsageError
from rlx_run.protocol.anthropic import MessagesRequest
from rlx_run.server import response_store

SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": [1, 2]}},
    "required": ["a"],
    "additionalProperties": False,
}
FUNCTION = {"name": "f", "description": "Does it.", "parameters": SCHEMA}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
MESSAGES_TOOL = {"name": "f", "description": "Does it.", "input_schema": SCHEMA}
EAGER_TOOL = MESSAGES_TOOL | {"eager_input_streaming": True}
HELLO = [{"role": "user", "content": "Hello"}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a":"a long text"}}\n</tool_call>'
REPLY = f"<think>\nHm.</think>\nWell.\n{CALL}\n{CALL}"


@pytest.fixture(scope="module")
def server():
    """In this process, so that a test can write the model's replies and see its prompts."""
    with in_this_process(BONSAI, api_key="key") as served:
        yield SimpleNamespace(
            runner=served.runner,
            openai=openai.OpenAI(base_url=f"{served.url}/v1", api_key="key", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=served.url, api_key="key", max_retries=0),
        )


@pytest.fixture
def script(server, monkeypatch):
    def write(reply):
        tokenizer = server.runner.tokenizer
        ids = itertools.cycle([*tokenizer.encode(reply), min(tokenizer.end_ids)])
        monkeypatch.setattr(Sampler, "sample", lambda self, logits: next(ids))

    return write


@pytest.fixture
def streams(server, monkeypatch):
    seen, submit = [], server.runner.submit
    monkeypatch.setattr(
        server.runner, "submit", lambda *given: seen.append(submit(*given)) or seen[-1]
    )
    return seen


def test_one_conversation_gives_the_same_tokens_in_each_api(server, streams):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    sampling = {"model": "m", "extra_body": {"temperature": 1, "seed": 5}}
    messages = [
        {"role": "system", "content": "S"},
        *HELLO,
        {"role": "assistant", "content": "So", "tool_calls": [call]},
    ]
    messages += [
        {"role": "tool", "tool_call_id": "c1", "content": "7"},
        {"role": "user", "content": "And?"},
    ]
    tools = [{"type": "function", "function": FUNCTION}]
    chat = server.openai.chat.completions.create(
        messages=messages, tools=tools, max_tokens=4, **sampling
    )

    items = [*HELLO, {"role": "assistant", "content": [{"type": "output_text", "text": "So"}]}]
    items += [{"type": "function_call", "call_id": "c1", **call["function"]}]
    items += [{"type": "function_call_output", "call_id": "c1", "output": "7"}, messages[-1]]
    response = server.openai.responses.create(
        input=items, instructions="S", tools=[RESPONSES_TOOL], max_output_tokens=4, **sampling
    )

    used = [
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": "c1", "name": "f", "input": {"a": 1}},
    ]
    result = [
        {"type": "tool_result", "tool_use_id": "c1", "content": "7"},
        {"type": "text", "text": "And?"},
    ]
    request = {
        "messages": [
            *HELLO,
            {"role": "assistant", "content": used},
            {"role": "user", "content": result},
        ]
    }
    request |= {
        "system": [{"type": "text", "text": "S", "cache_control": {"type": "ephemeral"}}],
        "tools": [MESSAGES_TOOL],
    }
    message = server.anthropic.messages.create(max_tokens=4, **request, **sampling)

    first, *others = ((r.prompt_token_ids, r.token_ids) for r in (s.result() for s in streams))
    assert others == [first, first]
    assert chat.choices[0].message.content == response.output_text == message.content[0].text
    assert (response.status, message.stop_reason) == ("incomplete", "max_tokens")
    counted = server.anthropic.messages.count_tokens(model="m", **request).input_tokens
    assert counted == response.usage.input_tokens == len(first[0])
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (1, counted - 1)


def test_a_response_streams_its_items_in_order(server, script):
    script(REPLY)
    request = {"model": "m", "input": "Hello", "tools": [RESPONSES_TOOL]}
    with server.openai.responses.stream(**request) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    kinds = [
        kind.removeprefix("response.") for kind, _ in itertools.groupby(e.type for e in events)
    ]

    def item(name, *parts):
        return [
            "output_item.added",
            *parts[:1],
            f"{name}.delta",
            f"{name}.done",
            *parts[1:],
            "output_item.done",
        ]

    parts = "content_part.added", "content_part.done"
    expected = (
        item("reasoning_text", *parts)
        + item("output_text", *parts)
        + 2 * item("function_call_arguments")
    )
    assert kinds == ["created", "in_progress", *expected, "completed"]
    pieces = [e.delta for e in events if e.type.endswith("arguments.delta") and e.output_index == 2]
    assert ("".join(pieces), len(pieces) > 5) == ('{"a": "a long text"}', True)
    for response in (streamed, whole := server.openai.responses.create(**request)):
        reasoning, _, first, second = response.output
        assert (reasoning.content[0].text, response.output_text) == ("Hm.", "Well.")
        assert (first.arguments, second.arguments) == ("".join(pieces),) * 2
        assert first.call_id != second.call_id
    openai.types.responses.Response.model_validate(whole.to_dict())


def test_a_message_streams_its_blocks_in_order(server, script):
    script(REPLY)
    request = {"model": "m", "max_tokens": 999, "messages": HELLO, "tools": [MESSAGES_TOOL]}
    events = [event.type for event in server.anthropic.messages.create(stream=True, **request)]
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    assert [kind for kind, _ in itertools.groupby(events)] == [
        "message_start",
        *4 * block,
        "message_delta",
        "message_stop",
    ]
    with server.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, whole := server.anthropic.messages.create(**request)):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "Well.", "tool_use")
        assert [call.input for call in calls] == [{"a": "a long text"}] * 2
    anthropic.types.Message.model_validate(whole.to_dict())


def test_a_chat_completion_streams_arguments_as_they_come(server, script):
    script(REPLY)
    tools = [{"type": "function", "function": FUNCTION}]
    chunks = server.openai.chat.completions.create(
        model="m", messages=HELLO, tools=tools, stream=True
    )
    deltas = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    for index in (0, 1):
        first, *rest = (delta for delta in deltas if delta.index == index)
        assert (first.function.name, len(rest) > 5, {delta.id for delta in rest}) == (
            "f",
            True,
            {None},
        )
        assert "".join(d.function.arguments for d in (first, *rest)) == '{"a": "a long text"}'


def test_a_call_that_goes_wrong_midway_cannot_be_run(server, script):
    script(broken := CALL.replace("}}", '}, "x": 1}'))
    with server.openai.responses.stream(model="m", input="x", tools=[RESPONSES_TOOL]) as stream:
        call, _ = (event.item for event in stream if event.type == "response.output_item.done")
        (text,) = stream.get_final_response().output
    assert (call.status, text.content[0].text) == ("incomplete", broken)
    with pytest.raises(json.JSONDecodeError):
        json.loads(call.arguments)
    request = {"model": "m", "max_tokens": 999, "messages": HELLO}
    with server.anthropic.messages.stream(tools=[MESSAGES_TOOL], **request) as stream:
        assert [block.text for block in stream.get_final_message().content] == [broken]
    with pytest.raises(anthropic.APIStatusError, match="began a tool call"):
        list(server.anthropic.messages.create(stream=True, tools=[EAGER_TOOL], **request))


def test_text_that_comes_with_a_calls_end_does_not_split_it(server, script):
    script('{"name": "f", "arguments": {"a": "long"}} is the call.')
    request = {"model": "m", "max_tokens": 999, "messages": HELLO, "tools": [EAGER_TOOL]}
    with server.anthropic.messages.stream(**request) as stream:
        pieces = [event for event in stream if event.type == "input_json"]
        call, text = stream.get_final_message().content
    assert (call.input, text.text, len(pieces) > 2) == ({"a": "long"}, "is the call.", True)


def test_an_item_of_a_stored_response_can_be_named(server, script, streams):
    script("Hi")
    responses = server.openai.responses
    (item,) = responses.create(model="m", input=HELLO).output
    for given in (item, {"type": "item_reference", "id": item.id}):
        responses.create(model="m", input=[*HELLO, given, *HELLO])
    whole, named = (stream.result().prompt_token_ids for stream in streams[1:])
    assert whole == named
    for unknown in ("x", f"{item.id}9"):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            responses.create(model="m", input=[{"type": "item_reference", "id": unknown}])


def test_previous_responses_are_kept_within_bounds(server, script, streams, monkeypatch):
    script("Hi")
    responses = server.openai.responses
    monkeypatch.setattr(response_store, "MOST_RESPONSES", 2)
    first = responses.create(model="m", input="One", instructions="Only now")
    *_, last = responses.create(model="m", input="Two", previous_response_id=first.id, stream=True)
    responses.create(model="m", input="Three", previous_response_id=last.response.id)
    prompt = server.runner.tokenizer.decode(streams[-1].result().prompt_token_ids)
    assert prompt.split() == [
        "user",
        "One",
        "assistant",
        "Hi",
        "user",
        "Two",
        "assistant",
        "Hi",
        "user",
        "Three",
        "assistant",
    ]
    assert responses.retrieve(last.response.id).output_text == "Hi"
    responses.delete(last.response.id)
    for gone in (first, last.response, responses.create(model="m", input="x", store=False)):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            responses.create(model="m", input="x", previous_response_id=gone.id)


def test_formats_and_forced_calls(server):
    form = {"type": "json_schema", "schema": SCHEMA}
    responses, messages = server.openai.responses, server.anthropic.messages
    response = responses.create(model="m", input="x", text={"format": form | {"name": "n"}})
    message = messages.create(
        model="m", max_tokens=99, messages=HELLO, output_config={"format": form}
    )
    assert {json.loads(text)["a"] for text in (response.output_text, message.content[0].text)} <= {
        1,
        2,
    }
    (call,) = responses.create(
        model="m", input="x", tools=[RESPONSES_TOOL], tool_choice={"type": "function", "name": "f"}
    ).output
    choice = {"type": "any", "disable_parallel_tool_use": True}
    (use,) = messages.create(
        model="m", max_tokens=99, messages=HELLO, tools=[MESSAGES_TOOL], tool_choice=choice
    ).content
    assert {json.loads(call.arguments)["a"], use.input["a"]} <= {1, 2}


def test_stop_sequences_and_a_continued_message(server, script, streams):
    script(" two, three")
    messages = [*HELLO, {"role": "assistant", "content": "One,"}]
    message = server.anthropic.messages.create(
        model="m", max_tokens=99, messages=messages, stop_sequences=["x", "thr"]
    )
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        " two, ",
        "stop_sequence",
        "thr",
    )
    assert server.runner.tokenizer.decode(streams[0].result().prompt_token_ids).endswith("\nOne,")


def test_thinking_and_effort_become_options(server, streams):
    thinking = {"type": "enabled", "budget_tokens": 1024}
    server.anthropic.messages.create(model="m", max_tokens=1, messages=HELLO, thinking=thinking)
    for effort in ("low", "none"):
        server.openai.responses.create(
            model="m", input="x", max_output_tokens=1, reasoning={"effort": effort}
        )
    options = [stream.result()._options for stream in streams]
    assert [(one.think, one.think_budget or one.reasoning_effort) for one in options] == [
        (True, 1024),
        (True, "low"),
        (False, None),
    ]


def test_omitted_thinking_is_not_shown_and_still_reaches_the_model(server, script):
    script(f"<think>\nHm, é.</think>\n{CALL}")
    request = {"model": "m", "max_tokens": 200, "tools": [MESSAGES_TOOL]}
    omitted = request | {"thinking": {"type": "adaptive", "display": "omitted"}}
    shown = server.anthropic.messages.create(messages=HELLO, **request).content[0]
    whole = server.anthropic.messages.create(messages=HELLO, **omitted).content[0]
    with server.anthropic.messages.stream(messages=HELLO, **omitted) as stream:
        assert stream.get_final_message().content[0].model_dump() == whole.model_dump()
    assert (shown.thinking, whole.thinking) == ("Hm, é.", "")

    def sent_back(block):
        turn = {"role": "assistant", "content": [block, {"type": "text", "text": "So"}]}
        return MessagesRequest(messages=[*HELLO, turn], **request).neutral().messages

    assert sent_back(whole.model_dump()) == sent_back(shown.model_dump())
    with pytest.raises(UsageError, match="signature of a thinking block is damaged"):
        sent_back(whole.model_dump() | {"signature": whole.signature[:-1]})


def test_errors_use_each_apis_own_fields(server):
    schema = {"type": "json_schema", "schema": {"type": "nothing"}}
    with pytest.raises(openai.BadRequestError, match=r"text\.format"):
        server.openai.responses.create(
            model="m", input="x", text={"format": schema | {"name": "n"}}
        )
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format"):
        server.anthropic.messages.create(
            model="m", max_tokens=1, messages=HELLO, output_config={"format": schema}
        )
    with pytest.raises(openai.BadRequestError, match="max_output_tokens"):
        server.openai.responses.create(model="m", input="x", max_output_tokens=-5)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "'web_search'"),
        ({"tools": [RESPONSES_TOOL | {"async": True}]}, "async"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search'"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "'input_image'"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call'"),
        ({"text": {"format": {"type": "json_schema"}}}, "has a schema"),
        ({"text": {"format": {"type": "text", "schema": SCHEMA}}}, "has a schema"),
        ({"input": []}, "at least one"),
        ({"background": True}, "background"),
        ({"conversation": "c"}, "conversation"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"top_p": 7}, "top_p"),
    ],
)
def test_a_response_refuses_by_name(server, body, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        server.openai.responses.create(model="m", input="x", extra_body=body)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            "'web_search_20250305'",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        ({"messages": []}, "at least one"),
        ({"messages": [{"role": "user", "content": []}]}, "no content"),
        ({"max_tokens": None}, "max_tokens"),
        ({"container": "c"}, "container"),
        (
            {"tool_choice": {"type": "tool", "name": "g"}, "tools": [MESSAGES_TOOL]},
            "no tool's name",
        ),
    ],
)
def test_a_message_refuses_by_name(server, body, cause):
    with pytest.raises(anthropic.BadRequestError) as raised:
        server.anthropic.messages.create(model="m", max_tokens=1, messages=HELLO, extra_body=body)
    error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
    assert (error.type, cause in error.message) == ("invalid_request_error", True), error


def test_a_wrong_key_is_refused_in_anthropics_shape(server):
    with pytest.raises(anthropic.AuthenticationError) as raised:
        server.anthropic.with_options(api_key="no").messages.create(
            model="m", max_tokens=1, messages=HELLO
        )
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == (
        "error",
        "authentication_error",
    )


def test_flags_name_the_model_and_set_the_defaults():
    flags = {"max_tokens": 7, "temperature": 1.5, "seed": 3}
    expected = load(BONSAI).chat(HELLO, **flags).text
    with serving(
        "-w", BONSAI, "--alias", "mine", "-n", 7, "--temperature", 1.5, "--seed", 3
    ) as served:
        client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
        assert client.models.list().data[0].id == "mine"
        response = client.responses.create(model="m", input=HELLO)
        assert (response.model, response.output_text) == ("mine", expected)
        chat = client.chat.completions.create(model="m", messages=HELLO, max_completion_tokens=2)
        assert (chat.usage.completion_tokens, chat.choices[0].seed) == (2, 3)
