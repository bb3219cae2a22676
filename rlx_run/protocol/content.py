"""Content and tools as each API spells them, put in the form that chat templates read."""

from collections.abc import Mapping
from typing import Any

from rlx_run.errors import UsageError, log
from rlx_run.files import to_json
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.picture_parts import (
    Content,
    as_content,
    inline_data,
    is_picture,
    note_for,
    picture_part,
)

MEDIA = ("image", "input_image", "document", "input_file", "input_audio")
OPAQUE_KEYS = ("id", "status", "cache_control", "encrypted_content")


def text_of(content: Any, keys: Mapping[str, str], what: str) -> str:
    """Of a string, a part or a list of parts. `keys` says where each type of part has its text."""
    match content:
        case str(text):
            return text
        case {"type": str(kind)} if kind in keys and isinstance(content.get(keys[kind]), str):
            return str(content[keys[kind]])
        case [*parts] if all(isinstance(part, dict) for part in parts):
            return "\n".join(text_of(part, keys, what) for part in parts)
    raise unsupported(what, content)


def content_of(content: Any, keys: Mapping[str, str]) -> Content:
    """Of a message, which may have pictures among its parts."""
    if not isinstance(content, list):
        return text_of(content, keys, "content")
    return as_content(
        [picture_part(x) if is_picture(x) else text_of([x], keys, "content") for x in content]
    )


def result_content(content: Any, keys: Mapping[str, str]) -> Content:
    """Of a tool's result, in which a part that no model could be shown becomes a note."""
    if not isinstance(content, list):
        return text_of(content, keys, "a tool's result")
    return as_content([_result_part(part, keys) for part in content])


def _result_part(part: Any, keys: Mapping[str, str]) -> str | Json:
    if is_picture(part) and inline_data(part) is not None:
        return picture_part(part)
    match part:
        case {"type": "document", "source": {"type": "text", "data": str(text)}}:
            return text
        case {"type": str(kind)} if kind in MEDIA:
            return note_for(kind)
        case {"type": str(kind)} if kind not in keys:
            return record_of(part)
    return text_of([part], keys, "a tool's result")


def record_of(item: Json) -> str:
    """What a hosted tool did earlier in a conversation, as text that the model can read."""

    def readable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: readable(one) for key, one in value.items() if key not in OPAQUE_KEYS}
        return list(map(readable, value)) if isinstance(value, list) else value

    try:
        return to_json(readable(item))
    except RecursionError:
        raise UsageError("a message is nested too deep") from None


def leave_out(tool: Json, required: bool) -> None:
    """Of a tool that the vendor's servers would run."""
    if required or not isinstance(tool.get("type"), str):
        raise unsupported("a tool", tool)
    log.warning("the tool %.60s is left out, since this server runs no tools", tool["type"])


def function_tool(tool: Json, schema_key: str, hints: tuple[str, ...] = ()) -> Json:
    """Spelled as chat clients usually do, so that every API gives the model the same prompt."""
    names = {
        "name": "name",
        "description": "description",
        schema_key: "parameters",
        "strict": "strict",
    }
    if others := [
        key for key, value in tool.items() if value and key not in ("type", *names, *hints)
    ]:
        raise UsageError(f"the field {others[0]!r:.40} of a tool is not supported")
    function = {
        ours: tool[key] for key, ours in names.items() if tool.get(key) not in (None, False)
    }
    return {"type": "function", "function": function}


def unsupported(what: str, given: Any) -> UsageError:
    kind = given.get("type") if isinstance(given, dict) else type(given).__name__
    return UsageError(
        f"{what} of the type {kind!r:.60} is not supported, or lacks a field; "
        "this server takes text, pictures, reasoning, and functions that the client runs"
    )


def tool_options(tools: list[Json], choice: str | Json) -> Json:
    """With a choice of `allowed_tools`, the model is shown only those that it may call."""

    def name_of(tool: Any) -> str | None:
        match tool:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                return name
        return None

    if isinstance(choice, str) or choice.get("type") != "allowed_tools":
        return {"tools": tools, "tool_choice": choice}
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*listed]}:
            if (names := set(map(name_of, listed))) <= set(map(name_of, tools)):
                return tool_options([tool for tool in tools if name_of(tool) in names], mode)
    raise UsageError("allowed_tools needs a mode, auto or required, and a list from among tools")


def warn_of_verbosity(verbosity: str) -> None:
    if verbosity != "medium":
        log.warning("verbosity has no effect on this model; ask for it in a message")
