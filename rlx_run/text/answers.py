"""The right answers that people write in a column, and how a model's are compared with them."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from decimal import Context, Decimal
from typing import Any, NamedTuple

from rlx_run.errors import Message, RlxError, UsageError
from rlx_run.files import parse_json
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.cells import cell_text, json_text
from rlx_run.text.grammar.schema import as_data
from rlx_run.text.grammar.schema_branches import (
    branches,
    has_type_of,
    literals,
    top_level_properties,
)
from rlx_run.text.row_template import folded

# A number with a zero in front, such as 007, is a code, and so stays text.
NUMBER = re.compile(r"[+-]?(0|[1-9][0-9]{0,40}|(?=\.))(\.[0-9]{1,40})?(e[+-]?[0-9]{1,2})?")
QUOTES = "\"'`\u2018\u2019\u201c\u201d"
DEEPEST = 20


def normal(value: Any, depth: int = 0) -> str:
    """Without what tells no two short answers apart: case, spacing, quotes and a full stop."""
    text = folded(unicodedata.normalize("NFKC", cell_text(value)))
    if text.startswith(("[", "{")) and depth < DEEPEST:
        with suppress(RlxError):
            parsed = parse_json(text, "an answer")
            if isinstance(parsed, list):
                return "[" + ", ".join(normal(one, depth + 1) for one in parsed) + "]"
            pairs = (f"{key}: {normal(one, depth + 1)}" for key, one in sorted(parsed.items()))
            return "{" + ", ".join(pairs) + "}"
    text = text.lstrip(QUOTES + " ").rstrip(QUOTES + " .") or text
    return f"{Decimal(text).normalize(Context(prec=100)):f}" if NUMBER.fullmatch(text) else text


class Field:
    """A column of right answers, for the whole reply or for one property of it."""

    def __init__(
        self,
        column: str,
        key: str | None,
        labels: Sequence[str],
        schemas: Sequence[Any] = (),
        place: int = 0,
    ) -> None:
        """If there are `labels`, no other answer is possible. The rest is about the property."""
        self.column, self.key, self.labels = column, key, labels
        self._schemas, self.place = schemas, place
        self._exact = {label.strip(): label for label in labels} | {one: one for one in labels}
        self._by_normal = {normal(label): label for label in reversed(labels)}

    def reading(self, value: Any) -> str:
        """The label that it means, or else its normal form."""
        text = cell_text(value)
        if (label := self._exact.get(text, self._exact.get(text.strip()))) is not None:
            return label
        return self._by_normal.get(plain := normal(text), plain)

    def is_possible(self, cell: str) -> bool:
        return not (self.labels and cell.strip()) or self.reading(cell) in self._exact

    def value(self, cell: str) -> Any:
        """What a model would write for it in JSON."""
        text = self.reading(cell) if self.labels else cell.strip()
        with suppress(RlxError):
            is_word = normal(text) in ("true", "false") or NUMBER.fullmatch(text)
            parsed = parse_json(normal(text) if is_word else text or "null", "a cell")
            typed = (one for one in self._schemas if "type" in one or literals(one))
            if any(_allows(one, parsed) for one in typed):
                return parsed
        return text


class Answer(NamedTuple):
    """A reply, as it is scored."""

    text: str = ""
    probability: float | None = None
    error: str = ""


class AnswerKey:
    """The columns that hold the right answers to one kind of request."""

    def __init__(self, columns: Sequence[str], options: GenerationOptions) -> None:
        """With a schema, a column is named like its property, or is given as COLUMN=PROPERTY."""
        schema = as_data(options.schema) if options.schema else {}
        if properties := top_level_properties(schema):
            self.fields = [_property_field(column, properties, schema) for column in columns]
        elif len(columns) > 1:
            raise UsageError(Message("{expected} may be repeated only for a {schema}'s properties"))
        else:
            labels = options.choice or _labels(_branches(schema, schema))
            self.fields = [Field(column, None, labels) for column in columns]
        self.columns = [field.column for field in self.fields]

    def expected(self, cells: Sequence[str], where: str) -> tuple[str, ...] | None:
        """The right answer in each field, or None if nobody has labelled this row."""
        for field, cell in zip(self.fields, cells, strict=True):
            if not field.is_possible(cell):
                raise RlxError(
                    f"{where} has {cell!r:.80} as its {field.column}, but the model can answer "
                    f"only {', '.join(field.labels):.300}"
                )
        if not any(cell.strip() for cell in cells):
            return None
        return tuple(field.reading(cell) for field, cell in zip(self.fields, cells, strict=True))

    def given(self, answer: Answer) -> tuple[str, ...] | None:
        """The model's answer in each field, or None if it has none."""
        if answer.error:
            return None
        if self.fields[0].key is None:
            return (self.fields[0].reading(answer.text),)
        with suppress(RlxError):
            if isinstance(parsed := parse_json(answer.text, "the answer"), dict):
                return tuple(field.reading(parsed.get(field.key)) for field in self.fields)
        return None

    def reply(self, cells: Sequence[str]) -> str:
        """What a model that is right would write."""
        if (first := self.fields[0]).key is None:
            return first.reading(cells[0]) if first.labels else cells[0].strip()
        pairs = sorted(zip(self.fields, cells, strict=True), key=lambda pair: pair[0].place)
        return json.dumps(
            {field.key: field.value(cell) for field, cell in pairs}, ensure_ascii=False
        )


def _property_field(given: str, properties: list[str], root: Any) -> Field:
    by_name = {folded(name): name for name in properties} | {name: name for name in properties}
    column, _, name = given.rpartition("=")
    if not column or given in by_name:
        column = name = given
    key = by_name.get(name, by_name.get(folded(name)))
    if key is None and len(properties) > 1:
        raise UsageError(
            Message(
                "{expected} {!r:.80} is no property of the {schema}; name one as COLUMN=PROPERTY, "
                "where the properties are {}",
                given,
                ", ".join(properties),
            )
        )
    key = key or properties[0]
    parts = (branch.get("properties", {}).get(key) for branch in _branches(root, root))
    schemas = [one for part in parts for one in _branches(part, root)]
    return Field(column, key, _labels(schemas), schemas, properties.index(key))


def _branches(schema: Any, root: Any) -> list[Any]:
    with suppress(ValueError):  # With too many alternatives, it is taken to allow anything.
        return branches(schema, root)
    return [{}]


def _labels(schemas: list[Any]) -> list[str]:
    """All that they allow, if that is a list."""
    labels = list[str]()
    for schema in schemas:
        listed = {"boolean": [True, False], "null": []}.get(
            str(schema.get("type")), literals(schema)
        )
        if listed is None:
            return []
        labels += (json_text(one) for one in listed if one is not None)
    return list(dict.fromkeys(labels))


def _allows(schema: Any, value: Any) -> bool:
    listed = literals(schema)
    return has_type_of(value, schema) and (listed is None or value in listed)
