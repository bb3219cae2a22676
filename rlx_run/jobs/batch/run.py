"""A job that has a model answer every row of a file."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from rlx_run.families import SAMPLING_BY_TYPE
from rlx_run.jobs.batch.records import records
from rlx_run.jobs.rows import identity
from rlx_run.jobs.rows.driver import Target, Work, run_rows
from rlx_run.jobs.rows.inputs import noting_gaps, reading
from rlx_run.jobs.rows.on_ray import absolute
from rlx_run.jobs.rows.output import Tally
from rlx_run.jobs.rows.output_formats import format_for
from rlx_run.jobs.rows.row import Job
from rlx_run.jobs.rows.row_template import Template
from rlx_run.options.commands import BatchOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.source import ModelSource
from rlx_run.text.chat.inputs import user_prompt


def run_batch(
    model: ModelOptions,
    job: Job,
    options: BatchOptions,
    stream: BinaryIO,
    target: Target,
    progress: Progress,
) -> Tally:
    template = None if options.template is None else Template(options.template)
    may_stream = not isinstance(target, Path)
    with reading(stream, str(options.input), template, may_stream) as given:
        form = format_for(str(options.output), given, job.options)
        source = ModelSource(model, progress, sampling_by_type=SAMPLING_BY_TYPE)
        source.require("generate")
        _check(source, job)
        parts = {"set of options": identity.of_options(job, model)}
        old_parts = {"set of options": identity.of_options(job, model, describe_tools=False)}
        if options.template is not None:  # which is part of the input's digest too
            parts["--template"] = options.template
        if options.ray:
            paths = absolute(job.options, "chat_template")
            job = replace(job, options=replace(job.options, **paths))
        work = Work(partial(records, job), form, parts, noting_gaps, old_parts=old_parts)
        return run_rows(work, given, source, model, options, target, progress)


def _check(source: ModelSource, job: Job) -> None:
    _ = source.program
    if len(source.tokenizer) > 0:
        options = replace(job.options, continue_final_message=False)
        prompt = user_prompt(source.tokenizer, "?", options, job.framing.system, job.framing.raw)
        if job.options.is_bound and not job.options.choice:
            from rlx_run.text.reply_grammar import grammar_for

            grammar_for(job.options, prompt.reply_format)
