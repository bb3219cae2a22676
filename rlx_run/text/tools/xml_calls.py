"""Reads Qwen3.5's tool calls. Their strings have no quotes, so only the schema gives the types.

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from rlx_run.errors import log
from rlx_run.files import finite
from rlx_run.text.grammar.schema import CONSTRAINING
from rlx_run.text.grammar.schema_branches import JSON_TYPES, branches, has_type_of, literals
from rlx_run.text.grammar.schema_rewrites import FREE_FORMATS, Node
from rlx_run.text.tools.calls import tool_meant

START = re.compile(r"\s*+<function=([^>\n]*+)>")
KEY = re.compile(r"<parameter=([^>\n]*+)>\n?+")
BEGUN_PARAMETER = re.compile(rf"\s*+{KEY.pattern}(.*)", re.S)
END = re.compile(r"\s*+(?:</function>\s*+|(?=</tool_call>))")
PARAMETER = re.compile(
    rf"\s*+{KEY.pattern}(.*?)\n?</parameter>(?=\s*+(?:<parameter=|</function>|</tool_call>))", re.S
)
UNCLOSED_PARAMETER = re.compile(
    rf"\s*+{KEY.pattern}(.*?)\n(?=</function>\s*+(?:</tool_call>|\Z))", re.S
)
# A value with one of these lines has swallowed a part of a call.
LOST_TAG = re.compile(r"^[ \t]*<(?:function|parameter)=", re.M)
# Nothing tells where a value ends that lacks its closing tag and has one of these.
OTHER_ENDING = re.compile(r"</param|</?tool_call>|</function>")
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them


class Written(NamedTuple):
    key: str
    value: str
    is_closed: bool


def leading_call(text: str, tools: Mapping[str, Node], must_call: bool) -> tuple[Node | None, str]:
    """The call that the text starts with, as other forms give it, or None; and what follows it."""
    if not (start := START.match(text)):
        return None, text
    at, written = start.end(), list[Written]()
    while parameter := PARAMETER.match(text, at) or UNCLOSED_PARAMETER.match(text, at):
        written.append(Written(parameter[1], parameter[2], parameter.re is PARAMETER))
        at = parameter.end()
    if not (end := END.match(text, at)):
        return None, text
    tool = tools.get(tool_meant(start[1], tools) or "", {})
    root, is_enforced = tool.get("parameters") or {}, must_call or bool(tool.get("strict"))
    try:
        objects = branches(root, root)
        declared = {key for node in objects for key in node.get("properties", ())}
        arguments = {
            key: _typed(value, branches(_schema_of(key, objects), root), is_enforced)
            for key, value in _repaired(written, declared).items()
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
    tool = tools.get(tool_meant(start[1], tools) or "", {})
    whole, root = text[:at], tool.get("parameters") or {}
    if begun := BEGUN_PARAMETER.match(text, at):
        schema = (
            root["properties"].get(begun[1]) if isinstance(root.get("properties"), dict) else None
        )
        if isinstance(schema, dict) and schema.get("type") == "string" and takes_raw_text(schema):
            # From its first tag on, which may only have begun, the value may yet be repaired.
            tag = rf"\n?(?:</?(?:parameter|function|{re.escape(begun[1])})|(?:<[/\w]*+)?\Z)"
            value = re.split(tag, begun[2], maxsplit=1)[0]
            whole += f"<parameter={begun[1]}>\n{value}\n</parameter>"
    call, _ = leading_call(whole + "</function>", tools, must_call)
    return start[1], call and call["arguments"]


def _repaired(written: list[Written], declared: Collection[str]) -> dict[str, str]:
    """Puts back a missing </parameter>. Raises ValueError if a value has two readings."""
    values, missing = dict[str, str](), {*declared} - {one.key for one in written}
    for key, value, is_closed in written:
        while tag := next((tag for tag in KEY.finditer(value) if tag[1] in missing), None):
            before = value[: tag.start()].rstrip(" ")
            if before[-1:] not in ("", "\n"):
                raise _unclear(key)
            _add(values, key, _unclosed(key, before.removesuffix("\n")))
            missing.remove(key := tag[1])
            value = value[tag.end() :]
        if "<parameter" not in value and "</parameter>" in value:  # its tag was written twice
            value = re.sub(r"(?:(?:\A|\n)</parameter>){1,4}\Z", "", value)
        _add(values, key, value if is_closed else _unclosed(key, value))
    return values


def _unclosed(key: str, value: str) -> str:
    """Models also close a value with a tag of its own name."""
    ending = re.search(r"\n?</(\w{1,100})>?\Z", value[-110:])
    if ending and f"<{ending[1]}" not in value:
        if ending[1] != key:
            raise _unclear(key)
        value = value.removesuffix(ending[0])
    if OTHER_ENDING.search(value):
        raise _unclear(key)
    return value


def _unclear(key: str) -> ValueError:
    return ValueError(f"it is not clear where the value of {key} ends")


def _add(values: dict[str, str], key: str, value: str) -> None:
    has_stray_closing = "<param" not in value and "\n</param" in value
    if LOST_TAG.search(value) or has_stray_closing:
        raise _unclear(key)
    if values.setdefault(key, value) != value:
        raise ValueError(f"it has two values for {key}")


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
