"""The shapes of the requests that Codex, opencode and Claude Code make."""

import json
from types import SimpleNamespace

import anthropic
import ollama
import openai
import pytest
from served import Served, wait_for
from support import BONSAI, LLAMA32
from support.chats import script
from support.server import in_this_process

from rlx_run.server import replies

HELLO = [{"role": "user", "content": "Hello"}]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


def function(name):
    return {"type": "function", "name": name, "strict": False, "parameters": PATH}


def message(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_1", "role": role, "content": content}


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


PATCH = {"type": "custom", "name": "patch", "description": "Edits."}
PATCH["format"] = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
CODEX = {
    "model": "local",
    "input": [message("developer", "Rules"), message("developer", "A", "B"), message("user", "Go")],
    "tools": [
        function("read"),
        PATCH,
        {"type": "namespace", "name": "goals", "description": "Aims.", "tools": [function("get")]},
        {"type": "namespace", "name": "mail", "description": "", "tools": [function("read")]},
        {"type": "tool_search", "execution": "client", "description": "Finds.", "parameters": PATH},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "k",
    "extra_body": {"client_metadata": {"thread_id": "t"}},
}


@pytest.fixture(scope="module")
def server():
    with in_this_process(BONSAI, max_seq=4000) as served:
        yield SimpleNamespace(
            runner=served.runner,
            http=Served(None, served.url, None),
            openai=openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0),
            anthropic=anthropic.Anthropic(base_url=served.url, api_key="none", max_retries=0),
            ollama=ollama.Client(served.url),
        )


@pytest.fixture
def prompts(server, monkeypatch):
    seen, submit = [], server.runner.submit
    monkeypatch.setattr(server.runner, "submit", lambda p, o: seen.append(p.text) or submit(p, o))
    return seen


def test_codex_gets_each_call_back_in_the_kind_of_its_tool(server, monkeypatch, prompts):
    calls = [call(name, path="p") for name in ("read", "get", "mail__read", "tool_search")]
    written = "\n".join([*calls, call("patch", input="+a\n-b")])
    script(monkeypatch, server.runner, written)
    with server.openai.responses.stream(**CODEX) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
        response = stream.get_final_response()
    items = [item.model_dump(exclude_none=True) for item in done]
    assert [(item["type"], item.get("namespace"), item.get("name")) for item in items] == [
        ("function_call", None, "read"),
        ("function_call", "goals", "get"),
        ("function_call", "mail", "read"),
        ("tool_search_call", None, None),
        ("custom_tool_call", None, "patch"),
    ]
    assert (items[3]["arguments"], items[4]["input"]) == ({"path": "p"}, "+a\n-b")
    assert [item.call_id for item in response.output] == [item["call_id"] for item in items]
    assert "start: /.+/" in prompts[0]
    assert "web_search" not in prompts[0]

    picture = [{"type": "input_image", "image_url": "data:,"}, {"type": "input_text", "text": "R0"}]
    outputs = [
        {"type": "function_call_output", "output": picture},
        {"type": "function_call_output", "output": "R1"},
        {"type": "function_call_output", "output": "R2"},
        {"type": "tool_search_output", "execution": "client", "tools": [function("found")]},
        {"type": "custom_tool_call_output", "output": "R4"},
    ]
    outputs = [one | {"call_id": item["call_id"]} for one, item in zip(outputs, items, strict=True)]
    searched = {"type": "web_search_call", "id": "ws", "action": {"type": "search", "query": "Q5"}}
    script(monkeypatch, server.runner, call("found", path="p"))
    again = server.openai.responses.with_raw_response.create(
        **CODEX | {"input": [*CODEX["input"], *items, *outputs, searched, message("user", "On")]}
    )
    assert again.parse().output[0].name == "found"
    assert all(text in prompts[1] for text in (written, "R0", "R1", "R2", "R4", "Q5"))
    assert "web_search is left out" in again.headers["Rlx-Warning"]


def test_tools_may_come_in_the_input(server, monkeypatch):
    namespace = {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}
    offer = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    script(monkeypatch, server.runner, call("patch", input="x"))
    (item,) = server.openai.responses.create(model="m", input=[offer, *HELLO]).output
    assert (item.type, item.namespace, item.input) == ("custom_tool_call", "functions", "x")


def test_opencode_asks_for_a_title_in_two_turns_and_for_more_tokens_than_fit(server, monkeypatch):
    script(monkeypatch, server.runner, call("read", path="p"))
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | PATH
    with server.openai.chat.completions.stream(
        model="local",
        max_tokens=32000,
        messages=[{"role": "system", "content": "S"}, *HELLO, *HELLO],
        tools=[
            {"type": "function", "function": {"name": "read", "parameters": schema, "strict": True}}
        ],
        stream_options={"include_usage": True},
    ) as stream:
        (made,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(made.function.arguments) == {"path": "p"}


def test_claude_codes_billing_line_does_not_keep_its_prompt_from_the_cache(server, prompts):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    used = {"type": "tool_use", "id": "t", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "late"}]
    body = {
        "model": "claude-opus",
        "max_tokens": 1,
        "messages": [
            *HELLO,
            {"role": "system", "content": [text("Folder")], "output_config": {"effort": "low"}},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, used]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "t", "content": found}],
            },
        ],
        "tools": [
            {"name": "search", "input_schema": PATH},
            {"name": "late", "input_schema": PATH, "defer_loading": True},
            {"type": "web_search_20250305", "name": "web_search"},
        ],
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "medium"},
        "metadata": {"user_id": "u"},
    }
    for value in ("1a2b3", "4c5d6"):
        system = [text(f"x-anthropic-billing-header: cc_version=2; cch={value};"), text("Rules")]
        usage = server.http.call("/v1/messages?beta=true", body | {"system": system}).json["usage"]
    assert usage["input_tokens"] == 1
    assert all(word in prompts[0] for word in ("Rules", "Folder", '"late"'))


def test_a_model_that_cannot_reason_answers_at_once():
    with in_this_process(LLAMA32, {}) as served:
        body = {"messages": HELLO, "max_tokens": 3, "thinking": {"type": "enabled"}}
        answer = Served(None, served.url, None).call("/v1/messages", body)
    assert [block["type"] for block in answer.json["content"]] == ["text"]
    assert "does not reason" in answer.headers["Rlx-Warning"]


def test_a_template_gets_the_requests_variables_over_the_servers(template):
    source = (
        "{{ a }} {{ b }} {{ enable_thinking }}{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    defaults = {"chat_template": template(source), "chat_template_kwargs": {"a": 1, "b": 2}}
    with in_this_process(BONSAI, defaults) as served:

        def ask(**variables):
            body = {"messages": HELLO, "max_tokens": 0, "chat_template_kwargs": variables}
            return Served(None, served.url, None).call("/v1/chat/completions", body)

        expected = served.runner.tokenizer.encode("1 <|im_end|> FalseHello")
        answer = ask(b="<|im_end|>", enable_thinking=False, c=3)
        assert answer.json["usage"]["prompt_tokens"] == len(expected)
        assert "does not read 'c'" in answer.headers["Rlx-Warning"]
        assert "cannot set messages" in ask(messages=[]).text


def test_an_overflow_has_the_words_that_each_apis_agents_look_for(server):
    long = [{"role": "user", "content": "é" * 3000}]
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: 60\d\d tokens > 4000 max"
    ):
        server.anthropic.messages.create(model="m", max_tokens=1, messages=long)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 4000") as chat:
        server.openai.chat.completions.create(model="m", messages=long)
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as response:
        server.openai.responses.create(model="m", input=long, stream=True)
    assert chat.value.code == response.value.code == "context_length_exceeded"
    with pytest.raises(ollama.ResponseError, match="exceeds the context length"):
        server.ollama.chat("m", long)


def test_old_calls_of_a_long_turn_make_way_and_the_start_seldom_moves(server, prompts):
    items, starts = [{"role": "user", "content": "The task"}], []
    for number in range(30):
        ids = {"call_id": f"c{number}"}
        items.append({"type": "function_call", "name": "read", "arguments": "{}"} | ids)
        items.append({"type": "function_call_output", "output": f"R{number}R" + "é" * 100} | ids)
        server.openai.responses.create(
            model="m", input=items, tools=[function("read")], truncation="auto", max_output_tokens=0
        )
        kept = [n for n in range(number + 1) if f"R{n}R" in prompts[-1]]
        assert (kept, "The task" in prompts[-1]) == (list(range(kept[0], number + 1)), True)
        assert prompts[-1].count('"arguments": {}') == len(kept)
        starts.append(kept[0])
    assert 2 < len(set(starts)) < 8


@pytest.mark.parametrize(
    ("path", "body", "heartbeat"),
    [
        ("/v1/responses", {"input": "x", "max_output_tokens": 1}, '"type": "response.in_progress"'),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}, '"type": "ping"'),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}, '"delta": {}'),
        ("/api/chat", {"messages": HELLO, "options": {"num_predict": 1}}, '"content": ""'),
    ],
)
def test_events_come_while_the_prompt_is_read(server, monkeypatch, path, body, heartbeat):
    step, seen = server.runner.step, []
    monkeypatch.setattr(replies, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(server.runner, "step", lambda: wait_for(lambda: len(seen) > 3) and step())
    with server.http.open(path, body | {"stream": True}) as stream:
        for line in map(bytes.decode, stream):
            seen += [line] * (heartbeat in line)
    assert len(seen) > 3
