"""Tool calls: found in a stream however it is cut, and enforced when they are required."""

import json

import jsonschema
import pytest
from schemas import varied_schema
from support import BONSAI, LLAMA32, outcome

from rlx_run import load
from rlx_run.engine.sampling import Sampler
from rlx_run.text.tools import CallFinder

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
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
        ("bare", '{"name": "Ada", "age": 3}', None, []),
        ("bare", 'Use {"name": "f", "parameters": {}}', None, []),
    ],
)
def test_calls_are_found_and_nothing_else_is_lost(form, reply, text, calls, size):
    finder, ends = CallFinder(form, {"f"}, [1]), range(size, len(reply) + size, size)
    texts, found = zip(
        *(finder.push(reply[e - size : e], e >= len(reply)) for e in ends), strict=True
    )
    found = [call for some in found for call in some]
    assert ("".join(texts), [call.arguments for call in found]) == (
        reply if text is None else text,
        calls,
    )
    assert len({call.id for call in found}) == len(calls)


def test_prose_is_not_held_back():
    assert CallFinder("bare", {"f"}, []).push("Hi", False) == ("Hi", ())
    assert CallFinder("tagged", {"f"}, []).push("Hi <", False) == ("Hi", ())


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
    script, sample = iter([*reply.encode(), *[min(runner.tokenizer.end_ids)] * 9]), Sampler.sample

    def scripted(self, logits):
        logits = logits.copy()
        logits[next(script)] += 1000
        return sample(self, logits)

    monkeypatch.setattr(Sampler, "sample", scripted)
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

    assert "does not describe tools" in cli(*request[:5], "-p", "x", "-n", 1).err
    assert cli(*request, "-p", "x", "--tool-choice", "required", "-n", 3).status == 4
    cli(*request, "-p", "x", "--tool-choice", "absent").refused(2, "absent")
    cli(*request, "-p", "x", "--raw").refused(2, "template")
    misplaced = [
        {"name": "f", "input_schema": CITY},
        {"name": "f", "parameters": {"type": "array"}},
    ]
    for bad in ([WEATHER, WEATHER], [{"type": "retrieval"}], [3], {"name": "a b"}, *misplaced):
        cli("run", "-w", BONSAI, "-p", "x", "--tools", json.dumps(bad)).refused(2, "--tools")
