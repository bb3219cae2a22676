"""Tools, schemas, bodies and rows that several test files send."""

import json

from rlx_run import load
from support import BONSAI, outcome

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
CITY["additionalProperties"] = False
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
ENDLESS = {"prompt": "x", "max_tokens": 100_000, "ignore_eos": True, "temperature": 2}
SAMPLED = ["-w", BONSAI, "-n", 6, "--temperature", 1]
# A row that ends while it thinks would fail.
SAMPLED += ["--logit-bias", f"{load(BONSAI).tokenizer.id_of('<think>')}=-100"]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def records(text):
    return [outcome(json.loads(line)) for line in text.splitlines()]


def chained_schema(count):
    chain = {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(count)}
    return {"$ref": "#/$defs/0", "$defs": chain | {str(count): {"type": "null"}}}


def chained_grammar(count):
    return "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(count)) + f'r{count}: "a"'
