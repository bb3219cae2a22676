"""Finds tool calls in a reply as it streams. Models mix the forms up, so the reading is lenient."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rlx_run.text.tools.calls import Preview, ToolCall, call_id, tool_meant
from rlx_run.text.tools.formats import Begun, ReplyFormat
from rlx_run.text.tools.lenient_json import leading_json

ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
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
        self._unopened = form.UNOPENED if form.closing and not answers_in_json else ()
        self._held = ""  # always the end of what has been pushed
        self._pushed: list[str] = []
        self._may_be_bare = not (self._opening and answers_in_json)
        self._is_mid_line = False  # where the held text starts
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
        body = self._body()
        return partial(self._preview, len(self._pushed), len(body)) if body else None

    @property
    def begun(self) -> Begun | None:
        """The call of a known tool that is being written."""
        begun = self._form.begun_call(self._body())
        return begun if begun and tool_meant(begun.name, self._tools) else None

    def _body(self) -> str:
        return self._held if self._may_be_bare else self._held.partition(self._opening or "\0")[2]

    def _tagged(self, calls: list[ToolCall], last: bool) -> str:
        text, opening, closing = "", self._opening, self._closing
        while found := self._next_start():
            before, body = self._held[: found.start()].rstrip(), self._held[found.end() :]
            text += self._let_through(len(before))
            may_be_whole = last or (
                closing in body if closing else body.rstrip().endswith(("}", "]"))
            )
            value, rest = None, ""
            if may_be_whole:
                value, rest = self._form.leading_call(body, self._tools, self._must_call)
            # A model may end its turn, or open the next call, in place of the closing tag.
            # JSON that has neither tag may be an example, though.
            is_tagged = bool(found[0]) or body.startswith("<") or self._form.has_own_tags(body)
            is_closed = value is not None and (
                rest.startswith(closing)
                or (is_tagged and rest.startswith((opening, *self._unopened)))
                or (is_tagged and last and closing.startswith(rest))
            )
            if is_closed and (whole := self._calls(value)):
                calls += whole
                self._held = "" if closing.startswith(rest) else rest.removeprefix(closing)
                self._is_mid_line = False
            elif is_closed or last or not (found[0] or self._may_be_unopened(body)):
                # It is text after all, and a call may still follow.
                text += self._let_through(len(self._held) - len(body) + (not found[0]))
            else:
                return text
        return text + self._let_through(len(self._held[: self._next_doubt()].rstrip()))

    def _next_start(self) -> re.Match[str] | None:
        """An opening, or the empty place where one is missing."""
        pattern = re.escape(self._opening)
        if self._unopened:
            line_start = "(?<=\n)" if self._is_mid_line else "(?m:^)"
            pattern += f"|{line_start}(?={'|'.join(map(re.escape, self._unopened))})"
        return re.search(pattern, self._held)

    def _may_be_unopened(self, body: str) -> bool:
        """Other JSON, as in a listing, is not held back for long."""
        named = re.match(r'\{"name":\s*+"([^"]*+)"|<function=([^>]*+)>|call:([^\s{(]++)[{(]', body)
        return (
            bool(tool_meant(named[named.lastindex or 0], self._tools)) if named else len(body) < 200
        )

    def _next_doubt(self) -> int:
        """Where the held text ends with what could become the start of a call."""
        held, opening = self._held, self._opening
        line = held.rfind("\n") + 1
        is_own_line = line or not self._is_mid_line
        if is_own_line and any(start.startswith(held[line:]) for start in self._unopened):
            return line
        return len(held) - next(
            n for n in range(len(opening), -1, -1) if held.endswith(opening[:n])
        )

    def _let_through(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        self._is_mid_line |= bool(text)  # a line break before a call stays with it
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
            if (read := self._read(one)) is None:
                return []
            number = self.count + len(calls) + 1
            calls.append(ToolCall(call_id(self._prompt_ids, number, one), *read))
        self.count += len(calls)
        return calls

    def _read(self, call: Any) -> tuple[str, dict[str, Any]] | None:
        """The name of its tool, and its arguments."""
        match call:
            case {"name": str(written), **rest} if name := tool_meant(written, self._tools):
                given = [rest.pop(key) for key in ARGUMENT_KEYS if key in rest]
                arguments, *others = given or [{}]
                if isinstance(arguments, str):
                    arguments, after = leading_json(arguments)
                    others += [after] * bool(after)
                # Any other key may be an argument that the model put in the wrong place.
                is_plain = rest.pop("type", "function") == "function" and set(rest) <= (
                    {"id"} if given else set()
                )
                if isinstance(arguments, dict) and is_plain and not others:
                    return name, arguments
        return None

    def _preview(self, pieces: int, length: int) -> tuple[str, str] | None:
        from rlx_run.text.tools.partial_json import settled_start

        body = "".join(self._pushed[:pieces])[-length:]
        written, arguments = self._form.call_so_far(body, self._tools, self._must_call)
        name = tool_meant(written, self._tools)
        return (name, settled_start(arguments)) if name and isinstance(arguments, dict) else None
