"""Lines that give a prompt and options, as the command line does."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rlx_run.errors import RlxError, UsageError, flag_name, spelled
from rlx_run.jobs.rows.cuts import why_unusable
from rlx_run.jobs.rows.row import INPUTS, NO_TEXT, Job, Record, Row
from rlx_run.jobs.rows.row_pictures import pictures_of
from rlx_run.options.generation import CONSTRAINTS, GenerationOptions
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.checks import suggesting_truncation
from rlx_run.runner.many import seeded
from rlx_run.text.chat.control_guard import guarded
from rlx_run.text.chat.inputs import token_ids, user_prompt
from rlx_run.text.chat.messages import clean_messages, with_pictures
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.tokenizer.base import Tokenizer

FRAMING = ("system", "raw")


def start(runner: LlamaBaseRunner, job: Job, row: Row) -> Callable[[], Record]:
    options = _options(job, row)
    with suggesting_truncation(options):
        prompt = prompt_for(runner.tokenizer, runner.max_seq, job, row, options)
        stream = runner.submit(prompt, options, cache_prompt=False, job=job)

    def finish() -> Record:
        result = stream.result()
        why = why_unusable(vars(result), result.is_cut_short)
        return row.record(result.to_dict() | ({"cut_short": True, "error": why} if why else {}))

    return finish


def prompt_for(
    tokenizer: Tokenizer, max_seq: int, job: Job, row: Row, options: GenerationOptions | None = None
) -> Prompt:
    given, options = row.given, options or _options(job, row)
    framing = replace(job.framing, **{key: given[key] for key in FRAMING if key in given})
    if row.is_blank and (row.used or not framing.raw):
        raise RlxError(NO_TEXT)
    system = framing.system
    match [(key, given[key]) for key in INPUTS if key in given]:
        case [("prompt", str(text))]:
            content: Any = text
        case [("messages", messages)]:
            content = clean_messages(messages)
            system = given.get("system") if content[0]["role"] == "system" else system
        case [("prompt_ids", ids)]:
            if system is not None or job.examples:
                raise UsageError(
                    "prompt_ids are taken as they are, and so get no system message or examples"
                )
            content = token_ids(ids)
        case _:
            raise UsageError(
                'a line needs one of "prompt", which is text, "messages" and "prompt_ids"'
            )
    if pictures := pictures_of(row):
        if framing.raw or "prompt" not in given:
            raise UsageError('images go with a "prompt", through the chat template')
        content = [with_pictures(content, pictures)]
    if framing.raw:
        check_plain(row, tokenizer)
    return user_prompt(tokenizer, content, options, system, framing.raw, max_seq, job.examples)


def check_plain(row: Row, tokenizer: Tokenizer) -> None:
    if any(guarded(cell, tokenizer.control_ids) != cell for cell in row.used):
        raise RlxError("a cell spells a control token, which a raw prompt would take for one")


def failure(row: Row, error: RlxError) -> Record:
    return row.failure(spelled(error, flag_name if row.used else _field_name))


def _field_name(option: str) -> str:
    """A line has most options as keys. A whole job is usually truncated, or none of it."""
    is_key = option in GenerationOptions.declarations() and option != "truncate"
    return option if is_key else flag_name(option)


def _options(job: Job, row: Row) -> GenerationOptions:
    own = {
        k: v
        for k, v in row.given.items()
        if k not in ("id", "metadata", "images", *INPUTS, *FRAMING)
    }
    if "continue" in own:  # as the flag is usually spelled
        own["continue_final_message"] = own.pop("continue")
    defaults = vars(job.options)
    if own.keys() & {*CONSTRAINTS}:
        defaults = defaults | dict.fromkeys((*CONSTRAINTS, "choice_offset"))
    options = GenerationOptions.from_keywords(defaults | own)
    if "seed" in own:
        return options
    return seeded(options, [row.id] if "id" in row.given else row.place)
