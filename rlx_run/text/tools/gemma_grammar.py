"""The grammar of a call's arguments in the form that gemma_calls.py reads."""

import json
from typing import Any

from rlx_run.text.grammar.lark import ANYTHING, literal
from rlx_run.text.grammar.schema import prepared
from rlx_run.text.grammar.schema_branches import branches, literals
from rlx_run.text.grammar.schema_rewrites import Node
from rlx_run.text.tools.argument_rules import ArgumentRules, any_of
from rlx_run.text.tools.gemma_calls import BARE_KEY, QUOTE

MOST_DEPTH = 6  # Deeper values may be anything, until the finished call is checked.
SHARED_RULES = [
    "text: quote RAW_TEXT? quote",
    rf"RAW_TEXT: /(.|\n)+/ & ~({ANYTHING} {literal(QUOTE)} {ANYTHING})",
    'any: text | any_object | "[" (any ("," any)*)? "]" | "true" | "false" | "null" | number',
    r'any_object: "{" (KEY any ("," KEY any)*)? "}"',
    r'KEY: /[^{}\[\],:"<\s][^{}\[\],:"<\n]*:/',
    'number: %json {"type": "number"}',
]


class GemmaRules(ArgumentRules):
    def _arguments(self, node: Node) -> str:
        return any_of(self._forms(node, 0))

    def _value(self, schema: Any, depth: int) -> str:
        if depth > MOST_DEPTH or schema in (True, {}):
            return "any"
        return any_of(
            [one for node in branches(schema, self._root) for one in self._forms(node, depth)]
        )

    def _forms(self, node: Node, depth: int) -> list[str]:
        if (listed := literals(node)) is not None:
            return list(map(_spelled, listed))
        match node.get("type"):
            case "string":
                least, most = int(node.get("minLength", 0)), node.get("maxLength", "")
                if not least and most == "":
                    return ["text"]
                sized = self._add(
                    self._name.upper(), rf"RAW_TEXT & /(.|\n){{{least},{most and int(most)}}}/"
                )
                return [f"quote {sized}{'' if least else '?'} quote"]
            case "object" if node.get("properties") or node.get("additionalProperties") is False:
                return [f'"{{" {self._members(node, depth)} "}}"']
            case "object":
                return ["any_object"]
            case "array":
                item = self._add(
                    self._name,
                    self._value(
                        True if "prefixItems" in node else node.get("items", True), depth + 1
                    ),
                )
                return [f'"[" ({item} ("," {item})*){"" if node.get("minItems") else "?"} "]"']
            case "number" | "integer" | "boolean" | "null":
                return [self._add(self._name, f"%json {prepared(node, self._loose)}")]
        return ["any"]

    def _members(self, node: Node, depth: int) -> str:
        """In the order of their names, as the template shows them to the model."""
        required = node.get("required", [])
        named = dict.fromkeys(required, True) | node.get("properties", {})
        first = later = '""'  # the members from one on, without and with a comma before them
        for key in sorted(
            (key for key in named if named[key] is not False), key=str.lower, reverse=True
        ):
            name = literal(key) if BARE_KEY.fullmatch(f"{{{key}:", 1) else _spelled(key)
            member = self._add(
                self._name, f'{name} ":" {self._value(named[key], depth + 1)} {later}'
            )
            is_optional = key not in required
            first = self._add(self._name, member + f" | {first}" * is_optional)
            later = self._add(self._name, f'"," {member}' + f" | {later}" * is_optional)
        return first


def _spelled(value: Any) -> str:
    if isinstance(value, str):
        return f"quote {literal(value)} quote"
    return "any" if isinstance(value, dict | list) else literal(json.dumps(value))
