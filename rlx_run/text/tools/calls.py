"""A call of a tool."""

import hashlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from rlx_run.files import to_json

# The name of a call that is still being written, and a start of its arguments' JSON.
Preview = Callable[[], tuple[str, str] | None]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def to_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": to_json(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


def call_id(*what: object) -> str:
    """As repeatable as the rest of the reply."""
    return f"call_{hashlib.sha256(ascii(what).encode()).hexdigest()[:24]}"


def tool_meant(written: str, names: Collection[str]) -> str | None:
    """Models change the case of a name, and put OpenAI's `functions.` before it."""
    if written in names:
        return written
    plain = written.strip(" \"'").removeprefix("functions.").casefold()
    alike = [name for name in names if name.casefold() == plain]
    return alike[0] if len(alike) == 1 else None
