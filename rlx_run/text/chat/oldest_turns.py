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
    limit = max_length - min(max_tokens, max_length // 4)
    turns = [i for i, message in enumerate(messages) if message["role"] == "user"] or [0]
    starts = [min(first_seen, turns[-1]), *(i for i in turns if i > first_seen)]
    if (prompt := render(messages[starts[0] :])).fits(limit):
        return starts[0], prompt
    # Dropping turns means computing the rest again, so it frees space for several more.
    fitting = bisect_left(starts, True, key=lambda i: render(messages[i:]).fits(int(0.7 * limit)))
    start = starts[min(fitting, len(starts) - 1)]
    return start, render(messages[start:])
