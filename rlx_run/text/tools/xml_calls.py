"""Reads Qwen3.5's tool calls. Their strings have no quotes, so only the schema gives the types.

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from rlx_run.errors import log
from rlx_run.files import finite
from rlx_run.text.grammar.schema import CONSTRAINING
from rlx_run.text.grammar.schema_branches import JSON_TYPES, branches, has_type_of, literals
from rlx_run.text.grammar.schema_rewrites import FREE_FORMATS, Node

START = re.compile(r"\s*+<function=([^>\n]*+)>")
PARAMETER = re.compile(
    r"\s*+<parameter=([^>\n]*+)>\n?+(.*?)\n?</parameter>(?=\s*+(?:<parameter=|</function>))", re.S
)
BEGUN_PARAMETER = re.compile(r"\s*+<parameter=([^>\n]*+)>\n?+(.*)", re.S)
END = re.compile(r"\s*+</function>\s*+")
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them


def leading_call(text: str, tools: Mapping[str, Node], must_call: bool) -> tuple[Node | None, str]:
    """The call that the text starts with, as other forms give it, or None; and what follows it."""
    if not (start := START.match(text)):
        return None, text
    at, written = start.end(), {}
    while parameter := PARAMETER.match(text, at):
        written[parameter[1]], at = parameter[2], parameter.end()
    if not (end := END.match(text, at)):
        return None, text
    tool = tools.get(start[1], {})
    root, is_enforced = tool.get("parameters") or {}, must_call or bool(tool.get("strict"))
    try:
        objects = branches(root, root)
        arguments = {
            key: _typed(value, branches(_schema_of(key, objects), root), is_enforced)
            for key, value in written.items()
        }
    except ValueError as error:
        log.warning("the call of %s stays text, since %s", start[1], error)
        return None, text
    return {"name": start[1], "arguments": arguments}, text[end.end() :]


def call_so_far(text: str, tools: Mapping[str, Node], must_call: bool) -> tuple[str, Node | None]:
    """The name, and the arguments that are whole, with the next if it must be a plain string."""
    if not (start := START.match(text)):
        return "", None
    at = start.end()
    while parameter := PARAMETER.match(text, at):
        at = parameter.end()
    whole, root = text[:at], tools.get(start[1], {}).get("parameters") or {}
    if begun := BEGUN_PARAMETER.match(text, at):
        schema = (
            root["properties"].get(begun[1]) if isinstance(root.get("properties"), dict) else None
        )
        if isinstance(schema, dict) and schema.get("type") == "string" and takes_raw_text(schema):
            value = begun[2].partition("</parameter>")[0]
            value = re.sub(r"\n?(<[/a-z]{0,10})?\Z", "", value, count=1)  # its tag may have begun
            whole += f"<parameter={begun[1]}>\n{value}\n</parameter>"
    call, _ = leading_call(whole + "</function>", tools, must_call)
    return start[1], call and call["arguments"]


def takes_raw_text(branch: Node) -> bool:
    """Whether any string of the right length will do. A grammar puts other strings in quotes."""
    has_format = "format" in branch and str(branch["format"]) not in FREE_FORMATS
    limits = branch.keys() & CONSTRAINING - {"type", "format", "minLength", "maxLength"}
    return branch.get("type", "string") == "string" and not (has_format or limits)


def _typed(text: str, options: list[Node], is_enforced: bool) -> Any:
    if any(text in (literals(branch) or ()) for branch in options):
        return text
    try:
        value = json.loads(text, parse_float=finite, parse_constant=finite)
    except (ValueError, RecursionError):
        value = PYTHON_WORDS.get(text.strip(), text)
    if isinstance(value, str):
        return value if is_enforced and not any(map(takes_raw_text, options)) else text
    return value if any(_may_be(value, branch) for branch in options or [{}]) else text


def _may_be(value: Any, branch: Node) -> bool:
    if (listed := literals(branch)) is None:
        return has_type_of(value, branch)
    return any(JSON_TYPES[type(value)] == JSON_TYPES.get(type(one)) for one in listed)


def _schema_of(key: str, objects: list[Node]) -> Node:
    own = [node["properties"][key] for node in objects if key in node.get("properties", ())]
    return {"anyOf": own or [node.get("additionalProperties", True) for node in objects]}
