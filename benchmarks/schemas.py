"""Varied JSON Schemas, from a seed."""

import random
from typing import Any

Schema = dict[str, Any]
LEAVES: list[Schema] = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -5, "maximum": 120},
    {"type": "integer", "minimum": 10, "maximum": 99, "multipleOf": 3},
    {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    {"type": "string", "maxLength": 20},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "pattern": "^[а-я]{1,5}$"},  # noqa: RUF001
    {"type": "string", "format": "date"},
    {"enum": ["déjà vu", "東京", "😀", 'a "quote"', None, 3]},
    {"const": {"fixed": [1, "é"]}},
    {"$ref": "#/$defs/colour"},
    {"anyOf": [{"$ref": "#/$defs/point"}, {"type": "null"}]},
]
DEFINITIONS = {
    "colour": {"enum": ["red", "green", "blue"]},
    "point": {
        "type": "array",
        "prefixItems": [LEAVES[1], LEAVES[1]],
        "minItems": 2,
        "items": False,
    },
}
NAMES = ["name", "age", "city", "größe", "名前", "tags", "is ok", "score"]


def varied_schema(seed: int) -> Schema:
    rng = random.Random(seed)

    def record(depth: int) -> Schema:
        properties = {name: value(depth - 1) for name in rng.sample(NAMES, rng.randint(1, 4))}
        required = list(properties)[: rng.randint(1, 4)]
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }

    def value(depth: int) -> Schema:
        match rng.randrange(4) if depth else None:
            case 0:
                return record(depth)
            case 1:
                return {"type": "array", "items": value(depth - 1), "minItems": 1, "maxItems": 3}
        return rng.choice(LEAVES)

    return record(3) | {"$defs": DEFINITIONS}
