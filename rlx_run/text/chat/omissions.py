"""Finds what a chat template leaves out of a conversation, by rendering it with markers."""

import re
from collections.abc import Callable
from typing import Any

from rlx_run.errors import RlxError
from rlx_run.text.chat.messages import Messages

MARKER_START = "8675309"  # digits pass through upper, trim and tojson
# Ids only pair calls with results, and models are trained without the reasoning of earlier turns.
UNSPOKEN = {"role", "id", "tool_call_id", "reasoning_content", "reasoning", "thinking"}
UNSPOKEN |= {"cache_control", "parsed"}  # a hint to a host; OpenAI's client's copy of the content


def omissions(
    messages: Messages, source: str, render: Callable[[Messages], str]
) -> list[tuple[str, str]]:
    """The key of each field that the model would not see, and where it is, in words."""
    places: dict[str, tuple[str, int]] = {}

    def marker(key: str, number: int) -> str:
        places[made := f"{MARKER_START}{len(places):06}"] = key, number
        return made

    def marked(key: str, value: Any, number: int, role: str) -> Any:
        if not value or key in UNSPOKEN or (key == "name" and role in ("tool", "ipython")):
            return value
        if key == "tool_calls":
            return [c | {"function": c["function"] | {"name": marker(key, number)}} for c in value]
        return marker(key, number) if isinstance(value, str) or str(key) not in source else value

    probe = [
        {key: marked(key, value, number, message["role"]) for key, value in message.items()}
        for number, message in enumerate(messages, 1)
    ]
    try:
        found = set(re.findall(MARKER_START + r"\d{6}", render(probe)))
    except RlxError:  # it looks into what the markers have replaced
        return []
    lost = dict.fromkeys(place for made, place in places.items() if made not in found)
    return [
        (key, f"the {key!s:.40} of message {number} ({messages[number - 1]['role']})")
        for key, number in lost
    ]
