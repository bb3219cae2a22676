"""Follows a reply into its reasoning and out again."""

from rlx_run.errors import Message, log
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import Prompt

BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # in tokens; a high effort has no limit
LABELS = {"<|channel>": "thought"}  # which follow these opening tags, and are no part of the text


def opens_reasoning(prompt: Prompt) -> bool:
    """Some templates write the opening tag themselves."""
    opening = prompt.tokenizer.reasoning_tags[0]
    return (prompt.text or "").rstrip().endswith((opening, opening + LABELS.get(opening, "")))


def prompt_end(prompt: Prompt) -> int:
    """How many of its tokens the next turn will repeat. Templates drop the reasoning of earlier
    turns, with any tags that they wrote for it."""
    ids, tokenizer = prompt.ids, prompt.tokenizer
    think, closing = map(tokenizer.id_of, tokenizer.reasoning_tags)
    for at in reversed(range(len(ids) if prompt.is_chat and think in ids else 0)):
        if ids[at] == think:
            return at
        if tokenizer.is_control(ids[at]) and ids[at] != closing:  # which began the reply's turn
            break
    return len(ids)


def may_reason(prompt: Prompt, options: GenerationOptions) -> bool:
    """Reasoning opens a chat reply. A constrained one starts at once, unless it was asked for."""
    has_tags = prompt.tokenizer.id_of(prompt.tokenizer.reasoning_tags[1]) is not None
    if not prompt.is_chat or options.special or not (has_tags or prompt.reply_format.HAS_CHANNELS):
        return False
    return not options.is_bound or bool(options.reasons) or opens_reasoning(prompt)


class Reasoning:
    banned_token: int | None = None  # that must not come next

    def __init__(self, prompt: Prompt, options: GenerationOptions) -> None:
        self.opening, self._closing = map(prompt.tokenizer.id_of, prompt.tokenizer.reasoning_tags)
        self.may_open = may_reason(prompt, options)  # until the answer has begun
        self.is_open = self.may_open and opens_reasoning(prompt)
        # A model whose tag has a label may open its reasoning again, where no grammar forbids it.
        has_label = prompt.tokenizer.reasoning_tags[0] in LABELS
        self._may_reopen = self.may_open and has_label and not options.is_constrained
        self._tokenizer, self._label = prompt.tokenizer, b""  # what is left of it
        usual = BUDGETS.get(options.reasoning_effort or "")
        self._tokens_left = usual if options.think_budget is None else options.think_budget
        if options.think_budget is not None and not self.may_open:
            log.warning(
                Message("{think_budget} has no effect, because this reply has no reasoning")
            )

    @property
    def due_token(self) -> int | None:
        """The tag that must come next, if the budget is used up."""
        return self._closing if self.is_open and self._tokens_left == 0 else None

    def takes(self, token_id: int) -> bool:
        """Whether this token would be part of the reasoning, or one of its tags."""
        return self.is_open or (self.may_open and token_id == self.opening)

    def push(self, token_id: int) -> str | None:
        """None for a token that is text. Otherwise, the text that takes its place."""
        if self.is_open and self._tokens_left:
            self._tokens_left -= 1
        opens = (self.may_open or self._may_reopen) and token_id == self.opening
        if opens or (self.is_open and token_id == self._closing):
            self.is_open, self.may_open = opens, False
            self._label = LABELS.get(self._tokenizer.piece(token_id), "").encode()
            return ""
        if (label := self._label) and label.startswith(
            data := self._tokenizer.token_bytes(token_id)
        ):
            self._label = label.removeprefix(data)
            return ""
        self._label = b""
        return None
