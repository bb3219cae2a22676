"""What a generation gives: tokens, and then a result."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Generic, Literal, NamedTuple, cast

from rlx_run.engine.sampling import TokenLogprob
from rlx_run.errors import CutShortError, Message, RlxError, UsageError
from rlx_run.files import parse_json
from rlx_run.options.generation import GenerationOptions
from rlx_run.options.keywords import Parsed
from rlx_run.text.tools.calls import Preview, ToolCall

FinishReason = Literal["stop", "length", "tool_calls"]


class Token(NamedTuple):
    id: int
    text: str
    reasoning: str
    logprob: TokenLogprob | None
    tool_calls: tuple[ToolCall, ...] = ()
    preview: Preview | None = None  # of a call that is still being written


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
    choice_mass: float | None = None  # the probability that the model gave all labels together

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
        values = asdict(replace(self, _options=None))
        del values["_options"]
        return values

    def to_message(self) -> dict[str, Any]:
        """The reply as the next message of its conversation, in OpenAI's form."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.to_openai() for call in self.tool_calls]
        return message


def share_of(answer: str, probabilities: Mapping[str, float]) -> float | None:
    """The probability of the label that was chosen, whose reply may lack a space that it has."""
    stripped = (share for label, share in probabilities.items() if label.strip() == answer.strip())
    return probabilities[answer] if answer in probabilities else next(stripped, None)
