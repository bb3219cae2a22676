"""Choosing a token from logits, with the same result on every CPU.

numpy is used only where IEEE arithmetic fixes its result: elementwise operations and `argmax`.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import Message, log
from rlx_run.native import chosen_tier, core, softmax_weights
from rlx_run.options.generation import GenerationOptions


@dataclass(frozen=True)
class Candidate:
    id: int
    logprob: float
    token: str | None = None


@dataclass(frozen=True)
class TokenLogprob:
    id: int
    logprob: float
    top: list[Candidate]
    token: str | None = None  # its text, with `logprob_tokens`

    def with_text(self, text_of: Callable[[int], str]) -> "TokenLogprob":
        top = [Candidate(one.id, one.logprob, text_of(one.id)) for one in self.top]
        return TokenLogprob(self.id, self.logprob, top, text_of(self.id))


def log_normalizer(logits: Floats) -> float:
    """What to subtract from a logit for its log-probability."""
    return float(logits.max()) + core.log(softmax_weights(logits)[1])


def token_logprobs(logits: Floats, ids: Iterable[int], top: int) -> list[TokenLogprob]:
    normalizer = log_normalizer(logits)
    likeliest = [Candidate(i, float(logits[i]) - normalizer) for i in core.top_k(logits, top)]
    return [TokenLogprob(i, float(logits[i]) - normalizer, likeliest) for i in ids]


def token_logprob(logits: Floats, token_id: int, top: int) -> TokenLogprob:
    return token_logprobs(logits, [token_id], top)[0]


def new_seed() -> int:
    return int.from_bytes(os.urandom(4))


def uniform(seed: int, position: int) -> float:
    """In [0, 1): output `position` of SplitMix64, from a state that is the scrambled seed."""

    def scramble(x: int) -> int:
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            x = (x ^ x >> shift) * factor % 2**64
        return x ^ x >> 31

    state = (scramble(seed) + (position + 1) * 0x9E3779B97F4A7C15) % 2**64
    return (scramble(state) >> 11) / 2**53


class Sampler:
    """Biases, penalties, temperature, top-k, top-p and min-p, in that order."""

    def __init__(
        self, options: GenerationOptions, prompt: Sequence[int], banned: Iterable[int] = ()
    ) -> None:
        self._options = options
        self._position = len(prompt)
        self._seen = set(prompt)
        self._generated: Counter[int] = Counter()
        biases = (options.logit_bias or {}) | dict.fromkeys(banned, -np.inf)
        self._biased_ids = np.array(list(biases), int)
        self._biases = np.array(list(biases.values()), np.float32)
        self._scale = min(1 / (options.temperature or 1), 1e30)
        self._drawn: int | None = None  # the next token, if `draw_together` has found it
        self.seed: int | None = None
        if options.temperature > 0:
            self.seed = new_seed() if options.seed is None else options.seed
        elif flags := options.changed("top_k", "top_p", "min_p", "seed"):
            log.warning(
                Message("{} has no effect when {temperature} is 0, which is greedy", flags[0])
            )

    @staticmethod
    def draw_together(logits: Mapping["Sampler", Floats], pool: core.Pool) -> None:
        """Does the work of each one's next `sample`, on all threads."""
        draws = [sampler._draw(sampler.penalized(row), 0) for sampler, row in logits.items()]
        for sampler, token_id in zip(logits, core.draw_together(pool, draws), strict=True):
            sampler._drawn = token_id

    def sample(self, logits: Floats) -> int:
        """The next token of the sequence."""
        token_id = self.pick(self.penalized(logits)) if self._drawn is None else self._drawn
        self._drawn = None
        self._position += 1
        self._seen.add(token_id)
        self._generated[token_id] += 1
        return token_id

    def pick(self, logits: Floats, ahead: int = 0) -> int:
        """One of their places, which does not count as a token of the sequence."""
        return int(logits.argmax()) if self.seed is None else self._draw(logits, ahead).token()

    def propose(self, logits: Floats, ahead: int) -> tuple[int, float]:
        """What another model's logits would give, so many tokens on, and its probability there.

        It draws the number that this sequence will draw, which makes the two agree more often.
        """
        logits = self.penalized(logits)
        token_id = self.pick(logits, ahead)
        weights, total = softmax_weights(logits, self._scale)
        return token_id, float(weights[token_id]) / total

    def penalized(self, logits: Floats) -> Floats:
        options = self._options
        if len(self._biases):
            logits = logits.copy()
            logits[self._biased_ids] += self._biases
        if options.repeat_penalty != 1:
            logits, seen, penalty = logits.copy(), list(self._seen), options.repeat_penalty
            old = logits[seen]
            logits[seen] = np.where(old > 0, old / penalty, old * penalty)
        if options.presence_penalty or options.frequency_penalty:
            logits, counts = logits.copy(), np.array(list(self._generated.values()))
            penalties = options.presence_penalty + options.frequency_penalty * counts
            logits[list(self._generated)] -= penalties
        return logits

    def _draw(self, logits: Floats, ahead: int) -> core.Draw:
        options, coin = self._options, uniform(self.seed or 0, self._position + ahead)
        top_k = min(options.top_k, len(logits))
        return core.Draw(
            chosen_tier(), logits, self._scale, top_k, options.top_p, options.min_p, coin
        )
