"""`eval`."""

import os
import time
from pathlib import Path

from rlx_run.cli import terminal
from rlx_run.cli.batch import check_no_failures, warn_of_doubts
from rlx_run.cli.generate import show_prompt
from rlx_run.cli.jobs import job_target, log_rows
from rlx_run.errors import BelowPassMarkError, Message, Option, RlxError, UsageError
from rlx_run.files import STDIN, accessing, check_not_an_input, to_json
from rlx_run.options.commands import BatchOptions, EvalOptions, FramingOptions, ReportOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.loading import ModelOptions


def evaluate(
    model: ModelOptions,
    options: BatchOptions,
    scoring: EvalOptions,
    framing: FramingOptions,
    defaults: GenerationOptions,
    output: ReportOptions,
) -> None:
    """Score a model's answers against the right ones in a table.

    rlx-run eval MODEL -i in.csv --template "Spam? {text}" --choice yes --choice no --expected spam
    rlx-run eval MODEL -i in.csv --template "{text}" --schema s.json --expected age --expected city

    # Add --report report.html for plots, and --min-accuracy 0.9 for a pass mark in CI.
    """
    model.required_weights()
    if options.input is None or not options.expected:
        raise UsageError(
            Message("eval needs {input}, and {expected} to name the right answers' column")
        )
    if options.output == STDIN:
        raise UsageError(Message("eval prints its scores, so its {output} must be a file"))
    from rlx_run.jobs.batch.labelled import expected_places
    from rlx_run.jobs.batch.run import Batch, reading_input
    from rlx_run.jobs.eval import reports
    from rlx_run.jobs.eval.baseline import Baseline
    from rlx_run.jobs.eval.run import evaluate_batch
    from rlx_run.jobs.rows.row import Job
    from rlx_run.text.answers import AnswerKey

    started, key = time.perf_counter(), AnswerKey(options.expected, defaults)
    with (
        job_target(options.input, options.output, options) as target,
        reading_input(options, key.columns) as given,
    ):
        places = expected_places(key, given, options.input)
        baseline = Baseline(scoring.baseline, given, defaults) if scoring.baseline else None
        job = Batch(model, Job(defaults, framing), options, given, target, terminal.progress)
        if options.show_prompt:
            return show_prompt(job.first_prompt(), defaults, output.json)
        _check_reports(scoring, options.output)
        evaluation, tally = evaluate_batch(job, key, places, baseline, options)
    log_rows(tally, started)
    warn_of_doubts(tally, defaults, options)

    result = evaluation.to_dict() | {"min_accuracy": scoring.min_accuracy}
    if scoring.report:
        reports.write_whole(Path(scoring.report), reports.html_report(result))
    if scoring.junit:
        reports.write_whole(Path(scoring.junit), reports.junit_report(result, options.input))
    terminal.write((to_json(result) if output.json else reports.summary(result)) + "\n")
    if problem := reports.missed_mark(result):
        failed = f"; {tally.failed:,} failed, the first at {tally.first_error}"
        raise BelowPassMarkError(problem + (failed if tally.failed else ""))
    return check_no_failures(tally, options)


def _check_reports(scoring: EvalOptions, output: str | None) -> None:
    """Before the rows are run. A report replaces an earlier one, but no file of another kind."""
    taken = [os.path.realpath(output)] if output else []
    for option, start in (("report", b"<!doctype html"), ("junit", b"<?xml")):
        if (name := getattr(scoring, option)) is None:
            continue
        check_not_an_input(path := Path(name), option)
        if name == STDIN or os.path.realpath(name) in taken:
            raise UsageError(Message("{} needs a file of its own", Option(option)))
        taken.append(os.path.realpath(name))
        with accessing(path, "write"):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                continue
            with path.open("rb") as file:
                if not start.startswith(file.read(len(start))):
                    problem = "{} exists, and is no earlier report; choose another {}"
                    raise RlxError(Message(problem, name, Option(option)))
