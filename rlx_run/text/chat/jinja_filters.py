"""The filters of Jinja2 that MiniJinja lacks, or has with other results."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", '"': "&#34;", "'": "&#39;"})


def _number(kind: type, value: Any, default: Any = None, base: int = 10) -> Any:
    with suppress(TypeError, ValueError):
        return int(value, base) if kind is int and isinstance(value, str) else kind(value)
    with suppress(TypeError, ValueError, OverflowError):
        return kind(float(value))
    return kind() if default is None else default


def _escape(value: Any) -> str:
    return str(value).translate(ENTITIES)


def _truncate(
    text: Any, length: int = 255, killwords: bool = False, end: str = "...", leeway: int = 5
) -> Any:
    if len(text) <= length + leeway:
        return text
    kept = text[: length - len(end)]
    return (kept if killwords else kept.rsplit(" ", 1)[0]) + end


def _unsupported(name: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise ValueError(f"the filter {name} is not supported")


# These lay out web pages and reports. A result that differed in silence would be worse than none.
UNSUPPORTED = ("filesizeformat", "pprint", "urlencode", "urlize", "wordwrap", "xmlattr")
FILTERS: dict[str, Callable[..., Any]] = {
    "int": partial(_number, int),
    "float": partial(_number, float),
    "center": lambda value, width=80: str(value).center(width),
    "truncate": _truncate,
    "wordcount": lambda value: len(re.findall(r"\w+", str(value))),
    **dict.fromkeys(("e", "escape", "forceescape"), _escape),
    **{name: partial(_unsupported, name) for name in UNSUPPORTED},
}
