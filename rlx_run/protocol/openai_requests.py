"""OpenAI's request bodies. A field is honoured, known to change nothing, or refused."""

from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from rlx_run.errors import UsageError, log
from rlx_run.options.base import CHAT_REPLY_TOKENS, GenerationOptions, TemplateOptions
from rlx_run.options.types import GrammarText
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.text.chat.messages import clean_messages
from rlx_run.text.chat.oldest_turns import fitted
from rlx_run.text.chat.prompt import Prompt, chat_prompt, make_prompt
from rlx_run.text.reply import may_reason

MAX_CHOICES = 64  # `n`, times the number of prompts
MAX_TOP_LOGPROBS = 20
COMPLETION_TOKENS = 16  # OpenAI's default
# Options that a request gives under their own names. None of them can name a file.
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
PLAIN_OPTIONS = (
    *SAMPLING, "max_tokens", "repeat_penalty", "presence_penalty", "frequency_penalty",
    "ignore_eos", "cache_salt",
)  # fmt: skip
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
MAX_FIELDS = 200
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
THINK_BUDGETS = {"minimal": 128, "low": 512, "medium": 2048}  # in tokens; higher ones have no limit
DROPPED = "the context is full: the model no longer sees the first %d messages"  # the page reads it
T = TypeVar("T")
# Otherwise pydantic describes each of a million wrong items, for each branch of a union.
Items = Annotated[list[T], Field(fail_fast=True)]


class Choice(NamedTuple):
    prompt: Prompt
    options: GenerationOptions


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if len(given) > MAX_FIELDS:
            raise ValueError(f"it has {len(given):,} fields")
        return {name: value for name, value in given.items() if value is not None}


_declared: dict[str, Any] = {
    name: (declaration.type.cli_type | None, Field(None, description=declaration.help))
    for name, declaration in GenerationOptions.declarations().items()
    if name in PLAIN_OPTIONS
}
PlainOptions: Any = create_model("PlainOptions", __base__=Strict, **_declared)


def options_of(
    runner: LlamaBaseRunner, request: Any, default_tokens: int, **more: Any
) -> GenerationOptions:
    given = {name: getattr(request, name) for name in PLAIN_OPTIONS} | more
    options = {"max_tokens": default_tokens} | runner.with_recommended(given)
    # As in llama.cpp and vLLM, -1 is no limit, or any seed.
    for name, meant in (("max_tokens", runner.max_seq), ("top_k", None), ("seed", None)):
        if options.get(name) == -1:
            options[name] = meant
    if options.get("top_p") == 0:  # the likeliest token alone
        options |= {"top_p": None, "top_k": 1}
    if options.get("stop") in ("", [""]):
        del options["stop"]
    if (options.get("seed") or 0) < 0:  # OpenAI's are signed
        options["seed"] += 2**64
    checked = GenerationOptions.from_keywords(options)
    # Clients send these with every request, and greedy decoding would warn of them each time.
    return checked if checked.temperature else replace(checked, **dict.fromkeys(SAMPLING))  # type: ignore[arg-type]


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
    model: str = Field("", description="Any name gets the one model that is being served.")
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
    id_slot: Literal[-1] = -1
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
        return {
            "schema": self.json_schema if schema is None else schema,
            "grammar": GrammarText(self.grammar) if self.grammar else None,
            **{name: getattr(self, name) for name in ("stop", "logit_bias", "regex", "choice")},
        }

    def _each(self, prompts: list[Prompt], options: GenerationOptions) -> list[Choice]:
        """Choice i of a prompt has the seed after that of choice i - 1."""
        seeds = [
            None if options.seed is None else (options.seed + i) % 2**64 for i in range(self.n)
        ]
        return [Choice(prompt, replace(options, seed=seed)) for prompt in prompts for seed in seeds]


class TemplateSettings(Strict):
    enable_thinking: bool | None = None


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
    chat_template_kwargs: TemplateSettings = TemplateSettings()
    modalities: Items[Literal["text"]] = []  # noqa: RUF012

    def choices(self, runner: LlamaBaseRunner, template: TemplateOptions) -> list[Choice]:
        if self.top_logprobs and not self.logprobs:
            raise UsageError("top_logprobs needs logprobs to be true")
        if self.add_generation_prompt == self.continue_final_message:
            raise UsageError("add_generation_prompt must be the opposite of continue_final_message")
        if self.verbosity != "medium":
            log.warning("verbosity has no effect on this model; ask for it in a message")
        effort, think = self.reasoning_effort, self.chat_template_kwargs.enable_thinking
        think = effort != "none" if effort else think
        budget = THINK_BUDGETS.get(effort or "") if self.think_budget is None else self.think_budget
        asked = {
            name: value
            for name, value in (("think", think), ("think_budget", budget))
            if value is not None
        }
        options = options_of(
            runner,
            self,
            CHAT_REPLY_TOKENS,
            **vars(template) | asked,
            logprobs=self.top_logprobs if self.logprobs else None,
            continue_final_message=self.continue_final_message,
            **self._shared_options(),
            **self._tool_options(),
        )
        prompt = self._prompt(runner, options)
        if think and not may_reason(prompt, options):
            raise UsageError("reasoning was asked for, but this model does not reason")
        return self._each([prompt], options)

    def _prompt(self, runner: LlamaBaseRunner, options: GenerationOptions) -> Prompt:
        messages = clean_messages(self.messages)
        if self.system and all(message["role"] != "system" for message in messages):
            messages.insert(0, {"role": "system", "content": self.system})
        if self.truncation == "disabled":
            return chat_prompt(runner.tokenizer, messages, options)
        system = list(takewhile(lambda message: message["role"] == "system", messages))
        start, prompt = fitted(
            lambda turns: chat_prompt(runner.tokenizer, system + turns, options),
            messages[len(system) :],
            0,
            runner.max_length,
            options.max_tokens,
        )
        if start:
            log.warning(DROPPED, start)
        return prompt

    def _tool_options(self) -> dict[str, Any]:
        tools, choice, many = self.tools, self.tool_choice, self.parallel_tool_calls
        if self.functions or self.function_call != "auto":  # the older form, with one call a reply
            if tools or choice != "auto":
                raise UsageError("functions and function_call cannot be used with tools")
            tools = [{"type": "function", "function": function} for function in self.functions]
            choice, many = self.function_call, False
            if isinstance(choice, dict):
                choice = {"type": "function", "function": choice}
        elif isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            tools, choice = _allowed(tools, choice.get("allowed_tools", choice))
        return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": many}


def _allowed(tools: list[dict[str, Any]], allowed: Any) -> tuple[list[dict[str, Any]], str]:
    """The model is shown only those that it may call."""

    def name_of(tool: Any) -> str | None:
        match tool:
            case {"function": {"name": str(name)}} | {"name": str(name)}:
                return name
        return None

    match allowed:
        case {"mode": "auto" | "required" as mode, "tools": [*listed]}:
            if (names := set(map(name_of, listed))) <= set(map(name_of, tools)):
                return [tool for tool in tools if name_of(tool) in names], mode
    raise UsageError("allowed_tools needs a mode, auto or required, and a list from among tools")


class CompletionRequest(Shared):
    prompt: str | Items[int] | Items[str] | Items[Items[int]] = Field(union_mode="smart")
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    @property
    def count(self) -> int:
        if (count := len(self._prompts) * self.n) > MAX_CHOICES:
            raise UsageError(f"the number of prompts, times n, may be {MAX_CHOICES} at most")
        return count

    def choices(self, runner: LlamaBaseRunner, template: TemplateOptions) -> list[Choice]:
        _ = self.count
        if self.stream and self.echo and self.logprobs is not None:
            raise UsageError("echo with logprobs cannot be streamed")
        options = options_of(
            runner,
            self,
            COMPLETION_TOKENS,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
            **self._shared_options(),
        )
        prompts = [make_prompt(runner.tokenizer, one, options) for one in self._prompts]
        return self._each(prompts, options)

    @property
    def _prompts(self) -> list[Any]:
        given: Any = self.prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        return [given] if is_one else given
