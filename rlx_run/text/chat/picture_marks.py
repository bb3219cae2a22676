"""Carries a conversation's pictures through its chat template.

While the turns are fitted to the template, each picture is one character of its message's text.
The template is then given it as a part, and writes a placeholder, which becomes its tokens.
"""

import re
from typing import Any

from rlx_run.errors import Message, RlxError
from rlx_run.model.vision.layout import Shown
from rlx_run.pictures import Picture
from rlx_run.text.chat.fitting import RESULT_ROLES
from rlx_run.text.chat.messages import Messages, parts_of
from rlx_run.text.tokenizer.base import Tokenizer

MARK = "\ufdd2"  # a noncharacter


class PictureMarks:
    def __init__(self, messages: Messages, tokenizer: Tokenizer, most_tokens: int) -> None:
        self._encoder = encoder = tokenizer.image_encoder()
        if encoder.TOKEN not in tokenizer.control_ids:
            raise RlxError(f"this vocabulary has no token {encoder.TOKEN}, which its pictures need")
        self.messages, pictures = _marked(messages)
        self.shown = [Shown(one, encoder.plan(one.size, most_tokens), encoder) for one in pictures]

    def for_template(self, turns: Messages, source: str) -> Messages:
        """A template that knows nothing of pictures is given their placeholders as text."""

        def content(text: str) -> Any:
            if "image" not in source:
                return text.replace(MARK, self._encoder.PLACEHOLDER.join(self._encoder.AROUND))
            parts = filter(None, re.split(f"({MARK})", text))
            return [{"type": "image"} if x == MARK else {"type": "text", "text": x} for x in parts]

        return [
            turn | {"content": content(text)} if MARK in str(text := turn["content"]) else turn
            for turn in turns
        ]

    def spelled_out(self, rendered: str) -> str:
        *before, last = rendered.split(self._encoder.PLACEHOLDER)
        if len(before) != len(self.shown):
            problem = "the chat template shows {} of the {} pictures; try another {chat_template}"
            raise RlxError(Message(problem, len(before), len(self.shown)))
        pairs = zip(before, self.shown, strict=True)
        return "".join(text + one.plan.spelling for text, one in pairs) + last


def _marked(messages: Messages) -> tuple[Messages, list[Picture]]:
    """Templates show only a user's pictures, so others get a turn of their own after theirs."""
    turns, pictures, waiting = Messages(), list[Picture](), 0
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        turn = {key: value for key, value in message.items() if key != "images"}
        if isinstance(message["content"], str):
            parts, mark = list(parts_of(message)), MARK if message["role"] == "user" else ""
            own = [part for part in parts if isinstance(part, Picture)]
            texts = (x.replace(MARK, "\ufffd") if isinstance(x, str) else mark for x in parts)
            turn["content"] = "".join(texts)
            pictures, waiting = pictures + own, waiting + (0 if mark else len(own))
        turns.append(turn)
        if waiting and not (following and following["role"] in RESULT_ROLES):
            turns.append({"role": "user", "content": MARK * waiting})
            waiting = 0
    return turns, pictures
