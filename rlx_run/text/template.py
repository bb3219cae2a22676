"""Renders a chat template, which is a stranger's code, in a sandbox."""

import datetime
import os
import re
from pathlib import Path
from typing import Any, NoReturn

import minijinja

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.hf_settings import named_templates
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object, read_text
from rlx_run.text.jinja_compat import Helpers, adapted

# Each built-in template, and a token that a vocabulary must have for it to make sense.
BUILT_IN = {"llama2": "</s>", "llama3": "<|eot_id|>", "chatml": "<|im_start|>"}
# A template may run this many instructions, and more for each message and character.
FUEL, FUEL_PER_CHARACTER = 1_000_000, 20
CHARACTERS_PER_FUEL = 10  # that it may pass through Python
MAX_FORMAT_LENGTH = 64
MAX_TEMPLATE_LENGTH = 1 << 20


def read_template(name: str, for_tools: bool = False) -> str:
    """A built-in template, or a file."""
    if name.lower() in BUILT_IN:
        return read_text(Path(__file__).with_name("templates") / f"{name.lower()}.jinja")
    if not os.path.exists(name):  # noqa: PTH110 - also false for template text, too long for a name
        raise RlxError(f"the chat template {name:.80} is no file, nor one of {', '.join(BUILT_IN)}")
    if (path := Path(name)).suffix.lower() == ".json":  # a tokenizer_config.json
        named = Metadata(path, named_templates(read_json_object(path).get("chat_template")))
        source = named.optional("tool_use" if for_tools and "tool_use" in named else "default", str)
    else:
        source = read_text(path)
    if not source or source.isspace():
        raise RlxError(f"{path} is empty, or holds no chat template")
    return source


def render(source: str, date: str, **context: Any) -> str:
    """Renders as Transformers does."""

    def strftime_now(pattern: str) -> str:
        if len(pattern) > MAX_FORMAT_LENGTH or re.search(r"%\D?\d", pattern):
            raise ValueError("a date format is too long, or gives a width")
        return datetime.datetime.fromisoformat(date).strftime(pattern)

    if len(source) > MAX_TEMPLATE_LENGTH:
        raise RlxError(f"the chat template is longer than {MAX_TEMPLATE_LENGTH:,} characters")
    fuel = FUEL + FUEL_PER_CHARACTER * len(str(context))
    settings = Helpers(CHARACTERS_PER_FUEL * fuel).environment_settings()
    settings["globals"] |= {"raise_exception": _raise_exception, "strftime_now": strftime_now}
    environment = minijinja.Environment(
        trim_blocks=True, lstrip_blocks=True, debug=False, fuel=fuel, **settings
    )
    try:
        return environment.render_str(adapted(source), **context)
    except RlxError:
        raise
    except Exception as error:  # from the template, or from any method that it has called
        raise RlxError(f"the chat template failed: {error}") from None


def _raise_exception(message: str) -> NoReturn:
    raise RlxError(f"the chat template refused these messages: {message}")
