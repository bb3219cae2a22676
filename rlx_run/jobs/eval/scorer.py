"""Counts right and wrong answers as they come. It keeps no more than a few of the rows."""

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rlx_run.jobs.eval.metrics import label_scores, sign_test, wilson_interval
from rlx_run.jobs.eval.results import Bin, Case, Changes, Evaluation, Scores
from rlx_run.text.answers import Answer, AnswerKey, Field

NO_ANSWER, OTHER, EMPTY = "(no answer)", "(other)", "(empty)"
MOST_FREE_LABELS = 20  # With more different answers than this, free text gets only an accuracy.
MOST_MISTAKES, BINS, SHOWN_CHARACTERS = 20, 10, 300
Readings = tuple[str, ...]  # one for each field


class FieldCounts:
    def __init__(self, field: Field) -> None:
        self._field, self.truths, self._pairs = field, Counter[str](), Counter[tuple[str, str]]()
        self._right = 0

    @property
    def _has_labels(self) -> bool:
        return bool(self._field.labels) or len(self.truths) <= MOST_FREE_LABELS

    def add(self, truth: str, given: str | None) -> None:
        self._right += truth == given
        if given is not None and not self._field.labels and given not in self.truths:
            given = OTHER
        if self._has_labels:
            self._pairs[truth or EMPTY, NO_ANSWER if given is None else given or EMPTY] += 1

    def scores(self) -> Scores:
        """A label that is neither expected nor given has no figures, as in scikit-learn."""
        truths, answers = ({pair[side] for pair in self._pairs} for side in (0, 1))
        names = dict.fromkeys([*self._field.labels, *sorted(truths), *sorted(answers)])
        columns = [name for name in names if name in truths or name in answers]
        labels = [name for name in columns if name in truths or name not in (NO_ANSWER, OTHER)]
        confusion = {truth: {x: self._pairs[truth, x] for x in columns} for truth in labels}
        figures = _figures(self._right, self.truths)
        return Scores(**figures, labels=label_scores(self._pairs, labels), confusion=confusion)


class Scorer:
    """Give it every row's right answers with `expect`, and then each row with `add`."""

    def __init__(self, key: AnswerKey) -> None:
        self._key, self._fields = key, [FieldCounts(field) for field in key.fields]
        self.truths = Counter[Readings]()
        self._added = self._right = self._failed = self.unlabelled = 0
        self._mistakes: list[tuple[float, int, Case]] = []  # a heap
        self._bins = [[0, 0.0, 0] for _ in range(BINS)]  # rows, their probabilities, the right ones
        self._compared = self._right_before = 0
        self._mended, self._broken = list[Case](), list[Case]()

    def expect(self, cells: Sequence[str], where: str) -> None:
        if (truth := self._key.expected(cells, where)) is None:
            self.unlabelled += 1
            return
        self.truths[truth] += 1
        for counts, reading in zip(self._fields, truth, strict=True):
            counts.truths[reading] += 1

    def add(
        self,
        name: Any,
        where: str,
        text: str,
        cells: Sequence[str],
        answer: Answer,
        before: Answer | None = None,
    ) -> None:
        """`before` is the baseline's answer, if it has this row."""
        if (truth := self._key.expected(cells, where)) is None:
            return
        given = self._key.given(answer)
        for at, counts in enumerate(self._fields):
            counts.add(truth[at], given[at] if given else None)
        is_right = given == truth
        self._added += 1
        self._right += is_right
        self._failed += bool(answer.error)
        if answer.probability is not None and not answer.error:
            sums = self._bins[min(int(answer.probability * BINS), BINS - 1)]
            sums[:] = sums[0] + 1, sums[1] + answer.probability, sums[2] + is_right

        was_right = before is not None and self._key.given(before) == truth
        self._compared += before is not None
        self._right_before += was_right
        if is_right and (was_right or before is None):
            return
        shown = (
            self._key.reply(cells),
            _shown(answer),
            answer.probability,
            before and _shown(before),
        )
        case = Case(name, where, _start(text), *shown)
        if before and was_right != is_right:
            (self._mended if is_right else self._broken).append(case)
        if not is_right:
            heapq.heappush(self._mistakes, (answer.probability or 0.0, -self._added, case))
            if len(self._mistakes) > MOST_MISTAKES:
                heapq.heappop(self._mistakes)

    def evaluation(self, **facts: Any) -> Evaluation:
        pairs = zip(self._key.columns, self._fields, strict=True)
        fields = {column: counts.scores() for column, counts in pairs}
        only = next(iter(fields.values())) if len(fields) == 1 else None
        return Evaluation(
            **_figures(self._right, self.truths),
            labels=only.labels if only else {},
            confusion=only.confusion if only else {},
            failed=self._failed,
            unlabelled=self.unlabelled,
            fields=fields,
            mistakes=[case for *_, case in sorted(self._mistakes, reverse=True)],
            calibration=[Bin(int(n), total / n, right / n) for n, total, right in self._bins if n],
            baseline=self._changes() if self._compared else None,
            **facts,
        )

    def _changes(self) -> Changes:
        accuracy = self._right_before / self._compared
        p_value = sign_test(len(self._mended), len(self._broken))
        return Changes(self._compared, accuracy, self._mended, self._broken, p_value)


def _figures(right: int, truths: Counter[Any]) -> dict[str, Any]:
    rows = truths.total()
    return {
        "rows": rows,
        "right": right,
        "accuracy": right / rows,
        "interval": wilson_interval(right, rows),
        "majority": max(truths.values()) / rows,
    }


def _shown(answer: Answer) -> str:
    return _start(f"({answer.error})" if answer.error else answer.text)


def _start(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[: SHOWN_CHARACTERS - 3] + "..."
