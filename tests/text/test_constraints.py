"""Constrained output, checked by jsonschema, pydantic and `re`. The fixtures would write noise."""

import itertools
import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from schemas import varied_schema
from support import BONSAI, LLAMA2, LLAMA32, outcome

from rlx_run import CutShortError, RlxError, UsageError, load
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.reply_grammar import grammar_for
from rlx_run.text.tools import formats

RUNNERS = {model.stem: load(model) for model in (BONSAI, LLAMA2, LLAMA32)}
RUNNER = RUNNERS[BONSAI.stem]
QUESTION = [{"role": "user", "content": "Describe a city, as JSON."}]
RUN = ["run", "-w", BONSAI, "-p", "x"]
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FLAG["additionalProperties"] = False


def count_valid(ask, seeds):
    whole = 0
    for seed in seeds:
        result = ask(schema=(schema := varied_schema(seed)), temperature=1, seed=seed)
        if result.finish_reason == "stop":
            jsonschema.validate(result.parsed, schema, format_checker=jsonschema.FormatChecker())
            assert result.text.endswith("}")
            whole += 1
        else:
            with pytest.raises(CutShortError):
                _ = result.parsed
    return whole


@pytest.mark.parametrize("name", RUNNERS)
def test_noise_fits_any_schema(name):
    assert count_valid(lambda **options: RUNNERS[name].generate("x", **options), range(40)) > 30


def test_a_real_model_completes_most_schemas(smollm2):
    runner = load(smollm2)
    assert count_valid(lambda **options: runner.chat(QUESTION, **options), range(10)) >= 9


def test_a_model_that_loves_whitespace_still_ends():
    bias = dict.fromkeys(b" \n\t", 100)
    text = RUNNER.generate("x", schema=FLAG, logit_bias=bias).text
    assert text in ('{"ok": true}', '{"ok": false}')


OPEN_FLAG = {"properties": FLAG["properties"], "required": ["ok"]}
SMALL = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        (OPEN_FLAG, FLAG),
        ({"type": "object", "propertyNames": {"type": "string"}}, None),
        ({"properties": {"a": {"description": "", "markdownDescription": ""}}}, None),
        ({"name": "n", "strict": True, "schema": FLAG}, FLAG),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": FLAG}}, FLAG),
        (FLAG | {"x-note": 1, "propertyOrdering": ["ok"]}, FLAG),
        ({"type": "array", "items": SMALL, "maxItems": 2, "uniqueItems": False}, None),
        ({"allOf": [FLAG | {"additionalProperties": {"const": 1}}, {"required": ["b"]}]}, None),
    ],
)
def test_schemas_as_people_write_them(given, meant):
    for seed in range(3):
        result = RUNNER.generate("x", schema=given, temperature=1, seed=seed, logit_bias={125: 99})
        jsonschema.validate(result.parsed, meant or given)


def test_a_number_stays_within_its_bounds():
    """Every spelling near a bound that the grammar lets through is checked."""
    ends = [-2, -1.5, -1, -0.5, -0.25, 0, 0.001, 0.5, 0.55, 1, 1.5, 2, 10]
    spellings = {
        f"{sign}{abs(end):{form}}"
        for end in ends
        for sign in ("", "-")
        for form in ("", ".1f", ".3f")
    }
    keys = itertools.product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"))
    vocabulary, accepted = LLTokenizer("byte"), 0
    for names, bounds in itertools.product(keys, itertools.combinations(ends, 2)):
        schema = {"type": "number", **dict(zip(names, bounds, strict=True))}
        matcher = LLMatcher(
            vocabulary, grammar_for(GenerationOptions(schema=schema), formats.FORMATS["bare"]).text
        )
        for spelling in spellings:
            tokens = [*spelling.encode(), vocabulary.eos_token]
            if matcher.validate_tokens(tokens) == len(tokens):
                accepted += 1
                assert jsonschema.Draft202012Validator(schema).is_valid(float(spelling)), (
                    schema,
                    spelling,
                )
    assert accepted > 2000


def test_no_choices_is_not_free_text():
    with pytest.raises(UsageError, match="`choice`"):
        RUNNER.generate("x", choice=[])


def test_a_pydantic_class():
    class Pet(pydantic.BaseModel):
        model_config = {"extra": "forbid"}
        kind: Literal["cat", "dog"]
        legs: int = pydantic.Field(ge=0, le=4)

    class Picky(Pet):
        @pydantic.field_validator("legs")
        @classmethod
        def never(cls, legs):
            raise ValueError("no legs will do")

    assert isinstance(RUNNER.chat(QUESTION, schema=Pet).parsed, Pet)
    with pytest.raises(RlxError, match="no legs will do"):
        _ = RUNNER.chat(QUESTION, schema=Picky).parsed
    with pytest.raises(UsageError, match="needs a schema"):
        _ = RUNNER.chat(QUESTION, max_tokens=1).parsed


@pytest.mark.parametrize("name", RUNNERS)
@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r" ?\n[0-9]{2,4}-é+"}, r" ?\n[0-9]{2,4}-é+"),
        ({"choice": ["yes", "yes!", " the 😀", 'a"\\|b']}, r'yes!?| the 😀|a"\\\|b'),
        ({"choice": ["<|im_end|>", "</s>"]}, r"<\|im_end\|>|</s>"),
        ({"grammar": 'root ::= "(" item ")"\nitem ::= [a-c] | root'}, r"\(+[a-c]\)+"),
        ({"grammar": r'root ::= "\u00e9\u0022\\u0041" [\u0041-\u0043]'}, r'é"\\u0041[A-C]'),
        ({"grammar": '?start: "a" | "b"'}, "[ab]"),
        ({"grammar": 'start: WORD ("," WORD)~2\nWORD: /[xy]{2}/'}, "[xy]{2},[xy]{2},[xy]{2}"),
    ],
)
def test_patterns_choices_and_grammars(name, options, pattern):
    for seed in range(5):
        result = RUNNERS[name].generate([1], temperature=2, seed=seed, **options)
        assert re.fullmatch(pattern, result.parsed)


def test_guesses_and_log_probabilities_are_untouched():
    options = {"regex": "(abc){30}", "logprobs": 3}
    result = RUNNER.generate("abc" * 9, **options)
    assert outcome(result) == outcome(RUNNER.generate("abc" * 9, speculate=False, **options))
    assert (
        result.logprobs[0].top
        == RUNNER.generate("abc" * 9, max_tokens=1, logprobs=3).logprobs[0].top
    )


def test_reasoning_is_free_and_comes_first():
    end_think = RUNNER.tokenizer.id_of("</think>")
    options = {"schema": FLAG, "think": True, "temperature": 1, "seed": 1}
    result = RUNNER.chat(QUESTION, logit_bias={end_think: 3}, **options)
    assert result.reasoning
    jsonschema.validate(result.parsed, FLAG)


def test_a_reply_that_is_cut_short_exits_4(cli):
    plain = cli(*RUN, "--regex", "[0-9]+x?", "--logit-bias", "48=100", "-n", 3)
    assert (plain.status, plain.out) == (4, "000\n")
    assert re.fullmatch("error: .*cut short.*--max-tokens\n", plain.err)
    as_json = cli(*RUN, "--schema", json.dumps(FLAG), "-n", 3, "--json")
    assert (as_json.status, json.loads(as_json.out)["finish_reason"]) == (4, "length")
    assert cli(*RUN, "--choice", "ab", "-n", 2).status == 0


def test_files_as_people_save_them(cli, tmp_path):
    file = tmp_path / "file"
    for flag, text in (
        ("--schema", json.dumps(FLAG, indent=1)),
        ("--grammar", 'root ::= b\nb ::= "é"\n'),
    ):
        file.write_text(text, encoding="utf-8")
        clean = cli(*RUN, flag, file, "-q")
        file.write_bytes(f"\n{text}\n\n".replace("\n", "\r\n").encode("utf-8-sig"))
        assert (cli(*RUN, flag, file, "-q"), clean.status) == (clean, 0)


@pytest.mark.parametrize(
    ("flags", "status", "word"),
    [
        (["--schema", '{"type": "integer", "minimum": "1"}'], 1, "minimum must be a number"),
        (["--schema", '{"type": "string", "maxLength": null}'], 1, "maxLength must be a number"),
        (["--schema", '{"anyOf": {"type": "string"}}'], 1, "anyOf must be a list"),
        (["--schema", '{"type": "null", "$defs": {"a": {"$id": ""}}}'], 1, "$id"),
        (["--schema", '{"not": 5}'], 1, "$.not"),
        (["--grammar", 'item ::= "a"'], 1, "root"),
        (["--schema", '{"not": {}, "x-guidance": {"lenient": true}}'], 1, "nsatisfiable"),
        (["--schema", '{"type": "string", "pattern": "("}'], 1, "cannot be enforced"),
        (["--schema", '{"type": "string", "format": "isbn"}'], 1, "isbn"),
        (["--schema", '{"$ref": "#/$defs/absent"}'], 1, "absent"),
        (["--schema", '{"type": "integer", "minimum": 2, "maximum": 1}'], 1, "cannot be enforced"),
        (["--schema", '{"items": ' * 300 + "{}" + "}" * 300], 1, "cannot be enforced"),
        (["--schema", '{"name": "Ada"}'], 1, "properties"),
        (["--schema", '{"type": "object", "name": {"type": "string"}}'], 1, "properties"),
        (["--schema", '{"properties": {"a": {"required": true}}}'], 1, "list of names"),
        (["--schema", '{"type": "string", "maxlength": 3}'], 1, "maxLength"),
        (["--schema", '{"const": 9007199254740993}'], 1, "not exact"),
        (["--schema", '{"contains": {"format": "isbn"}}'], 1, "isbn"),
        (["--schema", '{"properties": 3, "required": 3}'], 1, "cannot be enforced"),
        (["--schema", "{oops}"], 1, "not valid JSON"),
        (["--schema", "absent.json"], 1, "absent.json"),
        (["--schema", "[]"], 2, "JSON Schema"),
        (["--regex", "(?=a)"], 1, "--regex"),
        (["--grammar", "root ::= missing"], 1, "--grammar"),
        (["--regex", "a", "--choice", "b"], 2, "--choice"),
        (["--regex", "a", "--stop", "b"], 2, "--stop"),
        (["--choice", ""], 2, "--choice"),
    ],
)
def test_what_cannot_be_enforced_is_refused(cli, flags, status, word):
    cli(*RUN, *flags).refused(status, word)
