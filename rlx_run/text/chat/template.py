"""Renders a chat template, which is a stranger's code, in a sandbox."""

import os
from pathlib import Path
from typing import Any

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.hf.settings import named_templates
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object, read_text
from rlx_run.text.chat import jinja
from rlx_run.text.chat.jinja_syntax import may_crash

# Each built-in template, and a token that a vocabulary must have for it to make sense.
BUILT_IN = {"llama2": "</s>", "llama3": "<|eot_id|>", "chatml": "<|im_start|>"}
MAX_TEMPLATE_LENGTH = 1 << 20
_trusted: set[int] = set()  # the hashes of those that need no trial, or have passed one


def read_template(name: str, for_tools: bool = False) -> str:
    """A built-in template, or a file."""
    if name.lower() in BUILT_IN:
        return read_text(Path(__file__).with_name("templates") / f"{name.lower()}.jinja")
    if not os.path.exists(name):  # noqa: PTH110 - also false for template text, too long for a name
        shown = f"{name:.80}" if "{" in name else name
        raise RlxError(f"the chat template {shown} is no file, nor one of {', '.join(BUILT_IN)}")
    if (path := Path(name)).suffix.lower() == ".json":  # a tokenizer_config.json
        named = Metadata(path, named_templates(read_json_object(path).get("chat_template")))
        source = named.optional("tool_use" if for_tools and "tool_use" in named else "default", str)
    else:
        source = read_text(path)
    if not source or source.isspace():
        raise RlxError(f"{path} is empty, or holds no chat template")
    return source


def render(source: str, date: str, context: dict[str, Any]) -> str:
    """Renders as Transformers does."""
    if len(source) > MAX_TEMPLATE_LENGTH:
        raise RlxError(f"the chat template is longer than {MAX_TEMPLATE_LENGTH:,} characters")
    if hash(source) not in _trusted and may_crash(source):
        from rlx_run.text.child_process import in_child

        if not in_child(jinja.survives, source, date, context):
            raise RlxError(
                "the chat template failed: it nests too deep, or takes too much time or memory"
            )
    _trusted.add(hash(source))
    return jinja.render(source, date, context)
