"""Finds tool calls in a reply as it streams. Models mix the forms up, so the reading is lenient."""

import hashlib
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlx_run.files import finite, to_json
from rlx_run.text.tools.formats import FORMS, MISTRAL_ARGUMENTS, MISTRAL_ID, Form

ARGUMENT_KEYS = ("arguments", "parameters")
BARE_STARTS = ('{"name"', '{"type"', '[{"name"')
MISTRAL_HEAD = re.compile(
    rf"\s*+([\w.:/-]++)(?:{re.escape(MISTRAL_ID)}\w*+)?{re.escape(MISTRAL_ARGUMENTS)}"
)
JSON_HEAD = re.compile(
    r'[\s\[]*+\{\s*+(?:"type":\s*+"function",\s*+)?"name":\s*+"([^"]++)",\s*+'
    r'"(?:arguments|parameters)":(?=\s*+\{)'
)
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


class CallFinder:
    """Holds back what may be a call. If it proves not to be one, it is let through as text."""

    def __init__(
        self,
        form: Form,
        tools: Mapping[str, dict[str, Any]],
        prompt_ids: Sequence[int],
        must_call: bool = False,
        answers_in_json: bool = False,
    ) -> None:
        self._form, self._tools, self._prompt_ids = form, tools, prompt_ids
        self._must_call = must_call
        self._opening, self._closing = FORMS[form].opening, FORMS[form].closing
        self._held = ""  # always the end of what has been pushed
        self._pushed: list[str] = []
        self._may_be_bare = not (self._opening and answers_in_json)
        self.count = 0

    def push(self, text: str, last: bool) -> tuple[str, tuple[ToolCall, ...]]:
        self._held += text
        self._pushed.append(text)
        start = "".join(self._held[:200].split())
        self._may_be_bare &= any(one[: len(start)] == start[: len(one)] for one in BARE_STARTS)
        calls = self._bare() if self._may_be_bare and last else []
        if self._may_be_bare and not last:
            text = ""
        elif self._opening:
            text = self._tagged(calls, last)
        elif calls or last:
            text = ""
        else:
            text, self._held = self._held, ""
        if last and (self._held.strip() or not self.count):
            text += self._held
        return text, tuple(calls)

    @property
    def preview(self) -> Preview | None:
        """Of what is held now. Each token keeps one, so it holds a place, and no text."""
        body = self._held if self._may_be_bare else self._held.partition(self._opening or "\0")[2]
        return partial(self._preview, len(self._pushed), len(body)) if body else None

    def _tagged(self, calls: list[ToolCall], last: bool) -> str:
        text, opening, closing = "", self._opening, self._closing
        while (at := self._held.find(opening)) >= 0:
            before, body = self._held[:at].rstrip(), self._held[at + len(opening) :]
            text, self._held = text + before, self._held[len(before) :]
            may_be_whole = last or (
                closing in body if closing else body.rstrip().endswith(("}", "]"))
            )
            value, rest = self._leading_call(body) if may_be_whole else (None, "")
            # A model may end its turn, or open the next call, in place of the closing tag.
            is_closed = value is not None and (
                rest.startswith((closing, opening)) or (last and closing.startswith(rest))
            )
            if is_closed and (found := self._calls(value)):
                calls += found
                self._held = "" if closing.startswith(rest) else rest.removeprefix(closing)
            elif is_closed or last:  # it is text after all, and a call may still follow
                text, self._held = text + self._held.removesuffix(body), body
            else:
                return text
        begun = next(n for n in range(len(opening), -1, -1) if self._held.endswith(opening[:n]))
        safe = len(self._held[: len(self._held) - begun].rstrip())
        text, self._held = text + self._held[:safe], self._held[safe:]
        return text

    def _leading_call(self, text: str) -> tuple[Any, str]:
        if self._form == "xml" and not text.lstrip().startswith(("{", "[")):
            from rlx_run.text.tools.xml_calls import leading_call

            return leading_call(text, self._tools, self._must_call)
        if head := MISTRAL_HEAD.match(text):
            arguments, rest = _leading_json(text[head.end() :])
            return (None if arguments is None else {"name": head[1], "arguments": arguments}), rest
        value, rest = _leading_json(text)
        several = [value]  # in one tag, but without a list's brackets
        while self._closing and several[-1] and (more := rest.lstrip(",; \n")).startswith("{"):
            value, rest = _leading_json(more)
            several.append(value)
        return several if several[1:] and value else value, rest

    def _bare(self) -> list[ToolCall]:
        calls = []
        while found := self._calls((leading := _leading_json(self._held))[0]):
            calls += found
            self._held = leading[1].lstrip(";,").removeprefix(self._closing)
        return calls

    def _calls(self, value: Any) -> list[ToolCall]:
        """All of a list, or none."""
        listed = value if isinstance(value, list) else [value]
        calls = list[ToolCall]()
        for one in listed:
            if (arguments := self._arguments(one)) is None:
                return []
            number = self.count + len(calls) + 1
            calls.append(ToolCall(call_id(self._prompt_ids, number, one), one["name"], arguments))
        self.count += len(calls)
        return calls

    def _arguments(self, call: Any) -> dict[str, Any] | None:
        match call:
            case {"name": str(name), **rest} if name in self._tools:
                arguments = rest.get("arguments", rest.get("parameters", {}))
                if isinstance(arguments, str):
                    arguments = _leading_json(arguments)[0]
                if isinstance(arguments, dict) and rest.keys() <= {"type", "id", *ARGUMENT_KEYS}:
                    return arguments
        return None

    def _preview(self, pieces: int, length: int) -> tuple[str, str] | None:
        from rlx_run.text.tools.partial_json import settled_start, value_so_far
        from rlx_run.text.tools.xml_calls import call_so_far

        body = "".join(self._pushed[:pieces])[-length:]
        if head := JSON_HEAD.match(body) or MISTRAL_HEAD.match(body):
            name, arguments = head[1], value_so_far(body[head.end() :])
        elif self._form == "xml":
            name, arguments = call_so_far(body, self._tools, self._must_call)
        else:
            return None
        is_call = name in self._tools and isinstance(arguments, dict)
        return (name, settled_start(arguments)) if is_call else None


def _leading_json(text: str) -> tuple[Any, str]:
    """The value that the text starts with, or None, and what follows it."""
    try:
        decoder = json.JSONDecoder(parse_float=finite, parse_constant=finite)
        value, end = decoder.raw_decode(text := text.lstrip())
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:].lstrip()
