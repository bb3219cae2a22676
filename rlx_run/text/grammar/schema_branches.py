"""Spreads a JSON Schema out into the alternatives that it allows, each of one type at most."""

from typing import Any
from urllib.parse import unquote

from rlx_run.text.grammar.schema_rewrites import Node

MOST_WORK = 200_000  # parts and properties handled; alternatives multiply
JSON_TYPES = {
    bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"}, list: {"array"},
    dict: {"object"}, type(None): {"null"}, str: {"string"},
}  # fmt: skip


def branches(schema: Any, root: Node) -> list[Node]:
    """Where two parts set one limit, the later is kept, so a branch may allow too much.

    Raises ValueError if there are too many.
    """
    found, work = list[Node](), 0
    # What is merged so far, the parts that remain, and the references that led there.
    pending: list[tuple[Node, list[Any], frozenset[str]]] = [({}, [schema], frozenset())]
    while pending:
        node, parts, followed = pending.pop()
        if (work := work + 1 + len(parts) + len(node.get("properties", ()))) > MOST_WORK:
            raise ValueError("the schema of a tool has too many alternatives")
        match parts:
            case []:
                found.append(node)
            case [{"$ref": str(name), **rest}, *later] if (
                target := _resolved(name, root)
            ) is not None:
                again = [] if name in followed else [target]
                pending.append((node, [*again, rest, *later], followed | {name}))
            case [{"allOf": [*every], **rest}, *later]:
                pending.append((node, [rest, *every, *later], followed))
            case [{"anyOf": [*some], **rest} | {"oneOf": [*some], **rest}, *later]:
                others = {"allOf": [rest, *later]}  # shared, and not copied for each
                pending += [(node, [others, one], followed) for one in some[::-1]]
            case [{"type": [*names], **rest}, *later]:
                typed = [{"type": name} for name in names if isinstance(name, str)]
                pending.append((node, [rest, {"anyOf": typed}, *later], followed))
            case [dict(part), *later] if (both := _merged(node, part)) is not None:
                pending.append((both, later, followed))
            case [True, *later]:
                pending.append((node, later, followed))
    return found


def literals(branch: Node) -> list[Any] | None:
    """The only values that it allows, if it lists them."""
    listed = [branch["const"]] if "const" in branch else branch.get("enum")
    return [one for one in listed if has_type_of(one, branch)] if isinstance(listed, list) else None


def has_type_of(value: Any, branch: Node) -> bool:
    return "type" not in branch or str(branch["type"]) in JSON_TYPES.get(type(value), ())


def _merged(one: Node, other: Node) -> Node | None:
    """None if they ask for different types."""
    both, types = one | other, {str(node["type"]) for node in (one, other) if "type" in node}
    if len(types) > 1:
        return both | {"type": "integer"} if types == {"integer", "number"} else None
    if "properties" in other:
        old, new = one.get("properties", {}), other["properties"]
        new = new if isinstance(new, dict) else {}
        both["properties"] = old | {
            k: {"allOf": [old[k], v]} if k in old else v for k, v in new.items()
        }
    if isinstance(first := one.get("required"), list) and isinstance(other.get("required"), list):
        both["required"] = list(dict.fromkeys(map(str, first + other["required"])))
    return both


def top_level_properties(root: Node) -> list[str]:
    """The names that the root object may have, through references and in any branch.

    `branches` would multiply the alternatives out, and refuses a schema that has too many.
    """
    names, nodes, seen = list[str](), [root], {id(root)}
    for node in nodes:
        if isinstance(properties := node.get("properties"), dict):
            names += properties
        parts = [_resolved(node["$ref"], root)] if isinstance(node.get("$ref"), str) else []
        for keyword in ("allOf", "anyOf", "oneOf"):
            parts += node[keyword] if isinstance(node.get(keyword), list) else []
        for part in parts:
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                nodes.append(part)
    return list(dict.fromkeys(names))


def _resolved(reference: str, root: Node) -> Any:
    target: Any = root
    start, *path = unquote(reference).split("/")
    for step in path:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target if start == "#" else None
