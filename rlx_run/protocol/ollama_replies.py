"""Ollama's replies, whole and as the lines of a stream."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

from rlx_run.engine.sampling import Candidate, TokenLogprob
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.ollama import ChatRequest, GenerateRequest
from rlx_run.protocol.request import without_pictures
from rlx_run.runner.results import Generation, Token
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.calls import ToolCall


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class OllamaResponse:
    def __init__(
        self, model: str, request: ChatRequest | GenerateRequest, tokenizer: Tokenizer | None = None
    ) -> None:
        """The tokenizer spells the tokens of log-probabilities."""
        self._model, self._request, self._tokenizer = model, request, tokenizer
        self._call_numbers = itertools.count()

    def whole(self, results: Sequence[Generation]) -> Json:
        (result,) = results
        content = self._line(
            result.text, result.reasoning, result.tool_calls, result.logprobs or ()
        )
        return content | self._ending(result)

    def first_chunks(self) -> Iterator[Json]:
        return iter(())

    def chunks(self, index: int, event: Token | Generation) -> Iterator[Json]:
        if isinstance(event, Token) and (
            event.text or event.reasoning or event.tool_calls or event.logprob
        ):
            logprobs = [event.logprob] if event.logprob else []
            yield self._line(event.text, event.reasoning, event.tool_calls, logprobs)

    def last_chunks(self, results: Sequence[Generation]) -> Iterator[Json]:
        yield self._line() | self._ending(results[0])

    def heartbeat(self) -> Json:
        return self._line()

    def without_text(self, reason: str) -> Json:
        """For a request that only loads or unloads the model."""
        return self._line() | {"done": True, "done_reason": reason}

    def _line(
        self,
        text: str = "",
        reasoning: str | None = None,
        calls: Sequence[ToolCall] = (),
        logprobs: Iterable[TokenLogprob] = (),
    ) -> Json:
        line: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        parts: Json = {"thinking": reasoning} if reasoning else {}
        if calls:
            parts["tool_calls"] = list(map(self._call, calls))
        if scored := [
            self._scored(e) | {"top_logprobs": [*map(self._scored, e.top)]} for e in logprobs
        ]:
            line["logprobs"] = scored
        if isinstance(self._request, ChatRequest):
            return line | {"message": {"role": "assistant", "content": text} | parts}
        return line | {"response": text} | parts

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": call.arguments}
        return {"id": call.id, "function": function | {"index": next(self._call_numbers)}}

    def _scored(self, entry: TokenLogprob | Candidate) -> Json:
        assert self._tokenizer
        token, data = self._tokenizer.piece(entry.id), self._tokenizer.token_bytes(entry.id)
        return {"token": token, "logprob": entry.logprob, "bytes": list(data)}

    def _ending(self, result: Generation) -> Json:
        reading, writing = (
            round(1e9 * s) for s in (result.timings.prefill_s, result.timings.decode_s)
        )
        ending: Json = {
            "done": True,
            "done_reason": "length" if result.finish_reason == "length" else "stop",
            "total_duration": reading + writing,
            "load_duration": 0,
            "prompt_eval_count": len(result.prompt_token_ids),
            "prompt_eval_duration": max(reading, 1),  # clients divide by these two
            "eval_count": len(result.token_ids),
            "eval_duration": max(writing, 1),
        }
        if isinstance(self._request, GenerateRequest) and not self._request.raw:
            ending["context"] = ids = result.prompt_token_ids + result.token_ids
            if self._request.images and self._tokenizer:
                ending["context"] = without_pictures(ids, self._tokenizer)
        return ending | ({"out_of_memory": True} if result.out_of_memory else {})
