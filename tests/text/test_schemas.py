"""Schemas as Zod and Pydantic write them. What a grammar cannot hold is checked afterwards."""

import datetime
import enum
import json
import math
import pathlib
import re
import sys
import uuid

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from support import BONSAI, not_under_wine
from support.requests import chained_grammar, chained_schema

from rlx_run import RlxError, load
from rlx_run.engine.sampling import Sampler
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.reply_grammar import grammar_for
from rlx_run.text.tools import formats

RUNNER = load(BONSAI)
CLOSING = {"temperature": 1, "logit_bias": dict.fromkeys(b'"]},@', 4)}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$"
)
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


@pytest.fixture
def wanting(monkeypatch):
    """Has the model write this text, as far as its constraint allows."""

    def generate(text, prompt="x", **options):
        script, sample = iter(text.encode()), Sampler.sample

        def scripted(self, logits):
            logits = logits.copy()
            logits[next(script, min(RUNNER.tokenizer.end_ids))] += 1000
            return sample(self, logits)

        with monkeypatch.context() as patch:
            patch.setattr(Sampler, "sample", scripted)
            return RUNNER.generate(prompt, **options)

    return generate


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"not": {}}, DIGIT]},
        {"type": "object", "properties": {"never": {"not": {}}, "a": DIGIT}},
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": DIGIT},
        {"type": "object", "propertyNames": {"pattern": "^[a-c]$"}, "additionalProperties": DIGIT},
        {"type": "string", "format": "email", "pattern": ZOD_EMAIL, "maxLength": 12},
        {"type": "string", "format": "nanoid", "pattern": "^[a-z]{4}$"},
        {"type": "integer", "format": "uint8"},
        {"properties": {f"p{n}": DIGIT for n in range(600)}},
    ],
    ids=range(8),
)
def test_as_zod_and_others_write_them(schema):
    for seed in range(4):
        jsonschema.validate(
            RUNNER.generate("x", schema=schema, seed=seed, **CLOSING).parsed, schema
        )


def test_as_pydantic_writes_them():
    class Colour(enum.Enum):
        RED, BLUE = "red", "blue"

    class Record(pydantic.BaseModel):
        file: pathlib.Path
        key: pydantic.UUID4
        counts: dict[Colour, bool]
        seen: dict[uuid.UUID, bool] = pydantic.Field(min_length=1, max_length=1)
        at: datetime.datetime
        flags: set[bool] = pydantic.Field(max_length=1)

    replies = (RUNNER.generate("x", schema=Record, seed=seed, **CLOSING) for seed in range(4))
    assert [reply.parsed.key.version for reply in replies] == [4] * 4


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "array", "uniqueItems": True}, "[1, 2]", "[1, 1]"),
        ({"type": "string", "pattern": ZOD_EMAIL}, '"a.b@c.de"', '"a..b@c.de"'),
        ({"type": "integer", "not": {"const": 7}}, "8", "7"),
        ({"oneOf": [DIGIT, {"type": "integer", "minimum": 5}]}, "1", "7"),
        ({"type": "array", "contains": {"const": 1}}, "[2, 1]", "[2]"),
        ({"type": "object", "dependentRequired": {"a": ["b"]}}, '{"b": 1}', '{"a": 1}'),
        ({"type": "array", "contains": {"format": "email"}}, '["a@b.c"]', '["a"]'),
        ({"type": "string", "not": {"format": "date"}}, '"2023-02-29"', '"2024-02-29"'),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "b": 1}', '{"a": 1, "a": 1}'),
        ({"type": "number"}, "1.5", "9" * 400 + ".5"),
    ],
    ids=range(10),
)
def test_a_finished_value_that_breaks_its_schema_is_a_failure(wanting, schema, good, bad):
    assert wanting(good, schema=schema).text == good
    with pytest.raises(RlxError, match=r"the reply (does not meet|has a number)"):
        wanting(bad, schema=schema)


def test_so_is_a_call_and_so_says_the_command(cli, wanting):
    twins = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}
    twins["uniqueItems"] = True
    ran = cli("run", "-w", BONSAI, "-p", "x", "--schema", json.dumps(twins), "--json")
    ran.refused(1, "uniqueItems")
    tool = {"name": "f", "parameters": {"properties": {"a": twins}, "required": ["a"]}}
    with pytest.raises(RlxError, match="the call of f does not meet"):
        RUNNER.chat([{"role": "user", "content": "x"}], tools=[tool], tool_choice="f")
    with pytest.raises(RlxError, match="uniqueItems"):
        list(RUNNER.stream("x", schema=twins))


def test_a_call_is_checked_though_the_reply_is_cut_after_it(wanting):
    tool = {"name": "f", "parameters": {"properties": {"a": {"not": {"const": 1}}}}, "strict": True}
    call = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    options = {"tools": [tool], "chat_template": "chatml", "max_tokens": len(call) + 2}
    with pytest.raises(RlxError, match="the call of f"):
        wanting(call + "more", [{"role": "user", "content": "x"}], **options)


@not_under_wine("Wine ignores a process's limits on time and memory")
def test_a_small_schema_that_never_compiles_is_refused():
    crossed = {"type": "string", "allOf": [{"pattern": f"a.{{{n}}}b"} for n in range(20, 60)]}
    with pytest.raises(RlxError, match="too complex"):
        RUNNER.generate("x", schema=crossed)


def test_a_pattern_that_backtracks_without_end_is_given_up(wanting, monkeypatch):
    monkeypatch.setattr("rlx_run.text.grammar.schema_check.MAX_SECONDS", 0.1)
    with pytest.raises(RlxError, match="could not be checked"):
        wanting(f'"{"a" * 60}"', schema={"type": "string", "not": {"pattern": "^(a|aa)+(?=b|c)"}})


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("date", [f"{year:04}-02-{day}" for year in range(2500) for day in (28, 29, 30)]),
        ("date", [f"2023-{month:02}-{day:02}" for month in range(14) for day in range(33)]),
        ("date-time", [f"{y}-02-29T10:00:{s}Z" for y in (1900, 2000, 2023) for s in (59, 60)]),
    ],
)
def test_the_grammar_takes_just_the_dates_that_exist(name, texts):
    def exists(text):
        try:
            return bool(datetime.datetime.fromisoformat(text))
        except ValueError:
            return False

    options, bytewise = (
        GenerationOptions(schema={"type": "string", "format": name}),
        LLTokenizer("byte"),
    )
    matcher = LLMatcher(bytewise, grammar_for(options, formats.FORMATS["bare"]).text)
    taken = [t for t in texts if matcher.validate_tokens([*f'"{t}"'.encode()]) == len(t) + 2]
    assert taken == list(filter(exists, texts))


def test_a_number_cannot_overflow(wanting):
    assert wanting("1e308", schema={"type": "number"}).parsed == 1e308
    assert wanting('"1e999"', schema={"type": "string"}).parsed == "1e999"
    for text in ("1e999", "-2.5E+308", "1e00400"):
        reply = wanting(text, schema={"type": "number"})
        assert (math.isfinite(reply.parsed), reply.text[:3]) == (True, text[:3])


def test_a_stop_string_does_not_cut_json(wanting, caplog):
    assert wanting('"a"', schema={"type": "string"}, stop="END").text == '"a"'
    assert caplog.text == ""
    assert wanting('"aENDb"', schema={"type": "string"}, stop="END").text == '"aENDb"'
    assert "kept whole" in caplog.text


@pytest.mark.parametrize(
    "grammar",
    ['root ::= a a\na ::= "é"+', 'root ::= [bc] [bc] a a\na ::= "é"+', 'start: a{1000}\na: "b"+'],
)
def test_a_grammar_that_forces_text_without_end(grammar):
    with pytest.raises(RlxError, match="without end"):
        RUNNER.generate("x", grammar=grammar)


def test_long_chains_of_rules_are_refused_and_the_job_goes_on(cli):
    rows = [{"schema": chained_schema(5000)}, {"grammar": chained_grammar(20_000)}]
    deepest = 100 if sys.platform == "win32" else 500  # whose stack is a quarter of the size
    rows += [{"schema": chained_schema(100)}, {"grammar": chained_grammar(deepest)}]
    lines = "".join(json.dumps(row | {"prompt": "x", **CLOSING}) + "\n" for row in rows)
    ran = cli("batch", "-w", BONSAI, "-i", "-", "-o", "-", stdin=lines.encode())
    errors = [json.loads(line).get("error", "") for line in ran.out.splitlines()]
    assert [bool(re.search("chain too deep", error)) for error in errors[:2]] == [True, True]
    assert errors[2:] == ["", ""]
