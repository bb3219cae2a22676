"""Says a request's schema, pattern, choices or tool calls as one grammar of llguidance's."""

import json
import re

from llguidance import LLMatcher, grammar_from

from rlx_run.errors import RlxError
from rlx_run.options import CONSTRAINTS, GenerationOptions
from rlx_run.text.schema import prepared
from rlx_run.text.tools import ARGUMENTS_KEY, CLOSE, OPEN, Form

ANYTHING = r"/(.|\n)*/"


def grammar_for(options: GenerationOptions, form: Form) -> str:
    """Refuses whatever cannot be enforced in full."""
    flag = " with ".join(options.changed(*CONSTRAINTS) + ["--tools"] * bool(options.functions))
    try:
        grammar = _with_tools(options, form) if options.functions else _alone(options)
        has_failed, notes = LLMatcher.validate_grammar_with_warnings(grammar)
    except (ValueError, TypeError, RuntimeError) as error:
        has_failed, notes = True, [str(error)]
    if has_failed or notes:
        raise RlxError(f"{flag} cannot be enforced: {' '.join(notes[0].split()):.300}")
    return grammar


def _alone(options: GenerationOptions) -> str:
    if options.schema is not None:
        return LLMatcher.grammar_from_json_schema(prepared(options.schema))
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(options.regex)
    if options.choice:
        return LLMatcher.grammar_from_lark("start: " + " | ".join(map(_literal, options.choice)))
    text = f"{options.grammar}\n"
    if not re.search(r"^\s*[\w-]+\s*::=", text, re.M):
        return LLMatcher.grammar_from_lark(text)
    return grammar_from("gbnf", re.sub(r"\\(\\|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})", _spelled, text))


def _spelled(escape: re.Match[str]) -> str:
    """llguidance's reader of GBNF drops the leading zeros of a Unicode escape."""
    if escape[1] == "\\":
        return escape[0]
    return chr(code) if (code := int(escape[1][1:], 16)) > 127 else f"\\x{code:02x}"


def _with_tools(options: GenerationOptions, form: Form) -> str:
    named = options.functions.get(options.tool_choice) if options.must_call else None
    rules, bodies = [], []
    for number, tool in enumerate([named] if named else options.functions.values()):
        declared = tool.get("parameters") or {"properties": {}, "additionalProperties": False}
        is_enforced = options.must_call or tool.get("strict")
        rules.append(
            f"arguments{number}: %json "
            + prepared({"type": "object"} | (declared if is_enforced else {}))
        )
        opening = f'{{"name": "{tool["name"]}", "{ARGUMENTS_KEY[form]}": '
        bodies.append(f'{_literal(opening)} arguments{number} "}}"')
    rules.append("body: " + " | ".join(bodies))
    if form == "tagged":
        rules += [f'rest: "\\n" body "\\n{CLOSE}"', f'call: "{OPEN}" rest']
    else:
        rules.append("call: body")
    calls = 'call ("\\n" call)*' if form == "tagged" and not named else "call"

    if options.must_call:
        start = calls
    elif options.schema is not None:
        start = f"{calls} | answer\nanswer: %json {prepared(options.schema)}"
    elif form == "tagged":  # free text, but for the calls in it
        start = f'(opened rest)* TEXT\nopened[lazy]: TEXT "{OPEN}"\nTEXT: {ANYTHING}'
    else:
        start = r"call | /\s*[^{\s](.|\n)*/"
    return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules]))


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
