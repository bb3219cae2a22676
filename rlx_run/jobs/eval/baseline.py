"""The answers of an earlier run, by which this run's rows are found mended or broken."""

import hashlib
from collections.abc import Sequence
from typing import Any

from rlx_run.errors import Message, RlxError
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.output_formats import unguarded
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import error_of
from rlx_run.jobs.tables.folder import Folder
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.jobs.tables.table import unique_names
from rlx_run.runner.results import share_of
from rlx_run.text.answers import Answer
from rlx_run.text.cells import cell_text
from rlx_run.text.row_template import AnyColumns, folded, place_of


def answer_in(record: Record) -> Answer:
    """A record of either form. Of OpenAI's, it is the first choice."""
    text, shares = record.get("text") or "", record.get("choice_probabilities") or {}
    match record:
        case {
            "response": {
                "body": {"choices": [{"message": {"content": str(said)}} | {"text": str(said)}, *_]}
            }
        }:
            text = said
    return Answer(text, share_of(text, shares), error_of(record))


class Baseline:
    """A row is known by the cells that its prompt has, so rows may be added, removed and moved.

    Where the baseline lacks those cells, a row is known by its id.
    """

    def __init__(self, name: str, given: Input) -> None:
        shown = given.template.names if given.template else []
        self._names = ["path"] if isinstance(given.table, Folder) else shown
        self._places = [place_of(one, given.columns, "the input") for one in self._names]
        self._answers: dict[bytes, Answer] = {}
        answer, error = unique_names([*given.columns, "answer", "error"])[-2:]
        with reading(DataFile(name), AnyColumns()) as earlier:
            columns = list(earlier.columns)
            is_table = earlier.table is not None or earlier.is_list
            if not ({answer, error} <= {*columns} if is_table else {"text", "error"} & {*columns}):
                problem = "{} is no {output} of eval or batch; its columns are {}"
                raise RlxError(Message(problem, name, ", ".join(columns)))
            for row in earlier.rows():
                if row.error:
                    raise row.error.within(f"{row.where} of {name}")
                if is_table:
                    cells = dict(zip(columns, map(unguarded, row.cells), strict=True))
                    self._keep(cells, row.id, Answer(cells[answer], None, cells[error]))
                else:
                    record = dict(zip(columns, row.values, strict=True))
                    found = answer_in(record)._replace(probability=None)
                    self._keep(record.get("metadata"), record.get("custom_id") or row.id, found)

    def answer_to(self, row: Row) -> Answer | None:
        by_cells = _digest([row.cells[at] for at in self._places if at is not None])
        return self._answers.get(by_cells) or self._answers.get(_digest(["id", row.id]))

    def _keep(self, cells: Any, row_id: Any, answer: Answer) -> None:
        by_name = {folded(k): v for k, v in cells.items()} if isinstance(cells, dict) else {}
        has_cells = self._names and all(folded(name) in by_name for name in self._names)
        key = [by_name[folded(name)] for name in self._names] if has_cells else ["id", row_id]
        self._answers[_digest(key)] = answer


def _digest(cells: Sequence[Any]) -> bytes:
    """The same in any format, each of which has its own line ends and guards against formulas."""
    texts = [" ".join(unguarded(cell_text(cell)).split()) for cell in cells]
    return hashlib.blake2b(ascii(texts).encode(), digest_size=16).digest()
