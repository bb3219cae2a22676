"""Finds tool calls in a reply as it streams. Models mix the forms up, so the reading is lenient."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rlx_run.text.tools.calls import Preview, ToolCall, call_id
from rlx_run.text.tools.formats import ReplyFormat, leading_json

ARGUMENT_KEYS = ("arguments", "parameters")
BARE_STARTS = ('{"name"', '{"type"', '[{"name"')


class CallFinder:
    """Holds back what may be a call. If it proves not to be one, it is let through as text."""

    def __init__(
        self,
        form: ReplyFormat,
        tools: Mapping[str, dict[str, Any]],
        prompt_ids: Sequence[int],
        must_call: bool = False,
        answers_in_json: bool = False,
    ) -> None:
        self._form, self._tools, self._prompt_ids = form, tools, prompt_ids
        self._must_call = must_call
        self._opening, self._closing = form.opening, form.closing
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
            value, rest = None, ""
            if may_be_whole:
                value, rest = self._form.leading_call(body, self._tools, self._must_call)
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

    def _bare(self) -> list[ToolCall]:
        calls = []
        while found := self._calls((leading := leading_json(self._held))[0]):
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
                    arguments = leading_json(arguments)[0]
                if isinstance(arguments, dict) and rest.keys() <= {"type", "id", *ARGUMENT_KEYS}:
                    return arguments
        return None

    def _preview(self, pieces: int, length: int) -> tuple[str, str] | None:
        from rlx_run.text.tools.partial_json import settled_start

        body = "".join(self._pushed[:pieces])[-length:]
        name, arguments = self._form.call_so_far(body, self._tools, self._must_call)
        is_call = name in self._tools and isinstance(arguments, dict)
        return (name, settled_start(arguments)) if is_call else None
