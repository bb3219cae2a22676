"""The grammar of a call's arguments in the form that xml_calls.py reads.

It holds what the schema says of each argument. What that says of several together is checked on the
finished call.
"""

import json
import math
from typing import Any

from rlx_run.text.grammar.lark import ANYTHING, literal
from rlx_run.text.grammar.schema import as_data, prepared, subschemas
from rlx_run.text.grammar.schema_branches import branches, literals
from rlx_run.text.grammar.schema_rewrites import Node
from rlx_run.text.tools.argument_rules import ArgumentRules, any_of
from rlx_run.text.tools.xml_calls import takes_raw_text

AFTER_VALUE = "\n</parameter>\n"
WORDS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
SHARED_RULES = [
    f'RAW_TEXT: {ANYTHING} & ~({ANYTHING} "</parameter>" {ANYTHING})',
    r'ANY_KEY: "<parameter=" /[^<>\n]+/ ">\n"',
]


class XmlRules(ArgumentRules):
    def _arguments(self, node: Node) -> str:
        others, required = node.get("additionalProperties", True), node.get("required", [])
        named = node.get("properties", {})
        named = named | {key: others for key in required if key not in named}
        if not named:
            return '""' if others is False else f"(ANY_KEY {any_of(self._values(others))})*"
        parts = []
        for key, schema in named.items():
            if ">" in key or "\n" in key:
                raise ValueError(f"this model's calls cannot have a parameter named {key!r:.40}")
            if (values := self._values(schema)) or key in required:
                opening = literal(f"<parameter={key}>\n")
                parts.append(f"({opening} {any_of(values)})" + "?" * (key not in required))
        return " ".join(parts) or '""'

    def _values(self, schema: Any) -> list[str]:
        """Text ends only at the closing tag, so the two are one token of the grammar."""
        values = []
        for branch in branches(schema, self._root):
            least, most = int(branch.get("minLength", 0)), branch.get("maxLength", math.inf)
            listed = literals(branch)
            if listed is not None or (listed := WORDS.get(str(branch.get("type")))):
                fitting = (v for v in listed if not isinstance(v, str) or least <= len(v) <= most)
                values += [literal(text + AFTER_VALUE) for v in fitting for text in _spellings(v)]
            elif takes_raw_text(branch):
                sized = rf"/(.|\n){{{least},{'' if most == math.inf else int(most)}}}/"
                text = f"(RAW_TEXT & {sized}) {literal(AFTER_VALUE)}"
                values.append(self._add(self._name.upper(), text))
            else:
                as_json = self._add(
                    self._name, f"%json {prepared(self._alone(branch), self._loose)}"
                )
                values.append(f"{as_json} {literal(AFTER_VALUE)}")
        return values

    def _alone(self, branch: Node) -> Node:
        """A schema of its own, whose references still lead into the whole."""
        if not any("$ref" in node for node in subschemas(branch)):
            return branch
        whole = {key: value for key, value in self._root.items() if key not in ("$id", "$schema")}
        alone = as_data(branch | {"$defs": {"whole": whole}})
        for node in subschemas(alone):
            if node.get("$ref", "").partition("/")[0] == "#":
                node["$ref"] = "#/$defs/whole" + node["$ref"][1:]
        return alone


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    return [json.dumps(value, ensure_ascii=False), *[str(value)] * isinstance(value, bool | None)]
