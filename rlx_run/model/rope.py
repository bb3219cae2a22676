"""Rotary position embeddings, with linear, Llama 3, LongRoPE and YaRN scaling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal

from rlx_run.checkpoint.rope_math import TAU, fixed_precision, plain_turns

SCALINGS = ("none", "linear", "llama3", "yarn", "longrope")
# YaRN keeps pairs that turn more often than this in the original context, and fully slows those
# that turn less often than that.
YARN_FAST_TURNS, YARN_SLOW_TURNS = 32, 1


@dataclass(frozen=True)
class Rotation:
    """At position p, pair i of each head turns by p * turns[i] whole turns, and is then scaled."""

    turns: tuple[float, ...]
    magnitude: float
    interleaved: bool  # pair i is (2i, 2i + 1), and otherwise (i, i + len(turns))
    unrotated: int = 0  # elements at the end of each head, which are in no pair
    shift: int = 0  # is added to each position
    # The magnitude is multiplied by 1 + growth * ln(1 + the whole periods in the position).
    growth: float = 0.0
    period: int = 1
    # With these, pair i turns by a token's place on the axis axes[i]. In a text, that is p on all.
    axes: tuple[int, ...] = ()
    lag: int = 0  # A token then has the place of the one so far before it, plus this.


@dataclass(frozen=True)
class RopeConfig:
    base: float = 10000.0
    scaling: str = "none"  # "llama3" and "longrope" have tensors of divisors, and no factor
    factor: float = 1.0
    original_context: int = 0
    attention_factor: float = 1.0
    rounds_ramp: bool = True  # whether YaRN's ramp starts and ends on a whole pair

    def rotation(
        self,
        dims: int,
        divisors: Sequence[float] = (),
        interleaved: bool = False,
        unrotated: int = 0,
    ) -> Rotation:
        with fixed_precision():
            turns = [float(turn) for turn in plain_turns(self.base, dims)]
            kept, magnitude = [0.0] * len(turns), self.attention_factor
            if self.scaling == "yarn":
                kept = self._yarn_shares(dims)
                magnitude *= 1 + 0.1 * max(0.0, float(Decimal(self.factor).ln()))
        scaled = (
            turn / divisor * (share + (1 - share) / self.factor)
            for turn, divisor, share in zip(
                turns, divisors or [1.0] * len(turns), kept, strict=True
            )
        )
        return Rotation(tuple(scaled), magnitude, interleaved, unrotated)

    def _yarn_shares(self, dims: int) -> list[float]:
        """How much of each pair's frequency is left unscaled."""

        def pair_that_turns(times: int) -> Decimal:
            periods = self.original_context / (TAU * times)
            return dims * periods.ln() / (2 * Decimal(self.base).ln())

        low, high = (float(pair_that_turns(n)) for n in (YARN_FAST_TURNS, YARN_SLOW_TURNS))
        if self.rounds_ramp:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(0, low), min(dims - 1, high)
        ramps = ((pair - low) / max(0.001, high - low) for pair in range(dims // 2))
        return [1 - min(max(ramp, 0.0), 1.0) for ramp in ramps]
