"""Lines of OpenAI's Batch API, answered in its shape."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import ValidationError

from rlx_run.errors import RlxError, UsageError
from rlx_run.options import FramingOptions, GenerationOptions, TemplateOptions
from rlx_run.protocol.requests import PLAIN_OPTIONS, ChatRequest, CompletionRequest, Strict
from rlx_run.protocol.responses import Json, error_body, invalid_body, response_to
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


def start(
    runner: LlamaBaseRunner, job: GenerationOptions, framing: FramingOptions, given: Json, line: int
) -> Callable[[], Json]:
    others = (name for name in vars(job) if name not in BODY_FLAGS + OTHER_FLAGS)
    if flags := job.changed(*others) + framing.changed(*vars(framing)):
        raise UsageError(f"the flag {flags[0][2:]} does not reach a line in OpenAI's form")
    try:
        parsed = Line.model_validate(given)
        is_chat = "chat" in parsed.url if parsed.url else "messages" in parsed.body
        defaults = job.picked(BODY_FLAGS) | {"seed": row_seed(job.seed, [parsed.custom_id])}
        if parsed.body.get("max_completion_tokens") is not None:
            del defaults["max_tokens"]
        body = defaults | {key: value for key, value in parsed.body.items() if value is not None}
        request = (ChatRequest if is_chat else CompletionRequest).model_validate(body)
    except ValidationError as error:
        raise UsageError(invalid_body(error.errors())["error"]["message"]) from None
    if request.stream:
        raise UsageError("a batch cannot stream")
    choices = request.choices(runner, TemplateOptions(**job.picked(vars(TemplateOptions()))))
    streams = [runner._start(prompt, options, keeps=False) for prompt, options in choices]

    def finish() -> Json:
        whole = response_to(runner, request, choices).whole([stream.result() for stream in streams])
        whole |= {"id": f"{whole['id'].partition('-')[0]}-{line}", "created": 0}  # as on any rerun
        response = {"status_code": 200, "request_id": f"req_{line}", "body": whole}
        return _record(given, line) | {"response": response}

    return finish


def failure(given: Json, line: int, error: RlxError) -> Json:
    described = error_body(str(error))["error"]
    content = {"code": described["code"] or "invalid_request", "message": described["message"]}
    return _record(given, line) | {"error": content, "line": line}


def _record(given: Json, line: int) -> Json:
    return {
        "id": f"batch_req_{line}",
        "custom_id": given.get("custom_id"),
        "response": None,
        "error": None,
    }
