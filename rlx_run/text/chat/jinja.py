"""Makes MiniJinja, which is quick to start and meters its work, render as Python's Jinja2 does."""

import datetime
import json
import pickle
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

import minijinja

from rlx_run.errors import RlxError
from rlx_run.text.chat.jinja_filters import FILTERS
from rlx_run.text.chat.jinja_syntax import TEXT_METHODS, adapted

# A template may run this many instructions, and more for each character of its input.
FUEL, FUEL_PER_CHARACTER = 1_000_000, 20
CHARACTERS_PER_FUEL = 10  # that it may pass through Python
MAX_FORMAT_LENGTH = 64
MAX_WIDTH = 1024  # of padding, which would otherwise multiply the size of a value
MAX_JSON_INDENT = 16
PADDING_METHODS = ("center", "ljust", "rjust", "zfill", "expandtabs")


def render(source: str, date: str, context: dict[str, Any]) -> str:
    def strftime_now(pattern: str) -> str:
        if len(pattern) > MAX_FORMAT_LENGTH or re.search(r"%\D?\d", pattern):
            raise ValueError("a date format is too long, or gives a width")
        return datetime.datetime.fromisoformat(date).strftime(pattern)

    fuel = FUEL + FUEL_PER_CHARACTER * len(str(context))
    settings = Helpers(CHARACTERS_PER_FUEL * fuel).environment_settings()
    settings["globals"] |= {"raise_exception": _raise_exception, "strftime_now": strftime_now}
    environment = minijinja.Environment(
        trim_blocks=True, lstrip_blocks=True, debug=False, fuel=fuel, **settings
    )
    try:
        copy = pickle.loads(pickle.dumps(context))  # a template may change its lists
        return environment.render_str(adapted(source), **copy)
    except (RlxError, MemoryError):
        raise
    except Exception as error:  # from the template, or from any method that it has called
        first_line = str(error).partition("\n")[0]  # the rest quotes the source as it was adapted
        raise RlxError(
            f"the chat template failed: {first_line.replace('<string>:', 'line ')}"
        ) from None


def survives(source: str, date: str, context: dict[str, Any]) -> bool:
    with suppress(RlxError):
        render(source, date, context)
    return True


def _raise_exception(message: str) -> NoReturn:
    raise RlxError(f"the chat template refused these messages: {message}")


class Helpers:
    """What one rendering may call in Python, where MiniJinja's fuel does not count."""

    def __init__(self, characters: int) -> None:
        self._characters_left = characters

    def environment_settings(self) -> dict[str, Any]:
        filters = {name: partial(self._filter, name) for name in FILTERS}
        return {
            "filters": {"tojson": self._to_json, **filters},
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

    def _filter(self, name: str, value: Any, *arguments: Any, **keywords: Any) -> Any:
        self._spend(1000 + len(str(value)))
        self._check_widths(*(arguments if name == "center" else ()), keywords.get("width"))
        return FILTERS[name](value, *arguments, **keywords)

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
