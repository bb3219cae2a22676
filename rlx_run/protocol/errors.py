"""Errors as each API words them, with each option called by the name of its field."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from rlx_run.errors import (
    ModelNotFoundError,
    PromptTooLongError,
    RlxError,
    SchemaNotMetError,
    flag_name,
    options_named,
    spelled,
)
from rlx_run.options.generation import GenerationOptions
from rlx_run.protocol.bodies import Json

# Only the server's owner can give the options that have no field.
OPENAI_NAMES = {
    name: name
    for name in GenerationOptions.declarations()
    if name not in ("describe_tools", "chat_template", "image_tokens")
}
OPENAI_NAMES |= {
    "schema": "response_format",
    "think": "reasoning_effort",
    "dimensions": "dimensions",
    "prompt_name": "prompt_name",
}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ERROR_CODES: dict[type, str] = {
    ModelNotFoundError: "model_not_found",
    PromptTooLongError: "context_length_exceeded",
    SchemaNotMetError: "schema_not_met",
}
# Where pydantic says a mistake is, less the branch of a union that it tried.
NOT_A_FIELD = re.compile(r"body|query|str|int|(list|dict)\[.*")


def in_field_names(what: object, names: Mapping[str, str]) -> str:
    return spelled(what, lambda option: names.get(option) or flag_name(option))


class Dialect(NamedTuple):
    """How one API reports errors. The defaults are those of OpenAI's chat completions."""

    names: Mapping[str, str] = OPENAI_NAMES
    # Agents look for these very words, and then shorten their history.
    overflow: str = "This model's maximum context length is {limit} tokens"
    reshape: Callable[[Json, int], Json] = lambda body, status: body  # of OpenAI's body


OPENAI = Dialect()


def error_body(
    cause: RlxError | str, status: int = 400, param: str | None = None, dialect: Dialect = OPENAI
) -> Json:
    """In OpenAI's shape."""
    message = in_field_names(cause, dialect.names)
    if isinstance(cause, PromptTooLongError) and cause.tokens:
        message = f"{dialect.overflow.format(tokens=cause.tokens, limit=cause.limit)} ({message})"
    named = (dialect.names[name] for name in options_named(cause) if name in dialect.names)
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    param, code = param or next(named, None), ERROR_CODES.get(type(cause))
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def invalid_body(problems: Sequence[Mapping[str, Any]]) -> Json:
    """For pydantic's errors. They also hold the input, which is left out."""
    # Of the branches of a union, the one that got furthest says most.
    same = (problem for problem in problems if problem["loc"][:2] == problems[0]["loc"][:2])
    first = max(same, key=lambda p: (len(p["loc"]), [at for at in p["loc"] if isinstance(at, int)]))
    place = ".".join(p for p in map(str, first["loc"]) if not NOT_A_FIELD.fullmatch(p))[:100]
    if first["type"] == "json_invalid":
        return error_body("the body is not valid JSON")
    why = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    why = why.removeprefix("Value error, ")
    return error_body(f"{place or 'the body'}: {why}", param=place or None)
