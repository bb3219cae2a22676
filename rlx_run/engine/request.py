"""One generation in progress: ids in, and ids out."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Literal, Protocol

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.choices import LabelScorer, Shares
from rlx_run.engine.ngram_drafts import Drafter
from rlx_run.engine.sampling import Sampler, TokenLogprob, token_logprob
from rlx_run.engine.task import Task
from rlx_run.errors import Message, PromptTooLongError
from rlx_run.options.generation import GenerationOptions


class Guide(Protocol):
    """What masks a request's tokens, and ends it."""

    @property
    def banned_ids(self) -> Iterable[int]:
        """Tokens that are never drawn."""

    @property
    def labels(self) -> Mapping[str, list[int]]:
        """If there are any, the answer is one of them."""

    @property
    def is_free(self) -> bool:
        """Whether any token may come next."""

    def restrict(self, logits: Floats, drawn: Callable[[Floats], int]) -> Floats:
        """`drawn` tells which token some logits would give."""

    def is_answer(self, token_id: int) -> bool:
        """Whether this token would belong to the answer, and not to what comes before it."""

    def push(self, token_id: int, is_last: bool) -> bool:
        """Takes the next token, and returns whether the reply is whole."""


class Request(Task):
    def __init__(
        self,
        ids: list[int],
        lease: Lease,
        options: GenerationOptions,
        guide: Guide,
        max_seq: int,
        kv_tokens: int,
    ) -> None:
        """`max_seq` tokens fit the context, and `kv_tokens` the memory."""
        super().__init__(list(ids), lease)
        self.prompt_length, self.options, self._guide = len(ids), options, guide
        self.reply_start = min(lease.prompt_end, len(ids) - 1) if lease.cache_prompt else 0
        self.sampler = Sampler(options, ids, guide.banned_ids)
        self._max_length = min(max_seq, kv_tokens)
        self._tokens_left = min(options.max_tokens, self._max_length - len(ids))
        self._is_memory_bound = kv_tokens < min(max_seq, len(ids) + options.max_tokens)
        self._drafter = Drafter(self.tokens) if options.speculate else None
        if guide.labels and self._tokens_left:
            self._check_labels_fit()
            self._scorer = LabelScorer(guide.labels, self.sampler, options)

        # Whichever thread runs a step fills these, for the request's own thread to read.
        self.output: deque[tuple[int, TokenLogprob | None]] = deque()
        self.prompt_logprobs: list[TokenLogprob] = []
        self.shares: Shares | None = None
        self.cached_tokens: int | None = None
        self.finish_reason: Literal["stop", "length"] | None = None
        self.drafted_tokens = self.accepted_tokens = 0
        self.first_token_at = self.last_token_at = self.started_at = time.perf_counter()
        if not self._tokens_left and not self._scoring:
            self.finish_reason = "length"

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None or self.cancelled

    @property
    def has_news(self) -> bool:
        return self.done or bool(self.output)

    @property
    def ran_out_of_memory(self) -> bool:
        return self._is_memory_bound and self.finish_reason == "length"

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length <= self.computed == len(self.tokens) - 1

    @property
    def ready_sampler(self) -> Sampler | None:
        is_free = self.is_decoding and self._guide.is_free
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

    def draft(self, most: int) -> list[int]:
        return self._drafter.draft(min(most, self.longest_draft)) if self._drafter else []

    def record(self, ran: Sequence[int], logits: Floats) -> None:
        """Rows after a wrong draft token are dropped."""
        known = len(self.tokens) - self.computed
        self.computed += min(known, len(ran))
        while self._scoring and len(logits):
            target, top = self.tokens[self.first_wanted + 1], self.options.prompt_logprobs or 0
            self.prompt_logprobs.append(token_logprob(logits[0], target, top))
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
        return is_asked and len(self.prompt_logprobs) < self.prompt_length - 1

    def _advance(self, logits: Floats) -> int | None:
        """Chooses the next token from the logits after the last. None if a whole label is due."""
        guide, sampler, top = self._guide, self.sampler, self.options.logprobs
        allowed = guide.restrict(logits, self._drawn)
        if guide.labels and guide.is_answer(self._drawn(allowed)):
            self._check_labels_fit()  # again, after any reasoning
            self.later_branches = self._scorer.start(self, logits, self._append_label)
            return None
        token_id = sampler.sample(allowed)
        self._append(token_id, None if top is None else token_logprob(logits, token_id, top))
        return token_id

    def _drawn(self, logits: Floats) -> int:
        return self.sampler.pick(self.sampler.penalized(logits))

    def _check_labels_fit(self) -> None:
        longest = max(map(len, self._guide.labels.values()))
        if longest > (free := self._max_length - len(self.tokens)):
            problem = "the longest {choice} has {} tokens, and there is room for {} more"
            raise PromptTooLongError(Message(problem, longest, free))

    def _append_label(self) -> None:
        entries, self.shares = self._scorer.choose()
        for count, entry in enumerate(entries[: self._tokens_left], 1):
            logprob = None if self.options.logprobs is None else entry
            self._append(entry.id, logprob, ends_label=count == len(entries))

    def _append(
        self, token_id: int, logprob: TokenLogprob | None, ends_label: bool = False
    ) -> None:
        self.tokens.append(token_id)
        self._tokens_left -= 1
        is_whole = self._guide.push(token_id, is_last=ends_label or not self._tokens_left)
        self.last_token_at = time.perf_counter()
        if len(self.tokens) == self.prompt_length + 1:
            self.first_token_at = self.last_token_at
        self.output.append((token_id, logprob))
        if is_whole or ends_label:
            self.finish_reason = "stop"
        elif not self._tokens_left:
            self.finish_reason = "length"
