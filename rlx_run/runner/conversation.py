"""A chat that goes on: its messages, fitting them to the context, and its file."""

import os
from collections.abc import Generator, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Unpack

from rlx_run.errors import RlxError, log
from rlx_run.files import (
    expanded,
    line_end,
    parse_json,
    read_json_object,
    read_text,
    replacing,
    to_json,
)
from rlx_run.options.generation import CHAT_REPLY_TOKENS, GenerationOptions
from rlx_run.options.keywords import GenerationKeywords
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.results import Generation, Token
from rlx_run.text.chat.inputs import conversation_of, make_prompt
from rlx_run.text.chat.messages import as_json, clean_messages
from rlx_run.text.chat.oldest_turns import fitted
from rlx_run.text.chat.prompt import Prompt

FORMAT, VERSION = "rlx-run chat", 1


class Conversation:
    """`messages` keeps every turn. The oldest are left out of the prompt when the context fills."""

    options: GenerationOptions

    def __init__(
        self,
        runner: LlamaBaseRunner,
        system: str | None = None,
        **options: Unpack[GenerationKeywords],
    ) -> None:
        self._runner = runner
        self.system = system
        self.messages: list[dict[str, Any]] = []
        self.last: Generation | None = None  # the latest reply, if it was not stopped
        self._first_seen = 0
        self._given: dict[str, Any] = {}
        self._follows_model = options.get("temperature") is None
        self.set(**options)

    def set(self, **options: Unpack[GenerationKeywords]) -> None:
        """Changes options for the replies to come. None restores a default."""
        given = self._given | options
        is_sampled = self._follows_model and given.get("temperature") != 0
        is_sampled = is_sampled and not given.get("choice")
        defaults = self._runner.with_recommended({}) if is_sampled else {}
        keywords = (
            {"max_tokens": CHAT_REPLY_TOKENS} | defaults | self._runner.with_recommended(given)
        )
        checked = GenerationOptions.from_keywords(keywords)
        trial = self._with_system([{"role": "user", "content": "?"}])
        make_prompt(self._runner.tokenizer, trial, checked)  # a missing template shows now
        self.options, self._given = checked, given

    def check_sees(self) -> None:
        """Raises an error if the model cannot take pictures."""
        self._runner.seeing.require()

    def reset(self) -> None:
        self.messages, self._first_seen = [], 0

    def reply(self, text: str, images: Iterable[Any] = ()) -> Generation:
        """As `say`, all at once."""
        for _ in self.say(text, images):
            pass
        assert self.last
        return self.last

    def say(self, text: str, images: Iterable[Any] = ()) -> Generator[Token, None, None]:
        """The tokens of the reply. If it is stopped midway, it is kept as far as it got."""
        return self._answer(None, as_json(*conversation_of(text, images)))

    def retry(self) -> Generator[Token, None, None]:
        """The tokens of a new reply to the last user message, which takes the old one's place."""
        turns = [i for i, message in enumerate(self.messages) if message["role"] == "user"]
        if not turns:
            raise RlxError("there is no message to answer again")
        return self._answer(turns[-1], self.messages[turns[-1]])

    def _answer(self, place: int | None, question: dict[str, Any]) -> Generator[Token, None, None]:
        """The question replaces the messages from `place` on, or else follows them all."""
        messages = self.messages  # a reset meanwhile leaves this reply behind with the rest
        prompt, self.last, said = self._fit([*messages[:place], question]), None, ""
        with self._runner.submit(prompt, self.options) as stream:
            try:
                for token in stream.tokens():
                    said += token.text
                    yield token
                self.last = stream.result()
            finally:
                partial = {"role": "assistant", "content": said}
                messages[:] = [
                    *messages[:place],
                    question,
                    self.last.to_message() if self.last else partial,
                ]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces an earlier chat, and no other kind of file."""
        if os.path.exists(path := expanded(path)) and not _is_chat(path):  # noqa: PTH110 - never raises
            raise RlxError(f"{path} exists, and is no saved chat; choose another name")
        saved = {"format": FORMAT, "version": VERSION, "messages": self._with_system(self.messages)}
        with replacing(path, 0o600) as draft:
            draft.write_text(to_json(saved, indent=2) + "\n", "utf-8", newline=line_end(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Takes a saved chat, or a plain list of messages, and any system message in it."""
        file = expanded(path)
        listed = messages_in(parse_json(read_text(file), file), file)
        messages = list(map(as_json, clean_messages(listed))) if listed != [] else []
        if messages and messages[0]["role"] == "system":
            self.system = messages.pop(0)["content"]
        self.messages, self._first_seen = messages, 0

    def _fit(self, messages: list[dict[str, Any]]) -> Prompt:
        max_length = self._runner.max_length
        start, prompt = fitted(
            self._render, messages, self._first_seen, max_length, self.options.max_tokens
        )
        if start > self._first_seen and prompt.fits(max_length):
            self._first_seen = start
            full = "context" if max_length == self._runner.max_seq else "memory"
            log.warning(
                "the %s is full: the model no longer sees the first %d messages", full, start
            )
        return (
            self._render(messages[start:], self._runner.max_seq)
            if self.options.truncate
            else prompt
        )

    def _render(self, messages: list[dict[str, Any]], max_seq: int | None = None) -> Prompt:
        return make_prompt(
            self._runner.tokenizer, self._with_system(messages), self.options, max_seq
        )

    def _with_system(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.system}, *messages] if self.system else messages


def messages_in(value: Any, name: Path | str) -> Any:
    """Of the JSON of a saved chat, of {"messages": [...]}, or of a list."""
    if not isinstance(value, dict) or "messages" not in value:
        return value
    if value.get("format") == FORMAT:
        if value.get("version") != VERSION:
            raise RlxError(
                f"{name} is a chat of version {value.get('version')!r:.20}; upgrade rlx-run"
            )
    elif others := [key for key in value if key != "messages"]:
        raise RlxError(f"{name} holds more than messages; remove {', '.join(others)}")
    return value["messages"]


def _is_chat(path: Path) -> bool:
    with suppress(RlxError):
        return path.is_file() and read_json_object(path).get("format") == FORMAT
    return False
