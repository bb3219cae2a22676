"""`rlx_run.evaluate`."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

from rlx_run.errors import UsageError, log
from rlx_run.jobs.batch.labelled import check_unseen
from rlx_run.jobs.eval.baseline import answer_in
from rlx_run.jobs.eval.results import Evaluation
from rlx_run.jobs.eval.run import model_facts
from rlx_run.jobs.eval.scorer import Scorer
from rlx_run.jobs.rows import identity
from rlx_run.jobs.rows.cuts import why_unusable
from rlx_run.jobs.rows.row import NO_TEXT
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.keywords import GenerationKeywords
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.questions import Labelled, Question, cells_for, items_of, labels_of
from rlx_run.text.answers import Answer, AnswerKey
from rlx_run.text.cells import cell_text
from rlx_run.text.row_template import Template


def evaluate(
    runner: LlamaBaseRunner,
    texts: Iterable[Any],
    expected: Iterable[Any] | str,
    labels: Iterable[Any] | None = None,
    *,
    template: str = "{text}",
    system: str | None = None,
    examples: Labelled = (),
    calibrate: Labelled | None = None,
    **options: Unpack[GenerationKeywords[Any]],
) -> Evaluation:
    """Scores the answers to some texts or rows, as `rlx-run eval` does.

    `expected` has the right answer to each, or names the rows' column that does. With a schema,
    each answer is a dict of the properties to score.
    """
    if not isinstance(runner, LlamaBaseRunner):
        raise UsageError("evaluate takes a loaded model first, as `load` returns it")
    job = GenerationOptions.from_keywords(
        options if labels is None else {**options, "choice": labels_of(labels)}
    )
    items = items_of(texts, "texts")
    columns, truths = _truths(items, expected, Template(template), bool(job.schema))
    key = AnswerKey(columns, job)
    question, scorer = Question(runner, template, system, job, key), Scorer(key)
    prompts, cells = list(map(question.prompt_for, items)), [cells_for(key, x) for x in truths]
    for index, row in enumerate(cells):
        scorer.expect(row, f"expected, at index {index},")
    if not scorer.truths:
        raise UsageError("there is no text with an expected answer")
    question.learn(examples, calibrate)
    if not question.learnt.isdisjoint(prompts):
        log.warning("some texts are in `examples` or `calibrate` too, which flatters the score")
    for index, result in enumerate(question.answers(prompts, "texts")):
        answer = Answer(error=NO_TEXT)
        if result:
            why = why_unusable(vars(result), result.is_cut_short)
            answer = answer_in(vars(result) | {"error": why})
        text = (
            asked.prompt
            if (asked := prompts[index]) and isinstance(items[index], Mapping)
            else items[index]
        )
        scorer.add(index, f"index {index}", cell_text(text), cells[index], answer)
    return scorer.evaluation(
        model=model_facts(runner.source, identity.of_model(runner.source, runner.model_options)),
        template=template,
        choice_offset=question.options.choice_offset,
    )


def _truths(
    items: list[Any], expected: Iterable[Any] | str, template: Template, has_schema: bool
) -> tuple[list[str], list[Any]]:
    """The names of the fields, and the right answer to each item."""
    if isinstance(expected, str):
        if not all(isinstance(item, Mapping) and expected in item for item in items):
            raise UsageError(
                f"expected names a column, so each text must be a dict with {expected!r}"
            )
        check_unseen([expected], template.names)
        return [expected], [item[expected] for item in items]
    if len(truths := items_of(expected, "expected")) != len(items):
        raise UsageError(f"there are {len(items):,} texts, and {len(truths):,} expected answers")
    keys = (key for truth in truths if has_schema and isinstance(truth, Mapping) for key in truth)
    return list(dict.fromkeys(keys)) or ["label"], truths
