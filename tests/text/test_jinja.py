"""Templates that Transformers renders, against the Jinja2 that it uses."""

import json

import jinja2
import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from support import BONSAI, edit_json, rewrite
from support.chats import TOOLS

from rlx_run import RlxError, load
from rlx_run.text.chat.jinja_filters import UNSUPPORTED
from rlx_run.text.chat.template import render

HELLO = [{"role": "user", "content": "Hello"}]
METHOD_ARGUMENTS = {
    "center ljust rjust zfill": "20",
    "count find rfind index rindex partition rpartition": "','",
    "startswith endswith": "(' ', 'x')",
    "removeprefix removesuffix": "' '",
    "join": "['a', 'b']",
    "replace": "'a', 'b'",
    "split rsplit": "',', maxsplit=1",
}
ARGUMENTS = METHOD_ARGUMENTS | {
    "divisibleby batch slice wordwrap": "2",
    "eq equalto ne gt ge lt le greaterthan lessthan sameas": "1",
    "in": "numbers",
    "default d": "'z'",
    "groupby": "'role'",
    "map": "'string'",
    "select reject": "'odd'",
    "selectattr rejectattr": "'role', 'eq', 'user'",
    "truncate": "5, leeway=0",
}
# What no template has a use for: bytes, tables of characters, chance, and Python's own objects.
LEFT_OUT = {"encode", "maketrans", "translate", "format_map", "random", "attr", "pprint"}
LEFT_OUT |= set(UNSUPPORTED)
LEFT_OUT |= {"filter", "test", "tojson"}  # the last is Transformers' own, and tested with it
VALUES = ["text", "numbers", "mapping", "turns", "half", "1", "none", "absent"]
LAZY = {"batch", "slice", "map", "select", "reject", "selectattr", "rejectattr", "items", "unique"}


def context():
    values = {"text": " a,B é,c\nd ", "numbers": [3, 1, 2], "mapping": {"b": 1, "a": None}}
    return values | {"turns": [{"role": "user"}, {"role": "tool"}], "half": 1.5}


def call(name, table=ARGUMENTS):
    return f"{name}({next((v for k, v in table.items() if name in k.split()), '')})"


def expressions():
    for name in {name for name in dir(str) if name[0] != "_"} - LEFT_OUT:
        yield f"text.{call(name, METHOD_ARGUMENTS)}"
    for name in set(filter(str.isalpha, jinja2.defaults.DEFAULT_TESTS)) - LEFT_OUT:
        values = {"callable": VALUES[:-1], "lower": ["text"], "upper": ["text"]}.get(name, VALUES)
        yield from (f"{value} is {call(name)}" for value in values)
    for name in jinja2.defaults.DEFAULT_FILTERS.keys() - LEFT_OUT - {"format", "join", "count"}:
        listed = " | list" * (name in LAZY or name == "reverse")
        yield from (f"{value} | {call(name)}{listed}" for value in VALUES)
    yield from [
        "text.find(',', 3) ~ text[1:].startswith('a', 0) ~ numbers.count(1) ~ numbers.index(2)",
        "not turns[0]['role'].removeprefix('u').partition('e')[2].isalpha()",
        "'x' if (text ~ 'a.title()').title().istitle() else {'k': text.swapcase()}.k",
        "'%s-%d' % ('a', 1) ~ '<%s>' % mapping.b ~ '%s' | format(1) ~ '{} {a}'.format(1, a=2)",
        "turns | join(',', attribute='role') ~ numbers | join ~ numbers | count",
        "absent is not iterable or none is iterable",
        "'%s' % text.strip() ~ '%s' % mapping['b'] ~ (0 in [[1].count(2)] or not (text).isdigit())",
    ]


def test_methods_tests_and_filters_agree_with_jinja2():
    theirs, differences, compared = ImmutableSandboxedEnvironment(), {}, 0
    for expression in expressions():
        try:
            expected = theirs.from_string(source := f"{{{{ {expression} }}}}").render(context())
        except Exception:  # it makes no sense for this value
            continue
        try:
            ours = render(source, "2024-01-01", context())
        except RlxError as error:
            ours = error
        differences |= {} if ours == expected else {expression: (ours, expected)}
        compared += 1
    assert (differences, compared > 400) == ({}, True)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% if tools is iterable and tools|length > 0 %}some{% else %}no{% endif %}", "no"),
        ("{% for call in [{'if': 'a'}] %}{{ call.if.upper() }}{% endfor %}", "A"),
        ("{% set do = 'a' %}{% set set = do.upper() %}{% if set.isupper() %}b{% endif %}", "b"),
        ("a {%- generation -%} b{{ 1 }}\n  {% endgeneration %}\nc", "ab1\nc"),
        (
            "{# x.title() #}x.title() {% raw %}{{ x.title() }}{% endraw %}",
            "x.title() {{ x.title() }}",
        ),
        (
            "{{ '}} {% generation %}'.upper() }}{{ {'a': {'b': 'c'.upper()}}.a.b }}",
            "}} {% GENERATION %}C",
        ),
    ],
)
def test_syntax(source, expected):
    assert render(source, "2024-01-01", {"tools": None}) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ 1" + " + 1" * 80_000 + " }}",
        "{% set ns = namespace() %}{% set ns.x = ns %}{{ ns }}",
        "{{ 'a'.center(10**9) }}",
        "{{ '{:>9999999999}'.format(1) }}",
        "{{ 'a' | center(10**9) }}",
        "{{ 'a' | center(width=10**9) }}",
        "{{ 'a b' | urlencode }}",
        "{% for _ in range(9999) %}{{ text.upper()[0] }}{% endfor %}",
        "{{ _text('a').__class__.__mro__[0] }}",
        "{{ _text('a')._call('format') }}",
    ],
    ids=range(10),
)
def test_what_would_crash_or_hang_is_refused(source):
    with pytest.raises(RlxError, match="chat template failed"):
        render(source, "2024-01-01", {"text": "a" * 9999})


@pytest.mark.parametrize("place", ["list", "file", "gguf", "flag"])
def test_a_template_named_tool_use_is_taken_for_tools(folder, place):
    named = {"default": "plain {{ messages[0].content }}"}
    named["tool_use"] = "<tool_call>{{ tools | length }} {{ messages[0].content }}"
    listed = [{"name": name, "template": source} for name, source in named.items()]
    weights, options, settings = folder, {"max_tokens": 0}, folder / "tokenizer_config.json"
    edit_json(settings, chat_template=named["default"] if place == "file" else listed)
    if place == "file":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(named["tool_use"])
    elif place == "gguf":
        keys = {"tokenizer.chat_template": named["default"]}
        keys["tokenizer.chat_template.tool_use"] = named["tool_use"]
        weights = rewrite(BONSAI, folder / "m.gguf", keys)
    elif place == "flag":
        weights, options["chat_template"] = BONSAI, settings
    runner = load(weights)
    prompts = (runner.chat(HELLO, tools=tools, **options).prompt_token_ids for tools in ([], TOOLS))
    assert list(map(runner.tokenizer.decode, prompts)) == ["plain Hello", "<tool_call>1 Hello"]


@pytest.mark.parametrize(("name", "text"), [("t.jinja", " \n"), ("t.json", json.dumps({}))])
def test_an_empty_template_file_is_named(cli, tmp_path, name, text):
    (file := tmp_path / name).write_text(text)
    cli("run", "-w", BONSAI, "-p", "x", "--chat-template", file).refused(1, file, "is empty")
