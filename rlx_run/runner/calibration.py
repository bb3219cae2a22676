"""Fits an offset for each label, which undoes a prompt's leaning toward some of them."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlx_run.errors import Message, RlxError, UsageError
from rlx_run.native import core
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.types import MAX_OFFSET

MOST_STEPS = 2000
TOLERANCE = 1e-7
SMALLEST = 1e-40  # of a probability, so that every label can be raised
LEAST_SLOPE, MOST_SLOPE = 0.25, 32
DECIMALS = 4
Doubles = NDArray[np.float64]


class Fit(NamedTuple):
    slope: float
    offsets: Doubles
    shares: Doubles  # of each row and label
    likelihood: float  # as a logarithm


def check_calibration(options: GenerationOptions) -> None:
    if not options.choice:
        raise UsageError(Message("{calibrate} needs labels; give each with {choice}"))
    if options.choice_offset:
        raise UsageError(Message("{calibrate} cannot be used with {choice_offset}, which it fits"))


def check_all_labels(options: GenerationOptions, truths: Sequence[str]) -> None:
    """`truths` has the right label of each row. One that no row has would never be chosen."""
    present = set(truths)
    if absent := [label for label in options.choice or () if label not in present]:
        raise RlxError(
            Message(
                "{calibrate} has no row whose answer is {!r:.80}; add some of each label", absent[0]
            )
        )


def fit_offsets(shares: Sequence[Mapping[str, float]], truths: Sequence[str]) -> dict[str, float]:
    """By logistic regression of the right labels on the log-probabilities. The first label's is 0.

    The regression also has a slope. Without one, the scores of a timid model differ so little that
    the commonest label of these few rows would win nearly all others. The slope changes no label's
    rank, so it is not kept. It is a power of 2, since squares and roots are the same on every CPU.
    """
    labels = list(shares[0])
    places = {label: place for place, label in enumerate(labels)}
    right = np.array([places[truth] for truth in truths])
    given = np.array([[row[label] for label in labels] for row in shares])
    best = _fitted(given, right, 1.0, np.zeros(len(labels)))
    for factor, power in ((2.0, np.square), (0.5, np.sqrt)):
        while LEAST_SLOPE <= best.slope * factor <= MOST_SLOPE:
            fit = _fitted(power(best.shares), right, best.slope * factor, best.offsets)
            if fit.likelihood <= best.likelihood:
                break
            best = fit
    offsets = np.clip(best.offsets, -MAX_OFFSET, MAX_OFFSET).tolist()
    return {label: round(x, DECIMALS) for label, x in zip(labels, offsets, strict=True)}


def _fitted(given: Doubles, right: NDArray[np.intp], slope: float, offsets: Doubles) -> Fit:
    """Iterative scaling: at the best fit, each label's shares add up to its number of rows."""
    given = np.maximum(given, SMALLEST)
    wanted, weights = np.bincount(right), np.ones(len(offsets))
    for _ in range(MOST_STEPS):
        shares = given * weights
        shares /= shares.cumsum(axis=1)[:, -1:]  # Unlike `sum`, this adds in one order everywhere.
        change = wanted / shares.cumsum(axis=0)[-1]
        if np.abs(change - 1).max() < TOLERANCE:
            break
        weights *= change / change[0]
    likelihood = math.fsum(map(core.log, shares[np.arange(len(right)), right].tolist()))
    return Fit(slope, offsets + [core.log(x) / slope for x in weights.tolist()], shares, likelihood)
