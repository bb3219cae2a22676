"""The kinds of value that options take, and how each is checked."""

import datetime
import json
import math
import numbers
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from rlx_run.files import expanded, parse_json, read_text

T = TypeVar("T")
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_BYTES = 1 << 20
FUNCTION_KEYS = {"type", "name", "description", "strict", "return"}


@dataclass(frozen=True)
class Kind:
    """The values that an option takes. `clean` normalizes one, or raises ValueError."""

    typed_as: Any  # on the command line
    metavar: str | None
    expected: str
    clean: Callable[[Any], Any]


def _checked(value: T, acceptable: bool) -> T:
    if not acceptable:
        raise ValueError
    return value


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def whole(low: int, high: float = math.inf) -> Kind:
    span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"

    def clean(value: Any) -> int:
        return int(_checked(value, _is_number(value, numbers.Integral) and low <= value <= high))

    return Kind(int, "N", f"a whole number {span}", clean)


def real(low: float, high: float, *, above: bool = False) -> Kind:
    span = f"above {low} and at most {high}" if above else f"from {low} to {high}"

    def clean(value: Any) -> float:
        inside = _is_number(value, numbers.Real) and low <= value <= high
        return float(_checked(value, inside and not (above and value == low)))

    return Kind(float, "X", f"a number {span}", clean)


def choice(*names: str) -> Kind:
    by_folded = {name.casefold(): name for name in names}

    def clean(value: Any) -> str:
        return by_folded[_checked(str(value).casefold(), str(value).casefold() in by_folded)]

    return Kind(str, "|".join(names), f"one of {', '.join(names)}", clean)


def path(metavar: str = "FILE") -> Kind:
    def clean(value: Any) -> str:
        name = _checked(os.fspath(value), value != "")
        return str(expanded(name)) if name.startswith("~") else name

    return Kind(str, metavar, "a name", clean)


def word(metavar: str) -> Kind:
    def clean(value: Any) -> str:
        return _checked(str(value).strip(), isinstance(value, str) and bool(value.strip()))

    return Kind(str, metavar, "text that is not empty", clean)


def several(metavar: str, pattern: str, expected: str) -> Kind:
    """Several, in lower case."""

    def clean(value: Any) -> tuple[str, ...]:
        given = tuple(name.lower().removesuffix("/") for name in value)
        _checked(given, all(re.fullmatch(pattern, name) for name in given))
        return given

    return Kind(list[str], metavar, expected, clean)


def repeatable(kind: Kind) -> Kind:
    def clean(values: Any) -> tuple[Any, ...]:
        return tuple(map(kind.clean, values))

    return Kind(list[str], kind.metavar, kind.expected, clean)


def _devices(value: Any) -> tuple[str, ...]:
    listed = value.split(",") if isinstance(value, str) else list(value)
    one = choice("cpu", "reference", "auto", "gpu")
    return tuple(one.clean(str(name).strip()) for name in _checked(listed, bool(listed)))


def _choices(value: Any) -> tuple[str, ...]:
    choices = (value,) if isinstance(value, str) else tuple(value)
    _checked(choices, bool(choices) and all(isinstance(one, str) and one for one in choices))
    return _bounded(choices)


def _stop_strings(value: Any) -> tuple[str, ...]:
    stops = (value,) if isinstance(value, str) else tuple(value)
    fit = all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops)
    _checked(stops, fit and len(stops) <= MAX_STOP_STRINGS)
    return stops


def _date(value: Any) -> str:
    today = str(value).casefold() == "today"
    return str(datetime.date.today() if today else datetime.date.fromisoformat(str(value)))


def _size(value: Any) -> int:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?\s*", str(value).lower())
    if match is None:
        raise ValueError
    number, prefix, binary = match.groups()
    size = int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    return _checked(size, size > 0)


def _biases(value: Any) -> dict[int, float]:
    if isinstance(value, str):
        value = dict(pair.split("=") for pair in value.split(","))
    biases = {int(token): float(bias) for token, bias in dict(value).items()}
    _checked(biases, all(token >= 0 and abs(bias) <= 100 for token, bias in biases.items()))
    return biases


def _bounded(value: T) -> T:
    """JSON data of a size that a grammar can be built from."""
    try:
        encoded = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError from None
    return _checked(value, len(encoded) <= MAX_GRAMMAR_BYTES)


def _json_or_its_file(value: Any, flag: str) -> Any:
    if isinstance(value, str) and value.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        return parse_json(value.lstrip("\ufeff"), flag)
    if isinstance(value, str | os.PathLike):
        return parse_json(read_text(expanded(value)), expanded(value))
    return value


def _schema(value: Any) -> Any:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value
    schema = _json_or_its_file(value, "--schema")
    return _bounded(_checked(schema, isinstance(schema, dict)))


class GrammarText(str):
    """A grammar that has been read, and so is never again taken for the name of a file."""


def _grammar(value: Any) -> GrammarText:
    is_text = isinstance(value, GrammarText) or re.search(
        r"::=|\n|^\s*\??start\s*:", os.fspath(value)
    )
    return _bounded(GrammarText(value if is_text else read_text(expanded(value))))


def _tools(value: Any) -> tuple[dict[str, Any], ...]:
    tools = _json_or_its_file(value, "--tools")
    if isinstance(tools, dict):
        tools = tools["tools"] if list(tools) == ["tools"] else [tools]
    taken = set()
    for tool in tools:
        function = dict(tool).get("function", tool)
        fits = dict(tool).get("type", "function") == "function" and isinstance(function, dict)
        parameters = _checked(function, fits).get("parameters") or {}
        _checked(tool, isinstance(parameters, dict) and parameters.get("type") in ("object", None))
        # Under another key, such as input_schema, they would not be enforced.
        _checked(tool, "parameters" in function or not function.keys() - FUNCTION_KEYS)
        name = function.get("name")
        taken.add(
            _checked(name, bool(re.fullmatch(r"[\w.:/-]{1,128}", name)) and name not in taken)
        )
    return _bounded(tuple(tools))


def _tool_choice(value: Any) -> str:
    match value:
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ValueError


FLAG = Kind(bool, None, "True or False", lambda value: _checked(value, isinstance(value, bool)))
TEXT = Kind(str, "TEXT", "text", lambda value: _checked(value, isinstance(value, str)))
DATE = Kind(str, "DATE", "a date such as 2025-01-31, or 'today'", _date)
THREAD_COUNTS = Kind(
    str,
    "N[,N...]",
    "whole numbers from 1 to 1024, with commas between",
    lambda value: tuple(whole(1, 1024).clean(int(word)) for word in str(value).split(",")),
)
DEVICES = Kind(str, "DEVICE", "cpu, gpu, auto, reference, or several with commas between", _devices)
STOPS = Kind(
    list[str],
    "TEXT",
    f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
    _stop_strings,
)
# The library also takes a LlamaBaseConfig here, which the builder checks.
CONFIG = Kind(str, "FILE", "a name", lambda value: _checked(value, value != ""))
SIZE = Kind(str, "SIZE", "a size such as 500MB or 2GiB", _size)
BIASES = Kind(str, "ID=X,...", "token ids, each with a number from -100 to 100", _biases)
SCHEMA = Kind(str, "FILE|JSON", "a JSON Schema of at most 1 MiB, or a Pydantic class", _schema)
REGEX = Kind(str, "PATTERN", "text of at most 1 MiB", lambda value: _bounded(TEXT.clean(value)))
CHOICES = Kind(list[str], "TEXT", "one or more texts, none empty, of 1 MiB at most", _choices)
GRAMMAR = Kind(str, "FILE", "a GBNF or Lark grammar of at most 1 MiB", _grammar)
TOOLS = Kind(
    str,
    "FILE",
    'a list of functions, each with its own "name" and an object\'s "parameters"',
    _tools,
)
TOOL_CHOICE = Kind(str, "CHOICE", "auto, none, required, or the name of a tool", _tool_choice)
ORIGINS = several("ORIGIN", r"\*|[\w-]+://[^/\s]+", "* or an origin, such as https://example.com")
HOSTS = several("NAME", r"[\w.-]+|\[[\w:]+\]", "a host's name, with no port")
