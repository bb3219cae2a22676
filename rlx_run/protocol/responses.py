"""OpenAI's response bodies, whole and as the chunks of a stream."""

import re
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

from rlx_run import __version__
from rlx_run.engine.request import Token
from rlx_run.engine.sampling import Candidate, TokenLogprob
from rlx_run.native import ARITHMETIC_VERSION
from rlx_run.options import GenerationOptions, flag_name
from rlx_run.protocol.requests import ChatRequest, Choice, CompletionRequest
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.results import Generation

Json = dict[str, Any]
FIELD_NAMES = {flag_name(option.name): option.name for option in fields(GenerationOptions)}
FIELD_NAMES |= {"--schema": "response_format", "--chat-template": "--chat-template"}
ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(message: str, status: int = 400, param: str | None = None) -> Json:
    """The library's messages name flags, where a client has fields."""
    named = [FIELD_NAMES.get(flag, flag) for flag in re.findall(r"--[a-z-]+", message)]
    param = param or next((name for name in named if not name.startswith("-")), None)
    message = re.sub(r"--[a-z-]+", lambda flag: FIELD_NAMES.get(flag[0], flag[0]), message)
    kind = ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if "but the context holds" in message else None
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def invalid_body(problems: Sequence[Mapping[str, Any]]) -> Json:
    """For pydantic's errors. They also hold the input, which is left out."""
    first = problems[0]
    place = ".".join(str(part) for part in first["loc"] if part not in ("body", "query"))[:100]
    if first["type"] == "json_invalid":
        return error_body("the body is not valid JSON")
    why = "this field is not supported" if first["type"] == "extra_forbidden" else first["msg"]
    return error_body(f"{place or 'the body'}: {why}", param=place or None)


class Response:
    """What the two kinds share. A subclass says what one choice looks like."""

    ID_PREFIX, WHOLE, CHUNK = "", "", ""

    def __init__(self, runner: LlamaBaseRunner, request: Any, choices: list[Choice]) -> None:
        self._tokenizer, self._request, self._choices = runner.tokenizer, request, choices
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": runner.name,
            "system_fingerprint": f"rlx-run-{__version__}-arithmetic-{ARITHMETIC_VERSION}",
        }
        self._counts = Counter[int]()  # for each choice: tool calls, or characters, so far

    def whole(self, results: Sequence[Generation]) -> Json:
        choices = [
            {
                "index": i,
                **self._whole(i, result),
                "finish_reason": result.finish_reason,
                "seed": result.seed,
            }
            for i, result in enumerate(results)
        ]
        return self._head | {
            "object": self.WHOLE,
            "choices": choices,
            "usage": self._usage(results),
        }

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self._choices)):
            if opening := self._opening(index):
                yield self._chunk(index, opening)

    def chunks(self, index: int, event: Token | Generation) -> Iterator[Json]:
        if isinstance(event, Generation):
            ending = {"finish_reason": event.finish_reason, "seed": event.seed}
            yield self._chunk(index, self._delta(index, Token(0, "", "", None)) | ending)
        elif any(event[1:]):
            yield self._chunk(index, self._delta(index, event))

    def last_chunks(self, results: Sequence[Generation]) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage(results)}

    def _chunk(self, index: int, content: Json) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | content
        usage = {"usage": None} if self._request.stream_options.include_usage else {}
        return self._head | {"object": self.CHUNK, "choices": [choice]} | usage

    def _usage(self, results: Sequence[Generation]) -> Json:
        firsts = results[:: self._request.n]  # a prompt counts once, however many choices it has
        prompt = sum(len(result.prompt_token_ids) for result in firsts)
        completion = sum(len(result.token_ids) for result in results)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in firsts)},
        }

    def _whole(self, index: int, result: Generation) -> Json:
        raise NotImplementedError

    def _opening(self, index: int) -> Json:
        raise NotImplementedError

    def _delta(self, index: int, token: Token) -> Json:
        raise NotImplementedError


class ChatResponse(Response):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole(self, index: int, result: Generation) -> Json:
        message = result.to_message() | {"refusal": None}
        if result.tool_calls and not result.text:
            message["content"] = None
        logprobs = None if result.logprobs is None else self._logprobs(result.logprobs)
        return {"message": message, "logprobs": logprobs}

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _delta(self, index: int, token: Token) -> Json:
        calls = enumerate(token.tool_calls, self._counts[index])
        self._counts[index] += len(token.tool_calls)
        parts = {
            "content": token.text,
            "reasoning_content": token.reasoning,
            "tool_calls": [{"index": number, **call.to_openai()} for number, call in calls],
        }
        delta = {name: part for name, part in parts.items() if part}
        return {"delta": delta, "logprobs": token.logprob and self._logprobs([token.logprob])}

    def _logprobs(self, entries: Iterable[TokenLogprob]) -> Json:
        def described(entry: TokenLogprob | Candidate) -> Json:
            token, data = self._tokenizer.piece(entry.id), self._tokenizer.token_bytes(entry.id)
            return {"id": entry.id, "token": token, "logprob": entry.logprob, "bytes": list(data)}

        content = [described(e) | {"top_logprobs": list(map(described, e.top))} for e in entries]
        return {"content": content, "refusal": None}


class CompletionResponse(Response):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def _whole(self, index: int, result: Generation) -> Json:
        logprobs = None
        if result.logprobs is not None:
            first = result.prompt_token_ids[:1] if self._request.echo else []
            logprobs = self._logprobs(
                index, [*first, *(result.prompt_logprobs or []), *result.logprobs]
            )
        return {"text": self._echo(index) + result.text, "logprobs": logprobs}

    def _opening(self, index: int) -> Json:
        return {"text": self._echo(index)} if self._request.echo else {}

    def _delta(self, index: int, token: Token) -> Json:
        return {
            "text": token.text,
            "logprobs": token.logprob and self._logprobs(index, [token.logprob]),
        }

    def _echo(self, index: int) -> str:
        prompt = self._choices[index].prompt
        return (prompt.text or self._tokenizer.decode(prompt.ids)) if self._request.echo else ""

    def _logprobs(self, index: int, entries: Iterable[TokenLogprob | int]) -> Json:
        """A bare id is the first token of an echo, which follows nothing."""
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        tokenizer = self._tokenizer
        for entry in entries:
            token_id, logprob = entry, None
            top: dict[str, float] | None = None
            if isinstance(entry, TokenLogprob):
                token_id, logprob = entry.id, entry.logprob
                top = {}
                for candidate in (*entry.top, Candidate(token_id, logprob)):  # two may read alike
                    top.setdefault(tokenizer.piece(candidate.id), candidate.logprob)
            assert isinstance(token_id, int)
            row = (tokenizer.piece(token_id), logprob, top, self._counts[index])
            for column, value in zip(columns.values(), row, strict=True):
                column.append(value)
            if not tokenizer.is_control(token_id):  # a character counts at its first byte
                self._counts[index] += sum(
                    b & 0xC0 != 0x80 for b in tokenizer.token_bytes(token_id)
                )
        return columns


def response_to(
    runner: LlamaBaseRunner, request: ChatRequest | CompletionRequest, choices: list[Choice]
) -> Response:
    kind = ChatResponse if isinstance(request, ChatRequest) else CompletionResponse
    return kind(runner, request, choices)
