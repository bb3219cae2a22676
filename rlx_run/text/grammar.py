"""Says a request's schema, pattern, choices or tool calls as one grammar of llguidance's."""

import json
from typing import Any

from llguidance import LLMatcher, grammar_from

from rlx_run.errors import RlxError
from rlx_run.options import CONSTRAINTS, GenerationOptions
from rlx_run.text.tools import ARGUMENTS_KEY, CLOSE, OPEN, Form

# With spaces in fixed places, a model cannot pad forever. A schema may not ask to be half enforced.
JSON_SETTINGS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
JSON_SETTINGS |= {"lenient": False, "coerce_one_of": False}
ANYTHING = r"/(.|\n)*/"


def grammar_for(options: GenerationOptions, form: Form) -> str:
    """Refuses whatever cannot be enforced in full."""
    flag = "--tools" if options.functions else options.changed(*CONSTRAINTS)[0]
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
        return LLMatcher.grammar_from_json_schema(_schema(options.schema))
    if options.regex is not None:
        return LLMatcher.grammar_from_regex(options.regex)
    if options.choice:
        return LLMatcher.grammar_from_lark("start: " + " | ".join(map(_literal, options.choice)))
    return grammar_from("grammar", f"{options.grammar}\n")


def _with_tools(options: GenerationOptions, form: Form) -> str:
    named = options.functions.get(options.tool_choice) if options.must_call else None
    rules, bodies = [], []
    for number, tool in enumerate([named] if named else options.functions.values()):
        declared = tool.get("parameters") or {"properties": {}, "additionalProperties": False}
        is_enforced = options.must_call or tool.get("strict")
        rules.append(
            f"arguments{number}: %json "
            + _schema({"type": "object"} | (declared if is_enforced else {}))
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
        start = f"{calls} | answer\nanswer: %json {_schema(options.schema)}"
    elif form == "tagged":  # free text, but for the calls in it
        start = f'(opened rest)* TEXT\nopened[lazy]: TEXT "{OPEN}"\nTEXT: {ANYTHING}'
    else:
        start = r"call | /\s*[^{\s](.|\n)*/"
    return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules]))


def _schema(schema: Any) -> str:
    plain = schema.model_json_schema() if isinstance(schema, type) else schema  # type: ignore[attr-defined]
    return json.dumps(plain | {"x-guidance": JSON_SETTINGS})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
