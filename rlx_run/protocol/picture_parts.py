"""Pictures among a message's parts. Nothing is decoded here, and only inline data is taken."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rlx_run.errors import UsageError, log
from rlx_run.protocol.bodies import Json
from rlx_run.text.chat.fitting import RESULT_ROLES, joined_turns

# It is text, unless it has pictures. Then it is a list of texts and of `picture_part`s.
Content = str | list[str | Json]
ADDRESSES = ("http:", "https:", "file:")


def is_picture(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url", "input_image")


def inline_data(part: Json) -> str | None:
    """As any of the APIs spells it, or as `picture_part` does."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}} | {"data": str(data)}:
            return data
        case {"image_url": str(url) | {"url": str(url)}} if not url.startswith(ADDRESSES):
            return url
    return None


def picture_part(part: Json) -> Json:
    """With only what the model reads."""
    if (data := inline_data(part)) is None:
        raise UsageError(
            f"a part of the type {part['type']!r} must hold inline data, in base64 or a data: URL; "
            "this server fetches no address, and has no files for a file_id to name"
        )
    return {"type": part["type"], "data": data}


def pictures_in(message: Any) -> Iterator[str]:
    """The data of those in a message or an item of any API, which need not be valid."""
    if not isinstance(message, dict):
        return
    parts = _listed(message.get("content")) + _listed(message.get("output"))
    for part in parts.copy():
        if isinstance(part, dict) and part.get("type") == "tool_result":
            parts += _listed(part.get("content"))
    found = [*map(inline_data, filter(is_picture, parts)), *_listed(message.get("images"))]
    yield from (data for data in found if isinstance(data, str))


def as_content(parts: list[str | Json]) -> Content:
    texts = [part for part in parts if isinstance(part, str)]
    return "\n".join(texts) if len(texts) == len(parts) else parts


def joined_messages(messages: list[Json]) -> list[Json]:
    """As `joined_turns`, for messages whose content may have pictures."""
    turns = list[Json]()
    for role, group in groupby(messages, key=lambda message: message["role"]):
        same = list(group)
        if role in RESULT_ROLES or all(isinstance(one["content"], str) for one in same):
            turns += joined_turns(same)
        else:
            (turn,) = joined_turns([one | {"content": ""} for one in same])
            turns.append(turn | {"content": [x for one in same for x in _parts(one["content"])]})
    return turns


def note_for(kind: str) -> str:
    """In place of a part of a tool's result. An error would end the agent's session for good."""
    log.warning("a tool's result holds a part of the type %s, which is left out", kind)
    return f"[The tool returned a part of the type {kind}, which you cannot see.]"


def is_result_with_pictures(message: Json) -> bool:
    if message.get("role") not in (*RESULT_ROLES, "function"):
        return False
    parts = _listed(message.get("content"))
    return bool(_listed(message.get("images"))) or any(map(is_picture, parts))


def with_notes(result: Json, model_sees: bool) -> Json:
    """A tool's result, with a note for each picture that the model cannot be shown."""

    def shown(part: Any) -> Any:
        is_lost = is_picture(part) and not (model_sees and inline_data(part) is not None)
        return note_for(part["type"]) if is_lost else part

    listed = [{"type": "image", "data": one} for one in _listed(result.get("images"))]
    parts = listed + _parts(result.get("content"))
    return result | {"content": list(map(shown, parts)), "images": None}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content]
