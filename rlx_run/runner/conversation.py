"""A chat that goes on: its messages, fitting them to the context, and its file."""

import os
from bisect import bisect_left
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlx_run.engine.request import Token
from rlx_run.errors import RlxError, log
from rlx_run.files import expanded, parse_json, read_json_object, read_text, replacing, to_json
from rlx_run.options import GenerationOptions
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.results import Generation
from rlx_run.text.messages import clean_messages
from rlx_run.text.prompt import Prompt, chat_prompt

FORMAT, VERSION = "rlx-run chat", 1
REPLY_TOKENS = 4096  # unless `max_tokens` says


class Conversation:
    """`messages` keeps every turn. The oldest are left out of the prompt when the context fills."""

    def __init__(self, runner: LlamaBaseRunner, system: str | None = None, **options: Any) -> None:
        self._runner = runner
        options = {"max_tokens": REPLY_TOKENS} | runner.with_recommended(options)
        self.options = GenerationOptions.from_keywords(options)
        self.system = system
        self.messages: list[dict[str, Any]] = []
        self.last: Generation | None = None  # the latest reply, if it was not stopped
        self._first_seen = 0
        self._render([{"role": "user", "content": "?"}])  # refuses a model without a template now

    def reset(self) -> None:
        self.messages, self._first_seen = [], 0

    def reply(self, text: str) -> Generation:
        """As `say`, all at once."""
        for _ in self.say(text):
            pass
        assert self.last
        return self.last

    def say(self, text: str) -> Generator[Token, None, None]:
        """The tokens of the reply. If it is stopped midway, it is kept as far as it got."""
        question = {"role": "user", "content": text}
        messages = self.messages  # a reset meanwhile leaves this reply behind with the rest
        prompt, self.last, said = self._fit([*messages, question]), None, ""
        with self._runner.submit(prompt, self.options) as stream:
            try:
                for token in stream.tokens():
                    said += token.text
                    yield token
                self.last = stream.result()
            finally:
                partial = {"role": "assistant", "content": said}
                messages += [question, self.last.to_message() if self.last else partial]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Replaces an earlier chat, and no other kind of file."""
        if os.path.exists(path := expanded(path)) and not _is_chat(path):  # noqa: PTH110 - never raises
            raise RlxError(f"{path} exists, and is no saved chat; choose another name")
        saved = {"format": FORMAT, "version": VERSION, "messages": self._with_system(self.messages)}
        with replacing(path, 0o600) as draft:
            draft.write_text(to_json(saved, indent=2) + "\n", encoding="utf-8")

    def load(self, path: str | os.PathLike[str]) -> None:
        """Takes a saved chat, or a plain list of messages, and any system message in it."""
        file = expanded(path)
        listed = messages_in(parse_json(read_text(file), file), file)
        messages = clean_messages(listed) if listed != [] else []
        if messages and messages[0]["role"] == "system":
            self.system = messages.pop(0)["content"]
        self.messages, self._first_seen = messages, 0

    def _fit(self, messages: list[dict[str, Any]]) -> Prompt:
        room = self._runner.room
        limit = room - min(self.options.max_tokens, room // 4)
        turns = [i for i, message in enumerate(messages) if message["role"] == "user"]
        starts = [min(self._first_seen, turns[-1]), *(i for i in turns if i > self._first_seen)]
        if (prompt := self._render(messages[starts[0] :])).fits(limit):
            return prompt
        # Dropping turns means computing the rest again, so it makes room for several more.
        fitting = bisect_left(
            starts, True, key=lambda i: self._render(messages[i:]).fits(int(0.7 * limit))
        )
        start = starts[min(fitting, len(starts) - 1)]
        if (prompt := self._render(messages[start:])).fits(room) and start > starts[0]:
            self._first_seen = start
            full = "context" if room == self._runner.max_seq else "memory"
            log.warning(
                "the %s is full: the model no longer sees the first %d messages", full, start
            )
        return prompt

    def _render(self, messages: list[dict[str, Any]]) -> Prompt:
        return chat_prompt(self._runner.tokenizer, self._with_system(messages), self.options)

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
