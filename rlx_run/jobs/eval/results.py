"""What an evaluation found."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from rlx_run.files import expanded
from rlx_run.jobs.eval.metrics import LabelScores
from rlx_run.jobs.eval.reports import html_report, summary, write_whole


@dataclass(frozen=True)
class Scores:
    rows: int
    right: int
    accuracy: float
    interval: tuple[float, float]
    majority: float  # the accuracy of always giving the commonest answer
    labels: dict[str, LabelScores]  # empty where there are too many different answers
    confusion: dict[str, dict[str, int]]  # by the right answer, and then by the given one


@dataclass(frozen=True)
class Case:
    """One row, with its answers."""

    id: Any
    where: str
    text: str  # the start of its cells
    expected: str
    answer: str
    probability: float | None = None
    before: str | None = None  # the baseline's answer


@dataclass(frozen=True)
class Bin:
    """The rows whose answers had about the same probability."""

    rows: int
    probability: float
    accuracy: float


@dataclass(frozen=True)
class Changes:
    """Since a baseline, among the rows that it has too."""

    rows: int
    accuracy: float  # the baseline's
    mended: list[Case]
    broken: list[Case]
    p_value: float


@dataclass(frozen=True)
class Evaluation(Scores):
    """With several fields, a row is right only if all of them are."""

    model: dict[str, str | None]
    failed: int  # rows that got no answer, and so count as wrong
    unlabelled: int  # rows that have no right answer, and so do not count
    fields: dict[str, Scores]
    mistakes: list[Case]  # the most confident, or else the first
    calibration: list[Bin]
    template: str | None = None
    choice_offset: dict[str, float] | None = None
    baseline: Changes | None = None

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(self)

    def write_report(self, path: str | os.PathLike[str]) -> None:
        """As one HTML file."""
        write_whole(expanded(path), html_report(self.to_dict()))

    def __str__(self) -> str:
        return summary(self.to_dict())
