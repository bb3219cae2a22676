"""Turns rows into records. A bad row gives a record of its error."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import ModuleType

from rlx_run.errors import RlxError
from rlx_run.jobs.batch import own_form
from rlx_run.jobs.rows.row import Job, Record, Row
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.many import ahead, row_weight


def records(job: Job, runner: LlamaBaseRunner, rows: Iterable[Row]) -> Iterator[Record]:
    started = ((_start(runner, job, row), "images" in row.given) for row in rows)
    return (finish() for finish, _ in ahead(started, weight=lambda pair: row_weight(pair[1])))


def _start(runner: LlamaBaseRunner, job: Job, row: Row) -> Callable[[], Record]:
    """Submits the row, and returns what waits for its record."""
    form = _form_of(row)
    try:
        if row.error:
            raise row.error
        outcome: Callable[[], Record] = form.start(runner, job, row)
    except RlxError as error:
        return partial(form.failure, row, error)

    def finish() -> Record:
        try:
            return outcome()
        except RlxError as error:
            return dict(form.failure(row, error))

    return finish


def _form_of(row: Row) -> ModuleType:
    if not row.is_openai:
        return own_form
    from rlx_run.jobs.batch import openai_form  # which imports pydantic

    return openai_form
