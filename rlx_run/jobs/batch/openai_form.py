"""Lines of OpenAI's Batch API, answered in its shape."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import ValidationError

from rlx_run.errors import Option, RlxError, UsageError, flag_name
from rlx_run.jobs.rows.cuts import why_unusable
from rlx_run.jobs.rows.row import Job, Record, Row
from rlx_run.options.generation import TemplateOptions
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Strict
from rlx_run.protocol.errors import error_body, invalid_body
from rlx_run.protocol.openai_chat import OTHER_NAMES, ChatRequest, CompletionRequest
from rlx_run.protocol.openai_chat_replies import response_to
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.many import row_seed

# Flags that a body has a field for, and those that go with any body.
BODY_FLAGS = (*PLAIN_OPTIONS, "stop", "logit_bias")
OTHER_FLAGS = ("speculate", *vars(TemplateOptions()))


class Line(Strict):
    custom_id: str
    body: dict[str, Any]
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions"] | None = None


def start(runner: LlamaBaseRunner, job: Job, row: Row) -> Callable[[], Record]:
    options, framing = job.options, job.framing
    others = (name for name in vars(options) if name not in BODY_FLAGS + OTHER_FLAGS)
    flags = options.changed(*others) + framing.changed(*vars(framing))
    if flags := flags + ([Option("examples")] if job.examples else []):
        raise UsageError(f"the flag '{flag_name(flags[0])}' does not reach a line in OpenAI's form")
    try:
        parsed = Line.model_validate(row.given)
        is_chat = "chat" in parsed.url if parsed.url else "messages" in parsed.body
        defaults = options.picked(BODY_FLAGS) | {"seed": row_seed(options.seed, [row.id])}
        given = {key: value for key, value in parsed.body.items() if value is not None}
        if given.get("seed") == -1:  # any seed will do, and so it is the repeatable one
            del given["seed"]
        for other in given.keys() & OTHER_NAMES:
            defaults.pop(OTHER_NAMES[other], None)
        body = defaults | given
        request = (ChatRequest if is_chat else CompletionRequest).model_validate(body)
    except ValidationError as error:
        raise UsageError(invalid_body(error.errors())["error"]["message"]) from None
    if request.stream:
        raise UsageError("a batch cannot stream")
    choices = request.neutral().choices(runner, options.picked(TemplateOptions.declarations()))
    streams = [runner.submit(prompt, own, cache_prompt=False, job=job) for prompt, own in choices]

    def finish() -> Record:
        results = [stream.result() for stream in streams]
        whole = response_to(runner.name, request, choices).whole(results)
        whole |= {"id": f"{whole['id'].partition('-')[0]}-{row.line}", "created": 0}  # repeatable
        response = {"status_code": 200, "request_id": f"req_{row.line}", "body": whole}
        record = _record(row) | {"response": response}
        causes = (why_unusable(vars(result), result.is_cut_short) for result in results)
        if why := next(filter(None, causes), None):
            record |= {"error": {"code": "cut_short", "message": why}, "cut_short": True}
        if any(result.out_of_memory for result in results):
            record["out_of_memory"] = True
        return record

    return finish


def failure(row: Row, error: RlxError) -> Record:
    described = error_body(error)["error"]
    content = {"code": described["code"] or "invalid_request", "message": described["message"]}
    return _record(row) | {"error": content, "line": row.line}


def _record(row: Row) -> Record:
    return {"id": f"batch_req_{row.line}", "custom_id": row.id, "response": None, "error": None}
