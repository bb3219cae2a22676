"""Seeded schemas, grammars, templates and request bodies: mostly sensible, often not."""

import json
import re

from rlx_run.protocol.openai_chat import OTHER_NAMES, ChatRequest, CompletionRequest
from rlx_run.text.chat import jinja_filters
from rlx_run.text.chat.jinja_syntax import TEXT_METHODS
from rlx_run.text.grammar.schema import KNOWN

ODD = [None, True, False, 0, -1, 1, 2, 0.5, 1e308, -1e308, 10**30, 2**63, 10**400, [], {}, [[]]]
ODD += ["", " ", "a", "1", "\0", "\ud800", "é😀", "<|im_end|>", "\ufdd0", "#", "{", "../x", "~no/x"]
NAMES = ["a", "b", "name", "type", "", "é", '"', "$ref"]
FORMATS = ["date", "date-time", "time", "email", "uuid4", "path", "int8", "url", "isbn", "base64"]
ATOMS = ["a", "[a-c]", ".", r"\d", r"\w", "é", r"\p{L}", "[^a]", r"\b", "^", "$", r"\1", "[]", "\\"]
REPEATS = ["", "", "", "*", "+", "?", "{2}", "{0,3}", "{1000}", "{99999999999}", "{3,1}", "*?"]
FILTERS = [
    *jinja_filters.FILTERS,
    "tojson",
    "length",
    "trim",
    "join",
    "list",
    "first",
    "string",
    "items",
]
FILTERS += ["batch", "slice", "indent", "replace", "format", "sort", "map", "reverse", "default"]


def odd(rng, depth=0):
    if depth < 2 and rng.random() < 0.25:
        items = [odd(rng, depth + 1) for _ in range(rng.randrange(3))]
        return items if rng.random() < 0.5 else dict(zip(rng.sample(NAMES, 3), items, strict=False))
    return rng.choice(ODD)


def damaged(rng, value, chance):
    if rng.random() < chance:
        return odd(rng)
    if isinstance(value, dict):
        kept = (key for key in value if rng.random() >= chance)
        return {key: damaged(rng, value[key], chance) for key in kept}
    return [damaged(rng, item, chance) for item in value] if isinstance(value, list) else value


def garbled(rng, text):
    for _ in range(rng.choice([0, 0, 0, 1, 3])):
        at = rng.randrange(len(text) + 1)
        text = (
            text[:at] + rng.choice([*"(){}[]|\"'\\%\n\0", "", text[at : at + 9]]) + text[at + 1 :]
        )
    return text


def is_huge(rng):
    return rng.random() < 0.003


def size(rng):
    return rng.choice([30, 300, 1000, 3000, 20_000])


def pattern(rng, depth=0):
    if depth == 0 and is_huge(rng):
        count = size(rng)
        return rng.choice(["a?" * count, "(" * count + "a" + ")" * count, "a|" * count + "b"])
    if depth > 2 or rng.random() < 0.5:
        return rng.choice(ATOMS) + rng.choice(REPEATS)
    inner = rng.choice(["", "|"]).join(pattern(rng, depth + 1) for _ in range(rng.randint(1, 3)))
    return f"({rng.choice(['', '', '?:', '?=', '?!', '?<!', '?i:'])}{inner}){rng.choice(REPEATS)}"


def node(rng, depth=0):
    def inner():
        return node(rng, depth + 1)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    names, count = rng.sample(NAMES, rng.randrange(4)), rng.choice([0, 1, 2, 3, 10**9])
    leaves = [
        lambda: {"type": rng.choice(["null", "boolean", "integer", "number", ["string", "null"]])},
        lambda: {"type": "string", "format": rng.choice(FORMATS)},
        lambda: {"type": "string", "pattern": pattern(rng), "maxLength": rng.choice([3, count])},
        lambda: {"type": "number", "minimum": rng.choice([-1, 0.5]), "exclusiveMaximum": count},
        lambda: {"type": "integer", "multipleOf": rng.choice([0, 3, 0.1, 10**9])},
        lambda: {"enum": [odd(rng), 1]},
        lambda: {"$ref": rng.choice(["#", "#/$defs/a", "#/$defs/b", "#/x", "#a"])},
        lambda: rng.choice([{}, {"not": {}}, {"const": odd(rng)}]),
    ]
    branches = [
        lambda: {"properties": {name: inner() for name in names}, "required": names[:count]},
        lambda: {"type": "array", "items": inner(), "minItems": count, "uniqueItems": count < 3},
        lambda: {"type": "array", "prefixItems": several(), "maxItems": count},
        lambda: {rng.choice(["anyOf", "anyOf", "allOf", "oneOf"]): several()},
        lambda: {"type": "object", "propertyNames": rng.choice([{"enum": names}, inner()])},
        lambda: {"patternProperties": {pattern(rng): inner()}, "additionalProperties": inner()},
        lambda: inner() | {rng.choice(["not", "contains", "if", "then"]): inner()},
        lambda: inner() | {rng.choice(sorted(KNOWN)): odd(rng)},
    ]
    return rng.choice(leaves if depth > 2 or rng.random() < 0.4 else branches)()


def schema(rng):
    if is_huge(rng):
        count, key = size(rng), rng.choice(["allOf", "anyOf", "prefixItems", "not"])
        links = [{"$ref": f"#/$defs/{n + 1}"} for n in range(count)]
        wrap = rng.choice([lambda x: x, lambda x: {key: x if key == "not" else [x, x]}])
        chain = {str(n): wrap(link) for n, link in enumerate(links)} | {str(count): node(rng, 3)}
        wide = {"properties": dict.fromkeys(chain, node(rng, 3))}
        crossed = {"allOf": [{"pattern": f"a.{{{n}}}b"} for n in range(rng.randrange(2, 40))]}
        return rng.choice([{"$ref": "#/$defs/0", "$defs": chain}, wide, crossed])
    made = node(rng) | {"$defs": {"a": node(rng, 2), "b": node(rng, 2)}}
    return damaged(rng, made, rng.choice([0, 0, 0.05]))


def grammar(rng):
    is_lark = rng.random() < 0.5
    names = ["start", "a", "b", "C", "D"] if is_lark else ["root", "a", "b", "c-d"]
    sign = ":" if is_lark else " ::="

    def expression(depth):
        if depth > 2 or rng.random() < 0.5:
            special = [
                f"/{pattern(rng)}/",
                "<[5]>",
                "<[999999]>",
                f"%json {json.dumps(node(rng, 2))}",
            ]
            plain = ['"a"', '"é"', '""', *names]
            item = rng.choice(
                plain
                + (
                    special
                    if is_lark
                    else ["[a-c]", rng.choice([r'"\U99999999"', *[r'"\u00e9"'] * 9]), "."]
                )
            )
            return item + rng.choice(REPEATS)
        parts = (expression(depth + 1) for _ in range(rng.randint(1, 3)))
        return f"({rng.choice([' ', ' | ']).join(parts)}){rng.choice(REPEATS)}"

    if is_huge(rng):
        count, name = size(rng), rng.choice("rR" if is_lark else "r")
        link = rng.choice(["{0}", '"a" {0}', '{0} "a" | "b"', "{0} {0}", "({0})*"])
        rules = [f"{name}{n}{sign} {link.format(f'{name}{n + 1}')}" for n in range(count)]
        chain = "\n".join([f"{names[0]}{sign} {name}0", *rules, f'{name}{count}{sign} "a"'])
        return rng.choice([chain, chain, f'{names[0]}{sign} {"(" * count}"a"{")" * count}'])
    simple = ['"a"', '"b"+', '"a" | "bc"']
    bodies = [expression(0), *(rng.choice([*simple, expression(2)]) for _ in names[1:])]
    return garbled(rng, "\n".join(f"{n}{sign} {b}" for n, b in zip(names, bodies, strict=True)))


def template(rng):
    def value(depth):
        if depth > 2 or rng.random() < 0.3:
            numbers = ["0", "2", "-1", "10**9", "2**62", "1e308"]
            names = ["messages", "messages[0]", "messages[0].content", "tools", "ns.x", "x", "none"]
            return rng.choice([*numbers, *names, "'a b'", "'%s{}'", "'{:>9999999999}'", "[1, 2]"])
        a, b = value(depth + 1), value(depth + 1)
        method = rng.choice([*sorted(TEXT_METHODS), "replace", "join", "format", "append", "pop"])
        return rng.choice([
            f"({a} {rng.choice(['+', '*', '~', '**', '//', '%', 'in', '==', 'and'])} {b})",
            f"({a} | {rng.choice(FILTERS)}{rng.choice(['', f'({b})'])})",
            f"({a}).{method}({rng.choice(['', b])})",
            f"({a} is {rng.choice(['iterable', 'sequence', 'callable', 'string', 'defined'])})",
            rng.choice([f"{a}[{b}]", f"{a}[::{b}]", f"[{a}, {b}]", f"{{{a}: {b}}}", f"range({a})"]),
            f"{rng.choice(['strftime_now', 'raise_exception', 'again', '_text'])}({a})",
        ])  # fmt: skip

    def block(depth):
        body = "".join(block(depth + 1) for _ in range(rng.randint(1, 2))) if depth < 2 else "a"
        loop = rng.choice(["messages", "range(9)", "range(99999)", value(1)])
        return rng.choice([
            f"{{{{ {value(0)} }}}}",
            f"{{% set ns.x = {value(1)} %}}",
            f"{{% for x in {loop} %}}{body}{{% endfor %}}",
            f"{{% if {value(1)} %}}{body}{{% endif %}}",
            f"{{%- generation %}}{body}{{% endgeneration -%}}",
        ])  # fmt: skip

    start = "{% set ns = namespace(x=[]) %}{% macro again(x) %}{{ again(x) }}{% endmacro %}"
    if is_huge(rng):
        count, wrap = size(rng) * 4, rng.choice(["[ns.x]", "{'a': ns.x}", "ns.x + [1]", "ns"])
        return start + rng.choice([
            "{{ messages" + rng.choice([" + []", "|list", ".a", "[0]", " and 1"]) * count + " }}",
            "{{ " + rng.choice(["(", "[", "not ", "-"]) * count + "messages }}",
            "{% if messages %}" + "{% elif 1 %}" * count + "{% endif %}",
            f"{{% for _ in range({count}) %}}{{% set ns.x = {wrap} %}}{{% endfor %}}{{{{ ns.x }}}}",
        ])  # fmt: skip
    return start + garbled(rng, block(0) + "{{ messages[-1].content }}")


def body(rng):
    """A route, and the bytes to send to it."""
    function = {"name": "f", "parameters": {"properties": {"a": node(rng, 2)}}, "strict": True}
    call = {"id": "c", "function": {"name": "f", "arguments": rng.choice(["{}", "{oops", "[1]"])}}
    turns = [
        {"role": "system", "content": [{"type": "text", "text": "S"}]},
        {"role": "user", "content": "U", "name": "n"},
        {"role": "assistant", "content": None, "tool_calls": [call, call]},
        {"role": "tool", "content": "T", "tool_call_id": "c"},
        {"role": "assistant", "content": "A", "reasoning": "R"},
    ]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [function]}}
    fields = {
        "n": 2, "stream": True, "stop": ["a", "<|im_end|>"], "seed": -1, "top_p": 0, "top_k": -1,
        "temperature": 1, "logit_bias": {"65": 5}, "choice": ["a", "ab", "é"],
        "regex": pattern(rng),
        "grammar": 'root ::= "a"', "json_schema": node(rng, 2), "repetition_penalty": 1.2,
        "response_format": {"type": "json_schema", "json_schema": {"schema": node(rng, 2)}},
    }  # fmt: skip
    if is_chat := rng.random() < 0.6:
        made = {"messages": rng.sample(turns, rng.randint(1, 3))}
        fields |= {"tools": [function], "functions": [function], "function_call": {"name": "f"}}
        fields |= {"tool_choice": rng.choice(["required", allowed]), "logprobs": True}
        fields |= {
            "continue_final_message": True,
            "chat_template_kwargs": {"enable_thinking": True},
        }
    else:
        made = {"prompt": rng.choice(["a", [1, 2], ["a", "b"], [[1], [2]]])}
        fields |= {"echo": True, "logprobs": 2}
    made |= {"max_tokens": rng.randrange(6)}
    made |= {name: fields[name] for name in rng.sample(sorted(fields), rng.randrange(4))}
    if rng.random() < 0.3:
        names = [*(ChatRequest if is_chat else CompletionRequest).model_fields, *OTHER_NAMES]
        made[rng.choice(names)] = odd(rng)
    text = json.dumps(damaged(rng, made, rng.choice([0, 0, 0.05])))
    if is_huge(rng):
        count = size(rng) * 10
        filler = rng.choice(["[" * count + "]" * count, str([0.5] * count), "9" * count])
        places = list(re.finditer(r'(?<=: )(\d+|"\w*"|true)', text))
        if places:
            text = text[: (place := rng.choice(places)).start()] + filler + text[place.end() :]
    route = (
        "/v1/chat/completions" if is_chat else rng.choice(["/v1/completions"] * 9 + ["/tokenize"])
    )
    return route, (garbled(rng, text) if rng.random() < 0.1 else text).encode()
