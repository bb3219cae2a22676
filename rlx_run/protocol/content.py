"""Content and tools as each API spells them, put in the form that chat templates read."""

from collections.abc import Mapping
from typing import Any

from rlx_run.errors import UsageError, log
from rlx_run.protocol.bodies import Json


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
        "this server takes text, reasoning, and functions that the client runs"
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
