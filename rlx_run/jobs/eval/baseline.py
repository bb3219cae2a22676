"""The answers of an earlier run, by which this run's rows are found mended or broken."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rlx_run.errors import Message, RlxError, log
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.output_formats import unguarded
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import error_of
from rlx_run.jobs.tables.folder import Folder
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.options.generation import GenerationOptions
from rlx_run.runner.results import share_of
from rlx_run.text.answers import Answer
from rlx_run.text.cells import cell_text
from rlx_run.text.grammar.schema import as_data
from rlx_run.text.grammar.schema_branches import top_level_properties
from rlx_run.text.row_template import AnyColumns, folded, named_place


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

    def __init__(self, name: str, given: Input, options: GenerationOptions) -> None:
        self._is_folder = isinstance(given.table, Folder)
        self._names = (
            ["path"] if self._is_folder else given.template.names if given.template else []
        )
        self._places = [
            named_place(one, given.columns, "the input", "template") for one in self._names
        ]
        self._answers: dict[bytes, Answer] = {}
        with reading(DataFile(name), AnyColumns()) as earlier:
            columns = list(earlier.columns)
            is_table = earlier.table is not None or earlier.is_list
            found = (
                _answer_and_error(columns, options) if is_table else {"text", "error"} & {*columns}
            )
            if not found:
                problem = "{} is no {output} of eval or batch; its columns are {}"
                raise RlxError(Message(problem, name, ", ".join(columns)))
            for row in earlier.rows():
                if row.error:
                    raise row.error.within(f"{row.where} of {name}")
                if is_table:
                    cells = dict(zip(columns, map(unguarded, row.cells), strict=True))
                    answer, error = (cells[column] for column in found)
                    self._keep(cells, row.id, Answer(answer, None, error))
                else:
                    record = dict(zip(columns, row.values, strict=True))
                    kept = answer_in(record)._replace(probability=None)
                    self._keep(record.get("metadata"), record.get("custom_id") or row.id, kept)

    def answer_to(self, row: Row) -> Answer | None:
        if answer := self._answers.get(self._key([row.cells[at] for at in self._places])):
            return answer
        answer = self._answers.get(_digest(["id", row.id]))
        if answer and row.name is None and row.given.keys().isdisjoint(("id", "custom_id")):
            log.warning("the rows have no id, so they are matched with the baseline's by line")
        return answer

    def _keep(self, cells: Any, row_id: Any, answer: Answer) -> None:
        by_name = {folded(k): v for k, v in cells.items()} if isinstance(cells, dict) else {}
        if self._names and all(folded(name) in by_name for name in self._names):
            self._answers[self._key([by_name[folded(name)] for name in self._names])] = answer
        else:
            self._answers[_digest(["id", row_id])] = answer

    def _key(self, cells: list[Any]) -> bytes:
        return _digest([Path(cell_text(cells[0])).absolute()] if self._is_folder else cells)


def _answer_and_error(columns: list[str], options: GenerationOptions) -> list[str]:
    """The last of each name, which may have a number, since the table's own columns come first."""
    answers, errors = (
        [x for x in columns if re.fullmatch(rf"{name}(_\d+)?", x)] for name in ("answer", "error")
    )
    if "answer" in top_level_properties(as_data(options.schema or {})):
        answers = answers[:-1]
    return [answers[-1], errors[-1]] if answers and errors else []


def _digest(cells: Sequence[Any]) -> bytes:
    """The same in any format, each of which has its own line ends and guards against formulas."""
    texts = [" ".join(unguarded(cell_text(cell)).split()) for cell in cells]
    return hashlib.blake2b(ascii(texts).encode(), digest_size=16).digest()
