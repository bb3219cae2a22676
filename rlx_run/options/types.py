"""The types of value that options take, and how each is checked."""

import codecs
import datetime
import json
import math
import numbers
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeVar

from rlx_run.errors import Option
from rlx_run.files import expanded, parse_json, reachable, read_text

T = TypeVar("T")
MAX_ADAPTERS, MAX_STRENGTH = 16, 100
MAX_OFFSET = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_GRAMMAR_BYTES = 1 << 20
DEVICE_NAMES = ("cpu", "gpu", "auto", "reference")
FUNCTION_KEYS = {"type", "name", "description", "strict", "return"}
SWITCH_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True)
SWITCH_WORDS |= dict.fromkeys(("0", "false", "no", "off"), False)


@dataclass(frozen=True)
class OptionType:
    """The values that an option takes. `clean` normalizes one, or raises ValueError."""

    cli_type: type  # bool, int, float, str, or list for a flag that may be repeated
    metavar: str | None
    expected: str  # for the error message
    clean: Callable[[Any], Any]
    annotation: str = "str"  # of the keyword argument in Python
    choices: tuple[str, ...] = ()
    alone: str | None = None  # the choice that the flag means if none follows it
    takes_table: bool = False  # in the settings file, where a table is otherwise a section

    def parse(self, value: Any) -> Any:
        """Turns typed text into a number or a bool. Other text is left for `clean` to refuse."""
        if isinstance(value, str) and self.cli_type in (bool, int, float):
            with suppress(KeyError, ValueError):
                is_switch = self.cli_type is bool
                return SWITCH_WORDS[value.strip().lower()] if is_switch else self.cli_type(value)
        return value


def _checked(value: T, acceptable: bool) -> T:
    if not acceptable:
        raise ValueError
    return value


def _is_number(value: Any, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _listed(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


def integer(minimum: int, maximum: float = math.inf) -> OptionType:
    span = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"

    def clean(value: Any) -> int:
        inside = _is_number(value, numbers.Integral) and minimum <= value <= maximum
        return int(_checked(value, inside))

    return OptionType(int, "N", f"a whole number {span}", clean, "int")


def number(minimum: float, maximum: float, *, above: bool = False) -> OptionType:
    span = f"above {minimum} and at most {maximum}" if above else f"from {minimum} to {maximum}"

    def clean(value: Any) -> float:
        inside = _is_number(value, numbers.Real) and minimum <= value <= maximum
        return float(_checked(value, inside and not (above and value == minimum)))

    return OptionType(float, "X", f"a number {span}", clean, "float")


def choice(*names: str) -> OptionType:
    by_folded = {name.casefold(): name for name in names}

    def clean(value: Any) -> str:
        return by_folded[_checked(str(value).casefold(), str(value).casefold() in by_folded)]

    return OptionType(str, "|".join(names), f"one of {', '.join(names)}", clean, choices=names)


def path(metavar: str = "FILE") -> OptionType:
    def clean(value: Any) -> str:
        name = _checked(os.fspath(value), value != "")
        return str(expanded(name)) if name.startswith("~") else reachable(name)

    return OptionType(str, metavar, "a name", clean, "str | PathLike[str]")


def word(metavar: str) -> OptionType:
    def clean(value: Any) -> str:
        return _checked(str(value).strip(), isinstance(value, str) and bool(value.strip()))

    return OptionType(str, metavar, "text that is not empty", clean)


def several(metavar: str, pattern: str, expected: str) -> OptionType:
    """A list of names that match a pattern, which are put in lower case."""

    def clean(value: Any) -> tuple[str, ...]:
        given = tuple(name.lower().removesuffix("/") for name in _listed(value))
        _checked(given, all(re.fullmatch(pattern, name) for name in given))
        return given

    return OptionType(list, metavar, expected, clean)


def repeatable(item: OptionType) -> OptionType:
    def clean(values: Any) -> tuple[Any, ...]:
        return tuple(map(item.clean, _listed(values)))

    return OptionType(list, item.metavar, item.expected, clean)


def _integers(value: Any) -> list[int]:
    return [int(word) for word in re.split(r"\s*,\s*|\s+", str(value).strip("[] \t\r\n"))]


def _thread_counts(value: Any) -> tuple[int, ...]:
    return tuple(map(integer(1, 1024).clean, _integers(value)))


def _devices(value: Any) -> tuple[str, ...]:
    listed = value.split(",") if isinstance(value, str) else list(value)
    one = choice(*DEVICE_NAMES)
    return tuple(one.clean(str(name).strip()) for name in _checked(listed, bool(listed)))


def _choices(value: Any) -> tuple[str, ...]:
    choices = _listed(value)
    _checked(choices, bool(choices) and all(isinstance(one, str) and one for one in choices))
    return _bounded(choices)


class Lora(NamedTuple):
    path: str
    strength: float = 1.0

    @classmethod
    def of(cls, value: Any) -> "Lora":
        """From FILE[:STRENGTH], or from a pair. A path may have colons of its own."""
        if isinstance(value, str | os.PathLike):
            name, _, ending = os.fspath(value).rpartition(":")
            has_strength = name and re.fullmatch(r"\s*[-+]?[\d.,]+(e[-+]?\d+)?\s*", ending, re.I)
            is_whole = not has_strength or os.path.exists(value)  # noqa: PTH110 - never raises
            value = (value, 1) if is_whole else (name, float(ending))
        name, strength = value
        return cls(path().clean(name), number(-MAX_STRENGTH, MAX_STRENGTH).clean(strength))


def _loras(value: Any) -> tuple[Lora, ...]:
    is_pair = isinstance(value, tuple) and len(value) == 2 and _is_number(value[1], numbers.Real)
    given = (value,) if is_pair or isinstance(value, os.PathLike) else _listed(value)
    return tuple(map(Lora.of, _checked(given, len(given) <= MAX_ADAPTERS)))


def _truncation(value: Any) -> str | None:
    if isinstance(value, bool):
        return "tail" if value else None
    return str(PARTS.clean(value))


def _stop_strings(value: Any) -> tuple[str, ...]:
    stops = _listed(value)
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
    digits, prefix, binary = match.groups()
    size = int(float(digits) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    return _checked(size, size > 0)


def _are_names(value: Any) -> bool:
    """Whether it is text or a path, or several, as a repeated flag gives them."""
    items = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(item, str | os.PathLike) for item in items)


def _biases(value: Any) -> dict[int, float]:
    if _are_names(value):
        value = dict(pair.split("=") for pair in ",".join(_listed(value)).split(","))
    biases = {int(token): float(bias) for token, bias in dict(value).items()}
    _checked(biases, all(token >= 0 and abs(bias) <= 100 for token, bias in biases.items()))
    return biases


def _offsets(value: Any) -> dict[str, float] | None:
    if _are_names(value):
        value = dict(pair.rsplit("=", 1) for pair in _listed(value))
    limited = number(-MAX_OFFSET, MAX_OFFSET).clean
    return {TEXT.clean(label): limited(float(x)) for label, x in dict(value).items()} or None


def _encoding(value: Any) -> str:
    try:
        "".encode(value)  # which refuses a codec that is not for text
        return codecs.lookup(value).name
    except LookupError:
        raise ValueError from None


def _bounded(value: T) -> T:
    """JSON data of a size that a grammar can be built from."""
    try:
        encoded = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except RecursionError:
        raise ValueError from None
    return _checked(value, len(encoded) <= MAX_GRAMMAR_BYTES)


def _json_or_its_file(value: Any, option: Option) -> Any:
    if isinstance(value, str) and value.lstrip("\ufeff \t\r\n").startswith(("{", "[")):
        return parse_json(value.lstrip("\ufeff"), option)
    if isinstance(value, str | os.PathLike):
        return parse_json(read_text(expanded(value)), expanded(value))
    return value


def _schema(value: Any) -> Any:
    if isinstance(value, type) and hasattr(value, "model_json_schema"):
        return value
    schema = _json_or_its_file(value, Option("schema"))
    return _bounded(_checked(schema, isinstance(schema, dict)))


class GrammarText(str):
    """A grammar that has been read, and so is never again taken for the name of a file."""


def _grammar(value: Any) -> GrammarText:
    is_text = isinstance(value, GrammarText) or re.search(
        r"::=|\n|^\s*\??start\s*:", os.fspath(value)
    )
    return _bounded(GrammarText(value if is_text else read_text(expanded(value))))


def _tools_in(value: Any) -> list[Any]:
    tools = _json_or_its_file(value, Option("tools"))
    if isinstance(tools, dict):
        tools = tools["tools"] if list(tools) == ["tools"] else [tools]
    return list(tools)


def _tools(value: Any) -> tuple[dict[str, Any], ...]:
    sources = value if isinstance(value, list | tuple) and _are_names(value) else [value]
    tools = [tool for source in sources for tool in _tools_in(source)]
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


def _variables(value: Any) -> dict[str, Any] | None:
    given = parse_json(value, Option("chat_template_kwargs")) if isinstance(value, str) else value
    return _bounded(_checked(given, isinstance(given, dict))) or None


def _tool_choice(value: Any) -> str:
    match value:
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            return name
    raise ValueError


def _instance(of: Any) -> Callable[[Any], Any]:
    return lambda value: _checked(value, isinstance(value, of))


TEXTS = "str | Sequence[str]"
FLAG = OptionType(bool, None, "True or False", _instance(bool), "bool")
TEXT = OptionType(str, "TEXT", "text", _instance(str))
DATE = OptionType(str, "DATE", "a date such as 2025-01-31, or 'today'", _date, "str | date")
PARTS = choice("head", "tail", "middle")
TRUNCATION = replace(PARTS, clean=_truncation, annotation="bool | str", alone="tail")
TOKEN_IDS = OptionType(str, "1,2,3", "whole numbers with commas between", _integers)
THREAD_COUNTS = OptionType(
    str, "N[,N...]", "whole numbers from 1 to 1024, with commas between", _thread_counts
)
DEVICES = OptionType(
    str,
    "DEVICE",
    "cpu, gpu, auto, reference, or several with commas between",
    _devices,
    TEXTS,
    DEVICE_NAMES,
)
STOPS = OptionType(
    list,
    "TEXT",
    f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
    _stop_strings,
    TEXTS,
)
LORAS = OptionType(
    list,
    "FILE[:STRENGTH]",
    f"at most {MAX_ADAPTERS} names, each with any strength from -{MAX_STRENGTH} to {MAX_STRENGTH}, "
    "as in adapter.gguf:0.5",
    _loras,
    "str | PathLike[str] | Sequence[str | PathLike[str] | tuple[Any, float]]",
)
# The library also takes a LlamaBaseConfig here, which the builder checks.
CONFIG = OptionType(
    str,
    "FILE",
    "a name",
    lambda value: _checked(value, value != ""),
    "str | PathLike[str] | ModelConfig",
)
SIZE = OptionType(str, "SIZE", "a size such as 500MB or 2GiB", _size, "int | str")
BIASES = OptionType(
    list,
    "ID=X,...",
    "token ids, each with a number from -100 to 100",
    _biases,
    "Mapping[int, float] | Mapping[str, float] | str",
    takes_table=True,
)
OFFSETS = OptionType(
    list,
    "LABEL=X",
    f"labels, each with a number from -{MAX_OFFSET} to {MAX_OFFSET}, as in spam=1.5",
    _offsets,
    "Mapping[str, float] | str",
    takes_table=True,
)
ENCODING = OptionType(str, "NAME", "an encoding, such as cp1252 or utf-16", _encoding)
SCHEMA = OptionType(
    str,
    "FILE|JSON",
    "a JSON Schema of at most 1 MiB, or a Pydantic class",
    _schema,
    "type[Parsed] | Mapping[str, Any] | str | PathLike[str]",
    takes_table=True,
)
REGEX = OptionType(
    str, "PATTERN", "text of at most 1 MiB", lambda value: _bounded(TEXT.clean(value))
)
CHOICES = OptionType(
    list, "TEXT", "one or more texts, none empty, of 1 MiB at most", _choices, TEXTS
)
GRAMMAR = OptionType(
    str, "FILE", "a GBNF or Lark grammar of at most 1 MiB", _grammar, "str | PathLike[str]"
)
TOOLS = OptionType(
    list,
    "FILE",
    'a list of functions, each with its own "name" and an object\'s "parameters"',
    _tools,
    "Sequence[Mapping[str, Any]] | Mapping[str, Any] | str | PathLike[str]",
    takes_table=True,
)
TOOL_CHOICE = OptionType(
    str,
    "CHOICE",
    "auto, none, required, or the name of a tool",
    _tool_choice,
    "str | Mapping[str, Any]",
    takes_table=True,
)
VARIABLES = OptionType(
    str,
    "JSON",
    "a JSON object of at most 1 MiB",
    _variables,
    "Mapping[str, Any] | str",
    takes_table=True,
)
ORIGINS = several("ORIGIN", r"\*|[\w-]+://[^/\s]+", "* or an origin, such as https://example.com")
HOSTS = several("NAME", r"[\w.-]+|\[[\w:]+\]", "a host's name, with no port")
