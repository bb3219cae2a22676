"""Says in keywords that llguidance knows what Zod, Pydantic and others say in ones it does not."""

from typing import Any

Node = dict[str, Any]

NEEDLESS = {"uniqueItems": False, "propertyNames": {"type": "string"}}  # and yet refused
KNOWN_FORMATS = {
    "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri",
}  # fmt: skip
# Formats that any string, or any number, has.
FREE_FORMATS = {
    "path", "file-path", "directory-path", "password", "binary", "textarea", "float", "double",
}  # fmt: skip
INTEGER_FORMATS = {
    f"{sign}int{bits}": (low, low + 2**bits - 1)
    for bits in (8, 16, 32, 64)
    for sign, low in (("", -(2 ** (bits - 1))), ("u", 0))
}
NARROWER_FORMATS = {"url": "uri", "uri-reference": "uri", "iri": "uri", "idn-email": "email"}
NARROWER_FORMATS |= {"ipvanyaddress": "ipv4"}

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = f"({_LEAP_YEAR}-02-29|{_YEAR}-(02-([01][0-9]|2[0-8])|(0[13-9]|1[0-2])-[0-9]{{2}}))"
_TIME = "[0-9]{2}:[0-9]{2}:[0-5]"
_HEX = "[0-9a-fA-F]"
# llguidance's own take 29 February of any year, the year 0, and a 61st second in any minute.
FORMAT_PATTERNS = {"date": f"^{_DAY}", "time": f"^{_TIME}", "date-time": f"^{_DAY}.{_TIME}"}
FORMAT_PATTERNS |= {
    f"uuid{n}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{n}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for n in range(1, 9)
}
FORMAT_PATTERNS |= {
    name: f"^({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?$"
    for name, last in (("base64", "+/"), ("byte", "+/"), ("base64url", "_-"))
    for digit in [f"[A-Za-z0-9{last}]"]
}

BEYOND_A_GRAMMAR = {
    "not", "if", "then", "else", "contains", "minContains", "maxContains", "uniqueItems",
    "propertyNames", "dependentRequired", "dependentSchemas", "dependencies", "unevaluatedItems",
    "unevaluatedProperties",
}  # fmt: skip


def rewrite(node: Node, root: Node) -> None:
    """Whatever fits the node afterwards also fitted it before."""
    for key, says_nothing in NEEDLESS.items():
        if node.get(key) == says_nothing:
            del node[key]
    if node.get("not") in ({}, True):
        del node["not"]
        _require(node, False)
    _rewrite_format(node)
    _rewrite_property_names(node, root)


def loosen(node: Node) -> None:
    """Leaves out what a grammar cannot hold. The finished value must then be checked."""
    for key in node.keys() & BEYOND_A_GRAMMAR:
        del node[key]
    if "oneOf" in node:
        _require(node, {"anyOf": node.pop("oneOf")})
    if "pattern" in node:
        node["pattern"] = _without_look_arounds(node["pattern"])


def _require(node: Node, more: Node | bool) -> None:
    node["allOf"] = [*node.get("allOf", []), more]


def _rewrite_format(node: Node) -> None:
    if (name := node.get("format")) is None:
        return
    if name in FORMAT_PATTERNS:
        _require(node, {"pattern": FORMAT_PATTERNS[name]})
    elif name in INTEGER_FORMATS and node.get("type") == "integer":
        low, high = INTEGER_FORMATS[name]
        node["minimum"] = max(low, node.get("minimum", low))
        node["maximum"] = min(high, node.get("maximum", high))
    elif name in NARROWER_FORMATS:
        node["format"] = name = NARROWER_FORMATS[name]
    elif name not in FREE_FORMATS and "pattern" not in node:  # Zod spells its own out in one
        return
    if name not in KNOWN_FORMATS:
        del node["format"]


def _rewrite_property_names(node: Node, root: Node) -> None:
    names = node.get("propertyNames")
    if not isinstance(names, dict) or "patternProperties" in node:
        return
    if names.keys() == {"$ref"} and names["$ref"].startswith("#/$defs/"):  # Pydantic's enums
        names = root.get("$defs", {}).get(names["$ref"].removeprefix("#/$defs/"))
    if not isinstance(names, dict) or names.get("type", "string") != "string":
        return
    listed, others = node.get("properties", {}), node.get("additionalProperties", True)
    match list(names.keys() - {"type", "title", "description"}):
        case ["enum"]:
            allowed = (name for name in names["enum"] if isinstance(name, str))
            node["properties"] = {name: listed.get(name, others) for name in allowed}
        case ["pattern"] if not listed:
            node["patternProperties"] = {names["pattern"]: others}
        case ["format"] if names["format"].startswith("uuid") and not listed:
            pattern = FORMAT_PATTERNS.get(names["format"], FORMAT_PATTERNS["uuid4"])
            node["patternProperties"] = {pattern: others}
        case _:
            return
    node["additionalProperties"] = False
    del node["propertyNames"]


def _without_look_arounds(pattern: str) -> str:
    kept, depth, in_class, at = [], 0, False, 0  # `depth` counts groups from a look-around in
    while at < len(pattern):
        item = pattern[at : at + (2 if pattern[at] == "\\" else 1)]
        if not in_class and item == "(":
            depth += depth > 0 or pattern.startswith(("(?=", "(?!", "(?<=", "(?<!"), at)
        kept += [] if depth else [item]
        depth -= depth > 0 and not in_class and item == ")"
        in_class = item != "]" if in_class else item == "["
        at += len(item)
    return "".join(kept)
