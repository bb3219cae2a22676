"""The request bodies of OpenAI's chat completions and plain completions."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from rlx_run.errors import UsageError
from rlx_run.options.types import GrammarText
from rlx_run.protocol.bodies import (
    PLAIN_OPTIONS,
    Items,
    ModelName,
    PlainOptions,
    Strict,
    Texts,
    as_several,
)
from rlx_run.protocol.content import tool_options, warn_of_verbosity
from rlx_run.protocol.request import Effort, NeutralRequest, effort_options

MAX_CHOICES = 64  # `n`, times the number of prompts
MAX_TOP_LOGPROBS = 20
COMPLETION_TOKENS = 16  # OpenAI's default
# What OpenAI's later API, llama.cpp and vLLM call our fields.
OTHER_NAMES = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "repetition_penalty": "repeat_penalty",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "guided_regex": "regex",
    "guided_json": "json_schema",
}


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class JsonSchema(Strict):
    name: str = ""
    description: str = ""
    strict: bool = True  # it is enforced either way
    content: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def as_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise UsageError("response_format has a json_schema if, and only if, that is its type")
        if self.json_schema:
            return self.json_schema.content
        return {"type": "object"} if self.type == "json_object" else None


class Shared(PlainOptions):  # type: ignore[misc]
    model: ModelName = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: str | Items[str] | None = None
    logit_bias: dict[Any, Any] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    json_schema: dict[str, Any] | None = None
    grammar: str = Field("", description="The text of a GBNF or Lark grammar.")
    regex: str | None = None
    choice: Items[str] | None = None
    # These change no result.
    user: str = ""
    metadata: Any = None
    store: bool = False
    service_tier: str = ""
    prediction: Any = None
    cache_prompt: bool = True
    prompt_cache_key: str = ""
    prompt_cache_options: Any = None
    prompt_cache_retention: str = ""
    safety_identifier: str = ""
    id_slot: int = -1
    repeat_last_n: Literal[-1] = -1

    @model_validator(mode="before")
    @classmethod
    def _with_our_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for other in sorted(given.keys() & OTHER_NAMES):
            given, ours = dict(given), OTHER_NAMES[other]
            if (value := given.pop(other)) is not None:
                if given.get(ours) not in (None, value):
                    raise ValueError(f"{ours} and {other} differ; give one of them")
                given[ours] = value
        return given

    @property
    def count(self) -> int:
        """Of its choices."""
        return self.n

    def _shared_options(self) -> dict[str, Any]:
        """A string is never taken for the name of a file."""
        schema = self.response_format.as_schema()
        if schema is not None and self.json_schema is not None:
            raise UsageError("response_format cannot be used with json_schema")
        same = (*PLAIN_OPTIONS, "stop", "logit_bias", "regex", "choice")
        return {name: getattr(self, name) for name in same} | {
            "schema": self.json_schema if schema is None else schema,
            "grammar": GrammarText(self.grammar) if self.grammar else None,
        }


class ChatRequest(Shared):
    messages: Items[dict[str, Any]]
    system: str | None = Field(None, description="Used if the messages have no system message.")
    max_completion_tokens: int | None = Field(None, description="The same as max_tokens.")
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    tools: Items[dict[str, Any]] = []  # noqa: RUF012 - pydantic copies it
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    functions: Items[dict[str, Any]] = []  # noqa: RUF012
    function_call: str | dict[str, Any] = "auto"
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    reasoning_effort: Effort | None = None
    think_budget: Annotated[int, Field(ge=0)] | None = None
    truncation: Literal["auto", "disabled"] = Field(
        "disabled", description="With auto, the oldest turns are left out if the context is full."
    )
    verbosity: Literal["low", "medium", "high"] = "medium"
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    modalities: Items[Literal["text"]] = []  # noqa: RUF012

    def neutral(self) -> NeutralRequest:
        if self.top_logprobs and not self.logprobs:
            raise UsageError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise UsageError("add_generation_prompt must be the opposite of continue_final_message")
        warn_of_verbosity(self.verbosity)
        options = self._shared_options() | self._tool_options()
        options["logprobs"] = self.top_logprobs if self.logprobs else None
        options["continue_final_message"] = self.continue_final_message
        options["chat_template_kwargs"] = variables = dict(self.chat_template_kwargs)
        options["think"] = variables.pop("enable_thinking", None)
        options |= effort_options(self.reasoning_effort)
        if self.think_budget is not None:
            options["think_budget"] = self.think_budget
        return NeutralRequest(
            options,
            self.messages,
            system=self.system,
            n=self.n,
            drops_old_turns=self.truncation == "auto",
        )

    def _tool_options(self) -> dict[str, Any]:
        tools, choice, many = self.tools, self.tool_choice, self.parallel_tool_calls
        if self.functions or self.function_call != "auto":  # the older form, with one call a reply
            if tools or choice != "auto":
                raise UsageError("functions and function_call cannot be used with tools")
            tools = [{"type": "function", "function": function} for function in self.functions]
            choice, many = self.function_call, False
            if isinstance(choice, dict):
                choice = {"type": "function", "function": choice}
        return tool_options(tools, choice) | {"parallel_tool_calls": many}


class CompletionRequest(Shared):
    prompt: Texts
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    best_of: Literal[1] = 1
    suffix: str = Field("", description="The reply is what belongs between the prompt and this.")

    @property
    def count(self) -> int:
        if (count := len(as_several(self.prompt)) * self.n) > MAX_CHOICES:
            raise UsageError(f"the number of prompts, times n, may be {MAX_CHOICES} at most")
        return count

    def neutral(self) -> NeutralRequest:
        if not self.count:
            raise UsageError("the prompt is empty")
        if self.stream and self.echo and self.logprobs is not None:
            raise UsageError("echo with logprobs cannot be streamed")
        options = self._shared_options() | {"logprobs": self.logprobs}
        options["suffix"] = self.suffix or None
        options["prompt_logprobs"] = self.logprobs if self.echo else None
        return NeutralRequest(
            options, prompts=as_several(self.prompt), n=self.n, usual_max_tokens=COMPLETION_TOKENS
        )
