"""The C++ inner loops, and the choice of instruction set for them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from rlx_run.errors import RlxError, UsageError
from rlx_run.native import _core as core

__all__ = ["ARITHMETIC_VERSION", "chosen_tier", "core", "softmax_weights", "standard_floats"]

# Frozen: a released request keeps its tokens and log-probabilities. See docs/arithmetic.md.
ARITHMETIC_VERSION = 1
TIERS = ("portable", "avx2", "avx512", "neon")


def chosen_tier() -> str:
    """The fastest tier of kernels that this CPU runs, unless RLX_ISA names another."""
    usable = core.usable_tiers()
    tier = os.environ.get("RLX_ISA", "").strip().lower() or usable[0]
    if tier not in TIERS:
        raise UsageError(f"RLX_ISA must be one of {', '.join(TIERS)}, not {tier!r}")
    if tier not in usable:
        raise RlxError(f"RLX_ISA is {tier}, which this CPU lacks; it has {', '.join(usable)}")
    return tier


@contextmanager
def standard_floats() -> Iterator[None]:
    """Python's and numpy's arithmetic also follows the rounding mode that a caller has set."""
    floats = core.StandardFloats()
    try:
        yield
    finally:
        floats.restore()


def softmax_weights(
    logits: NDArray[np.float32], scale: float = 1.0
) -> tuple[NDArray[np.float32], float]:
    """exp((logits - max) * scale) and its sum, with the same bits on every CPU."""
    weights = np.empty(len(logits) + core.ROW_PADDING, np.float32)
    weights[: len(logits)] = logits
    return weights[: len(logits)], core.exponentiate(chosen_tier(), weights, len(logits), scale)
