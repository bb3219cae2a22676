"""Reads the arguments of Gemma 4's calls.

They look like JSON, but keys are bare, and a string stands unescaped between two control tokens.
"""

import json
import re
from typing import Any

QUOTE, CLOSING = '<|"|>', "<tool_call|>"
BARE_KEY = re.compile(r'(?<=[{(,])\s*+([^{}\[\],:"]++):')


def as_json(text: str) -> tuple[str, str]:
    """The arguments that the text starts with, whole or not, and the text from their end on."""
    parts, converted = text.split(QUOTE), []
    for at, part in enumerate(parts):
        if at % 2:
            string = json.dumps(part, ensure_ascii=False)
            converted.append(string if at + 1 < len(parts) else string[:-1])
            continue
        plain, closing, after = part.partition(CLOSING)
        converted.append(plain if '"' in plain else BARE_KEY.sub(_quoted, plain))  # or it is JSON
        if closing:
            return "".join(converted), QUOTE.join([closing + after, *parts[at + 1 :]])
    return "".join(converted), ""


def _quoted(key: re.Match[str]) -> str:
    return json.dumps(key[1].strip()) + ":"


def with_paired_ids(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Its template finds a result's call by the id, and itself adds a newline to reasoning."""
    paired, waiting = [], list[dict[str, Any]]()
    for message in map(dict, messages):
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                one | {"id": one.get("id") or f"call {n}"} for n, one in enumerate(calls)
            ]
            waiting = list(message["tool_calls"])
        elif message["role"] == "tool" and waiting and not message.get("tool_call_id"):
            named = (one for one in waiting if one["function"]["name"] == message.get("name"))
            waiting.remove(call := next(named, waiting[0]))
            message["tool_call_id"] = call["id"]
        if isinstance(reasoning := message.get("reasoning_content"), str):
            message["reasoning_content"] = reasoning.removesuffix("\n")
        paired.append(message)
    return paired
