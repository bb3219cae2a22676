"""Checks a conversation in OpenAI's shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlx_run.errors import RlxError
from rlx_run.files import parse_json
from rlx_run.text.tools import ToolCall

Message = Mapping[str, Any]

MAX_MESSAGES = 10_000
# Templates drop a message whose role they do not know, so other roles are refused.
ROLES = ("system", "user", "assistant", "tool", "ipython")


def clean_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Copies in which every role is known, and every content is a string."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RlxError('messages must be a list of at least one {"role": ..., "content": ...}')
    if len(messages) > MAX_MESSAGES:
        raise RlxError(f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}")
    return [_clean(message, f"message {number}") for number, message in enumerate(messages, 1)]


def _clean(message: Message, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not {"content", "tool_calls"} & message.keys():
        raise RlxError(f'{where} must be an object with a "role" and a "content"')
    role = str(message.get("role")).lower().replace("developer", "system")
    if role not in ROLES:
        raise RlxError(
            f"{where} has the role {message.get('role')!r:.40}; the roles are {', '.join(ROLES)}"
        )
    cleaned = {**message, "role": role}
    content = message.get("content")
    if not (role in ("tool", "ipython") and isinstance(content, Mapping)):  # a result may be JSON
        cleaned["content"] = _text_of(content, where)
    calls = cleaned.pop("tool_calls", None)  # templates take the key itself for a call
    if calls and not isinstance(calls, list | tuple):
        raise RlxError(f"{where} has tool_calls that are not a list")
    return cleaned | ({"tool_calls": [_call(call, where) for call in calls]} if calls else {})


def _call(call: Any, where: str) -> dict[str, Any]:
    """Templates want the arguments as an object, where OpenAI has its JSON."""
    if isinstance(call, ToolCall):
        call = call.to_openai()
    match call:
        case {"function": {"name": str(name), **function}} | {"name": str(name), **function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                arguments = parse_json(arguments, f"a call's arguments, in {where},")
            kept = {"id": call["id"]} if "id" in call else {}
            return kept | {"type": "function", "function": {"name": name, "arguments": arguments}}
    raise RlxError(f"{where} has a tool call without the name of a function")


def _text_of(content: Any, where: str) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case [*parts] if not any(isinstance(part, list) for part in parts):
            return "".join(_text_of(part, where) for part in parts)
    raise RlxError(f"{where} has content that is not text: {content!r:.60}")
