"""One generation in progress."""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.prefixes import Lease
from rlx_run.engine.choices import LabelScorer
from rlx_run.engine.drafts.ngrams import Drafter
from rlx_run.engine.sampling import Sampler, TokenLogprob, token_logprob
from rlx_run.engine.task import Task
from rlx_run.errors import Message, PromptTooLongError
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.grammar.constraint import Choices, Constraint
from rlx_run.text.reply import Reply, prompt_end
from rlx_run.text.tools.finder import Preview, ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class Token(NamedTuple):
    id: int
    text: str
    reasoning: str
    logprob: TokenLogprob | None
    tool_calls: tuple[ToolCall, ...] = ()


class TokenInCall(Token):
    """One that is part of an unfinished call. It is still a tuple of the same five fields."""

    preview: Preview


class Request(Task):
    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        max_seq: int,
        kv_tokens: int,
        constraint: Constraint | None = None,
        cache_prompt: bool = True,
    ) -> None:
        """`max_seq` tokens fit the context, and `kv_tokens` the memory."""
        end = prompt_end(prompt)
        super().__init__(list(prompt.ids), Lease(cache_prompt, options.cache_salt or "", end))
        self.prompt, self.options, self.constraint = prompt, options, constraint
        self.reply_start = min(end, len(prompt.ids) - 1) if cache_prompt else 0
        self.sampler = Sampler(options, prompt.ids)
        self._max_length = min(max_seq, kv_tokens)
        self._tokens_left = min(options.max_tokens, self._max_length - len(prompt.ids))
        self._is_memory_bound = kv_tokens < min(max_seq, len(prompt.ids) + options.max_tokens)
        self._drafter = Drafter(self.tokens) if options.speculate else None
        self._end_ids = frozenset() if options.ignore_eos else prompt.tokenizer.end_ids
        self._reply = Reply(prompt, options)
        if isinstance(constraint, Choices) and self._tokens_left:
            self._check_labels_fit(constraint)
            self._scorer = LabelScorer(constraint.labels, self.sampler, options.logprobs or 0)

        # Whichever thread runs a step fills these, for the request's own thread to read.
        self.output: deque[Token] = deque()
        self.prompt_logprobs: list[TokenLogprob] = []
        self.choice_probabilities: dict[str, float] | None = None
        self.cached_tokens: int | None = None
        self.finish_reason: FinishReason | None = None
        self.error = None
        self.cancelled = False
        self.drafted_tokens = self.accepted_tokens = 0
        self.first_token_at = self.last_token_at = self.started_at = time.perf_counter()
        if not self._tokens_left and not self._scoring:
            self.finish_reason = "length"

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.cancelled

    @property
    def stop_string(self) -> str | None:
        return self._reply.stop_string

    @property
    def ran_out_of_memory(self) -> bool:
        return self._is_memory_bound and self.finish_reason == "length"

    @property
    def is_decoding(self) -> bool:
        return len(self.prompt.ids) <= self.computed == len(self.tokens) - 1

    @property
    def ready_sampler(self) -> Sampler | None:
        is_free = self.is_decoding and self.constraint is None and self._reply.due_token is None
        return self.sampler if is_free and self.sampler.seed is not None else None

    @property
    def first_wanted(self) -> int:
        return len(self.prompt_logprobs) if self._scoring else len(self.tokens) - 1

    @property
    def longest_draft(self) -> int:
        return self._tokens_left - 1 if self.options.speculate else 0

    def begin(self, cached: int) -> bool:
        super().begin(cached)
        if is_new := self.cached_tokens is None:  # and otherwise it was pre-empted
            self.cached_tokens = cached
            self.first_token_at = self.last_token_at = self.started_at = time.perf_counter()
        return is_new

    def fail(self, error: Exception) -> None:
        if not self.done:
            self.error = error

    def draft(self, most: int) -> list[int]:
        return self._drafter.draft(min(most, self.longest_draft)) if self._drafter else []

    def record(self, ran: Sequence[int], logits: Floats) -> None:
        """Rows after a wrong draft token are dropped."""
        known = len(self.tokens) - self.computed
        self.computed += min(known, len(ran))
        while self._scoring and len(logits):
            target, top = self.tokens[self.first_wanted + 1], self.options.prompt_logprobs or 0
            self.prompt_logprobs.append(self._reported(token_logprob(logits[0], target, top)))
            logits = logits[1:]
        if not self._tokens_left and not self._scoring:
            self.finish_reason = "length"
        self.drafted_tokens += len(ran[known:])
        for row, drafted in itertools.zip_longest(logits, ran[known:]):
            if self.done or (token_id := self._advance(row)) is None or token_id != drafted:
                break
            self.computed += 1
            self.accepted_tokens += 1

    @property
    def _scoring(self) -> bool:
        is_asked = self.options.prompt_logprobs is not None
        return is_asked and len(self.prompt_logprobs) < len(self.prompt.ids) - 1

    def _advance(self, logits: Floats) -> int | None:
        """Chooses the next token from the logits after the last. None if a whole label is due."""
        constraint, sampler, top = self.constraint, self.sampler, self.options.logprobs
        allowed = constraint.restrict(logits) if constraint else logits
        if (due := self._reply.due_token) is not None:
            allowed = np.where(np.arange(len(logits)) == due, logits, np.float32("-inf"))
        if isinstance(constraint, Choices) and not constraint.is_reasoning(
            sampler.pick(sampler.penalized(allowed))
        ):
            self._check_labels_fit(constraint)  # again, after any reasoning
            self.later_branches = self._scorer.start(self, logits, self._append_label)
            return None
        token_id = sampler.sample(allowed)
        is_end = token_id in self._end_ids
        is_whole = is_end or (constraint is not None and constraint.push(token_id))
        logprob = None if top is None else token_logprob(logits, token_id, top)
        self._append(token_id, logprob, is_end, is_whole)
        return token_id

    def _check_labels_fit(self, choices: Choices) -> None:
        longest, free = max(map(len, choices.labels.values())), self._max_length - len(self.tokens)
        if longest > free:
            raise PromptTooLongError(
                Message(
                    "the longest {choice} has {} tokens, and there is room for {} more",
                    longest,
                    free,
                )
            )

    def _reported(self, entry: TokenLogprob) -> TokenLogprob:
        return (
            entry.with_text(self.prompt.tokenizer.piece) if self.options.logprob_tokens else entry
        )

    def _append_label(self) -> None:
        entries, self.choice_probabilities = self._scorer.choose()
        for count, entry in enumerate(entries[: self._tokens_left], 1):
            logprob = None if self.options.logprobs is None else entry
            self._append(entry.id, logprob, is_end=False, is_whole=count == len(entries))

    def _append(
        self, token_id: int, logprob: TokenLogprob | None, is_end: bool, is_whole: bool
    ) -> None:
        self.tokens.append(token_id)
        self._tokens_left -= 1
        piece = self._reply.push(token_id, is_end, last=is_whole or not self._tokens_left)

        self.last_token_at = time.perf_counter()
        if len(self.tokens) == len(self.prompt.ids) + 1:
            self.first_token_at = self.last_token_at
        logprob = logprob and self._reported(logprob)
        token = Token(token_id, piece.text, piece.reasoning, logprob, piece.tool_calls)
        if piece.preview:
            (token := TokenInCall(*token)).preview = piece.preview
        self.output.append(token)
        if is_whole or self._reply.stopped:
            self.finish_reason = "tool_calls" if self._reply.has_called else "stop"
        elif not self._tokens_left:
            self.finish_reason = "length"
