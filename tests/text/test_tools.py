"""Tool calls: found in a stream however it is cut, and enforced when they are required."""

import json
import re
import tracemalloc

import jsonschema
import pytest
from random_models import random_vocabulary, write_model
from schemas import varied_schema
from support import BONSAI, LLAMA32, outcome, rewrite
from support.chats import script
from support.requests import CITY, WEATHER

from rlx_run import load
from rlx_run.checkpoint.base import string_table
from rlx_run.text.tools.finder import CallFinder
from rlx_run.text.tools.formats import FORMATS

OTHER = {"type": "function", "function": {"name": "other", "parameters": varied_schema(3)}}
QUESTION = [{"role": "user", "content": "Is it warm?"}]
FORMS = [(BONSAI, "chatml"), (LLAMA32, "llama3")]


def tagged(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("size", [1, 2, 7, 999])
@pytest.mark.parametrize(
    ("form", "reply", "text", "calls"),
    [
        (
            "tagged",
            "Let me see.\n" + tagged('{"a": 1}') + "\n" + tagged("{}"),
            "Let me see.",
            [{"a": 1}, {}],
        ),
        ("tagged", tagged('{"a": "</tool_call>"}') + "\n", "", [{"a": "</tool_call>"}]),
        ("tagged", "a <tool <tool_c \n", None, []),
        ("tagged", tagged("{}", "unknown"), None, []),
        ("tagged", tagged("{oops}"), None, []),
        ("tagged", tagged('{"a": NaN}'), None, []),
        ("tagged", tagged("{}", "unknown") + tagged("{}"), tagged("{}", "unknown"), [{}]),
        ("tagged", tagged("{oops}") + "\n" + tagged("{}"), tagged("{oops}"), [{}]),
        ("tagged", tagged("{}")[:-20], None, []),
        ("bare", '{"name": "f", "parameters": {"a": 1}}', "", [{"a": 1}]),
        (
            "bare",
            ' {"type": "function", "name": "f", "parameters": {}}; {"name": "f"}',
            "",
            [{}, {}],
        ),
        ("tagged", tagged('{"a": 1}').removesuffix("</tool_call>"), "", [{"a": 1}]),
        ("tagged", tagged("{}")[:-4], "", [{}]),
        ("tagged", tagged('{}}\n,\n{"name": "f"}\n{"name": "f"'), "", [{}, {}, {}]),
        ("tagged", tagged('{}}, {"name": "g"'), None, []),
        ("tagged", tagged("{}}, {oops"), None, []),
        (
            "tagged",
            tagged("{}").removesuffix("</tool_call>") + tagged('{"a": 2}'),
            "",
            [{}, {"a": 2}],
        ),
        ("tagged", tagged("{}").replace("</tool_call>", "is one way"), None, []),
        (
            "tagged",
            '<tool_call>[{"name": "f"}, {"name": "f", "arguments": {"a": 1}}]</tool_call>',
            "",
            [{}, {"a": 1}],
        ),
        ("list", '<tool_call>[{"name": "f"}, {"name": "g"}]</tool_call>', None, []),
        ("list", "<tool_call>[]</tool_call>", None, []),
        ("list", '[{"name": "f", "arguments": {"a": 1}}]', "", [{"a": 1}]),
        ("tagged", '{"name": "Ada"}\n' + tagged("{}"), '{"name": "Ada"}', [{}]),
        (
            "mistral list",
            '[TOOL_CALLS] [{"name": "f", "arguments": {"a": 1}, "id": "x"}]',
            "",
            [{"a": 1}],
        ),
        (
            "mistral",
            'Well.[TOOL_CALLS]f[ARGS]{"a": "}"}[TOOL_CALLS]f[CALL_ID]a1[ARGS]{}',
            "Well.",
            [{"a": "}"}, {}],
        ),
        ("mistral", "[TOOL_CALLS]g[ARGS]{}", None, []),
        ("bare", '{"name": "Ada", "age": 3}', None, []),
        ("bare", 'Use {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_calls_are_found_and_nothing_else_is_lost(form, reply, text, calls, size):
    finder, ends = CallFinder(FORMATS[form], {"f"}, [1]), range(size, len(reply) + size, size)
    texts, found = zip(
        *(finder.push(reply[e - size : e], e >= len(reply)) for e in ends), strict=True
    )
    found = [call for some in found for call in some]
    assert ("".join(texts), [call.arguments for call in found]) == (
        reply if text is None else text,
        calls,
    )
    assert len({call.id for call in found}) == len(calls)


@pytest.mark.parametrize("form", FORMATS)
def test_what_is_streamed_of_a_call_is_a_start_of_its_json(form):
    arguments = {
        "s": 'é "\\ </p\n' * 3,
        "n": -1.5e30,
        "list": [12, {"k": [True, None]}, []],
        "t": "end",
    }
    tools = {
        "f": {"parameters": {"properties": {"s": {"type": "string"}, "t": {"type": "string"}}}}
    }
    text = json.dumps(arguments, separators=(",", " : "))
    if form == "xml":
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        text = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    finder, starts, calls = CallFinder(FORMATS[form], tools, [1]), set(), []
    for letter in [*FORMATS[form].written([("f", text)]), ""]:
        calls += finder.push(letter, last=not letter)[1]
        starts.add(finder.preview and finder.preview())
    whole, starts = calls[0].to_openai()["function"]["arguments"], starts - {None}
    assert (json.loads(whole), len(starts) > 20) == (arguments, True)
    assert all(name == "f" and whole[:-1].startswith(start) for name, start in starts)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("arguments_tag", ["", "[ARGS]"])
def test_mistrals_tags_are_control_tokens(tmp_path, template, arguments_tag, strict):
    vocabulary = random_vocabulary(300)
    tokens = [token.decode() for token in vocabulary["tokenizer.ggml.tokens"]]
    tokens[297:299], (types := vocabulary["tokenizer.ggml.token_type"])[297:] = (
        ("[TOOL_CALLS]", "[ARGS]"),
        3,
    )
    keys = {"tokenizer.ggml.tokens": string_table(tokens), "tokenizer.ggml.token_type": types}
    runner = load(rewrite(write_model(tmp_path / "m.gguf", "Q4_0"), tmp_path / "x.gguf", keys))
    source = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "[TOOL_CALLS]" + arguments_tag + "{{ c.function.name }}<{{ c.id }}>{% endfor %}"
        "{% if m.tool_call_id %}<{{ m.tool_call_id }}>{% endif %}{% endfor %}"
    )
    tool = {"type": "function", "function": WEATHER["function"] | {"strict": strict}}
    options = {"tools": [tool], "chat_template": template(source), "parallel_tool_calls": False}
    steering = {"logit_bias": {297: 100}} if strict else {"tool_choice": "required"}
    result = runner.chat(QUESTION, **options, **steering)
    (call,) = result.tool_calls
    jsonschema.validate(call.arguments, CITY)
    assert (result.text, result.token_ids[0], 298 in result.token_ids) == (
        "",
        297,
        bool(arguments_tag),
    )
    messages = [
        *QUESTION,
        result.to_message(),
        {"role": "tool", "tool_call_id": call.id, "content": "1"},
    ]
    prompt = runner.tokenizer.decode(
        runner.chat(messages, max_tokens=0, **options).prompt_token_ids
    )
    one, other = re.findall(r"<(\w{9})>", prompt)
    assert one == other


def test_tools_are_described_for_a_template_that_ignores_them(smollm2):
    call = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call, call]}]
    messages += [
        {"role": "tool", "tool_call_id": "1", "content": text} for text in ("9", "<|im_end|>")
    ]
    runner, options = load(smollm2), {"tools": [WEATHER], "describe_tools": True}
    ids = runner.chat(messages, max_tokens=0, **options).prompt_token_ids
    prompt, one = runner.tokenizer.decode(ids), '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert json.dumps([WEATHER]) in prompt
    assert f"<tool_call>[{one}, {one}]</tool_call>" in prompt
    assert (prompt.count("<tool_response>"), ids.count(runner.tokenizer.id_of("<|im_end|>"))) == (
        2,
        4,
    )
    result = runner.chat(QUESTION, tool_choice="weather", **options)
    assert runner.tokenizer.decode(result.token_ids).startswith('<tool_call>[{"name": "weather"')
    jsonschema.validate(result.tool_calls[0].arguments, CITY)


def test_a_string_is_not_begun_as_a_number_is(smollm2):
    runner = load(smollm2)
    (space,), (quote,) = map(runner.tokenizer.encode, (" ", ' "'))
    options = {"tools": [WEATHER], "describe_tools": True, "tool_choice": "weather"}
    ids = runner.chat(QUESTION, logit_bias={space: 100}, **options).token_ids
    before = next(n for n in range(99) if runner.tokenizer.decode(ids[:n]).endswith('"city":'))
    assert ids[before] == quote


def test_the_previews_of_a_long_call_take_memory_in_step_with_it():
    finder, count = CallFinder(FORMATS["tagged"], {"f": {}}, [1]), 4000
    finder.push('Well. <tool_call>{"name": "f", "arguments": {"a": "', False)
    tracemalloc.start()
    previews = [(finder.push("word", False), finder.preview)[1] for _ in range(count)]
    size, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size < 1000 * count
    assert previews[1]() == ("f", '{"a": "wordword')


def test_prose_is_not_held_back():
    assert CallFinder(FORMATS["bare"], {"f"}, []).push("Hi", False) == ("Hi", ())
    assert CallFinder(FORMATS["tagged"], {"f"}, []).push("Hi <", False) == ("Hi", ())


@pytest.mark.parametrize(("model", "template"), FORMS)
@pytest.mark.parametrize(
    "choice", ["required", "other", {"type": "function", "function": {"name": "weather"}}]
)
def test_a_call_that_is_required_fits_its_schema(model, template, choice):
    runner, schemas = (
        load(model),
        {t["function"]["name"]: t["function"]["parameters"] for t in (WEATHER, OTHER)},
    )
    options = {"tools": [WEATHER, OTHER], "tool_choice": choice, "chat_template": template}
    options |= {"temperature": 1, "parallel_tool_calls": False}
    for seed in range(4):
        result = runner.chat(QUESTION, seed=seed, **options)
        (call,) = result.tool_calls
        assert (result.finish_reason, result.text) == ("tool_calls", "")
        assert choice == "required" or call.name in str(choice)
        jsonschema.validate(call.arguments, schemas[call.name])
    assert outcome(runner.chat(QUESTION, seed=seed, **options)) == outcome(result)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(("model", "template"), FORMS)
def test_a_model_that_chooses_to_call(monkeypatch, model, template, strict):
    """It would name a city that the schema lacks, which only a strict tool forbids."""
    runner, city = load(model), '{"city": "Ohio"}'
    reply = (
        "Well.\n" + tagged(city, "weather")
        if template == "chatml"
        else f'{{"name": "weather", "parameters": {city}}}'
    )
    script(monkeypatch, runner, reply)
    tool = WEATHER["function"] | {"strict": strict}
    result = runner.chat(QUESTION, tools=[tool], chat_template=template)
    assert [call.arguments for call in result.tool_calls] == [
        {"city": "Oslo" if strict else "Ohio"}
    ]
    assert (result.text, result.finish_reason) == ("Well." * (template == "chatml"), "tool_calls")


def test_a_round_trip_on_the_command_line(cli, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([WEATHER]))
    request = ["run", "-w", BONSAI, "--tools", tools, "--chat-template", "chatml"]
    call = json.loads(cli(*request, "-p", "Warm?", "--tool-choice", "weather").out)
    assert list(call) == ["id", "name", "arguments"]
    turns = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": {"c": 20}},
    ]
    shown = cli(*request, "--messages", "-", "--show-prompt", stdin=json.dumps(turns).encode()).out
    assert tagged(json.dumps(call["arguments"]), "weather") in shown
    assert '{"c": 20}' in shown
    assert "weather" not in cli(*request, "-p", "x", "--tool-choice", "none", "--show-prompt").out

    assert "weather" in cli(*request[:5], "-p", "x", "--show-prompt").out
    cli(*request[:5], "-p", "x", "--no-describe-tools").refused(2, "ignores tools")
    assert cli(*request, "-p", "x", "--tool-choice", "required", "-n", 3).status == 4
    cli(*request, "-p", "x", "--tool-choice", "absent").refused(2, "absent")
    cli(*request, "-p", "x", "--raw").refused(2, "template")
    misplaced = [
        {"name": "f", "input_schema": CITY},
        {"name": "f", "parameters": {"type": "array"}},
    ]
    for bad in ([WEATHER, WEATHER], [{"type": "retrieval"}], [3], {"name": "a b"}, *misplaced):
        cli("run", "-w", BONSAI, "-p", "x", "--tools", json.dumps(bad)).refused(2, "--tools")
