"""Makes MiniJinja, which is quick to start and meters its work, render as Python's Jinja2 does."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

MAX_WIDTH = 1024  # of padding, which would otherwise multiply the size of a value
MAX_JSON_INDENT = 16
# MiniJinja has `replace`, `join` and `format`, and meters what they make. Python does the rest.
TEXT_METHODS = {name for name in dir(str) if not name.startswith("_")}
TEXT_METHODS -= {"replace", "join", "format", "format_map", "encode", "maketrans", "translate"}
PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")
# MiniJinja lacks these, or differs. Jinja2 is imported only when a template uses one.
JINJA2_FILTERS = (
    "center", "e", "escape", "filesizeformat", "float", "forceescape", "int", "pprint", "truncate",
    "urlencode", "wordcount", "wordwrap", "xmlattr",
)  # fmt: skip
KEYWORDS = {"and", "or", "not", "in", "is", "if", "elif", "else", "for", "set", "call", "do"}

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(rf"{_STRING}|\w+|\s+|%\}}|.", re.S)
_TAG_START = re.compile(r"\{#.*?(?:#\}|\Z)|\{%[-+]?\s*raw\b.*?(?:endraw|\Z)|(\{[{%])", re.S)
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_TEXT_CALL = re.compile(rf"\.({'|'.join(sorted(TEXT_METHODS))})\(")
_TEST_OF_UNDEFINED = re.compile(r"is\s+(not\s+)?(iterable|sequence)\b")


@lru_cache(8)
def adapted(source: str) -> str:
    """The same template, with what MiniJinja lacks said in what it has."""
    pieces, at = [], 0
    while found := _TAG_START.search(source, at):
        if tag := _GENERATION.match(source, found.start()):  # which only marks text for training
            body = "endwith" if tag[2] else "with _generation = true"
            pieces += [source[at : found.start()], tag[1], body, tag[3]]
            at = tag.end()
        else:
            pieces.append(source[at : found.end()])
            at = _adapt_tag(source, found.end(), pieces) if found[1] else found.end()
    return "".join([*pieces, source[at:]])


def _adapt_tag(source: str, at: int, pieces: list[str]) -> int:
    """`x.y.rsplit(` becomes `_text(x.y).rsplit(`. Returns where the tag ends."""
    starts = [len(pieces)]  # of the operand that is being read, at each depth of brackets
    for match in _TOKEN.finditer(source, at):
        token = match[0]
        if len(starts) == 1 and (token == "%}" or source.startswith("}}", match.start())):
            pieces.append(source[match.start() : match.start() + 2])
            return match.start() + 2
        if token == "." and _TEXT_CALL.match(source, match.start()) and starts[-1] < len(pieces):
            pieces[starts[-1]] = f"_text({pieces[starts[-1]]}"
            pieces.append(")")
        elif token == "is" and _TEST_OF_UNDEFINED.match(source, match.start()):
            pieces.append("|default([]) ")  # Python is given None for both, and they differ here
        pieces.append(token)
        if token in ("(", "[", "{"):
            starts.append(len(pieces))
        elif token in (")", "]", "}") and len(starts) > 1:
            starts.pop()
        elif token.isspace():
            starts[-1] += starts[-1] == len(pieces) - 1
        elif token in KEYWORDS or not (token[0].isalnum() or token[0] in "_.'\""):
            starts[-1] = len(pieces)
    return len(source)


class Helpers:
    """What one rendering may call in Python, where MiniJinja's fuel does not count."""

    def __init__(self, characters: int) -> None:
        self._characters_left = characters

    def environment_settings(self) -> dict[str, Any]:
        borrowed = {name: partial(self._jinja2_filter, name) for name in JINJA2_FILTERS}
        return {
            "filters": {"tojson": self._to_json, **borrowed},
            "tests": {
                "iterable": lambda value: isinstance(value, Iterable),
                "sequence": lambda value: isinstance(value, Sequence | Mapping),
                "callable": callable,
            },
            "globals": {"_text": lambda x: self._methods_of(x) if isinstance(x, str) else x},
        }

    def _methods_of(self, text: str) -> object:
        def call(name: str, *arguments: Any, **keywords: Any) -> Any:
            if name in PADDING_METHODS:
                self._check_widths(*arguments, *keywords.values())
            self._spend(len(text) * (MAX_WIDTH if name == "expandtabs" else 1))
            return getattr(text, name)(*arguments, **keywords)

        return _Methods(call)

    def _jinja2_filter(self, name: str, value: Any, *arguments: Any, **keywords: Any) -> Any:
        import jinja2

        if name == "center":
            self._check_widths(*arguments, *keywords.values())
        texts = [one for one in (*arguments, *keywords.values()) if isinstance(one, str)]
        self._spend(1000 + len(str(value)) * max(map(len, texts), default=10))
        result = jinja2.Environment().call_filter(name, value, arguments, keywords)
        return str(result) if isinstance(result, str) else result

    def _to_json(
        self,
        value: Any,
        ensure_ascii: bool = False,
        indent: int | str | None = None,
        separators: list[str] | None = None,
        sort_keys: bool = False,
    ) -> str:
        comma, colon = separators or ("," if indent is not None else ", ", ": ")
        width = len(indent) if isinstance(indent, str) else indent or 0
        if max(width, len(comma), len(colon)) > MAX_JSON_INDENT:
            raise ValueError("tojson was given too wide an indent or separator")
        settings: dict[str, Any] = {"indent": indent, "separators": (comma, colon)}
        text = json.dumps(value, ensure_ascii=ensure_ascii, sort_keys=sort_keys, **settings)
        self._spend(len(text))
        return text

    def _check_widths(self, *values: Any) -> None:
        if any(isinstance(value, int) and value > MAX_WIDTH for value in values):
            raise ValueError(f"it pads a text to more than {MAX_WIDTH} characters")

    def _spend(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise ValueError("it ran out of fuel")


class _Methods:
    """Offers a template the methods of a text, and no other attribute."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Any:
        if name not in TEXT_METHODS:
            raise AttributeError(name)
        return partial(self._call, name)
