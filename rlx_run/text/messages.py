"""Checks a conversation in OpenAI's shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlx_run.errors import RlxError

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
    return {**message, "role": role, "content": _text_of(message.get("content"), where)}


def _text_of(content: Any, where: str) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"type": "text", "text": str(text)}:
            return text
        case [*parts] if not any(isinstance(part, list) for part in parts):
            return "".join(_text_of(part, where) for part in parts)
    raise RlxError(f"{where} has content that is not text: {content!r:.60}")
