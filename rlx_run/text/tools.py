"""Finds tool calls in a reply as it streams, in the form of Qwen, Qwen3.5 or Llama 3."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rlx_run.files import finite, to_json

# "tagged" is Qwen's: JSON between two tags, anywhere. "xml" is Qwen3.5's, with more tags between
# those two. "bare" is Llama 3's: a reply of JSON alone.
Form = Literal["tagged", "xml", "bare"]
OPEN, CLOSE = "<tool_call>", "</tool_call>"
ARGUMENTS_KEY = {"tagged": "arguments", "bare": "parameters"}
BARE_STARTS = ('{"name"', '{"type"')


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]

    def to_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": to_json(self.arguments)}
        return {"id": self.id, "type": "function", "function": function}


def form_taught_by(template: str) -> Form | None:
    if not re.search(r"\btools\b", template):
        return None
    if OPEN in template:
        return "xml" if "<function=" in template else "tagged"
    return "bare" if '"parameters"' in template else None


class CallFinder:
    """Holds back what may be a call. If it proves not to be one, it is let through as text."""

    def __init__(
        self,
        form: Form,
        tools: Mapping[str, dict[str, Any]],
        prompt_ids: Sequence[int],
        must_call: bool = False,
    ) -> None:
        self._form, self._tools, self._prompt_ids = form, tools, prompt_ids
        self._must_call = must_call
        self._held, self._is_prose = "", False
        self.count = 0

    def push(self, text: str, last: bool) -> tuple[str, tuple[ToolCall, ...]]:
        self._held += text
        text, calls = self._bare(last) if self._form == "bare" else self._tagged(last)
        if last and (self._held.strip() or not self.count):
            text += self._held
        return text, tuple(calls)

    def _tagged(self, last: bool) -> tuple[str, list[ToolCall]]:
        text, calls = "", list[ToolCall]()
        while (at := self._held.find(OPEN)) >= 0:
            before, body = self._held[:at].rstrip(), self._held[at + len(OPEN) :]
            text, self._held = text + before, self._held[len(before) :]
            value, rest = self._leading_call(body) if CLOSE in body else (None, "")
            is_closed = rest.startswith(CLOSE)
            if is_closed and (call := self._call(value)):
                calls.append(call)
                self._held = rest.removeprefix(CLOSE)
            elif is_closed or last:  # it is text after all, and a call may still follow
                text, self._held = text + self._held.removesuffix(body), body
            else:
                return text, calls
        begun = next(n for n in range(len(OPEN), -1, -1) if self._held.endswith(OPEN[:n]))
        safe = len(self._held[: len(self._held) - begun].rstrip())
        text, self._held = text + self._held[:safe], self._held[safe:]
        return text, calls

    def _leading_call(self, text: str) -> tuple[Any, str]:
        if self._form == "xml" and not text.lstrip().startswith("{"):
            from rlx_run.text.xml_calls import leading_call

            return leading_call(text, self._tools, self._must_call)
        return _leading_json(text)

    def _bare(self, last: bool) -> tuple[str, list[ToolCall]]:
        start = "".join(self._held[:200].split())[: len(BARE_STARTS[0])]
        self._is_prose |= not any(opening.startswith(start) for opening in BARE_STARTS)
        if self._is_prose:
            text, self._held = self._held, ""
            return text, []
        calls = []
        while last and (call := self._call((found := _leading_json(self._held))[0])):
            calls.append(call)
            self._held = found[1].lstrip(";,")
        return "", calls

    def _call(self, value: Any) -> ToolCall | None:
        match value:
            case {"name": str(name), **rest} if name in self._tools:
                arguments = rest.get("arguments", rest.get("parameters", {}))
                if isinstance(arguments, str):
                    arguments = _leading_json(arguments)[0]
                if isinstance(arguments, dict) and not rest.keys() - {
                    "type",
                    *ARGUMENTS_KEY.values(),
                }:
                    self.count += 1  # an id is as repeatable as the rest of the reply
                    digest = hashlib.sha256(ascii((self._prompt_ids, self.count, value)).encode())
                    return ToolCall(f"call_{digest.hexdigest()[:24]}", name, arguments)
        return None


def _leading_json(text: str) -> tuple[Any, str]:
    """The value that the text starts with, or None, and what follows it."""
    try:
        decoder = json.JSONDecoder(parse_float=finite, parse_constant=finite)
        value, end = decoder.raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:].lstrip()
