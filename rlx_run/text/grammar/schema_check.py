"""Checks a finished value against the parts of a JSON Schema that a grammar cannot hold."""

import json
import math
import re
import time
from collections.abc import Iterator
from typing import Any

import jsonschema
import referencing
import regex
from llguidance import LLMatcher, LLTokenizer

from rlx_run.errors import Message, SchemaNotMetError
from rlx_run.text.grammar.compiler import compiled
from rlx_run.text.grammar.schema import prepared, subschemas
from rlx_run.text.grammar.schema_rewrites import FREE_FORMATS, INTEGER_FORMATS, Node

MAX_SECONDS = 2  # references can branch, and patterns backtrack, without end
MAX_PATTERN_LENGTH, MAX_PATTERN_REPEATS = 4096, 1_000_000


class SchemaCheck:
    def __init__(self, schema: Node) -> None:
        """Raises ValueError for a schema that it could not apply."""
        self._schema, self._deadline = schema, 0.0
        draft: Any = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
        try:
            draft.check_schema(schema, format_checker=None)
        except jsonschema.SchemaError as error:
            raise ValueError(f"at {error.json_path}, {error.message}") from None
        nodes = list(subschemas(schema))
        if any("patternProperties" in node for node in nodes):  # matched with no limit on time
            raise ValueError("patternProperties cannot be checked on a finished reply")
        self._patterns = {n["pattern"]: _compiled(n["pattern"]) for n in nodes if "pattern" in n}
        self._formats = {}
        for name in {node["format"] for node in nodes if "format" in node} - FREE_FORMATS:
            text = prepared({"type": "string", "format": name})
            grammar, problem = compiled(LLMatcher.grammar_from_json_schema(text))
            if not problem:
                self._formats[name] = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
            elif name not in INTEGER_FORMATS and any(
                node.get("format") == name and "pattern" not in node for node in nodes
            ):
                raise ValueError(problem)
        keywords = {name: self._timed(rule) for name, rule in draft.VALIDATORS.items()}
        keywords |= {"pattern": self._pattern, "format": self._format}
        extended = jsonschema.validators.extend(draft, keywords)  # type: ignore[no-untyped-call]
        # An empty registry, or a $ref could make it fetch an address.
        self._validator = extended(_without_drafts(schema), registry=referencing.Registry())

    def __call__(self, value: Any, name: str) -> None:
        self._deadline = time.monotonic() + MAX_SECONDS
        try:
            error = next(self._validator.iter_errors(value), None)
        except Exception as cause:  # a time-out, or a reference that loops or leads nowhere
            raise SchemaNotMetError(f"{name} could not be checked: {cause!r:.200}") from None
        if error:
            raise SchemaNotMetError(
                Message(
                    "{} does not meet the schema's {} at {}: {:.300}; say so in the prompt, or "
                    "try another {seed}",
                    name,
                    error.validator,
                    error.json_path,
                    error.message,
                )
            )

    def _timed(self, rule: Any) -> Any:
        def timed(*arguments: Any) -> Any:
            if time.monotonic() > self._deadline:
                raise TimeoutError
            return rule(*arguments)

        return timed

    def _pattern(self, validator: Any, pattern: str, value: Any, node: Node) -> Iterator[Exception]:
        seconds = max(0.001, self._deadline - time.monotonic())
        if isinstance(value, str) and not self._patterns[pattern].search(value, timeout=seconds):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")

    def _format(self, validator: Any, name: str, value: Any, node: Node) -> Iterator[Exception]:
        """By the grammar that enforces it elsewhere, so that the two agree."""
        if isinstance(value, str) and name in self._formats:
            spelled = list(json.dumps(value).encode())
            fits = self._formats[name].validate_tokens(spelled) == len(spelled)
        else:
            low, high = INTEGER_FORMATS.get(name, (-math.inf, math.inf))
            fits = not isinstance(value, int) or low <= value <= high
        if not fits:
            yield jsonschema.ValidationError(f"{value!r} is no {name}")


def _without_drafts(schema: Node) -> Node:
    """At a node with $schema, jsonschema would go back to its own keywords, which are not timed."""
    for node in subschemas(schema):
        node.pop("$schema", None)
    return schema


def _compiled(pattern: str) -> regex.Pattern[str]:
    repeats = math.prod(max(1, int(count)) for count in re.findall(r"\{(\d+)", pattern))
    if len(pattern) > MAX_PATTERN_LENGTH or repeats > MAX_PATTERN_REPEATS:  # they are unrolled
        raise ValueError(f"the pattern {pattern!r:.40} is too large to check")
    try:
        return regex.compile(pattern, cache_pattern=False)
    except regex.error as error:
        raise ValueError(f"the pattern {pattern!r:.40} is not valid: {error}") from None
