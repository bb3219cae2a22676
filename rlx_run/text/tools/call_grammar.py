"""The grammar of a reply that may, or must, call tools."""

import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from rlx_run.options.generation import GenerationOptions
from rlx_run.text.grammar.lark import ANYTHING, literal
from rlx_run.text.grammar.schema import prepared
from rlx_run.text.tools.formats import NAME, ReplyFormat


def _callable_tools(options: GenerationOptions) -> dict[str, Any]:
    named = options.functions.get(options.tool_choice) if options.must_call else None
    return {options.tool_choice: named} if named else options.functions


def enforced_schemas(options: GenerationOptions) -> dict[str | None, Any]:
    no_arguments = {"properties": {}, "additionalProperties": False}
    schemas: dict[str | None, Any] = {
        name: {"type": "object"} | (tool.get("parameters") or no_arguments)
        for name, tool in _callable_tools(options).items()
        if options.must_call or tool.get("strict")
    }
    return schemas | ({} if options.schema is None or options.must_call else {None: options.schema})


def grammar_with_calls(
    options: GenerationOptions, form: ReplyFormat, control_ids: Mapping[str, int], loose: bool
) -> str:
    def spelled(text: str) -> str:
        """A grammar names a control token by its id."""
        tags = [tag for tag in form.CONTROL_TAGS if tag in control_ids]
        parts = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        named = (
            f"<[{control_ids[part]}]>" if part in tags else literal(part) for part in parts if part
        )
        return " ".join(named)

    rules, bodies, schemas = [], [], enforced_schemas(options)
    is_named = options.must_call and options.tool_choice in options.functions
    for number, name in enumerate(_callable_tools(options)):
        schema, rule = schemas.get(name, {"type": "object"}), f"arguments{number}"
        rules += form.argument_rules(rule, schema, loose)
        bodies.append(f"{spelled(form.head.replace(NAME, name))} {rule} {spelled(form.tail)}")
    may_repeat = bool(form.opening) and not (is_named or form.HAS_CHANNELS)
    listed = (
        'body (", " body)*'
        if form.is_list and may_repeat and options.parallel_tool_calls
        else "body"
    )
    rules += [
        "body: " + " | ".join(bodies),
        f"rest: {spelled(form.start)} {listed} {spelled(form.end + form.closing)}",
        f"call: {spelled(form.opening)} rest",
    ]
    calls = f"call ({spelled(form.between)} call)*" if may_repeat and not form.is_list else "call"
    calls, shared_rules = form.around_calls(calls, spelled)

    if options.must_call:
        start = calls
    elif options.schema is not None:
        start = f"{calls} | {spelled(form.BEFORE_ANSWER)} answer"
        rules.append(f"answer: %json {prepared(options.schema, loose)}")
    elif form.BEFORE_ANSWER:
        start = f"call | {spelled(form.BEFORE_ANSWER)} TEXT\nTEXT: {ANYTHING}"
    elif spelled(form.opening).startswith("<["):  # which no text can run into
        start = f"TEXT call*\nTEXT: {ANYTHING}"
    elif form.opening:  # free text, but for the calls in it
        start = f"(opened rest)* TEXT\nopened[lazy]: TEXT {literal(form.opening)}\nTEXT: {ANYTHING}"
    else:
        start = r"call | /\s*[^{\s](.|\n)*/"
    return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *rules, *shared_rules]))
