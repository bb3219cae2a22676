"""Checks a JSON Schema for mistakes, and prepares it for llguidance."""

import json
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any
from urllib.parse import urljoin

from rlx_run.text.grammar.schema_rewrites import Node as Node
from rlx_run.text.grammar.schema_rewrites import loosen, rewrite

# Keywords, by what their values are.
SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "contains"}
SCHEMAS |= {"anyOf", "allOf", "oneOf", "not", "if", "then", "else", "propertyNames"}
NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
RARE_SCHEMAS = {"unevaluatedItems", "unevaluatedProperties"}
RARE_NAMED_SCHEMAS = {"dependentSchemas", "dependencies"}
COUNTS = {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}
UPPER_BOUNDS, LOWER_BOUNDS = {"maximum", "exclusiveMaximum"}, {"minimum", "exclusiveMinimum"}
CONSTRAINING = {
    *SCHEMAS, *NAMED_SCHEMAS, *UPPER_BOUNDS, *LOWER_BOUNDS, *COUNTS,
    "$ref", "type", "enum", "const", "required", "format", "pattern", "multipleOf", "uniqueItems",
}  # fmt: skip
KNOWN = CONSTRAINING | {
    "$schema", "$id", "$anchor", "$comment", "title", "description", "default", "examples",
    "deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType", "nullable",
    "minContains", "maxContains", "dependentRequired", "example",
    *RARE_SCHEMAS, *RARE_NAMED_SCHEMAS,
}  # fmt: skip
VALUE_TYPES: list[tuple[set[str], Any, str]] = [
    ({*UPPER_BOUNDS, *LOWER_BOUNDS, *COUNTS, "multipleOf"}, int | float, "a number"),
    ({"$id", "$ref", "$schema", "format", "pattern"}, str, "text"),
    ({"anyOf", "allOf", "oneOf", "prefixItems", "enum"}, list, "a list"),
    ({"required"}, list, "a list of names, beside properties"),
    (NAMED_SCHEMAS, dict, "an object"),
]
TYPES = ("string", "number", "integer", "boolean", "array", "object")
EXACT = 2**53 - 1  # llguidance reads numbers as doubles
MOST_SPELLINGS_CHECKED = 200
NO_ID = "file:///"  # for llguidance's json-schema:///, which urljoin cannot resolve against

# With spaces in fixed places, a model cannot pad forever. A schema may not ask to be half enforced.
SETTINGS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
SETTINGS |= {"lenient": False, "coerce_one_of": False}


class NeedsCheckError(ValueError):
    """llguidance would take the schema, and enforce less than it says."""


def as_data(given: Any) -> Node:
    """A copy of the schema, or of a Pydantic class's."""
    plain = given.model_json_schema() if isinstance(given, type) else given  # type: ignore[attr-defined]
    return dict(json.loads(json.dumps(_unwrapped(plain))))


def prepared(given: Any, loose: bool = False) -> str:
    """Whatever fits the result also fits the original, unless it is `loose`.

    Raises ValueError where llguidance would enforce less than was meant, and not say so.
    """
    nodes = list(subschemas(schema := as_data(given)))
    _check_keywords(nodes)
    _check_ids(nodes)
    # Where schemas combine, closing one would forbid the properties of another.
    combined = list(subschemas([node for node in nodes if _combines(node)]))
    stay_open = {*map(id, nodes if any("$ref" in node for node in combined) else combined)}
    for node in nodes:
        rewrite(node, schema)
        if loose:
            loosen(node)
        _keep_numbers_exact(node)
        _avoid_narrow_open_ranges(node)
        required = node.get("required", [])
        if not loose and node.get("minProperties", 0) > max(1, len(required)):
            raise NeedsCheckError("minProperties could be met by repeating a key")
        if (properties := node.get("properties")) and id(node) not in stay_open:
            if not node.keys() & {"enum", "const"}:
                node.setdefault("type", "object")
            if {*required} <= {*properties}:
                node.setdefault("additionalProperties", False)  # or small models invent keys
    return json.dumps(schema | {"x-guidance": SETTINGS})


def _unwrapped(schema: Node) -> Node:
    """People copy OpenAI's `response_format`, or its inner part, whole."""
    match schema:
        case {"type": "json_schema", "json_schema": {"schema": dict(inner)}}:
            return inner
        case {"name": str(), "schema": dict(inner)} if not schema.keys() & CONSTRAINING:
            return inner
    return schema


def subschemas(schemas: Node | list[Node]) -> Iterator[Node]:
    """These and all within them, each once."""
    pending: list[Any] = [schemas]
    seen = set()
    while pending:
        match pending.pop():
            case list(several):
                pending += several
            case dict(node) if id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += [node[key] for key in node.keys() & (SCHEMAS | RARE_SCHEMAS)]
                named = (node[key] for key in node.keys() & (NAMED_SCHEMAS | RARE_NAMED_SCHEMAS))
                pending += [list(one.values()) for one in named if isinstance(one, dict)]


def _check_keywords(nodes: list[Node]) -> None:
    """The standard ignores an unknown keyword, which is seldom what its writer wants."""
    unknown: set[str] = set()
    for node in nodes:
        others = [key for key in node if key not in KNOWN and not key.startswith("x-")]
        is_bare_root = node is nodes[0] and not node.keys() & CONSTRAINING
        if fields := [key for key in others if is_bare_root or _is_a_field(node, key)]:
            raise ValueError(
                f'{fields[0]!r:.40} is no keyword of JSON Schema; fields go under "properties"'
            )
        unknown.update(others)
        for keys, kind, expected in VALUE_TYPES:
            for key in sorted(node.keys() & keys):
                if not isinstance(node[key], kind):
                    raise ValueError(f"{key} must be {expected}, not {node[key]!r:.40}")
    by_folded = {key.casefold(): key for key in CONSTRAINING}
    for key in sorted(unknown)[:MOST_SPELLINGS_CHECKED]:
        if close := get_close_matches(key.casefold()[:40], by_folded, 1, cutoff=0.85):
            raise ValueError(f"{key!r:.40} is no keyword; did you mean {by_folded[close[0]]!r}?")


def _check_ids(nodes: list[Node]) -> None:
    """llguidance would take a part that has the schema's own $id for the whole schema."""

    def resolved(base: str, name: str) -> str:
        address = name.replace("json-schema:///", NO_ID).removesuffix("#")
        return urljoin(base, address)

    own = resolved(NO_ID, nodes[0].get("$id", ""))
    for node in nodes[1:]:
        if "$id" in node and resolved(own, node["$id"]) == own:
            raise ValueError(f"the $id {node['$id']!r:.40} of a part is that of the whole schema")


def _is_a_field(node: Node, key: str) -> bool:
    kind = node[key].get("type") if isinstance(node[key], dict) else node[key]
    return kind in TYPES and "properties" not in node and node.get("type", "object") == "object"


def _combines(node: Node) -> bool:
    """The branches of a oneOf must exclude each other as written, which a discriminator ensures."""
    parts = sum(key in node for key in ("anyOf", "oneOf", "$ref"))
    parts += bool(node.keys() & {"properties", "required"})
    return parts > 1 or "allOf" in node or ("oneOf" in node and "discriminator" not in node)


def _avoid_narrow_open_ranges(node: Node) -> None:
    """llguidance lets an exclusive bound through when the other bound is less than 1 away."""
    lows, highs = (
        [node[key] for key in node.keys() & keys] for keys in (LOWER_BOUNDS, UPPER_BOUNDS)
    )
    if lows and highs and 0 < (width := min(highs) - max(lows)) < 1:
        low, high = max(lows), min(highs)
        if node.pop("exclusiveMinimum", None) == low:
            low += width / 1024
        if node.pop("exclusiveMaximum", None) == high:
            high -= width / 1024
        node |= {"minimum": low, "maximum": high}


def _keep_numbers_exact(node: Node) -> None:
    """Generated schemas often give the range of 64 bits, which is narrowed."""
    for key in node.keys() & (UPPER_BOUNDS | LOWER_BOUNDS):
        if abs(bound := node[key]) > EXACT:
            if (bound > 0) != (key in UPPER_BOUNDS):
                raise ValueError(f"{key} is past 2**53, where numbers are not exact")
            node[key] = EXACT if bound > 0 else -EXACT
    json.loads(json.dumps([node.get("const"), node.get("enum")]), parse_int=_exact)


def _exact(digits: str) -> int:
    if abs(number := int(digits)) > EXACT:
        raise ValueError(f"{digits:.40} is past 2**53, where numbers are not exact")
    return number
