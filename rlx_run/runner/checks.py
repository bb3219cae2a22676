"""Refuses a prompt that the model, its context or its memory cannot take."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rlx_run.backends.base import Backend
from rlx_run.errors import Message, PromptTooLongError, RlxError, UsageError
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import Prompt


def check_ids(ids: Iterable[int], config: LlamaBaseConfig) -> None:
    size = config.vocab_size
    if (bad := next((i for i in ids if not 0 <= i < size), None)) is not None:
        raise RlxError(f"token id {bad} is out of range; this model's are 0 to {size - 1}")


def check_prompt(prompt: Prompt, config: LlamaBaseConfig, max_seq: int, start: int = 0) -> None:
    estimate = prompt.far_past(max_seq)
    if (count := estimate or start + len(prompt.ids)) > max_seq:
        message = Message(
            "the prompt has {}{} tokens, but the context holds {}; shorten it",
            "about " if estimate else "",
            count,
            max_seq,
        )
        if max_seq < (longest := config.longest_context):
            message = Message("{}, or raise {max_seq}, up to {}", message, longest)
        raise PromptTooLongError(message, count, max_seq)
    if not prompt.ids:
        raise UsageError("the prompt is empty")
    check_ids(prompt.ids, config)


@contextmanager
def suggesting_truncation(options: GenerationOptions) -> Iterator[None]:
    """For the front ends that have that option, as a server's chats do not."""
    try:
        yield
    except PromptTooLongError as error:
        if options.truncate or not error.limit:
            raise
        remedy = Message("{}. To cut it, set {truncate} to tail, head or middle", error)
        raise PromptTooLongError(remedy, error.tokens, error.limit) from None


def check_memory(tokens: int, backend: Backend) -> None:
    budget, size = backend.budget, backend.groups.bytes_for
    if tokens > budget.kv_tokens:
        needed = math.ceil((size(tokens) - size(budget.kv_tokens)) / 1e6)
        message = Message(
            "{} tokens need {:,} MB more memory; there is room for {}, since {}",
            tokens,
            needed,
            budget.kv_tokens,
            budget.limit,
        )
        if tokens <= budget.most_kv_tokens:
            remedy = "{}. Set {max_seq} to {} to reserve their memory before the weights are loaded"
            message = Message(remedy, message, tokens)
        raise PromptTooLongError(message, tokens, budget.kv_tokens)
