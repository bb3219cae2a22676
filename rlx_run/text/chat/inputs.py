"""Makes the prompt that a model is given, from ids, raw text or a conversation."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from rlx_run.errors import Message, RlxError, UsageError
from rlx_run.options.generation import NEED_A_TEMPLATE, GenerationOptions
from rlx_run.pictures import from_user
from rlx_run.text.chat.infill import infill_prompt
from rlx_run.text.chat.messages import Messages, Placed, Turn, clean_messages, with_pictures
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.chat.rendering import chat_prompt
from rlx_run.text.chat.truncation import truncated
from rlx_run.text.tokenizer.base import Tokenizer

PromptInput = str | Sequence[int] | Sequence[Turn]


class Example(NamedTuple):
    prompt: str
    answer: str
    pictures: tuple[Placed, ...] = ()


def make_prompt(
    tokenizer: Tokenizer,
    given: PromptInput,
    options: GenerationOptions,
    max_seq: int | None = None,
    special: bool = True,
) -> Prompt:
    """`max_seq` is for `--truncate`. `special` says whether raw text may spell control tokens."""
    if options.truncate and max_seq:
        make = partial(make_prompt, tokenizer, options=options, special=special)
        return truncated(make, given, options, max_seq)
    if options.suffix is not None and not isinstance(given, str):
        raise UsageError(Message("{suffix} needs plain text as its prompt"))
    if isinstance(given, Sequence) and given and isinstance(given[0], Mapping):
        return chat_prompt(tokenizer, given, options)  # type: ignore[arg-type]
    if flags := options.changed(*NEED_A_TEMPLATE):
        raise UsageError(
            Message("{} needs a chat template, and this prompt goes through none", flags[0])
        )
    if isinstance(given, str) and options.suffix is not None:
        return infill_prompt(tokenizer, given, options.suffix)
    if isinstance(given, str):
        return Prompt(tokenizer, given, tokenizer.split(given, special))
    return Prompt(tokenizer, None, token_ids(given))


def user_prompt(
    tokenizer: Tokenizer,
    given: PromptInput,
    options: GenerationOptions,
    system: str | None = None,
    raw: bool = False,
    max_seq: int | None = None,
    examples: Sequence[Example] = (),
) -> Prompt:
    """As on the command line: text is a user's turn if there is a template, and stays text."""
    if examples:
        make = partial(_after_examples, tokenizer, options, system, raw, examples)
        return (
            truncated(make, given, options, max_seq)
            if options.truncate and max_seq
            else make(given)
        )
    if isinstance(given, str) and options.suffix is not None and system is not None:
        raise UsageError(Message("{suffix} cannot be used with {system}"))
    if isinstance(given, str) and not raw and options.suffix is None:
        if not given:
            raise UsageError("the prompt is empty")
        if not _has_template(tokenizer, options, system):
            return make_prompt(tokenizer, given, options, max_seq, special=False)
        given = as_messages(given)
    if system is not None:
        messages = clean_messages(given)  # type: ignore[arg-type]
        if messages[0]["role"] == "system":
            raise RlxError(
                Message("these messages have a system message already; leave out {system}")
            )
        given = [{"role": "system", "content": system}, *messages]
    return make_prompt(tokenizer, given, options, max_seq)


def _has_template(tokenizer: Tokenizer, options: GenerationOptions, system: str | None) -> bool:
    is_asked_for = options.changed("chat_template", "tools") or system is not None
    return bool(tokenizer.chat_template or is_asked_for)


def _after_examples(
    tokenizer: Tokenizer,
    options: GenerationOptions,
    system: str | None,
    raw: bool,
    examples: Sequence[Example],
    given: Any,
) -> Prompt:
    """They are earlier turns, or else paragraphs in which the answer follows its prompt."""
    is_plain = raw or not _has_template(tokenizer, options, system)
    if isinstance(given, str) and is_plain and not any(one.pictures for one in examples):
        text = "".join(f"{one.prompt}{one.answer}\n\n" for one in examples) + given
        return user_prompt(tokenizer, text, options, system, raw)
    turns = clean_messages(as_messages(given))
    at = int(turns[0]["role"] == "system")
    for text, answer, pictures in reversed(examples):
        turns[at:at] = with_pictures(text, pictures), {"role": "assistant", "content": answer}
    return user_prompt(tokenizer, turns, options, system)


def as_messages(given: str | Sequence[Turn]) -> Sequence[Turn]:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


def conversation_of(given: str | Sequence[Turn], images: Iterable[Any]) -> Messages:
    """With our own user's pictures before the text of its last turn."""
    messages = clean_messages(as_messages(given))
    is_one = isinstance(images, str | bytes) or not isinstance(images, Iterable)
    if pictures := [Placed(0, from_user(one)) for one in ([images] if is_one else images)]:
        messages[-1]["images"] = pictures + messages[-1].get("images", [])
    return messages


def token_ids(given: Any) -> list[int]:
    ids = list(given) if isinstance(given, Iterable) and not isinstance(given, bytes) else [None]
    kinds: set[type] = set(map(type, ids))
    if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise UsageError(f"expected a list of token ids, not {given!r:.60}")
    return [int(i) for i in ids]  # type: ignore[arg-type]
