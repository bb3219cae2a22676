"""OpenAI's response bodies, whole and as the chunks of a stream."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from rlx_run import __version__
from rlx_run.engine.sampling import Candidate, TokenLogprob
from rlx_run.native import ARITHMETIC_VERSION
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.openai_chat import ChatRequest, CompletionRequest
from rlx_run.protocol.reply_blocks import Blocks
from rlx_run.protocol.request import Choice
from rlx_run.runner.results import Generation, Token

Row = tuple[str, float | None, dict[str, float] | None, int]  # of a completion's log-probabilities
NOTHING = Token(0, "", "", None)


class Response:
    """What the two kinds share. A subclass says what one choice looks like."""

    ID_PREFIX, WHOLE, CHUNK = "", "", ""

    def __init__(self, model: str, request: Any, choices: list[Choice]) -> None:
        self._tokenizer, self._request, self._choices = (
            choices[0].prompt.tokenizer,
            request,
            choices,
        )
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"rlx-run-{__version__}-arithmetic-{ARITHMETIC_VERSION}",
        }

    def whole(self, results: Sequence[Generation]) -> Json:
        choices = [
            {"index": i, **self._whole(i, result), **self._ending(result)}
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
            yield self._chunk(index, self._delta(index, NOTHING) | self._ending(event))
        elif any((content := self._delta(index, event)).values()):
            yield self._chunk(index, content)

    def last_chunks(self, results: Sequence[Generation]) -> Iterator[Json]:
        if self._request.stream_options.include_usage:
            yield self._head | {"object": self.CHUNK, "choices": [], "usage": self._usage(results)}

    def heartbeat(self) -> Json:
        return self._chunk(0, self._delta(0, NOTHING))

    def _ending(self, result: Generation) -> Json:
        rare = {name: getattr(result, name) for name in ("choice_probabilities", "out_of_memory")}
        ending = {"finish_reason": result.finish_reason, "seed": result.seed}
        return ending | {name: value for name, value in rare.items() if value}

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

    @cached_property
    def _blocks(self) -> list[Blocks]:
        return [Blocks(choice.prompt.ids, streams_calls=True) for choice in self._choices]

    def _whole(self, index: int, result: Generation) -> Json:
        message = result.to_message() | {"refusal": None}
        if result.tool_calls and not result.text:
            message["content"] = None
        if result.tool_calls and self._request.functions:
            del message["tool_calls"]
            message["function_call"] = result.tool_calls[0].to_openai()["function"]
        logprobs = None if result.logprobs is None else self._logprobs(result.logprobs)
        return {"message": message, "logprobs": logprobs}

    def _ending(self, result: Generation) -> Json:
        is_older = result.tool_calls and self._request.functions
        return super()._ending(result) | ({"finish_reason": "function_call"} if is_older else {})

    def _opening(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _delta(self, index: int, token: Token) -> Json:
        calls: dict[int, Json] = {}
        for step, block, text in self._blocks[index].push(token):
            if block.kind == "call" and step == "open":
                function = {"name": block.name, "arguments": ""}
                calls[block.number] = {"id": block.id, "type": "function", "function": function}
            elif block.kind == "call" and step == "add":
                calls.setdefault(block.number, {"function": {}})["function"]["arguments"] = text
        parts = {
            "content": token.text,
            "reasoning_content": token.reasoning,
            "tool_calls": [{"index": number, **call} for number, call in calls.items()],
        }
        delta: Json = {name: part for name, part in parts.items() if part}
        if calls and self._request.functions:
            delta["function_call"] = delta.pop("tool_calls")[0]["function"]
        return {"delta": delta, "logprobs": token.logprob and self._logprobs([token.logprob])}

    def _logprobs(self, entries: Iterable[TokenLogprob]) -> Json:
        def described(entry: TokenLogprob | Candidate) -> Json:
            token, data = self._tokenizer.piece(entry.id), self._tokenizer.token_bytes(entry.id)
            return {"id": entry.id, "token": token, "logprob": entry.logprob, "bytes": list(data)}

        content = [described(e) | {"top_logprobs": list(map(described, e.top))} for e in entries]
        return {"content": content, "refusal": None}


class CompletionResponse(Response):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    @cached_property
    def _characters_sent(self) -> list[int]:
        return [len(self._echo(index)) for index in range(len(self._choices))]

    def _whole(self, index: int, result: Generation) -> Json:
        logprobs = None
        if result.logprobs is not None:
            rows = [*self._echo_rows(index, result), *self._reply_rows(index, result.logprobs)]
            logprobs = _columns(rows)
        return {"text": self._echo(index) + result.text, "logprobs": logprobs}

    def _opening(self, index: int) -> Json:
        return {"text": self._echo(index)} if self._request.echo else {}

    def _delta(self, index: int, token: Token) -> Json:
        logprobs = token.logprob and _columns([*self._reply_rows(index, [token.logprob])])
        return {"text": token.text, "logprobs": logprobs}

    def _echo(self, index: int) -> str:
        prompt = self._choices[index].prompt
        return (prompt.text or self._tokenizer.decode(prompt.ids)) if self._request.echo else ""

    def _echo_rows(self, index: int, result: Generation) -> Iterator[Row]:
        """The text lacks a start token, and the space that a tokenizer may add."""
        if result.prompt_logprobs is None:
            return
        text, at, offset = self._echo(index).encode(), 0, 0
        entries = [None, *result.prompt_logprobs]  # the first token follows nothing
        for token_id, entry in zip(result.prompt_token_ids, entries, strict=True):
            yield self._row(token_id, entry, offset)
            data = self._tokenizer.token_bytes(token_id)
            shown = next(x for x in (data, data.removeprefix(b" "), b"") if text.startswith(x, at))
            at, offset = at + len(shown), offset + _characters(shown)

    def _reply_rows(self, index: int, entries: Iterable[TokenLogprob]) -> Iterator[Row]:
        for entry in entries:
            yield self._row(entry.id, entry, self._characters_sent[index])
            if not self._tokenizer.is_control(entry.id):
                self._characters_sent[index] += _characters(self._tokenizer.token_bytes(entry.id))

    def _row(self, token_id: int, entry: TokenLogprob | None, offset: int) -> Row:
        piece = self._tokenizer.piece
        if entry is None:
            return piece(token_id), None, None, offset
        top: dict[str, float] = {}
        for candidate in (*entry.top, Candidate(token_id, entry.logprob)):  # two may read alike
            top.setdefault(piece(candidate.id), candidate.logprob)
        return piece(token_id), entry.logprob, top, offset


def _columns(rows: Sequence[Row]) -> Json:
    names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
    return {name: [row[number] for row in rows] for number, name in enumerate(names)}


def _characters(utf8: bytes) -> int:
    """Each counts at its first byte."""
    return sum(byte & 0xC0 != 0x80 for byte in utf8)


def response_to(
    model: str, request: ChatRequest | CompletionRequest, choices: list[Choice]
) -> Response:
    kind = ChatResponse if isinstance(request, ChatRequest) else CompletionResponse
    return kind(model, request, choices)
