"""Harmony, the format of gpt-oss. text/channels.py follows its messages."""

from typing import Any

from rlx_run.files import to_json

START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN, RETURN = "<|constrain|>", "<|return|>"
NEXT_MESSAGE = f"{START}assistant"
# The rest of a header.
TO_THE_USER, TO_ITSELF = f"{CHANNEL}final{MESSAGE}", f"{CHANNEL}analysis{MESSAGE}"


def with_thinking(message: dict[str, Any]) -> dict[str, Any]:
    """Templates have no place for a remark before a call, but in the reasoning."""
    remark = message["content"] if "tool_calls" in message else ""
    thinking = "\n".join(map(str, filter(None, (message.get("reasoning_content"), remark))))
    return (
        message | {"thinking": thinking, "content": "" if remark else message["content"]}
        if thinking
        else message
    )


def with_defaults_as_text(tool: dict[str, Any]) -> dict[str, Any]:
    """Templates join the default of a parameter with alternatives to their text as it is."""
    function = tool["function"]
    parameters = function.get("parameters") or {}
    if not isinstance(properties := parameters.get("properties"), dict):
        return tool
    mended = {
        name: one | {"default": to_json(one["default"])}
        for name, one in properties.items()
        if isinstance(one, dict)
        and one.keys() & {"enum", "oneOf"}
        and not isinstance(one.get("default", ""), str)
    }
    return tool | {
        "function": function | {"parameters": parameters | {"properties": properties | mended}}
    }
