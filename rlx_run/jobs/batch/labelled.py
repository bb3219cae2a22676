"""Files of rows that have their right answers, for `--examples` and `--calibrate`."""

import itertools
import re
from collections.abc import Sequence

from rlx_run.errors import Message, Option, RlxError, UsageError, log
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.rows.row import INPUTS, Job, Row
from rlx_run.jobs.rows.tally import SomeRows
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.options.commands import BatchOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.answers import AnswerKey
from rlx_run.text.chat.inputs import Example
from rlx_run.text.grammar.schema import as_data
from rlx_run.text.grammar.schema_branches import top_level_properties
from rlx_run.text.row_template import Template, folded, named_place

MOST_ROWS = {"examples": 1_000, "calibrate": 100_000}
USUAL_NAMES = ("label", "expected", "answer")


def expected_places(key: AnswerKey, given: Input, name: str) -> list[int]:
    """Of the columns with the right answers, which the model must not see."""
    check_unseen(key.columns, given.template.names if given.template else INPUTS)
    return [named_place(column, given.columns, name, "expected") for column in key.columns]


def check_unseen(columns: Sequence[str], shown: Sequence[str]) -> None:
    if seen := [column for column in columns if folded(column) in map(folded, shown)]:
        problem = "{template} has {{{}}}, which would show the model the {expected} answer"
        raise UsageError(Message(problem, seen[0]))


def read_labelled(
    option: str, job: Job, options: BatchOptions, template: Template
) -> list[tuple[Row, Example]]:
    """The rows of the file that `option` names, less those with no text or no answer."""
    file = DataFile(name := getattr(options, option), options.encoding)
    if in_book := re.fullmatch(r"(.*\.xls[xm])#(.+)", name, re.I):
        file = DataFile(in_book[1], sheet=in_book[2])
    columns = options.expected or (["folder"] if file.is_folder else [])
    with reading(file, template, AnswerKey(columns, job.options).columns) as given:
        rows = list(itertools.islice(given.rows(), MOST_ROWS[option] + 1))
    if len(rows) > MOST_ROWS[option]:
        raise RlxError(Message("{} takes at most {:,} rows", Option(option), MOST_ROWS[option]))
    key = AnswerKey(columns or _likely_columns(given, rows, job.options, name), job.options)
    places, labelled, skipped = expected_places(key, given, name), [], SomeRows()
    for row in rows:
        if row.error:
            raise row.error.within(f"{row.where} of {name}")
        cells = [row.cells[at] for at in places]
        if key.expected(cells, f"{row.where} of {name}") and not row.is_blank:
            labelled.append((row, Example(row.given["prompt"], key.reply(cells))))
        else:
            skipped.add(row)
    if not labelled:
        raise RlxError(f"{name} has no row with both a text and an answer")
    if skipped.count:
        log.warning("in %s, there is no text or no answer on %s", name, skipped)
    return labelled


def _likely_columns(
    given: Input, rows: Sequence[Row], options: GenerationOptions, name: str
) -> list[str]:
    """Those named like a schema's properties, the one that holds labels, or the only one left."""
    assert given.template
    shown = {"", "id", *map(folded, given.template.names)}
    free = {column: at for at, column in enumerate(given.columns) if folded(column) not in shown}
    properties = {*map(folded, top_level_properties(as_data(options.schema or {})))}
    if named := [column for column in free if folded(column) in properties]:
        return named
    found = list(free)
    if options.choice:
        field = AnswerKey(["any"], options).fields[0]
        cells = {
            column: {row.cells[at].strip() for row in rows} - {""} for column, at in free.items()
        }
        found = [x for x in free if cells[x] and all(map(field.is_possible, cells[x]))] or found
    if len(found) > 1:
        found = [column for column in found if folded(column) in USUAL_NAMES]
    if len(found) != 1:
        problem = "pass {expected} the column of {} that has the right answers; its columns are {}"
        raise UsageError(Message(problem, name, ", ".join(given.columns)))
    return found
