"""What a generation gives: a stream of text, and then a result."""

import time
from collections.abc import Generator, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

from rlx_run.engine.request import FinishReason, Request, Token
from rlx_run.engine.sampling import TokenLogprob
from rlx_run.errors import RlxError


@dataclass(frozen=True)
class Timings:
    load_s: float
    prefill_s: float  # up to the first token
    decode_s: float


@dataclass(frozen=True)
class Generation:
    text: str
    reasoning: str | None
    tool_calls: list[Any]
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    seed: int | None
    cached_tokens: int
    backend: str
    logprobs: list[TokenLogprob] | None
    timings: Timings

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(self)


class Stream(Iterator[str]):
    """Pieces of text, generated as they are asked for. Close or drop it to stop early."""

    def __init__(
        self,
        request: Request,
        tokens: Generator[Token, None, None],
        wants_logprobs: bool,
        backend: str,
        load_s: float,
    ) -> None:
        self._request, self._source = request, tokens
        self._wants_logprobs, self._backend, self._load_s = wants_logprobs, backend, load_s
        self._tokens: list[Token] = []

    def __next__(self) -> str:
        return next(token.text for token in self.tokens() if token.text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._source.close()

    def result(self) -> Generation:
        """Generates whatever is left, and returns the whole."""
        for _ in self.tokens():
            pass
        request, tokens = self._request, self._tokens
        if request.finish_reason is None or request.output:
            raise request.error or RlxError("this stream was closed before its end")
        return Generation(
            text="".join(token.text for token in tokens),
            reasoning="".join(token.reasoning for token in tokens).strip("\n") or None,
            tool_calls=[],
            token_ids=[token.id for token in tokens],
            prompt_token_ids=request.prompt.ids,
            finish_reason=request.finish_reason,
            seed=request.sampler.seed,
            cached_tokens=0,
            backend=self._backend,
            logprobs=[t.logprob for t in tokens if t.logprob] if self._wants_logprobs else None,
            timings=Timings(
                self._load_s,
                request.first_token_at - request.started_at,
                request.last_token_at - request.first_token_at,
            ),
        )

    def tokens(self) -> Iterator[Token]:
        """In place of text: each token's `id`, `text`, `reasoning` and `logprob`."""
        if not self._tokens and not self._request.done:
            self._request.started_at = time.perf_counter()
        for token in self._source:
            self._tokens.append(token)
            yield token
