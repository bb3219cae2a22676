"""Shortens a prompt that is too long, for `--truncate`."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlx_run.errors import Message, PromptTooLongError
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.messages import Messages, clean_messages
from rlx_run.text.chat.prompt import Prompt

Make = Callable[[Any], Prompt]


def truncated(make: Make, given: Any, options: GenerationOptions, max_seq: int) -> Prompt:
    """The chat template, the tools, system messages and a continued message all stay whole."""
    for_reply = options.max_tokens if options.max_tokens <= max_seq // 2 else max_seq // 4
    part, limit, whole = str(options.truncate), max_seq - for_reply, make(given)
    prompt: Prompt | None
    if len(whole.ids) <= limit:
        return whole
    if whole.text is None:
        prompt = make(keeping(whole.ids, part, limit))
    elif not isinstance(given, str):
        prompt = _cut_conversation(make, clean_messages(given), options, limit)
    else:
        prompt = _cut_text(make, given, part, limit)
    if prompt is None:
        raise PromptTooLongError(
            Message(
                "{truncate} {} cannot cut the prompt to {} tokens, since it keeps the chat "
                "template and the system message whole; raise {max_seq}",
                part,
                limit,
            )
        )
    return replace(prompt, truncated_tokens=len(whole.ids) - len(prompt.ids))


def _cut_conversation(
    make: Make, messages: Messages, options: GenerationOptions, limit: int
) -> Prompt | None:
    """Cuts the longest message, so that a short question stays. `head` first drops old turns."""

    def since(start: int) -> Messages:
        return [m for m in messages[:start] if m["role"] == "system"] + messages[start:]

    starts, fitting = [0], 1
    if options.truncate == "head":
        starts += [at for at, message in enumerate(messages) if at and message["role"] == "user"]
        fitting = bisect_left(starts, True, key=lambda start: make(since(start)).fits(limit))
    kept = since(starts[fitting - 1])
    closed = kept[:-1] if options.continue_final_message else kept
    texts = [m for m in closed if m["role"] != "system" and isinstance(m["content"], str)]
    if longest := max(texts, key=lambda message: len(message["content"]), default=None):

        def with_text(text: str) -> Prompt:
            return make([m | {"content": text} if m is longest else m for m in kept])

        if prompt := _cut_text(with_text, longest["content"], str(options.truncate), limit):
            return prompt
    return make(since(starts[fitting])) if fitting < len(starts) else None


def _cut_text(make: Make, text: str, part: str, limit: int) -> Prompt | None:
    """None if not even one character of it fits."""
    prompt = make(text)

    def tokens_in(characters: int) -> int:
        return len(prompt.tokenizer.encode(keeping(text, part, characters)))

    tokens = tokens_in(len(text))
    while (excess := len(prompt.ids) - limit) > 0:  # again if tokens merge differently at the cut
        tokens -= excess
        bound = max(tokens, 1)  # searching upwards keeps the cost in step with the text that stays
        while bound < len(text) and tokens_in(bound) <= tokens:
            bound *= 2
        characters = bisect_right(range(1, min(bound, len(text)) + 1), tokens, key=tokens_in)
        if characters == 0:
            return None
        prompt = make(keeping(text, part, characters))
    return prompt


def keeping(items: Any, part: str, count: int) -> Any:
    """Text or ids with that part cut out, so that at most `count` are left."""
    if len(items) <= count:
        return items
    at_start = {"head": 0, "tail": count, "middle": (count + 1) // 2}[part]
    return items[:at_start] + items[len(items) - count + at_start :]
