"""`eval`: a batch whose answers are scored as they come."""

import re
from collections.abc import Iterator

from rlx_run.errors import Message, RlxError, log
from rlx_run.jobs.batch.run import Batch, question_of
from rlx_run.jobs.eval.baseline import Baseline, answer_in
from rlx_run.jobs.eval.results import Evaluation
from rlx_run.jobs.eval.scorer import Scorer
from rlx_run.jobs.rows.row import INPUTS, Record, Row
from rlx_run.jobs.rows.tally import SomeRows, Tally
from rlx_run.options.commands import BatchOptions
from rlx_run.runner.source import ModelSource
from rlx_run.text.answers import AnswerKey
from rlx_run.text.cells import cell_text


def evaluate_batch(
    batch: Batch,
    key: AnswerKey,
    places: list[int],
    baseline: Baseline | None,
    options: BatchOptions,
) -> tuple[Evaluation, Tally]:
    """`places` are those of the key's columns."""
    scorer, name = Scorer(key), options.input

    def checked(rows: Iterator[Row]) -> Iterator[Row]:
        learnt, is_compared = SomeRows(), False
        for row in rows:
            scorer.expect([row.cells[at] for at in places], f"{row.where} of {name}")
            if question_of(row) in batch.learnt:
                learnt.add(row)
            is_compared = is_compared or bool(baseline and baseline.answer_to(row))
            yield row
        if not scorer.truths:
            raise RlxError(f"no row of {name} has an answer in {', '.join(key.columns)}")
        if baseline and not is_compared:
            raise RlxError(Message("the {baseline} has none of these rows"))
        if scorer.unlabelled:
            count = f"{scorer.unlabelled:,}"
            log.warning("rows with no expected answer are not scored; there are %s", count)
        if learnt.count:
            problem = "{examples} or {calibrate} also has {}, which flatters the score"
            log.warning(Message(problem, learnt))

    def watch(row: Row, record: Record) -> None:
        text = " | ".join(row.used) or cell_text(next(filter(None, map(row.given.get, INPUTS)), ""))
        cells = [row.cells[at] for at in places]
        before = baseline.answer_to(row) if baseline else None
        scorer.add(row.id, row.where, text, cells, answer_in(record), before)

    tally = batch.run(checked, watch)
    evaluation = scorer.evaluation(
        model=model_facts(batch.source, batch.model_digest),
        template=options.template,
        choice_offset=batch.job.options.choice_offset,
    )
    return evaluation, tally


def model_facts(source: ModelSource, digest: str) -> dict[str, str | None]:
    """The revision is that of a download, whose folder in the hub's cache is named after it."""
    found = re.search(r"/snapshots/([0-9a-f]{40})(/|$)", source.checkpoint.path.as_posix())
    return {"name": source.name, "revision": found and found[1], "digest": digest}
