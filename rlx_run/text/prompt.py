"""Makes the token ids that a model is given, from ids, raw text or a conversation."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rlx_run.errors import RlxError, UsageError, log
from rlx_run.options import GenerationOptions
from rlx_run.text.messages import Message, clean_messages
from rlx_run.text.tokenizer import Tokenizer, check_unicode
from rlx_run.text.tools import Form, form_taught_by

PromptInput = str | Sequence[int] | Sequence[Message]

# A noncharacter. Inside the spelling of a control token, it keeps that spelling plain text while
# the template renders. Where it was in a message to begin with, it is doubled.
GUARD = "\ufdd0"
MAX_NESTING = 64
NO_TOOLS = (
    "this chat template does not describe tools in Qwen's or Llama 3's form; "
    "--chat-template chatml or llama3 does"
)


@dataclass(frozen=True)
class Prompt:
    text: str | None  # unless it was given as ids
    ids: list[int]
    is_chat: bool = False
    tool_form: Form | None = None  # that its template teaches the model


def make_prompt(
    tokenizer: Tokenizer, given: PromptInput, options: GenerationOptions, special: bool = True
) -> Prompt:
    """`special` says whether raw text may spell control tokens."""
    if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
        return chat_prompt(tokenizer, given, options)  # type: ignore[arg-type]
    if flags := options.changed("chat_template", "think", "date", "tools"):
        raise UsageError(f"{flags[0]} needs a chat template, and this prompt goes through none")
    if isinstance(given, str):
        return Prompt(given, tokenizer.with_bos(tokenizer.encode(given, special)))
    return Prompt(None, token_ids(given))


def user_prompt(
    tokenizer: Tokenizer,
    given: PromptInput,
    options: GenerationOptions,
    system: str | None = None,
    raw: bool = False,
) -> Prompt:
    """As on the command line: text is a user's turn if there is a template, and stays text."""
    if isinstance(given, str) and not raw:
        if not given:
            raise UsageError("the prompt is empty")
        if not (
            tokenizer.chat_template
            or options.changed("chat_template", "tools")
            or system is not None
        ):
            return make_prompt(tokenizer, given, options, special=False)
        given = [{"role": "user", "content": given}]
    if system is not None:
        messages = clean_messages(given)  # type: ignore[arg-type]
        if messages[0]["role"] == "system":
            raise RlxError("these messages have a system message already; leave out --system")
        given = [{"role": "system", "content": system}, *messages]
    return make_prompt(tokenizer, given, options)


def token_ids(given: Any) -> list[int]:
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else [None]
    if not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i in ids):
        raise UsageError(f"expected a list of token ids, not {given!r:.60}")
    return [int(i) for i in ids]  # type: ignore[arg-type]


def chat_prompt(
    tokenizer: Tokenizer, messages: Sequence[Message], options: GenerationOptions
) -> Prompt:
    """Only the template yields control tokens. What a message spells stays text."""
    from rlx_run.text import template

    source = tokenizer.chat_template
    if not source and tokenizer.implied_template in template.BUILT_IN:
        source = template.read_template(tokenizer.implied_template)
    if options.chat_template:
        source = template.read_template(options.chat_template)
        needed = template.BUILT_IN.get(options.chat_template.lower())
        if needed and tokenizer.id_of(needed) is None:
            log.warning("this model has no %s token; the chat template may not suit it", needed)
    if not source:
        raise RlxError(
            "this model has no chat template, which messages and --system need; name one with "
            f"--chat-template (a file, {', '.join(template.BUILT_IN)})"
        )
    for name, variable in (("think", "enable_thinking"), ("date", "strftime_now|date_string")):
        if (flags := options.changed(name)) and not re.search(variable, source):
            log.warning("%s has no effect on this chat template", flags[0])

    tool_form = form_taught_by(source)
    if options.functions and not tool_form:
        log.warning("%s", NO_TOOLS)

    rendered = template.render(
        source,
        options.date,
        messages=_guarded(clean_messages(messages), tokenizer.control_ids),
        add_generation_prompt=True,
        tools=_guarded(options.tools, tokenizer.control_ids) if options.functions else None,
        bos_token=tokenizer.spelling(tokenizer.bos_id),
        eos_token=tokenizer.spelling(tokenizer.eos_id),
        **({} if options.think is None else {"enable_thinking": options.think}),
    )
    if "messages" not in source:
        raise RlxError("the chat template never reads `messages`, and so would lose the prompt")
    parts = [_unguarded(p) if isinstance(p, str) else p for p in tokenizer.split(rendered, True)]
    return Prompt(
        _unguarded(rendered), tokenizer.with_bos(tokenizer.encode_parts(parts)), True, tool_form
    )


def _guarded(value: Any, spellings: Iterable[str], depth: int = 0) -> Any:
    """A copy of JSON-like data. Nothing else is let in, so a template gets no Python object."""
    if depth > MAX_NESTING:
        raise RlxError(f"a message is nested more than {MAX_NESTING} deep")

    def inner(item: Any) -> Any:
        return _guarded(item, spellings, depth + 1)

    match value:
        case str():
            check_unicode(value)  # the template would put U+FFFD in its place
            value = value.replace(GUARD, 2 * GUARD)
            for spelling in spellings:
                while len(spelling) > 1 and spelling in value:  # again, for those that overlap
                    value = value.replace(spelling, spelling[0] + GUARD + spelling[1:])
            return value
        case Mapping():
            return {inner(key): inner(item) for key, item in value.items()}
        case list() | tuple():
            return [inner(item) for item in value]
        case None | int() | float():
            return value
    raise RlxError(f"a message holds a {type(value).__name__}, which is not JSON data")


def _unguarded(text: str) -> str:
    return re.sub(f"{GUARD}({GUARD}?)", r"\1", text)
