"""One generation in progress."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, Literal, NamedTuple

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.drafts import Drafter
from rlx_run.engine.sampling import Sampler, TokenLogprob, token_logprob
from rlx_run.options import GenerationOptions
from rlx_run.text.prompt import Prompt
from rlx_run.text.reply import Reply
from rlx_run.text.tokenizer import Tokenizer
from rlx_run.text.tools import ToolCall

if TYPE_CHECKING:
    from rlx_run.text.constraint import Constraint

FinishReason = Literal["stop", "length", "tool_calls"]


class Token(NamedTuple):
    id: int
    text: str
    reasoning: str
    logprob: TokenLogprob | None
    tool_calls: tuple[ToolCall, ...] = ()


class Request:
    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        tokenizer: Tokenizer,
        max_seq: int,
        constraint: "Constraint | None" = None,
        keeps: bool = True,
    ) -> None:
        """A request that `keeps` lets the cache of prompts grow on its behalf."""
        self.prompt, self.options, self.keeps = prompt, options, keeps
        self.tokens = list(prompt.ids)  # and then those generated
        self.computed = 0  # how many of them the backend holds
        self.sampler = Sampler(options, prompt.ids)
        self.room = min(options.max_tokens, max_seq - len(prompt.ids))
        self._drafter = Drafter(self.tokens) if options.speculate else None
        self._end_ids = frozenset() if options.ignore_eos else tokenizer.end_ids
        self._reply = Reply(tokenizer, prompt, options)
        self._constraint = constraint

        # Whichever thread runs a step fills these, for the request's own thread to read.
        self.output: deque[Token] = deque()
        self.prompt_logprobs: list[TokenLogprob] = []
        self.cached_tokens: int | None = None
        self.finish_reason: FinishReason | None = None if self.room or self._scoring else "length"
        self.error: Exception | None = None
        self.cancelled = False
        self.first_token_at = self.last_token_at = self.started_at = time.perf_counter()

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.cancelled

    @property
    def is_decoding(self) -> bool:
        return len(self.prompt.ids) <= self.computed == len(self.tokens) - 1

    @property
    def first_wanted(self) -> int:
        """The place of the first token whose logits are still needed."""
        return len(self.prompt_logprobs) if self._scoring else len(self.tokens) - 1

    def begin(self, cached: int) -> bool:
        """Goes on from so many tokens. False if it had begun before, and was pre-empted."""
        self.computed = cached
        if is_new := self.cached_tokens is None:
            self.cached_tokens = cached
            self.first_token_at = self.last_token_at = self.started_at = time.perf_counter()
        return is_new

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error

    def draft(self, most: int) -> list[int]:
        """Guesses at the next tokens, for a step to run after the last one."""
        return self._drafter.draft(min(most, self.room - 1)) if self._drafter else []

    def record(self, ran: Sequence[int], logits: Floats) -> None:
        """Takes the rows of logits for the last tokens that a step ran, up to a wrong guess."""
        known = len(self.tokens) - self.computed
        self.computed += min(known, len(ran))
        while self._scoring and len(logits):
            target, top = self.tokens[self.first_wanted + 1], self.options.prompt_logprobs or 0
            self.prompt_logprobs.append(token_logprob(logits[0], target, top))
            logits = logits[1:]
        if not self.room and not self._scoring:
            self.finish_reason = "length"
        for row, guess in zip_longest(logits, ran[known:]):
            if self.done or self._advance(row) != guess:
                break
            self.computed += 1

    @property
    def _scoring(self) -> bool:
        is_asked = self.options.prompt_logprobs is not None
        return is_asked and len(self.prompt_logprobs) < len(self.prompt.ids) - 1

    def _advance(self, logits: Floats) -> int:
        """Chooses the next token, from the logits that follow the last one."""
        constraint = self._constraint
        token_id = self.sampler.sample(constraint.restrict(logits) if constraint else logits)
        self.tokens.append(token_id)
        self.room -= 1
        is_end = token_id in self._end_ids
        is_whole = is_end or (constraint is not None and constraint.push(token_id))
        piece = self._reply.push(token_id, is_end, last=is_whole or not self.room)
        top = self.options.logprobs
        logprob = None if top is None else token_logprob(logits, token_id, top)

        self.last_token_at = time.perf_counter()
        if len(self.tokens) == len(self.prompt.ids) + 1:
            self.first_token_at = self.last_token_at
        self.output.append(Token(token_id, piece.text, piece.reasoning, logprob, piece.tool_calls))
        if is_whole or self._reply.stopped:
            self.finish_reason = "tool_calls" if self._reply.has_called else "stop"
        elif not self.room:
            self.finish_reason = "length"
        return token_id
