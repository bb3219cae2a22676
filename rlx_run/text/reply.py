"""One reply as text. It tells the engine which tokens may come, and when the reply is whole."""

import codecs
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlx_run.checkpoint.blocks import Floats
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.channels import Channels
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.constraints import Choices, Constraint
from rlx_run.text.reasoning import Reasoning
from rlx_run.text.stop_strings import StopStrings
from rlx_run.text.tools.calls import Preview, ToolCall
from rlx_run.text.tools.calls_in_reasoning import CallsInReasoning
from rlx_run.text.tools.finder import CallFinder
from rlx_run.text.tools.formats import CLOSE, OPEN

if TYPE_CHECKING:
    from rlx_run.text.tools.call_guard import CallGuard


class Piece(NamedTuple):
    """What a token makes certain. Whatever may still change is held back until a later one."""

    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    preview: Preview | None = None


class Reply:
    def __init__(
        self, prompt: Prompt, options: GenerationOptions, constraint: "Constraint | None" = None
    ) -> None:
        self.pieces: list[Piece] = []  # one for each token
        self.labels = constraint.labels if isinstance(constraint, Choices) else {}
        self._tokenizer = tokenizer = prompt.tokenizer
        self.banned_ids = tokenizer.suppressed_ids
        self._constraint, self._keeps_control = constraint, options.special
        self._end_ids = frozenset() if options.ignore_eos else tokenizer.end_ids
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        stops = () if options.is_bound else options.stop  # they would break its JSON
        self._stops = StopStrings(stops, tokenizer.control_ids if stops else {})
        self._is_exact = options.is_bound  # the grammar has allowed just these bytes
        if self._is_exact:
            self._drops_space = isinstance(constraint, Choices) and constraint.adds_space
        else:  # A tokenizer may add a space where the text of the sequence begins.
            is_added = tokenizer.adds_space and all(map(tokenizer.is_control, prompt.ids))
            self._drops_space = is_added or prompt.space_is_due

        has_channels = prompt.reply_format.HAS_CHANNELS and not options.special
        self._reasoning = (Channels if has_channels else Reasoning)(prompt, options)
        self._drops_newlines = self._reasoning.is_open

        self._calls, self._many_calls = None, options.parallel_tool_calls
        self._call_tags = set(map(tokenizer.id_of, (OPEN, CLOSE)))
        self._early_calls: CallsInReasoning | None = None
        self._guard: CallGuard | None = None
        self._guarded = -1  # the number of the last call that had a guard
        # A guard follows tokens, and so cannot start from text that a stop string holds back.
        self._may_guard = constraint is None and not stops and not options.ignore_eos
        self._has_answered = self.has_called = False
        if options.functions:
            form, is_json = prompt.reply_format, options.schema is not None
            new_finder = partial(
                CallFinder, form, options.functions, prompt.ids, options.must_call, is_json
            )
            self._calls = new_finder()
            if form.opening and constraint is None:
                self._early_calls = CallsInReasoning(form.opening, new_finder)
            self._call_tags.update(map(tokenizer.id_of, form.CONTROL_TAGS))

    @property
    def is_free(self) -> bool:
        is_steered = (self._reasoning.due_token, self._reasoning.banned_token) != (None, None)
        return not (self._constraint or self._guard or is_steered)

    def restrict(self, logits: Floats, drawn: Callable[[Floats], int]) -> Floats:
        """A constraint starts after the reasoning, which may hold anything but an end token."""
        reasoning = self._reasoning
        if reasoning.due_token is not None:
            allowed = np.arange(len(logits)) == reasoning.due_token
        elif reasoning.banned_token is not None:
            allowed = np.arange(len(logits)) != reasoning.banned_token
        elif self._constraint is None:
            return self._guard.restrict(logits, drawn) if self._guard else logits
        elif reasoning.is_open:
            allowed = np.ones(len(logits), bool)
            allowed[list(self._tokenizer.end_ids)] = False
        else:
            allowed = self._constraint.allowed(len(logits))
            if reasoning.may_open and reasoning.opening is not None:
                allowed[reasoning.opening] = True
        return np.where(allowed, logits, np.float32("-inf"))

    def is_answer(self, token_id: int) -> bool:
        return not self._reasoning.takes(token_id)

    def push(self, token_id: int, is_last: bool) -> bool:
        is_whole = is_end = token_id in self._end_ids and not self.labels
        if self._constraint and not is_end and self.is_answer(token_id):
            is_whole = self._constraint.push(token_id)
        self.pieces.append(self.read(token_id, is_end, last=is_whole or is_last))
        if self._calls and self._may_guard:
            self._follow_call(self._calls, token_id)
        return is_whole or self.stopped

    def check(self, is_whole: bool) -> None:
        """Of a reply that has ended: raises for whatever its grammar could not rule out."""
        if self._constraint and not isinstance(self._constraint, Choices):
            calls = [
                (call.name, call.arguments) for piece in self.pieces for call in piece.tool_calls
            ]
            self._constraint.check("".join(piece.text for piece in self.pieces), calls, is_whole)

    @property
    def stop_string(self) -> str | None:
        return self._stops.hit

    @property
    def stopped(self) -> bool:
        return bool(self._stops.hit) or (self.has_called and not self._many_calls)

    def read(self, token_id: int, is_end: bool, last: bool) -> Piece:
        """With the last token comes all that was held back."""
        thinking, in_its_place = self._reasoning.is_open, self._reasoning.push(token_id)
        is_tag = in_its_place is not None
        is_control = self._tokenizer.is_control(token_id) and token_id not in self._call_tags
        hidden = (is_end or is_control) and not self._keeps_control
        data = b"" if is_tag or hidden else self._tokenizer.token_bytes(token_id)
        if self._drops_space and data and not is_control:
            data, self._drops_space = data.removeprefix(b" "), False
        text = self._utf8.decode(data, final=last or is_tag)
        if self._drops_newlines and (thinking or not self._is_exact):
            text = text.lstrip("\n")
        self._drops_newlines = is_tag or (self._drops_newlines and not text)
        if text.strip() or (self._is_exact and not thinking):
            self._reasoning.may_open = False
        is_flushed = last or bool(in_its_place)  # which no stop string is meant to match
        answer = self._stops.push("" if thinking else text, is_flushed, token_id if hidden else -1)
        answer += in_its_place or ""
        calls: tuple[ToolCall, ...] = ()
        if self._calls:
            answer, calls = self._calls.push(answer, last or bool(self._stops.hit))
        self._has_answered |= bool(text.strip()) and not thinking
        reasoning = text if thinking else ""
        if early := self._early_calls:
            reasoning = early.push(reasoning)
            if is_end and not self._has_answered:
                rest, calls = early.finish()
                reasoning += rest
            elif last or self._has_answered or self._stops.hit:
                reasoning += early.release()
        self.has_called |= bool(calls)
        preview = self._calls.preview if self._calls and not (last or self.stopped) else None
        return Piece(answer, reasoning, calls if self._many_calls else calls[:1], preview)

    def _follow_call(self, finder: CallFinder, token_id: int) -> None:
        is_mid_character = bool(self._utf8.getstate()[0])
        if self._guard:
            self._guard.push(token_id)
        elif self._guarded < finder.count and not is_mid_character and (begun := finder.begun):
            from rlx_run.text.tools.call_guard import CallGuard

            self._guard, self._guarded = CallGuard(self._tokenizer, begun), finder.count
        if self._guard and (self._guard.is_done or self._guarded < finder.count):
            self._guard = None
