"""A job that has a model answer every row of a file."""

import hashlib
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from rlx_run.errors import Option, RlxError, UsageError, log
from rlx_run.families import SAMPLING_BY_TYPE
from rlx_run.files import replacing
from rlx_run.jobs.batch import own_form
from rlx_run.jobs.batch.destination import Destination, destination
from rlx_run.jobs.batch.labelled import read_labelled
from rlx_run.jobs.batch.records import records
from rlx_run.jobs.rows import identity, output
from rlx_run.jobs.rows.driver import Target, run_rows
from rlx_run.jobs.rows.inputs import Input, noting_gaps
from rlx_run.jobs.rows.on_ray import Answer, absolute
from rlx_run.jobs.rows.output_formats import JsonLines
from rlx_run.jobs.rows.reading import reading
from rlx_run.jobs.rows.row import INPUTS, Job, Record, Row
from rlx_run.jobs.rows.row_pictures import pictures_of, warn_of_unshown
from rlx_run.jobs.rows.tally import Tally
from rlx_run.jobs.rows.work import Run, Work
from rlx_run.jobs.tables.opening import DataFile
from rlx_run.options.commands import BatchOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.calibration import check_all_labels, check_calibration, fit_offsets
from rlx_run.runner.checks import check_prompt
from rlx_run.runner.source import ModelSource
from rlx_run.text.chat.inputs import user_prompt
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.row_template import Template

OPTIONS_PART = "set of options"
# The errors of failed rows say to change these, and `--retry-failed` allows it.
LIMITS = ("max_tokens", "truncate", "think", "think_budget")


class Batch:
    """Making one reads and checks all that it can without the model's weights."""

    def __init__(
        self,
        model: ModelOptions,
        job: Job,
        options: BatchOptions,
        given: Input,
        target: Target,
        progress: Progress,
    ) -> None:
        self._model, self._options, self._target, self._progress = model, options, target, progress
        self.given, self._kept = given, None
        self._destination = Destination(JsonLines())
        if options.output and not options.show_prompt:
            self._destination = destination(options.output, given, job.options)
            if isinstance(target, Path):
                self._kept = output.unfinished_file(target) if self._destination.write else target
                resumes = options.resume or options.retry_failed
                output.check_free(target, self._kept, resumes, options.overwrite)

        template = given.template or Template("{prompt}")
        self._has_pictures = bool(template.picture_columns)
        if self._has_pictures:
            self._model = model = model.for_pictures()
        elif given.template and (first := next(given.rows(), None)):
            warn_of_unshown(template, first, Path(str(options.input)).parent)
        examples = read_labelled("examples", job, options, template) if options.examples else []
        shown = (example._replace(pictures=pictures_of(row)) for row, example in examples)
        self.job = replace(job, examples=tuple(shown))
        self._calibration = []
        if options.calibrate:
            check_calibration(job.options)
            self._calibration = read_labelled("calibrate", job, options, template)
            check_all_labels(job.options, [one.answer for _, one in self._calibration])
        self.learnt = {question_of(row) for row, _ in (*examples, *self._calibration)}

        self.source = ModelSource(model, progress, sampling_by_type=SAMPLING_BY_TYPE)
        self.source.require("generate")
        self._max_seq = model.max_seq or self.source.config.context_length
        self._check([row for row, _ in examples])

    def first_prompt(self) -> Prompt:
        if (row := next(self.given.rows(), None)) is None:
            raise RlxError(f"{self._options.input} has no rows")
        try:
            if row.error or row.is_openai:
                raise row.error or UsageError("the prompt of a line in OpenAI's form is not shown")
            return own_form.prompt_for(self.source.tokenizer, self._max_seq, self.job, row)
        except RlxError as error:
            raise error.within(row.where) from None

    @cached_property
    def model_digest(self) -> str:
        return identity.of_model(self.source, self._model)

    def run(
        self,
        check: Callable[[Iterator[Row]], Iterator[Row]] = iter,
        watch: Callable[[Row, Record], None] | None = None,
    ) -> Tally:
        """`check` sees all rows before any is run, and `watch` each one with its record."""
        job, model, options = self.job, self._model, self._options
        limits = job.options.picked(LIMITS) | {"max_seq": model.max_seq}

        def checked(rows: Iterator[Row]) -> Iterator[Row]:
            for row in check(noting_gaps(rows)):
                self._destination.check(row)
                yield row

        work = Work(
            self._prepare,
            self._destination.form,
            self._parts(),
            checked,
            self._finish if self._destination.write else None,
            old_parts={OPTIONS_PART: identity.of_options(job, model, describe_tools=False)},
            facts={"limits": limits},
            watch=watch,
            leaves_note=True,
            retries=options.retry_failed,
        )
        return run_rows(work, self.given, self.source, model, options, self._target, self._progress)

    def _check(self, example_rows: Sequence[Row]) -> None:
        _ = self.source.program
        job, tokenizer = self.job, self.source.tokenizer
        if len(tokenizer) == 0:
            return
        if self._has_pictures:
            self.source.image_encoder.require()
        options = replace(job.options, continue_final_message=False, truncate=None)
        system, raw = job.framing.system, job.framing.raw
        prompt = user_prompt(tokenizer, "?", options, system, raw, examples=job.examples)
        try:
            if job.examples:
                check_prompt(prompt, self.source.config, self._max_seq)
            for row in example_rows if raw else ():
                own_form.check_plain(row._replace(used=row.used + row.cells), tokenizer)
        except RlxError as error:
            raise error.within(Option("examples")) from None
        if job.options.is_bound and not job.options.choice:
            from rlx_run.text.reply_grammar import grammar_for

            grammar_for(job.options, prompt.reply_format)

    def _parts(self) -> dict[str, str]:
        parts = {OPTIONS_PART: self._options_digest()}
        if self._options.template is not None:  # which is part of the input's digest too
            parts["--template"] = self._options.template
        if self.job.examples:
            parts["--examples"] = hashlib.sha256(ascii(self.job.examples).encode()).hexdigest()
        if self._calibration:
            parts["--calibrate"], _ = identity.of_input(row for row, _ in self._calibration)
        if self._has_pictures or self._model.mmproj:
            parts["image encoder"] = identity.of_encoder(self.source.image_encoder.require())
        return parts | ({"model": self.model_digest} if self._kept else {})

    def _options_digest(self) -> str:
        """A retry stands for the job as it was begun, whatever its own limits are."""
        digest = identity.of_options(self.job, self._model)
        note = output.read_note(self._kept) if self._kept and self._options.retry_failed else {}
        if not note or note.get(OPTIONS_PART) == digest:
            return digest
        limits: Any = note["limits"] if isinstance(note.get("limits"), dict) else {}
        options = replace(self.job.options, **{name: limits.get(name) for name in LIMITS})
        model = replace(self._model, max_seq=limits.get("max_seq"))
        return identity.of_options(replace(self.job, options=options), model)

    def _prepare(self, run: Run) -> Answer:
        job = self.job
        if self._options.ray:
            paths = absolute(job.options, "chat_template")
            job = replace(job, options=replace(job.options, **paths))
        if self._calibration:
            offsets = self._fit(run(partial(records, job), [row for row, _ in self._calibration]))
            self.job = job = replace(job, options=replace(job.options, choice_offset=offsets))
        return partial(records, job)

    def _fit(self, answered: Iterator[Record]) -> dict[str, float]:
        shares, total = list[dict[str, float]](), len(self._calibration)
        for record, (row, _) in zip(answered, self._calibration, strict=True):
            if error := record.get("error"):
                raise RlxError(f"{row.where} of {self._options.calibrate}: {error}")
            shares.append(record["choice_probabilities"])
            self._progress("Calibrating", len(shares), total)
        offsets = fit_offsets(shares, [example.answer for _, example in self._calibration])
        pairs = (shlex.quote(f"{label}={offset}") for label, offset in offsets.items() if offset)
        flags = "".join(f" --choice-offset {pair}" for pair in pairs) or " no offset"
        log.info("calibrated on %s rows:%s", f"{total:,}", flags)
        return offsets

    def _finish(self, kept: Path, tally: Tally) -> None:
        assert isinstance(self._target, Path)
        assert self._destination.write
        with replacing(self._target) as draft, draft.open("wb") as file:
            self._destination.write(kept, file)


def question_of(row: Row) -> str:
    return ascii([row.given.get(key) for key in (*INPUTS, "images")])


def reading_input(
    options: BatchOptions, also: Sequence[str] = (), may_stream: bool = False
) -> AbstractContextManager[Input]:
    template = (
        None if options.template is None else Template(options.template, options.image_column)
    )
    if template is None and options.image_column:
        template = Template("", options.image_column)
    file = DataFile(str(options.input), options.encoding, options.sheet)
    return reading(file, template, also, may_stream)
