"""Turns lines of input into records of output. A bad line gives a record of its error."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any, BinaryIO, NamedTuple

from rlx_run.errors import CutShortError, RlxError, UsageError
from rlx_run.files import parse_json, read_lines
from rlx_run.options import CONSTRAINTS, FramingOptions, GenerationOptions
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.many import ahead, seeded
from rlx_run.runner.results import Generation
from rlx_run.text.messages import clean_messages
from rlx_run.text.prompt import token_ids, user_prompt

Record = dict[str, Any]
INPUTS = ("prompt", "messages", "prompt_ids")


class Row(NamedTuple):
    place: int  # among the lines that are not blank, from 0
    line: int
    text: str | RlxError  # if it could not be read


@dataclass(frozen=True)
class Job:
    """What the flags say, and each line may override."""

    options: GenerationOptions
    framing: FramingOptions


def read_rows(stream: BinaryIO, name: str) -> Iterator[Row]:
    for place, (line, decode) in enumerate(read_lines(stream, name)):
        try:
            yield Row(place, line, decode())
        except RlxError as error:
            yield Row(place, line, error)


def records(runner: LlamaBaseRunner, job: Job, rows: Iterable[Row]) -> Iterator[Record]:
    return (finish() for finish in ahead(_start(runner, job, row) for row in rows))


def _start(runner: LlamaBaseRunner, job: Job, row: Row) -> Callable[[], Record]:
    """Submits the row, and returns what waits for its record."""
    given: dict[str, Any] = {}

    def failure(error: RlxError) -> Record:
        if _is_openai(given):
            from rlx_run.jobs.batch import openai_rows

            return openai_rows.failure(given, row.line, error)
        return record({"line": row.line, "error": str(error)})

    def record(content: Record) -> Record:
        carried = {"metadata": given["metadata"]} if "metadata" in given else {}
        return {"id": row.line if given.get("id") is None else given["id"]} | content | carried

    def finish() -> Record:
        try:
            return outcome() if _is_openai(given) else record(outcome())
        except RlxError as error:
            return failure(error)

    try:
        given = _parsed(row)
        if _is_openai(given):
            from rlx_run.jobs.batch import openai_rows

            outcome = openai_rows.start(runner, job.options, job.framing, given, row.line)
        else:
            outcome = _start_own(runner, job, given, row.place)
    except RlxError as error:
        return failure(error).copy
    return finish


def _parsed(row: Row) -> dict[str, Any]:
    if isinstance(row.text, RlxError):
        raise row.text
    if not isinstance(given := parse_json(row.text, "the line"), dict):
        raise RlxError('the line must be a JSON object, such as {"prompt": "Hello"}')
    return given


def _is_openai(given: dict[str, Any]) -> bool:
    return "custom_id" in given or "body" in given


def _start_own(
    runner: LlamaBaseRunner, job: Job, given: dict[str, Any], place: int
) -> Callable[[], Record]:
    own = {key: value for key, value in given.items() if key not in ("id", "metadata", *INPUTS)}
    framing = replace(
        job.framing, **{f.name: own.pop(f.name) for f in fields(job.framing) if f.name in own}
    )
    defaults = vars(job.options) | (
        dict.fromkeys(CONSTRAINTS) if own.keys() & {*CONSTRAINTS} else {}
    )
    options = GenerationOptions.from_keywords(defaults | own | {"seed": job.options.seed})
    options = seeded(options, place if given.get("id") is None else [given["id"]])
    if own.get("seed") is not None:
        options = replace(options, seed=own["seed"])

    system = framing.system
    match [(key, given[key]) for key in INPUTS if given.get(key) is not None]:
        case [("prompt", str(text))]:
            content: Any = text
        case [("messages", messages)]:
            content = clean_messages(messages)
            system = given.get("system") if content[0]["role"] == "system" else system
        case [("prompt_ids", ids)] if system is None:
            content = token_ids(ids)
        case _:
            raise UsageError(
                'a line needs one of "prompt", which is text, "messages" and "prompt_ids"'
            )
    prompt = user_prompt(runner.tokenizer, content, options, system, framing.raw)
    stream = runner._start(prompt, options, keeps=False)
    return lambda: _marked(stream.result())


def _marked(result: Generation) -> Record:
    try:
        result.check_whole()
    except CutShortError:
        return result.to_dict() | {"cut_short": True}
    return result.to_dict()
