"""One generation in progress."""

import time
from collections import deque
from collections.abc import Sequence
from itertools import zip_longest
from typing import Literal, NamedTuple

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.drafts import Drafter
from rlx_run.engine.sampling import Sampler, TokenLogprob, token_logprob
from rlx_run.options import GenerationOptions
from rlx_run.text.prompt import Prompt
from rlx_run.text.reply import Reply
from rlx_run.text.tokenizer import Tokenizer

FinishReason = Literal["stop", "length"]


class Token(NamedTuple):
    id: int
    text: str
    reasoning: str
    logprob: TokenLogprob | None


class Request:
    def __init__(
        self, prompt: Prompt, options: GenerationOptions, tokenizer: Tokenizer, max_seq: int
    ) -> None:
        self.prompt = prompt
        self.tokens = list(prompt.ids)  # and then those generated
        self.computed = 0  # how many of them the backend has seen
        self.sampler = Sampler(options, prompt.ids)
        self.room = min(options.max_tokens, max_seq - len(prompt.ids))
        self._drafter = Drafter(self.tokens) if options.speculate else None
        self._top_logprobs = options.logprobs
        self._end_ids = frozenset() if options.ignore_eos else tokenizer.end_ids
        self._reply = Reply(tokenizer, prompt, options)

        # Whichever thread runs a step fills these, for the request's own thread to read.
        self.output: deque[Token] = deque()
        self.finish_reason: FinishReason | None = None if self.room else "length"
        self.error: Exception | None = None
        self.first_token_at = self.last_token_at = self.started_at = time.perf_counter()

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def draft(self, most: int) -> list[int]:
        """Guesses at the next tokens, for a step to run after the last one."""
        return self._drafter.draft(min(most, self.room - 1)) if self._drafter else []

    def record(self, ran: Sequence[int], logits: Floats) -> None:
        """Takes the rows of logits for the last tokens that a step ran, up to a wrong guess."""
        known = len(self.tokens) - self.computed
        self.computed += min(known, len(ran))
        for row, guess in zip_longest(logits, ran[known:]):
            if self._advance(row) != guess or self.done:
                break
            self.computed += 1

    def _advance(self, logits: Floats) -> int:
        """Chooses the next token, from the logits that follow the last one."""
        token_id = self.sampler.sample(logits)
        self.tokens.append(token_id)
        self.room -= 1
        is_end = token_id in self._end_ids
        piece = self._reply.push(token_id, is_end, last=is_end or not self.room)
        top = self._top_logprobs
        logprob = None if top is None else token_logprob(logits, token_id, top)

        self.last_token_at = time.perf_counter()
        if len(self.tokens) == len(self.prompt.ids) + 1:
            self.first_token_at = self.last_token_at
        self.output.append(Token(token_id, *piece, logprob))
        if is_end or self._reply.stopped:
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"
        return token_id
