"""Says a request's schema, pattern or tool calls as one grammar of llguidance's."""

import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from llguidance import LLMatcher

from rlx_run.errors import Message, Option, RlxError
from rlx_run.options.generation import CONSTRAINTS, GenerationOptions
from rlx_run.text.grammar.compiler import TOO_COMPLEX, compiled
from rlx_run.text.grammar.lark import ANYTHING, literal
from rlx_run.text.grammar.schema import NeedsCheckError, as_data, prepared
from rlx_run.text.tools.formats import FORMS, MISTRAL_TAGS, NAME, Form
from rlx_run.text.tools.xml_grammar import SHARED_RULES, ArgumentRules

MISTAKES = (ValueError, TypeError, ArithmeticError, RuntimeError, OSError)


class Grammar(NamedTuple):
    text: str
    # For what the grammar cannot hold: by a tool's name, or None for the answer's schema.
    checks: dict[str | None, Callable[[Any, str], None]]


def grammar_for(
    options: GenerationOptions, form: Form, control_ids: Mapping[str, int] = {}
) -> Grammar:
    """Refuses whatever can neither be enforced, nor be checked on the finished reply."""
    try:
        try:
            text, problem = _compiled(options, form, control_ids, loose=False)
        except NeedsCheckError as error:
            text, problem = "", str(error)
        if not problem and not (form == "xml" and options.functions):
            return Grammar(text, {})
        schemas = _enforced_schemas(options)
        if problem and problem != TOO_COMPLEX and schemas:
            text, problem = _compiled(options, form, control_ids, loose=True)
        if not problem:
            from rlx_run.text.grammar.schema_check import SchemaCheck

            return Grammar(text, {k: SchemaCheck(as_data(s)) for k, s in schemas.items()})
    except MISTAKES as error:
        problem = str(error)
    asked = options.changed(*CONSTRAINTS) + ([Option("tools")] if options.functions else [])
    what = Message("{} with {}", *asked) if len(asked) > 1 else asked[0]
    raise RlxError(Message("{} cannot be enforced: {:.300}", what, " ".join(problem.split())))


def _compiled(
    options: GenerationOptions, form: Form, control_ids: Mapping[str, int], loose: bool
) -> tuple[str, str]:
    if options.functions:
        # A grammar is checked without a tokenizer, and so with its control tokens as text.
        text, problem = compiled(_with_tools(options, form, {}, loose))
        has_tokens = FORMS[form].opening in MISTRAL_TAGS
        return _with_tools(options, form, control_ids, loose) if has_tokens else text, problem
    if options.schema is not None:
        return compiled(LLMatcher.grammar_from_json_schema(prepared(options.schema, loose)))
    if options.regex is not None:
        return compiled(LLMatcher.grammar_from_regex(options.regex))
    text = f"{options.grammar}\n"
    if not re.search(r"^[^\S\n]*+[\w-]++\s*+::=", text, re.M):
        return compiled(LLMatcher.grammar_from_lark(text))
    return compiled(re.sub(r"\\(\\|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})", _spelled, text), True)


def _spelled(escape: re.Match[str]) -> str:
    """llguidance's reader of GBNF drops the leading zeros of a Unicode escape."""
    if escape[1] == "\\":
        return escape[0]
    if (code := int(escape[1][1:], 16)) > sys.maxunicode:
        raise ValueError(f"{escape[0]} is no character")
    return chr(code) if code > 127 else f"\\x{code:02x}"


def _callable_tools(options: GenerationOptions) -> dict[str, Any]:
    named = options.functions.get(options.tool_choice) if options.must_call else None
    return {options.tool_choice: named} if named else options.functions


def _enforced_schemas(options: GenerationOptions) -> dict[str | None, Any]:
    no_arguments = {"properties": {}, "additionalProperties": False}
    schemas: dict[str | None, Any] = {
        name: {"type": "object"} | (tool.get("parameters") or no_arguments)
        for name, tool in _callable_tools(options).items()
        if options.must_call or tool.get("strict")
    }
    return schemas | ({} if options.schema is None or options.must_call else {None: options.schema})


def _with_tools(
    options: GenerationOptions, form: Form, control_ids: Mapping[str, int], loose: bool
) -> str:
    def spelled(text: str) -> str:
        """Mistral's tags are control tokens, which a grammar names by their ids."""
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, MISTRAL_TAGS))})", text))
        is_tag = set(MISTRAL_TAGS).intersection(control_ids).__contains__
        return " ".join(
            f"<[{control_ids[part]}]>" if is_tag(part) else literal(part) for part in parts
        )

    rules, bodies, schemas, spelling = [], [], _enforced_schemas(options), FORMS[form]
    is_named = options.must_call and options.tool_choice in options.functions
    for number, name in enumerate(_callable_tools(options)):
        schema, rule = schemas.get(name, {"type": "object"}), f"arguments{number}"
        if form == "xml":
            rules += ArgumentRules(rule, schema, loose).rules
        else:
            rules.append(f"{rule}: %json {prepared(schema, loose)}")
        bodies.append(
            f"{spelled(spelling.head.replace(NAME, name))} {rule} {spelled(spelling.tail)}"
        )
    may_repeat = bool(spelling.opening) and not is_named
    listed = (
        'body (", " body)*'
        if spelling.is_list and may_repeat and options.parallel_tool_calls
        else "body"
    )
    rules += [
        "body: " + " | ".join(bodies),
        f"rest: {spelled(spelling.start)} {listed} {spelled(spelling.end + spelling.closing)}",
        f"call: {spelled(spelling.opening)} rest",
    ]
    calls = (
        f"call ({spelled(spelling.between)} call)*"
        if may_repeat and not spelling.is_list
        else "call"
    )
    if form == "xml":  # whose models leave a blank line after their reasoning
        rules, calls = rules + SHARED_RULES, f'"\\n\\n"? {calls}'

    if options.must_call:
        start = calls
    elif options.schema is not None:
        start = f"{calls} | answer\nanswer: %json {prepared(options.schema, loose)}"
    elif spelled(spelling.opening).startswith("<["):  # which no text can run into
        start = f"TEXT call*\nTEXT: {ANYTHING}"
    elif spelling.opening:  # free text, but for the calls in it
        start = (
            f"(opened rest)* TEXT\nopened[lazy]: TEXT {literal(spelling.opening)}\nTEXT: {ANYTHING}"
        )
    else:
        start = r"call | /\s*[^{\s](.|\n)*/"
    return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules]))
