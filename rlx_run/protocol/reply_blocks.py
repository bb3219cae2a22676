"""A reply as blocks of reasoning, text and calls. Each opens, grows and closes before the next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from rlx_run.files import to_json
from rlx_run.runner.results import Token
from rlx_run.text.tools.calls import ToolCall, call_id

Kind = Literal["reasoning", "text", "call"]
# An unfinished call is read whole each time, so a long one is read at ever fewer of its tokens.
CHARACTERS_READ_PER_TOKEN = 4096


@dataclass
class Block:
    kind: Kind
    index: int
    text: str = ""  # of a call, the JSON of its arguments
    name: str = ""
    id: str = ""
    number: int = 0  # among the calls
    is_whole: bool = True  # false for a call that the model began and did not finish


class Change(NamedTuple):
    step: Literal["open", "add", "close"]
    block: Block
    text: str = ""  # that is added


class Blocks:
    def __init__(self, prompt_ids: Sequence[int], streams_calls: bool) -> None:
        """If it `streams_calls`, they open before it is certain that they will be whole."""
        self._prompt_ids, self._streams_calls = prompt_ids, streams_calls
        self.all: list[Block] = []
        self._open: Block | None = None
        self._calls = self._unread = self.reasoning_tokens = 0

    def push(self, token: Token) -> Iterator[Change]:
        self.reasoning_tokens += bool(token.reasoning)
        calls = list(token.tool_calls)
        if calls and self._continues(calls[0].name, to_json(calls[0].arguments)):
            yield from self._finish(calls.pop(0))  # before any text that follows it
        yield from self._write("reasoning", token.reasoning)
        yield from self._write("text", token.text)
        for call in calls:
            yield from self._finish(call)
        if token.preview and self._streams_calls:
            self._unread += 1
            is_due = (
                not self._open or len(self._open.text) < self._unread * CHARACTERS_READ_PER_TOKEN
            )
            if is_due and (begun := token.preview()):
                self._unread = 0
                if not self._is_open(begun[0]) or self._continues(*begun):
                    yield from self._write_call(*begun)

    def close(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            yield Change("close", block)

    def _write(self, kind: Kind, text: str) -> Iterator[Change]:
        if text:
            if not (self._open and self._open.kind == kind):
                yield from self._begin(Block(kind, len(self.all)))
            yield self._add(text)

    def _finish(self, call: ToolCall) -> Iterator[Change]:
        yield from self._write_call(call.name, to_json(call.arguments), call.id)
        self.all[-1].is_whole = True
        yield from self.close()

    def _write_call(self, name: str, arguments: str, known_id: str = "") -> Iterator[Change]:
        """`arguments` are all that there are so far."""
        if not self._continues(name, arguments):
            own_id = known_id or call_id(self._prompt_ids, self._calls, name)
            yield from self._begin(
                Block("call", len(self.all), "", name, own_id, self._calls, False)
            )
            self._calls += 1
        if added := arguments[len(self.all[-1].text) :]:
            yield self._add(added)

    def _is_open(self, name: str) -> bool:
        return self._open is not None and self._open.name == name

    def _continues(self, name: str, arguments: str) -> bool:
        return self._is_open(name) and arguments.startswith(self.all[-1].text)

    def _begin(self, block: Block) -> Iterator[Change]:
        yield from self.close()
        self._open = block
        self.all.append(block)
        yield Change("open", block)

    def _add(self, text: str) -> Change:
        self.all[-1].text += text
        return Change("add", self.all[-1], text)
