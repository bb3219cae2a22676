"""The rows of a job's input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple

from rlx_run.errors import RlxError
from rlx_run.files import finite, parse_json, read_lines
from rlx_run.options.commands import FramingOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.inputs import Example

Record = dict[str, Any]
INPUTS = ("prompt", "messages", "prompt_ids")
NO_TEXT = "the row has no text"


class Row(NamedTuple):
    place: int  # among the rows, from 0
    line: int
    given: dict[str, Any]  # less its nulls
    error: RlxError | None = None  # if it could not be read
    cells: tuple[str, ...] = ()  # of a table
    used: tuple[str, ...] = ()  # those that the template puts in the prompt
    name: Any = None  # its cell in a table's `id` column
    follows_a_gap: bool = False  # a blank line above it may have been meant as an empty text
    values: tuple[Any, ...] = ()  # its cells, in the types that its file gives them
    carried: dict[str, Any] | None = None  # its record's `metadata`, if it gives none of its own
    called: str = ""  # in messages, unless that is by its line

    @property
    def where(self) -> str:
        return self.called or f"line {self.line}"

    @property
    def is_openai(self) -> bool:
        keys = self.given.keys()
        return "custom_id" in keys or ("body" in keys and keys.isdisjoint(INPUTS))

    @property
    def is_blank(self) -> bool:
        if "images" in self.given:
            return False
        texts = self.used or [self.given.get("prompt")]
        return all(isinstance(text, str) and not text.strip() for text in texts)

    @property
    def id(self) -> Any:
        if self.is_openai:
            return self.given.get("custom_id")
        return self.given.get("id", self.line if self.name is None else self.name)

    def record(self, content: Record) -> Record:
        carried = self.given.get("metadata", self.carried or None)
        return {"id": self.id} | content | ({} if carried is None else {"metadata": carried})

    def failure(self, message: str) -> Record:
        return self.record({"line": self.line, "error": message})


@dataclass(frozen=True)
class Job:
    """What the flags say, and each line may override."""

    options: GenerationOptions
    framing: FramingOptions
    examples: tuple[Example, ...] = ()


def read_rows(stream: BinaryIO, name: str) -> Iterator[Row]:
    """The objects of JSON Lines, with their nulls."""
    for place, (line, decode) in enumerate(read_lines(stream, name)):
        try:
            yield Row(place, line, _fields(decode()))
        except RlxError as error:
            yield Row(place, line, {}, error)


def _fields(text: str) -> dict[str, Any]:
    rule = 'each line must be one whole JSON object, such as {"prompt": "Hello"}'
    try:
        given = parse_json(text, "the line", finite)
    except RlxError as error:
        raise RlxError(f"{error}; {rule}") from None
    if not isinstance(given, dict):
        raise RlxError(rule)
    return given


def listed_rows(items: Iterable[Any]) -> Iterator[Row]:
    """The objects of a JSON list."""
    for place, item in enumerate(items):
        error = None if isinstance(item, dict) else RlxError("each item must be a JSON object")
        yield Row(place, place + 1, {} if error else item, error, called=f"item {place + 1}")
