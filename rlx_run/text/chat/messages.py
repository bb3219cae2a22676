"""Checks a conversation in OpenAI's shape."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rlx_run.errors import RlxError
from rlx_run.files import parse_json
from rlx_run.pictures import Picture
from rlx_run.text.tools.calls import ToolCall

Turn = Mapping[str, Any]  # a message as a caller gives it
Messages = list[dict[str, Any]]

MAX_MESSAGES, MAX_PICTURES = 10_000, 1_000
# Templates drop a message whose role they do not know, so other roles are refused.
ROLES = ("system", "user", "assistant", "tool", "ipython")
OTHER_ROLE_NAMES = {"developer": "system", "function": "tool"}
OTHER_REASONING_KEYS = ("reasoning", "thinking")


class Placed(NamedTuple):
    at: int  # in its message's text
    picture: Picture


def clean_messages(messages: Sequence[Turn]) -> list[dict[str, Any]]:
    """Copies in which every role is known, and every content is a string.

    A message with pictures has them in `images`, each with its place in that string.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise RlxError('messages must be a list of at least one {"role": ..., "content": ...}')
    if len(messages) > MAX_MESSAGES:
        raise RlxError(f"there are {len(messages):,} messages; the limit is {MAX_MESSAGES:,}")
    cleaned = [_clean(message, f"message {number}") for number, message in enumerate(messages, 1)]
    if (count := sum(len(message.get("images", ())) for message in cleaned)) > MAX_PICTURES:
        raise RlxError(f"there are {count:,} pictures; the limit is {MAX_PICTURES:,}")
    return cleaned


def with_pictures(text: str, pictures: Sequence[Any]) -> dict[str, Any]:
    """A user's turn, whose pictures come before its text."""
    return {"role": "user", "content": text} | ({"images": list(pictures)} if pictures else {})


def as_json(message: dict[str, Any]) -> dict[str, Any]:
    """A cleaned message in OpenAI's shape, with its pictures inline."""
    if "images" not in message:
        return message
    parts = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.data_url()}}
        for part in parts_of(message)
    ]
    return {key: value for key, value in message.items() if key != "images"} | {"content": parts}


def parts_of(message: dict[str, Any]) -> Iterator[str | Picture]:
    """Of a cleaned message, in their order."""
    text, done = message["content"], 0
    for at, picture in message.get("images", ()):
        yield from filter(None, [text[done:at], picture])
        done = at
    yield from filter(None, [text[done:]])


def _clean(message: Turn, where: str) -> dict[str, Any]:
    spoken = {"content", "tool_calls", "function_call", "refusal"}
    if not isinstance(message, Mapping) or not spoken & message.keys():
        raise RlxError(f'{where} must be an object with a "role" and a "content"')
    role = str(message.get("role")).lower()
    role = OTHER_ROLE_NAMES.get(role, role)
    if role not in ROLES:
        raise RlxError(
            f"{where} has the role {message.get('role')!r:.40}; the roles are {', '.join(ROLES)}"
        )
    cleaned = {**message, "role": role}
    content = message.get("content")
    if not content and message.get("refusal"):
        content = cleaned.pop("refusal")
    for key in OTHER_REASONING_KEYS:
        if isinstance(message.get(key), str) and not cleaned.get("reasoning_content"):
            cleaned["reasoning_content"] = message[key]
    if not (role in ("tool", "ipython") and isinstance(content, Mapping)):  # a result may be JSON
        cleaned["content"], placed = _text_and_pictures(content, where)
        if pictures := _listed_pictures(cleaned.pop("images", None) or [], where) + placed:
            cleaned["images"] = pictures
    calls = cleaned.pop("tool_calls", None)  # templates take the key itself for a call
    if not calls and message.get("function_call"):
        calls = [cleaned.pop("function_call")]
    if calls and not isinstance(calls, list | tuple):
        raise RlxError(f"{where} has tool_calls that are not a list")
    return cleaned | ({"tool_calls": [_call(call, where) for call in calls]} if calls else {})


def _call(call: Any, where: str) -> dict[str, Any]:
    """Templates want the arguments as an object, where OpenAI has its JSON."""
    if isinstance(call, ToolCall):
        call = call.to_openai()
    match call:
        case {"custom": {"name": str(name), "input": str(text)}}:  # which takes text, not JSON
            return _call(
                {**call, "custom": None, "name": name, "arguments": {"input": text}}, where
            )
        case {"function": {"name": str(name), **function}} | {"name": str(name), **function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(RlxError):  # a model once wrote them so, and sees them as they were
                    arguments = parse_json(arguments, where)
            kept = {"id": call["id"]} if "id" in call else {}
            return kept | {"type": "function", "function": {"name": name, "arguments": arguments}}
    raise RlxError(f"{where} has a tool call without the name of a function")


def _listed_pictures(given: Any, where: str) -> list[Placed]:
    """As Ollama lists them, beside the text that they come before."""
    if not isinstance(given, list | tuple):
        raise RlxError(f"{where} has images that are not a list")
    name = f"a picture of {where}"
    return [one if isinstance(one, Placed) else Placed(0, Picture.of(one, name)) for one in given]


def _text_and_pictures(content: Any, where: str) -> tuple[str, list[Placed]]:
    pieces, placed, size, texts = list[str](), list[Placed](), 0, list[Any]()
    for part in content if isinstance(content, list | tuple) else [content]:
        if (source := _source_of(part)) is None:
            texts.append(part)
            continue
        pieces.append(_text_of(texts, where))
        size, texts = size + len(pieces[-1]), []
        placed.append(Placed(size, Picture.of(source, f"a picture of {where}")))
    return "".join(pieces) + _text_of(texts, where), placed


def _source_of(part: Any) -> Any:
    """Of a part that is a picture, as OpenAI, Anthropic or Transformers spells one."""
    if not isinstance(part, Mapping) or part.get("type") not in (
        "image",
        "image_url",
        "input_image",
    ):
        return None
    keys = ("image_url", "image", "source", "url", "data", "path", "base64")
    while isinstance(part, Mapping):
        part = next((part[key] for key in keys if part.get(key) is not None), "?")
    return part


def _text_of(content: Any, where: str) -> str:
    match content:
        case None:
            return ""
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case [*parts] if not any(isinstance(part, list) for part in parts):
            return "\n".join(filter(None, (_text_of(part, where) for part in parts)))
    raise RlxError(f"{where} has content that is not text: {content!r:.60}")
