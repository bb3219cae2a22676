"""Turns generated tokens into text as they come, holding back whatever may still change."""

import codecs
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlx_run.errors import Message, log
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import THINK_TAGS, Prompt
from rlx_run.text.tokenizer.roles import spelled_in
from rlx_run.text.tools.finder import CallFinder, Preview, ToolCall
from rlx_run.text.tools.formats import CLOSE, FORMS, MISTRAL_OPEN, MISTRAL_TAGS, OPEN

STAND_INS = range(0xD800, 0xE000)  # surrogates, which no decoded text has


class Piece(NamedTuple):
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    preview: Preview | None = None


def opens_reasoning(prompt: Prompt) -> bool:
    """Some templates write the opening tag themselves."""
    return (prompt.text or "").rstrip().endswith(THINK_TAGS[0])


def prompt_end(prompt: Prompt) -> int:
    """How many of its tokens the next turn will repeat. Templates drop the reasoning of earlier
    turns, with any tags that they wrote for it."""
    ids, tokenizer = prompt.ids, prompt.tokenizer
    think = tokenizer.id_of(THINK_TAGS[0])
    for at in reversed(range(len(ids) if prompt.is_chat and think in ids else 0)):
        if ids[at] == think:
            return at
        if tokenizer.is_control(ids[at]):  # which began the reply's turn
            break
    return len(ids)


def may_reason(prompt: Prompt, options: GenerationOptions) -> bool:
    """Reasoning opens a chat reply. A constrained one starts at once, unless it was asked for."""
    if not prompt.is_chat or options.special or prompt.tokenizer.id_of(THINK_TAGS[1]) is None:
        return False
    return not options.is_bound or bool(options.think) or opens_reasoning(prompt)


class StopStrings:
    """Lets text through up to the first stop string, and never a part of one."""

    def __init__(self, stops: Sequence[str], control_ids: Mapping[str, int] = {}) -> None:
        """A control token adds no text, so one that a stop string spells gets a stand-in."""
        self._held = ""
        self.hit: str | None = None
        self._stand_ins: dict[int, str] = {}
        variants = list(stops)
        spelled = sorted(spelled_in("".join(stops), control_ids), key=len, reverse=True)
        for spelling, stand_in in zip(spelled, map(chr, STAND_INS), strict=False):
            self._stand_ins[control_ids[spelling]] = stand_in
            variants = [stop.replace(spelling, stand_in) for stop in variants]
        self._stops = dict(zip([*variants, *stops], [*stops, *stops], strict=True))

    def push(self, text: str, last: bool, hidden_id: int = -1) -> str:
        passed = self._push(text + self._stand_ins.get(hidden_id, ""), last)
        return passed.encode(errors="ignore").decode()  # less the stand-ins

    def _push(self, text: str, last: bool) -> str:
        text = self._held + text
        # The stop string that is complete first wins, however the text was cut into tokens.
        found = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.hit = self._stops[min(found)[2]]
            return text[: min(found)[1]]
        open_ended = (i for i in range(len(text)) if self._begins_one(text[i:]))
        safe = len(text) if last else next(open_ended, len(text))
        self._held = text[safe:]
        return text[:safe]

    def _begins_one(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)


class Reply:
    def __init__(self, prompt: Prompt, options: GenerationOptions) -> None:
        tokenizer = prompt.tokenizer
        self._tokenizer, self._keeps_control = tokenizer, options.special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        stops = () if options.is_bound else options.stop  # they would break its JSON
        self._stops = StopStrings(stops, tokenizer.control_ids if stops else {})
        # The space that a tokenizer adds is dropped where the text of the sequence begins.
        self._drops_space = tokenizer.adds_space and all(map(tokenizer.is_control, prompt.ids))
        self._is_exact = options.is_bound  # the grammar has allowed just these bytes

        self._think, self._end_think = map(tokenizer.id_of, THINK_TAGS)
        self._may_think = may_reason(prompt, options)
        self._thinking = self._drops_newlines = self._may_think and opens_reasoning(prompt)

        self._calls, self._many_calls = None, options.parallel_tool_calls
        self._call_tags = set(map(tokenizer.id_of, (OPEN, CLOSE)))
        if options.functions:
            form, is_json = prompt.tool_form or "bare", options.schema is not None
            self._calls = CallFinder(
                form, options.functions, prompt.ids, options.must_call, is_json
            )
            if FORMS[form].opening == MISTRAL_OPEN:
                self._call_tags.update(map(tokenizer.id_of, MISTRAL_TAGS))
        self._thoughts_left = options.think_budget
        if options.think_budget is not None and not self._may_think:
            log.warning(
                Message("{think_budget} has no effect, because this reply has no reasoning")
            )

    @property
    def due_token(self) -> int | None:
        """The tag that must come next, if the reasoning has used up its budget."""
        return self._end_think if self._thinking and self._thoughts_left == 0 else None

    @property
    def stop_string(self) -> str | None:
        return self._stops.hit

    @property
    def has_called(self) -> bool:
        return self._calls is not None and self._calls.count > 0

    @property
    def stopped(self) -> bool:
        return bool(self._stops.hit) or (self.has_called and not self._many_calls)

    def push(self, token_id: int, is_end: bool, last: bool) -> Piece:
        """What is newly certain. With the last token, that is all that was held back."""
        if (thinking := self._thinking) and self._thoughts_left:
            self._thoughts_left -= 1
        opens = self._may_think and token_id == self._think
        is_tag = opens or (thinking and token_id == self._end_think)
        is_control = self._tokenizer.is_control(token_id) and token_id not in self._call_tags
        hidden = (is_end or is_control) and not self._keeps_control
        data = b"" if is_tag or hidden else self._tokenizer.token_bytes(token_id)
        if self._drops_space and data and not is_control and not self._is_exact:
            data, self._drops_space = data.removeprefix(b" "), False
        text = self._utf8.decode(data, final=last or is_tag)
        if self._drops_newlines and (thinking or not self._is_exact):
            text = text.lstrip("\n")
        self._drops_newlines = is_tag or (self._drops_newlines and not text)
        self._may_think = self._may_think and not is_tag and not text.strip()
        self._thinking = opens if is_tag else thinking
        answer = self._stops.push("" if thinking else text, last, token_id if hidden else -1)
        calls: tuple[ToolCall, ...] = ()
        if self._calls:
            answer, calls = self._calls.push(answer, last or bool(self._stops.hit))
        preview = self._calls.preview if self._calls and not (last or self.stopped) else None
        return Piece(
            answer, text if thinking else "", calls if self._many_calls else calls[:1], preview
        )
