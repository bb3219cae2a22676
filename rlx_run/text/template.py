"""Renders a chat template, which is a stranger's code, in a sandbox."""

import datetime
import json
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import minijinja

from rlx_run.checkpoint.base import Metadata
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object, read_text

# Each built-in template, and a token that a vocabulary must have for it to make sense.
BUILT_IN = {"llama2": "</s>", "llama3": "<|eot_id|>", "chatml": "<|im_start|>"}
# A template may run this many instructions, and more for each message and character.
FUEL, FUEL_PER_CHARACTER = 1_000_000, 20
MAX_JSON_INDENT, MAX_FORMAT_LENGTH = 16, 64


def read_template(name: str) -> str:
    """A built-in template, or a file."""
    if name.lower() in BUILT_IN:
        return read_text(Path(__file__).with_name("templates") / f"{name.lower()}.jinja")
    if not os.path.exists(name):  # noqa: PTH110 - also false for template text, too long for a name
        raise RlxError(f"the chat template {name:.80} is no file, nor one of {', '.join(BUILT_IN)}")
    if (path := Path(name)).suffix.lower() == ".json":  # a tokenizer_config.json
        return Metadata(path, read_json_object(path)).value("chat_template", str)
    return read_text(path)


def render(source: str, date: str, **context: Any) -> str:
    """Renders as Transformers does."""

    def strftime_now(pattern: str) -> str:
        if len(pattern) > MAX_FORMAT_LENGTH or re.search(r"%\D?\d", pattern):
            raise ValueError("a date format is too long, or gives a width")
        return datetime.datetime.fromisoformat(date).strftime(pattern)

    environment = minijinja.Environment(
        trim_blocks=True,
        lstrip_blocks=True,
        debug=False,
        fuel=FUEL + FUEL_PER_CHARACTER * len(str(context)),
        filters={"tojson": _to_json},
        globals={"raise_exception": _raise_exception, "strftime_now": strftime_now},
    )
    try:
        return environment.render_str(source, **context)
    except (minijinja.TemplateError, TypeError, ValueError) as error:
        raise RlxError(f"the chat template failed: {error}") from None


def _raise_exception(message: str) -> NoReturn:
    raise RlxError(f"the chat template refused these messages: {message}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: list[str] | None = None,
    sort_keys: bool = False,
) -> str:
    # Fuel does not meter Python, so nothing here may multiply the size of the value.
    comma, colon = separators or ("," if indent is not None else ", ", ": ")
    if max(indent or 0, len(comma), len(colon)) > MAX_JSON_INDENT:
        raise ValueError("tojson was given too wide an indent or separator")
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=(comma, colon),
        sort_keys=sort_keys,
    )
