"""The columns that a table gains when its rows are answered."""

import json
from collections.abc import Sequence
from typing import Any

from rlx_run.errors import Message, UsageError, log
from rlx_run.jobs.rows.cuts import AT_THE_LIMIT, UNUSABLE
from rlx_run.jobs.rows.row import Record
from rlx_run.jobs.tables.table import unique_names
from rlx_run.options.generation import GenerationOptions
from rlx_run.runner.results import share_of
from rlx_run.text.grammar.schema import as_data
from rlx_run.text.grammar.schema_branches import top_level_properties

MOST_LABEL_COLUMNS = 20


class AnswerColumns:
    """The answer, its probability or its properties, any error, and each label's probability."""

    def __init__(self, columns: Sequence[str], options: GenerationOptions) -> None:
        """`columns` are the table's own."""
        if flags := options.changed("tools", "logprob_tokens", "logprobs", "prompt_logprobs"):
            raise UsageError(
                Message("a table has no column for {}; write a .jsonl {output}", flags[0])
            )
        labels = list(dict.fromkeys(options.choice or ()))
        self.has_probability = bool(labels)
        self.labels = labels if len(labels) <= MOST_LABEL_COLUMNS else []
        self._properties = top_level_properties(as_data(options.schema)) if options.schema else []
        details = ["probability"] if labels else self._properties
        wanted = ["answer", "error", *details, *(f"probability_{x.strip()}" for x in self.labels)]
        answer, error, *rest = added = unique_names([*columns, *wanted])[len(columns) :]
        for name, free in zip(wanted, added, strict=True):
            if free != name:
                log.warning("there is a column %s already, so the new one is %s", name, free)
        self._error_at = 1 + len(details)
        self.names = [answer, *rest[: len(details)], error, *rest[len(details) :]]
        self.types: dict[str, type] = dict.fromkeys(rest if labels else (), float)

    def drop_labels(self) -> None:
        self.labels, self.names = [], self.names[: self._error_at + 1]

    def values(self, record: Record) -> list[Any]:
        answer, shares = record.get("text", ""), record.get("choice_probabilities") or {}
        is_cut = record.get("finish_reason") == "length"
        error = record.get("error") or (AT_THE_LIMIT if is_cut else None)
        details: list[Any] = [share_of(answer, shares)] if self.has_probability else []
        if self._properties:
            parsed = None if error else json.loads(answer)
            details += map((parsed if isinstance(parsed, dict) else {}).get, self._properties)
        return [answer or None, *details, error, *map(shares.get, self.labels)]

    def record(self, cells: Sequence[str]) -> Record:
        """As much of it as these cells tell. Raises ValueError if they are not what was written."""
        if len(cells) != len(self.names):
            raise ValueError
        if (error := cells[self._error_at]) == AT_THE_LIMIT:
            return {"text": cells[0], "finish_reason": "length"}
        record: Record = {"text": cells[0], "error": error, "cut_short": error in UNUSABLE}
        if self.has_probability and not error:
            shares = dict(zip(self.labels, map(float, cells[self._error_at + 1 :]), strict=True))
            record["choice_probabilities"] = shares or {cells[0]: float(cells[1])}
        return record
