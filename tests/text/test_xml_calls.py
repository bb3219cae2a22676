"""Qwen3.5's tool calls, whose values take their types from the tool's schema."""

import json

import jsonschema
import pytest
from schemas import varied_schema
from support import QWEN35, SHARED, needs_shared
from support.chats import script

from rlx_run import RlxError, load
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.rendering import chat_prompt
from rlx_run.text.tools import formats
from rlx_run.text.tools.finder import CallFinder

QUESTION = [{"role": "user", "content": "Go"}]
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
DEFINITIONS = {"$defs": {"Size": {"enum": ["1", "2"]}, "Loop": {"$ref": "#/$defs/Loop"}}}


def call(name="f", **values):
    parameters = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def found_in(reply, schema, size=999):
    finder = CallFinder(formats.FORMATS["xml"], {"f": {"parameters": schema}}, [1])
    ends = range(size, len(reply) + size, size)
    pieces = [finder.push(reply[end - size : end], end >= len(reply)) for end in ends]
    return "".join(text for text, _ in pieces), [c.arguments for _, some in pieces for c in some]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING, "5", "5"),
        (STRING, '"a"', '"a"'),
        (STRING, "None", "None"),
        (STRING, "", ""),
        (STRING, "\n  a\n\nb\n", "\n  a\n\nb\n"),
        (STRING, "a</parameter> b </tool_call>", "a</parameter> b </tool_call>"),
        (STRING | {"pattern": "."}, '"a"', '"a"'),
        (INTEGER, "5", 5),
        (INTEGER, "five", "five"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "false", False),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [STRING, {"type": "null"}]}, "007", "007"),
        ({"anyOf": [STRING, {"type": "null"}]}, "[1]", "[1]"),
        ({"anyOf": [STRING, INTEGER]}, "7", 7),
        ({"type": "array"}, '[1, "a"]', [1, "a"]),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"allOf": [{"$ref": "#/$defs/Size"}]}, "2", "2"),
        ({"$ref": "#/$defs/Loop"}, "2", 2),
        ({"allOf": [STRING, {"maxLength": 9}]}, "5", "5"),
        ({"type": "string", "enum": ["a", None]}, "null", "null"),
        ({}, '{"a": null}', {"a": None}),
        ({"type": [3], "enum": 4, "anyOf": 5}, "x", "x"),
    ],
)
def test_a_value_has_the_type_of_its_schema(schema, text, value):
    (arguments,) = found_in(call(x=text), {"properties": {"x": schema}} | DEFINITIONS)[1]
    assert json.dumps(arguments) == json.dumps({"x": value})


@pytest.mark.parametrize("size", [1, 3, 999])
@pytest.mark.parametrize(
    ("reply", "text", "calls"),
    [
        (f"Well.\n\n{call(a=1, b='x')}\n{call()}", "Well.", [{"a": 1, "b": "x"}, {}]),
        (call(a=1).replace("\n", ""), "", [{"a": 1}]),
        ('<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', "", [{"a": 1}]),
        (call("unknown") + call(), call("unknown"), [{}]),
        (call(a=1)[:-20], None, []),
    ],
)
def test_calls_are_found_and_nothing_else_is_lost(reply, text, calls, size):
    assert found_in(reply, {}, size) == (reply if text is None else text, calls)


TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/T"}}}}
FIELDS = {"note": STRING, "short": STRING | {"maxLength": 2}, "count": INTEGER | {"minimum": 3}}
FIELDS |= {"flag": {"type": "boolean"}, "day": STRING | {"format": "date"}}
FIELDS |= {"maybe": {"anyOf": [STRING, {"type": "null"}]}, "tree": {"$ref": "#/$defs/T"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": ["count"], "$defs": {"T": TREE}}


@pytest.mark.parametrize("how", [{"tool_choice": "required"}, {"strict": True}])
def test_the_grammar_takes_what_the_template_writes(monkeypatch, how):
    written = {
        "note": 'a "b"\n<c>\n',
        "short": "12",
        "count": 3,
        "flag": True,
        "day": '"2024-02-29"',
    }
    written |= {"maybe": None, "tree": '{"kids": [{"kids": []}]}'}
    script(monkeypatch, runner := load(QWEN35), f"Hm</think>\n\n{call(**written)}\n{call(count=4)}")
    tool = {"name": "f", "parameters": SCHEMA, "strict": "strict" in how}
    result = runner.chat(QUESTION, tools=[tool], tool_choice=how.get("tool_choice"), max_tokens=999)
    expected = written | {"day": "2024-02-29", "tree": {"kids": [{"kids": []}]}}
    assert [one.arguments for one in result.tool_calls] == [expected, {"count": 4}]
    assert (result.reasoning, result.text, result.finish_reason) == ("Hm", "", "tool_calls")


@pytest.mark.parametrize("seed", range(12))
def test_a_call_that_is_required_fits_its_schema(seed):
    def bounded(node):
        if isinstance(node, dict):  # a random model would never close a string
            node = {key: bounded(value) for key, value in node.items()}
            return {"maxLength": 40} | node if node.get("type") == "string" else node
        return [*map(bounded, node)] if isinstance(node, list) else node

    schema = bounded(varied_schema(seed) if seed else SCHEMA)
    options = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "f", "think": False}
    closers = dict.fromkeys(b'"]}\n', 4)
    result = load(QWEN35).chat(
        QUESTION, temperature=1, seed=seed, max_tokens=2000, logit_bias=closers, **options
    )
    (one,) = result.tool_calls
    jsonschema.validate(one.arguments, schema)


ZIP = {"properties": {"zip": STRING | {"maxLength": 5}}, "required": ["zip"]}
KINDS = [{"properties": {"kind": {"const": kind}}, "required": ["kind"]} for kind in "ab"]
PETS = {"type": "string", "enum": ["cat", None, 1, "giraffe"], "maxLength": 3}


@pytest.mark.parametrize(
    "schema",
    [
        ZIP | {"oneOf": KINDS},
        {"allOf": [ZIP, KINDS[0]]},
        {"allOf": [ZIP, {"properties": {"pet": PETS}, "required": ["pet"]}]},
        {"allOf": [ZIP, KINDS[0] | {"anyOf": [{"required": ["kind"]}, {"required": []}]}]},
    ],
)
def test_the_parts_of_a_schema_apply_together(schema):
    assert found_in(call(zip=90210), schema)[1] == [{"zip": "90210"}]
    options = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "f", "think": False}
    for seed in range(4):
        (one,) = load(QWEN35).chat(QUESTION, temperature=2, seed=seed, **options).tool_calls
        jsonschema.validate(one.arguments, schema)


def test_alternatives_that_multiply_are_given_up(caplog):
    schema = {"allOf": [{"anyOf": [{}, {}]}] * 40}
    assert found_in(call(a=1), schema) == (call(a=1), [])
    assert "too many alternatives" in caplog.text


def test_what_the_grammar_cannot_hold_is_checked_or_refused(monkeypatch):
    def ask(schema):
        tools = [{"name": "f", "parameters": {"type": "object"} | schema}]
        return runner.chat(QUESTION, tools=tools, tool_choice="f", think=False)

    script(monkeypatch, runner := load(QWEN35), call(a=1))
    with pytest.raises(RlxError, match="dependentRequired"):
        ask({"properties": {"a": INTEGER, "b": INTEGER}, "dependentRequired": {"a": ["b"]}})
    with pytest.raises(RlxError, match="named 'a>b'"):
        ask({"properties": {"a>b": INTEGER}})


@needs_shared
def test_the_published_template_and_the_parser_agree():
    arguments = {"note": "5\n", "count": 5, "flag": False, "maybe": None, "tree": {"kids": []}}
    turns = [
        *QUESTION,
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]},
    ]
    options = GenerationOptions(
        chat_template=SHARED / "templates/Qwen3.5-4B.jinja",
        tools=[{"name": "f", "parameters": SCHEMA}],
    )
    turns.append({"role": "tool", "content": "done"})
    prompt = chat_prompt(load(QWEN35).tokenizer, turns, options)
    assert (prompt.reply_format, prompt.text.endswith("assistant\n<think>\n")) == (
        formats.FORMATS["xml"],
        True,
    )
    assert found_in(prompt.text.partition("</think>")[2], SCHEMA)[1] == [arguments]
