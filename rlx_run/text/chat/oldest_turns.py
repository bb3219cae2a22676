"""Leaves the oldest turns out of a conversation that has outgrown its context."""

from bisect import bisect_left
from collections.abc import Callable

from rlx_run.text.chat.messages import Messages
from rlx_run.text.chat.prompt import Prompt


def fitted(
    render: Callable[[Messages], Prompt],
    messages: Messages,
    first_seen: int,
    max_length: int,
    max_tokens: int,
) -> tuple[int, Prompt]:
    """The first message that is kept, and the prompt from there. The last question always stays."""
    limit = longest_prompt(max_length, max_tokens)
    turns = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
    starts = [min(first_seen, turns[-1]), *(i for i in turns if i > first_seen)]
    if (prompt := render(messages[starts[0] :])).fits(limit):
        return starts[0], prompt
    # Dropping turns means computing the rest again, so it frees space for several more.
    fitting = bisect_left(starts, True, key=lambda i: render(messages[i:]).fits(int(0.7 * limit)))
    start = starts[min(fitting, len(starts) - 1)]
    return start, render(messages[start:])


def without_old_calls(
    render: Callable[[Messages], Prompt], messages: Messages, max_length: int, max_tokens: int
) -> tuple[int, Prompt]:
    """How many messages are left out after the last question, and the prompt without them.

    A call goes with its results, and the latest call always stays.
    """
    limit = longest_prompt(max_length, max_tokens)
    first = 1 + max((i for i, one in enumerate(messages) if one["role"] == "user"), default=0)
    starts = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
    starts = [first, *starts[1:]]

    def since(start: int) -> Prompt:
        return render(messages[:first] + messages[start:])

    fitting = bisect_left(starts, True, key=lambda start: since(start).fits(limit))
    # The next request has one more call. If it rounds to the same start, its prompt is cached.
    step = 1 << max(0, (len(starts) - fitting).bit_length() - 2)
    start = starts[min(fitting + -fitting % step, len(starts) - 1)]
    return start - first, since(start)


def longest_prompt(max_length: int, max_tokens: int) -> int:
    """The most tokens that leave room for a reply."""
    return max_length - min(max_tokens, max_length // 4)
