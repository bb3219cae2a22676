"""`batch`."""

import time
from dataclasses import replace
from typing import TYPE_CHECKING

from rlx_run.cli import terminal
from rlx_run.cli.generate import show_prompt
from rlx_run.cli.jobs import job_target, log_rows
from rlx_run.errors import CutShortError, Message, RlxError, UsageError, log
from rlx_run.files import STDIN
from rlx_run.options.commands import BatchOptions, FramingOptions, QuietOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.loading import ModelOptions

if TYPE_CHECKING:
    from rlx_run.jobs.rows.tally import Tally

MOST_LABELS_LISTED = 20
# With so many rows, a label that has this share of them is more likely a leaning than a finding.
ENOUGH_ROWS, NEARLY_ALL = 20, 0.9
LITTLE_MASS = 0.1


def batch(
    model: ModelOptions,
    options: BatchOptions,
    framing: FramingOptions,
    defaults: GenerationOptions,
    output: QuietOptions,
) -> None:
    """Answer every row of a table, or every document in a folder.

    rlx-run batch MODEL -i in.xlsx -o out.xlsx --template "Spam? {text}" --choice yes --choice no
    rlx-run batch MODEL -i letters/ -o out.csv --template "Extract: {text}" --schema fields.json
    rlx-run batch MODEL -i prompts.jsonl -o answers.jsonl

    # Try it first with --limit 10. After Ctrl-C, --resume goes on where it stopped.
    """
    model.required_weights()
    if options.output is None and (options.limit or options.show_prompt):
        options = replace(options, output=STDIN)
    if options.input is None or options.output is None:
        raise UsageError(Message("batch needs {input} and {output}; either may be - for a pipe"))
    if options.expected and not (options.examples or options.calibrate):
        raise UsageError(
            Message(
                "here {expected} is for {examples} or {calibrate}; to score, use `rlx-run eval`"
            )
        )
    from rlx_run.jobs.batch.run import Batch, reading_input
    from rlx_run.jobs.rows.row import Job

    started = time.perf_counter()
    with (
        job_target(options.input, options.output, options) as target,
        reading_input(options, may_stream=options.output == STDIN) as given,
    ):
        job = Batch(model, Job(defaults, framing), options, given, target, terminal.progress)
        if options.show_prompt:
            return show_prompt(job.first_prompt(), defaults, as_json=False)
        tally = job.run()
    log_rows(tally, started)
    if counts := tally.labels.most_common(MOST_LABELS_LISTED):
        unused = [(x.strip(), 0) for x in defaults.choice or () if x.strip() not in tally.labels]
        listed = [f"{label}: {count:,}" for label, count in counts + unused][:MOST_LABELS_LISTED]
        log.info("%s", ", ".join(listed))
    warn_of_doubts(tally, defaults, options)
    if _may_lean(defaults, options):
        _warn_of_little_mass(tally)
    return check_no_failures(tally, options)


def warn_of_doubts(tally: "Tally", defaults: GenerationOptions, options: BatchOptions) -> None:
    if tally.at_the_limit.count:
        log.warning(
            "an answer stopped before its end on %s; raise --max-tokens", tally.at_the_limit
        )
    if tally.truncated:
        log.warning("--truncate cut %s of the prompts", f"{tally.truncated:,}")
    if not _may_lean(defaults, options):
        return
    for label, count in tally.labels.most_common(1):
        if (total := tally.labels.total()) >= ENOUGH_ROWS and count >= NEARLY_ALL * total:
            log.warning(
                "%s of %s rows got the label %s. The prompt may lean that way whatever the text "
                "is; to correct it, pass --calibrate a file of about 100 labelled rows",
                f"{count:,}",
                f"{total:,}",
                label,
            )


def _may_lean(defaults: GenerationOptions, options: BatchOptions) -> bool:
    return len(defaults.choice or ()) > 1 and not (options.calibrate or defaults.choice_offset)


def _warn_of_little_mass(tally: "Tally") -> None:
    if tally.masses and (mass := tally.total_mass / tally.masses) < LITTLE_MASS:
        log.warning(
            "the labels together had %s of the model's probability, so it would rather have "
            "written something else. Pass --examples a few labelled rows, or spell the labels as "
            "the model does without --choice; `rlx-run eval` tells whether that helps",
            f"only {mass:.1%}" if mass >= 0.001 else "under 0.1%",
        )


def check_no_failures(tally: "Tally", options: BatchOptions) -> None:
    if tally.failed:
        kind = CutShortError if tally.cut_short == tally.failed else RlxError
        mend = "once they are mended, " * (tally.unreadable == tally.failed)
        retry = f" ({mend}--retry-failed runs only those again)"
        retry *= options.output not in (None, STDIN)
        failed = f"{tally.failed:,} of {tally.rows:,} rows failed"
        raise kind(f"{failed}, the first at {tally.first_error}{retry}")
