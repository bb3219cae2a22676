"""Shortens a prompt that is too long, for `--truncate`."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rlx_run.errors import PromptTooLongError
from rlx_run.options import GenerationOptions
from rlx_run.text.messages import clean_messages
from rlx_run.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from rlx_run.text.prompt import Prompt


def truncated(
    make: Callable[[Any], "Prompt"], given: Any, options: GenerationOptions, max_seq: int
) -> "Prompt":
    """The template, the tools, system messages and a message that is continued all stay whole."""
    limit = max_seq - min(options.max_tokens, max_seq // 2)  # the rest is for the reply
    part, whole = str(options.truncate), make(given)
    if (excess := len(whole.ids) - limit) <= 0:
        return whole
    if whole.text is None:
        start, at_end = _kept_ends(part, limit)
        prompt = make(whole.ids[:start] + whole.ids[len(whole.ids) - at_end :])
        return replace(prompt, truncated_tokens=excess)

    messages = clean_messages(given) if whole.is_chat else [{"role": "user", "content": given}]
    closed = messages[:-1] if options.continue_final_message else messages
    to_cut = [m for m in closed if m["role"] != "system" and isinstance(m["content"], str)]
    texts = [message["content"] for message in to_cut]
    tokens = _count(whole.tokenizer, texts)
    while excess > 0:  # tokens can merge differently at the cut
        if (tokens := tokens - excess) <= 0:
            raise PromptTooLongError(
                "--truncate leaves the template and the system message whole, and they alone fill "
                f"the {limit} tokens that the prompt may have; "
                "raise --max-seq, or lower --max-tokens"
            )
        kept = _shortened(whole.tokenizer, texts, part, tokens)
        for message, text in zip(to_cut, kept, strict=True):
            message["content"] = text
        prompt = make(messages if whole.is_chat else kept[0])
        excess = len(prompt.ids) - limit
    return replace(prompt, truncated_tokens=len(whole.ids) - len(prompt.ids))


def _count(tokenizer: Tokenizer, texts: Sequence[str]) -> int:
    return sum(len(tokenizer.encode(text)) for text in texts if text)


def _kept_ends(part: str, count: int) -> tuple[int, int]:
    """Of `count` items that stay when this part is cut, how many are at the start and the end."""
    at_start = {"head": 0, "tail": count, "middle": (count + 1) // 2}[part]
    return at_start, count - at_start


def _shortened(tokenizer: Tokenizer, texts: Sequence[str], part: str, tokens: int) -> list[str]:
    """The texts, taken as one, with that part cut out so that at most so many tokens are left."""
    total = sum(map(len, texts))

    def keeping(characters: int) -> list[str]:
        start, at_end = _kept_ends(part, characters)
        end, kept = total - at_end, []
        for text in texts:
            kept.append(text[: max(start, 0)] + text[max(end, 0) :])
            start, end = start - len(text), end - len(text)
        return kept

    def tokens_in(characters: int) -> int:
        return _count(tokenizer, keeping(characters))

    # Searching upwards keeps the cost in step with the text that stays.
    bound = max(tokens, 1)
    while bound < total and tokens_in(bound) <= tokens:
        bound *= 2
    return keeping(bisect_right(range(1, min(bound, total) + 1), tokens, key=tokens_in))
