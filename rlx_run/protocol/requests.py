"""OpenAI's request bodies. A field is honoured, known to change nothing, or refused."""

from dataclasses import fields, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, create_model, model_validator

from rlx_run.errors import UsageError
from rlx_run.options import GenerationOptions, TemplateOptions
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.conversation import REPLY_TOKENS
from rlx_run.text.prompt import NO_TOOLS, Prompt, chat_prompt, make_prompt
from rlx_run.text.reply import may_reason

MAX_CHOICES = 64  # `n`, times the number of prompts
MAX_TOP_LOGPROBS = 20
COMPLETION_TOKENS = 16  # OpenAI's default
# Options that a request gives under their own names. None of them can name a file.
SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed")
PLAIN_OPTIONS = (
    *SAMPLING, "max_tokens", "repeat_penalty", "presence_penalty", "frequency_penalty",
    "ignore_eos",
)  # fmt: skip


class Choice(NamedTuple):
    prompt: Prompt
    options: GenerationOptions


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return (
            {k: v for k, v in given.items() if v is not None} if isinstance(given, dict) else given
        )


_declared: dict[str, Any] = {
    option.name: (
        option.metadata["kind"].typed_as | None,
        Field(None, description=option.metadata["help"]),
    )
    for option in fields(GenerationOptions)
    if option.name in PLAIN_OPTIONS
}
PlainOptions: Any = create_model("PlainOptions", __base__=Strict, **_declared)


def options_of(
    runner: LlamaBaseRunner, request: Any, default_tokens: int, **more: Any
) -> GenerationOptions:
    given = {name: getattr(request, name) for name in PLAIN_OPTIONS} | more
    options = {"max_tokens": default_tokens} | runner.with_recommended(given)
    if options.get("top_k") == -1:  # as other servers spell "all"
        del options["top_k"]
    if options.get("stop") in ("", [""]):
        del options["stop"]
    if "seed" in options and options["seed"] < 0:  # OpenAI's are signed
        options["seed"] += 2**64
    checked = GenerationOptions.from_keywords(options)
    # Clients send these with every request, and greedy decoding would warn of them each time.
    return checked if checked.temperature else replace(checked, **dict.fromkeys(SAMPLING))  # type: ignore[arg-type]


class StreamOptions(Strict):
    include_usage: bool = False
    include_obfuscation: bool = False


class Shared(PlainOptions):  # type: ignore[misc]
    model: str = Field("", description="Any name gets the one model that is being served.")
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: str | list[str] = []  # noqa: RUF012 - pydantic copies it
    logit_bias: dict[int, float] | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These change no result.
    user: str = ""
    metadata: Any = None
    store: bool = False
    service_tier: str = ""
    prediction: Any = None
    prompt_cache_key: str = ""
    prompt_cache_retention: str = ""
    safety_identifier: str = ""

    def _each(self, prompts: list[Prompt], options: GenerationOptions) -> list[Choice]:
        """Choice i of a prompt has the seed after that of choice i - 1."""
        seeds = [
            None if options.seed is None else (options.seed + i) % 2**64 for i in range(self.n)
        ]
        return [Choice(prompt, replace(options, seed=seed)) for prompt in prompts for seed in seeds]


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


class TemplateSettings(Strict):
    enable_thinking: bool | None = None


class ChatRequest(Shared):
    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[dict[str, Any]] = []  # noqa: RUF012
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none"] | None = None
    chat_template_kwargs: TemplateSettings = TemplateSettings()
    modalities: list[Literal["text"]] = []  # noqa: RUF012

    def choices(self, runner: LlamaBaseRunner, template: TemplateOptions) -> list[Choice]:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise UsageError("max_tokens and max_completion_tokens differ; give one of them")
        if self.top_logprobs and not self.logprobs:
            raise UsageError("top_logprobs needs logprobs to be true")
        think = False if self.reasoning_effort else self.chat_template_kwargs.enable_thinking
        options = options_of(
            runner,
            self,
            REPLY_TOKENS,
            **vars(template) | ({} if think is None else {"think": think}),
            max_tokens=next(iter(limits), None),
            logprobs=self.top_logprobs if self.logprobs else None,
            schema=self.response_format.as_schema(),
            **self.model_dump(
                include={"stop", "logit_bias", "tools", "tool_choice", "parallel_tool_calls"}
            ),
        )
        prompt = chat_prompt(runner.tokenizer, self.messages, options)
        is_answering = self.messages[-1].get("role") == "tool"
        if options.functions and not (prompt.tool_form or options.must_call or is_answering):
            raise UsageError(NO_TOOLS)
        if think and not may_reason(runner.tokenizer, prompt, options):
            raise UsageError("enable_thinking is true, but this model does not reason")
        return self._each([prompt], options)


class CompletionRequest(Shared):
    prompt: str | list[int] | list[str] | list[list[int]] = Field(union_mode="smart")
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] | None = None
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def choices(self, runner: LlamaBaseRunner, template: TemplateOptions) -> list[Choice]:
        given: Any = self.prompt
        prompts = (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )
        if len(prompts) * self.n > MAX_CHOICES:
            raise UsageError(f"the number of prompts, times n, may be {MAX_CHOICES} at most")
        if self.stream and self.echo and self.logprobs is not None:
            raise UsageError("echo with logprobs cannot be streamed")
        options = options_of(
            runner,
            self,
            COMPLETION_TOKENS,
            prompt_logprobs=self.logprobs if self.echo else None,
            **self.model_dump(include={"stop", "logit_bias", "logprobs"}),
        )
        return self._each([make_prompt(runner.tokenizer, one, options) for one in prompts], options)
