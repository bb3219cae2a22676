"""A generation in progress, as its caller reads it."""

import weakref
from collections.abc import Iterator
from typing import Generic, Self

from rlx_run.engine.request import Request
from rlx_run.engine.sampling import TokenLogprob
from rlx_run.errors import RlxError
from rlx_run.options.keywords import Parsed
from rlx_run.progress import Progress
from rlx_run.runner.driver import Driver
from rlx_run.runner.results import Generation, Timings, Token
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.reply import Reply


class Stream(Iterator[str], Generic[Parsed]):
    """Pieces of text, generated as they are asked for. Close or drop it to stop early."""

    def __init__(
        self,
        prompt: Prompt,
        request: Request,
        reply: Reply,
        driver: Driver,
        progress: Progress,
        load_s: float,
    ) -> None:
        self._request, self._driver, self._progress = request, driver, progress
        self._prompt, self._reply = prompt, reply
        self._backend, self._load_s = driver.engine.backend.name, load_s
        self._tokens: list[Token] = []
        self._is_checked = False
        self._withdraw = weakref.finalize(self, driver.withdraw, request)
        driver.submit(request)

    def __next__(self) -> str:
        return next(token.text for token in self.tokens() if token.text)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Any thread may call it."""
        self._withdraw()

    def result(self) -> Generation[Parsed]:
        """Generates whatever is left, and returns the whole."""
        for _ in self.tokens():
            pass
        request, tokens, options = self._request, self._tokens, self._request.options
        if request.finish_reason is None:
            raise RlxError("this stream was closed before its end")
        has_called = request.finish_reason == "stop" and self._reply.has_called
        scored = list(map(self._reported, request.prompt_logprobs))
        return Generation(
            text="".join(token.text for token in tokens),
            reasoning="".join(token.reasoning for token in tokens).strip("\n") or None,
            tool_calls=[call for token in tokens for call in token.tool_calls],
            token_ids=[token.id for token in tokens],
            prompt_token_ids=self._prompt.plain_ids,
            finish_reason="tool_calls" if has_called else request.finish_reason,
            seed=request.sampler.seed,
            cached_tokens=request.cached_tokens or 0,
            backend=self._backend,
            logprobs=None if options.logprobs is None else [t.logprob for t in tokens if t.logprob],
            timings=Timings(
                self._load_s,
                request.first_token_at - request.started_at,
                request.last_token_at - request.first_token_at,
                request.drafted_tokens,
                request.accepted_tokens,
            ),
            prompt_logprobs=None if options.prompt_logprobs is None else scored,
            _options=options,
            choice_probabilities=request.shares.probabilities if request.shares else None,
            choice_mass=request.shares.mass if request.shares else None,
            out_of_memory=request.ran_out_of_memory,
            truncated_tokens=self._prompt.truncated_tokens if options.truncate else None,
        )

    def tokens(self) -> Iterator[Token]:
        """In place of text: each token's `id`, `text`, `reasoning`, `logprob` and `tool_calls`."""
        while self._driver.wait_for(self._request, self._progress):
            yield self._next_token()
        if not self._is_checked:  # outside the engine's turn, since checking a schema takes a while
            self._reply.check(is_whole=self._request.finish_reason == "stop")
            self._is_checked = True

    @property
    def has_pictures(self) -> bool:
        return bool(self._prompt.pictures)

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply, if any has."""
        return self._reply.stop_string

    def advance(self) -> None:
        """Runs one step, unless a token is ready for `poll`."""
        if not self._request.done:
            self._driver.step(self._request)

    def poll(self) -> tuple[list[Token], bool]:
        """The tokens that are ready, without running a step, and whether they are the last."""
        is_done = self._request.done
        return [self._next_token() for _ in range(len(self._request.output))], is_done

    def _next_token(self) -> Token:
        token_id, logprob = self._request.output.popleft()
        text, reasoning, calls, preview = self._reply.pieces[len(self._tokens)]
        reported = logprob and self._reported(logprob)
        self._tokens.append(token := Token(token_id, text, reasoning, reported, calls, preview))
        return token

    def _reported(self, entry: TokenLogprob) -> TokenLogprob:
        has_text = self._request.options.logprob_tokens
        return entry.with_text(self._prompt.tokenizer.piece) if has_text else entry
