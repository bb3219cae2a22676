"""Says a request's schema, pattern or tool calls as one grammar of llguidance's."""

import re
import sys
from collections.abc import Mapping

from llguidance import LLMatcher

from rlx_run.errors import Message, Option, RlxError
from rlx_run.options.generation import CONSTRAINTS, GenerationOptions
from rlx_run.text.grammar.compiler import TOO_COMPLEX, compiled
from rlx_run.text.grammar.constraint import Grammar
from rlx_run.text.grammar.schema import NeedsCheckError, as_data, prepared
from rlx_run.text.tools.call_grammar import enforced_schemas, grammar_with_calls
from rlx_run.text.tools.formats import ReplyFormat

MISTAKES = (ValueError, TypeError, ArithmeticError, RuntimeError, OSError)


def grammar_for(
    options: GenerationOptions, form: ReplyFormat, control_ids: Mapping[str, int] = {}
) -> Grammar:
    """Refuses whatever can neither be enforced, nor be checked on the finished reply."""
    try:
        try:
            text, problem = _compiled(options, form, control_ids, loose=False)
        except NeedsCheckError as error:
            text, problem = "", str(error)
        if not problem and (form.IS_EXACT or not options.functions):
            return Grammar(text, {})
        schemas = enforced_schemas(options)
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
    options: GenerationOptions, form: ReplyFormat, control_ids: Mapping[str, int], loose: bool
) -> tuple[str, str]:
    if options.functions:
        # A grammar is checked without a tokenizer, and so with its control tokens as text.
        text, problem = compiled(grammar_with_calls(options, form, {}, loose))
        if form.CONTROL_TAGS:
            text = grammar_with_calls(options, form, control_ids, loose)
        return text, problem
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
