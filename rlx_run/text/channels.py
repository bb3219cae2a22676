"""Follows a reply in Harmony, where reasoning, remarks, calls and the answer are each a message."""

import re

from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.reasoning import Reasoning
from rlx_run.text.tools.calls import tool_meant
from rlx_run.text.tools.formats import NAME
from rlx_run.text.tools.harmony import (
    CHANNEL,
    END,
    MESSAGE,
    NEXT_MESSAGE,
    RETURN,
    START,
    TO_THE_USER,
)

RECIPIENT = re.compile(r"\bto=(functions\.)?([^\s<]+)")
MARKUP = re.compile(r"\A(assistant)?|<\|\w+\|>(final|commentary)?")
REASONS = re.compile(r"<\|channel\|>\s*analysis")


class Channels(Reasoning):
    def __init__(self, prompt: Prompt, options: GenerationOptions) -> None:
        super().__init__(prompt, options)
        tokenizer, self._form, self._options = prompt.tokenizer, prompt.reply_format, options
        self._start, self._message, self._closing = map(tokenizer.id_of, (START, MESSAGE, END))
        self._tokens_left, self.may_open = options.think_budget, False  # The prompt has the effort.
        self._header: str | None = None  # while one is being written
        self._due: list[int] = []
        self._has_answered = self._is_final = False
        last = max((at for at, i in enumerate(prompt.ids) if i == self._start), default=0)
        for token_id in prompt.ids[last:]:
            self._follow(token_id)
        self._has_answered = False

    @property
    def due_token(self) -> int | None:
        return self._due[0] if self._due else super().due_token

    def takes(self, token_id: int) -> bool:
        return self.is_open or bool(self._due)

    def push(self, token_id: int) -> str | None:
        if self.is_open and self._tokens_left:
            self._tokens_left -= 1
        del self._due[:1]
        if self.is_open and token_id == self._closing:
            self._end_reasoning()
        elif self._is_final and token_id == self._closing:  # It would go on to invent a turn.
            self._due = self._tokenizer.encode(RETURN, special=True)
        if self._header and token_id in self._tokenizer.end_ids:  # It has left out <|message|>.
            return "" if REASONS.search(self._header) else MARKUP.sub("", self._header).strip()
        return self._follow(token_id)

    def _end_reasoning(self) -> None:
        """It may not start again, if a grammar follows or the budget is used up."""
        if self._options.is_constrained or self._tokens_left == 0:
            may_call = bool(self._options.functions)
            header = NEXT_MESSAGE + ("" if may_call else TO_THE_USER)
            self._due = self._tokenizer.encode(header, special=True)
            if not self._options.is_constrained and may_call:
                self.banned_token = self._tokenizer.encode("analysis")[0]

    def _follow(self, token_id: int) -> str | None:
        if token_id in (self._start, self._closing):
            self._header, self.is_open = "", False
        elif self._header is None:
            self._has_answered |= not self.is_open
            return None
        elif token_id != self._message:
            self._header += self._tokenizer.piece(token_id)
        else:
            header, self._header, self.banned_token = self._header, None, None
            tools, to = self._options.functions, RECIPIENT.search(header)
            if tools and to and (to[1] or tool_meant(to[2], tools)):
                return self._form.opening + self._form.head.replace(NAME, to[2])
            self.is_open, self._is_final = bool(REASONS.search(header)), f"{CHANNEL}final" in header
            return "\n\n" if self._has_answered and not self.is_open else ""
        return ""
