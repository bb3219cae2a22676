"""What a generation gives: a stream of text, and then a result."""

import weakref
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Self, cast

from rlx_run.engine.request import FinishReason, Request, Token
from rlx_run.engine.sampling import TokenLogprob
from rlx_run.errors import CutShortError, Message, RlxError, UsageError
from rlx_run.files import parse_json
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.keywords import Parsed
from rlx_run.progress import Progress
from rlx_run.runner.driver import Driver
from rlx_run.text.grammar.constraint import GrammarConstraint
from rlx_run.text.tools.finder import ToolCall

# These are in the JSON only when they say something, so that older golden files still match.
OPTIONAL_FIELDS = (
    "_options", "prompt_logprobs", "choice_probabilities", "out_of_memory", "truncated_tokens",
    "token",
)  # fmt: skip


@dataclass(frozen=True)
class Timings:
    load_s: float
    prefill_s: float  # up to the first token
    decode_s: float
    drafted_tokens: int = 0  # draft tokens that were checked
    accepted_tokens: int = 0  # and those that were right


@dataclass(frozen=True)
class Generation(Generic[Parsed]):
    text: str
    reasoning: str | None
    tool_calls: list[ToolCall]
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    seed: int | None
    cached_tokens: int
    backend: str
    logprobs: list[TokenLogprob] | None
    timings: Timings
    prompt_logprobs: list[TokenLogprob] | None = None
    _options: GenerationOptions | None = field(default=None, repr=False, compare=False)
    choice_probabilities: dict[str, float] | None = None
    out_of_memory: bool = False  # it ended early, where a machine with more would have gone on
    truncated_tokens: int | None = None  # that `truncate` cut from the prompt

    @cached_property
    def parsed(self) -> Parsed:
        """A constrained reply: the JSON's value, an instance of the schema's class, or the text."""
        return cast(Parsed, self._parse())

    def _parse(self) -> Any:
        options = self._options
        if options is None or not options.is_bound:
            raise UsageError("`parsed` needs a schema, regex, choice or grammar")
        self.check_whole()
        if self.tool_calls:
            raise RlxError("the reply is a tool call, and so has no `parsed`; see `tool_calls`")
        if not isinstance(options.schema, type):
            return self.text if options.schema is None else parse_json(self.text, "the reply")
        try:
            return options.schema.model_validate_json(self.text)  # type: ignore[attr-defined]
        except ValueError as error:  # from a validator that JSON Schema cannot express
            raise RlxError(f"the reply is no valid {options.schema.__name__}: {error}") from error

    @property
    def is_cut_short(self) -> bool:
        """Whether it is a constrained reply that ran out of tokens."""
        return bool(self._options and self._options.is_bound) and self.finish_reason == "length"

    def check_whole(self) -> None:
        """Raises CutShortError if it is cut short."""
        if self._options and self.is_cut_short:
            at_limit = len(self.token_ids) == self._options.max_tokens
            full = "memory" if self.out_of_memory else "context"
            remedy = "raise {max_tokens}" if at_limit else f"the {full} is full"
            if self.reasoning and not self.text:
                remedy += "; the model thinks first, unless you pass {no_think}"
            cause = "the constrained reply was cut short after {} tokens; "
            raise CutShortError(Message(cause + remedy, len(self.token_ids)))

    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return asdict(replace(self, _options=None), dict_factory=_without_unused_fields)

    def to_message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation, in OpenAI's form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        return message


def _without_unused_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {k: v for k, v in fields if k not in OPTIONAL_FIELDS or not (v is None or v is False)}


class Stream(Iterator[str], Generic[Parsed]):
    """Pieces of text, generated as they are asked for. Close or drop it to stop early."""

    def __init__(
        self, request: Request, driver: Driver, progress: Progress, backend: str, load_s: float
    ) -> None:
        self._request, self._driver, self._progress = request, driver, progress
        self._backend, self._load_s = backend, load_s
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
        return Generation(
            text="".join(token.text for token in tokens),
            reasoning="".join(token.reasoning for token in tokens).strip("\n") or None,
            tool_calls=[call for token in tokens for call in token.tool_calls],
            token_ids=[token.id for token in tokens],
            prompt_token_ids=request.prompt.ids,
            finish_reason=request.finish_reason,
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
            prompt_logprobs=None if options.prompt_logprobs is None else request.prompt_logprobs,
            _options=options,
            choice_probabilities=request.choice_probabilities,
            out_of_memory=request.ran_out_of_memory,
            truncated_tokens=request.prompt.truncated_tokens if options.truncate else None,
        )

    def tokens(self) -> Iterator[Token]:
        """In place of text: each token's `id`, `text`, `reasoning`, `logprob` and `tool_calls`."""
        for token in self._driver.tokens(self._request, self._progress):
            self._tokens.append(token)
            yield token
        self._check_end()

    @property
    def stop_string(self) -> str | None:
        """The one that ended the reply, if any has."""
        return self._request.stop_string

    def advance(self) -> None:
        """Runs one step, unless a token is ready for `poll`."""
        if not self._request.done:
            self._driver.step(self._request)

    def poll(self) -> tuple[list[Token], bool]:
        """The tokens that are ready, without running a step, and whether they are the last."""
        is_done, output = self._request.done, self._request.output
        self._tokens += (ready := [output.popleft() for _ in range(len(output))])
        return ready, is_done

    def _check_end(self) -> None:
        """Outside the engine's turn, since checking a schema takes a while."""
        request, tokens = self._request, self._tokens
        if self._is_checked:
            return
        is_whole = request.finish_reason in ("stop", "tool_calls")
        if isinstance(request.constraint, GrammarConstraint):
            calls = [call for token in tokens for call in token.tool_calls]
            request.constraint.check("".join(token.text for token in tokens), calls, is_whole)
        self._is_checked = True
