"""The figures of an evaluation, from counts. None depends on the machine's own mathematics."""

import math
from collections import Counter
from collections.abc import Sequence
from decimal import MIN_EMIN, Context, Decimal, localcontext
from typing import TypedDict

Z = 1.959963984540054  # 95% of a normal distribution is within so many deviations


class LabelScores(TypedDict):
    precision: float
    recall: float
    f1: float
    count: int  # of the rows where it is the right answer


def wilson_interval(right: int, rows: int) -> tuple[float, float]:
    """Of 95% for the accuracy. Unlike the normal interval, it holds near 0 and 1 too."""
    centre, scale = right + Z * Z / 2, rows + Z * Z
    spread = Z * math.sqrt(right * (rows - right) / rows + Z * Z / 4)
    low, high = (centre - spread) / scale, (centre + spread) / scale
    return (low if right else 0.0), (high if right < rows else 1.0)


def label_scores(pairs: Counter[tuple[str, str]], labels: Sequence[str]) -> dict[str, LabelScores]:
    """`pairs` counts each right answer with each given one. A share of nothing is 0."""
    expected, given = Counter[str](), Counter[str]()
    for (truth, answer), count in pairs.items():
        expected[truth] += count
        given[answer] += count
    return {
        label: LabelScores(
            precision=pairs[label, label] / (given[label] or 1),
            recall=pairs[label, label] / (expected[label] or 1),
            f1=2 * pairs[label, label] / (given[label] + expected[label] or 1),
            count=expected[label],
        )
        for label in labels
    }


def sign_test(mended: int, broken: int) -> float:
    """McNemar's exact test: the chance of so uneven a split if neither run is the better."""
    with localcontext(Context(prec=28, Emin=MIN_EMIN)):
        total = mended + broken
        term, tail = Decimal(2) ** -total, Decimal(0)
        for count in range(min(mended, broken) + 1):
            tail, term = tail + term, term * (total - count) / (count + 1)
        return min(1.0, float(2 * tail))
