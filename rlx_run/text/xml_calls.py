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
from urllib.parse import unquote

from rlx_run.files import finite
from rlx_run.text.schema import CONSTRAINING, Node
from rlx_run.text.schema_rewrites import FREE_FORMATS

START = re.compile(r"\s*+<function=([^>\n]*+)>")
PARAMETER = re.compile(
    r"\s*+<parameter=([^>\n]*+)>\n?+(.*?)\n?</parameter>(?=\s*+(?:<parameter=|</function>))", re.S
)
END = re.compile(r"\s*+</function>\s*+")
PYTHON_WORDS = {"True": True, "False": False, "None": None}  # as the template writes them
JSON_TYPES = {
    bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"}, list: {"array"},
    dict: {"object"}, type(None): {"null"}, str: {"string"},
}  # fmt: skip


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
    objects = branches(root, root)
    arguments = {
        key: _typed(value, branches(_schema_of(key, objects), root), is_enforced)
        for key, value in written.items()
    }
    return {"name": start[1], "arguments": arguments}, text[end.end() :]


def branches(schema: Any, root: Node) -> list[Node]:
    """The alternatives that a schema allows, each with one type at most, and no reference."""
    found, pending, followed = list[Node](), [schema], set[str]()
    while pending:
        match pending.pop():
            case {"$ref": str(name), **rest} if (target := _resolved(name, root)) is not None:
                pending += [] if name in followed else [rest | target]
                followed.add(name)
            case {"anyOf": [*parts], **rest} | {"oneOf": [*parts], **rest}:
                pending += [rest | part for part in map(_as_node, parts[::-1]) if part is not None]
            case {"allOf": [dict(part)], **rest}:
                pending.append(rest | part)
            case {"type": [*names], **rest}:
                pending += [rest | {"type": name} for name in names[::-1] if isinstance(name, str)]
            case other if (node := _as_node(other)) is not None:
                found.append(node)
    return found


def literals(branch: Node) -> list[Any] | None:
    """The only values that it allows, if it lists them."""
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return listed if isinstance(listed, list) else None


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
    if (listed := literals(branch)) is not None and "type" not in branch:
        return any(JSON_TYPES[type(value)] == JSON_TYPES.get(type(one)) for one in listed)
    return "type" not in branch or str(branch["type"]) in JSON_TYPES[type(value)]


def _schema_of(key: str, objects: list[Node]) -> Node:
    listed = [node.get("properties") for node in objects]
    own = [named[key] for named in listed if isinstance(named, dict) and key in named]
    return {"anyOf": own or [node.get("additionalProperties", True) for node in objects]}


def _resolved(reference: str, root: Node) -> Node | None:
    target: Any = root
    start, *path = unquote(reference).split("/")
    for step in path:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return _as_node(target) if start == "#" else None


def _as_node(schema: Any) -> Node | None:
    return {} if schema is True else schema if isinstance(schema, dict) else None
