"""The request bodies of Ollama's API."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from rlx_run.errors import UsageError, log
from rlx_run.options.generation import VectorOptions
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Items, Json, ModelName, Strict
from rlx_run.protocol.embeddings import check_count
from rlx_run.protocol.errors import OPENAI_NAMES, Dialect
from rlx_run.protocol.openai_chat import MAX_TOP_LOGPROBS
from rlx_run.protocol.request import Effort, NeutralRequest, effort_options
from rlx_run.runner.embedder import Embedded
from rlx_run.text.chat.messages import with_pictures

OPTIONS = {name: name for name in (*PLAIN_OPTIONS, "stop")} | {"num_predict": "max_tokens"}
# These tell Ollama how to load a model. Its context here is the model's own, or --max-seq.
LOAD_OPTIONS = {
    "num_ctx", "num_keep", "num_batch", "num_gpu", "num_thread", "main_gpu", "low_vram", "numa",
    "use_mmap", "use_mlock", "f16_kv",
}  # fmt: skip
OLLAMA = Dialect(
    OPENAI_NAMES
    | {ours: f"options.{theirs}" for theirs, ours in OPTIONS.items()}
    | {"schema": "format", "think": "think", "reasoning_effort": "think"},
    "the input length exceeds the context length",
    lambda body, status: {"error": body["error"]["message"]},
)


class ShowRequest(Strict):
    model: ModelName = ""
    name: str = Field("", description="The older name of `model`.")
    verbose: bool = False
    # Ollama's own command sends these, empty.
    system: Literal[""] = ""
    template: Literal[""] = ""
    options: Json = {}  # noqa: RUF012 - pydantic copies it


class PullRequest(Strict):
    model: ModelName = ""
    name: str = Field("", description="The older name of `model`.")
    stream: bool = True
    insecure: bool = False
    username: str = ""
    password: str = ""


class _Shared(Strict):
    model: ModelName = ""
    options: Json = {}  # noqa: RUF012
    keep_alive: float | str | None = None
    truncate: bool = Field(True, description="As in Ollama, what does not fit is left out.")


class _Generating(_Shared):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    think: bool | Effort | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    shift: bool = False

    @property
    def unloads(self) -> bool:
        return str(self.keep_alive).rstrip("smh") in ("0", "0.0")

    def _options(self) -> Json:
        given = {name: value for name, value in self.options.items() if value is not None}
        if unused := sorted(given.keys() - OPTIONS.keys() - LOAD_OPTIONS):
            log.warning("these options have no effect: %.200s", ", ".join(unused))
        options = {OPTIONS[name]: value for name, value in given.items() if name in OPTIONS}
        if options.get("max_tokens") == -2:  # until the context is full
            options["max_tokens"] = -1
        schema = {"type": "object"} if self.format == "json" else self.format or None
        think = effort_options(self.think) if isinstance(self.think, str) else {"think": self.think}
        logprobs = self.top_logprobs if self.logprobs else None
        return options | think | {"schema": schema, "logprobs": logprobs}


class ChatRequest(_Generating):
    messages: Items[Json] = []  # noqa: RUF012
    tools: Items[Json] = []  # noqa: RUF012

    @property
    def is_empty(self) -> bool:
        """Such a request only loads the model, or unloads it."""
        return not self.messages

    def neutral(self) -> NeutralRequest:
        messages = list(map(_message, self.messages))
        is_open = messages[-1].get("role") == "assistant" and not messages[-1].get("tool_calls")
        options = self._options() | {"tools": self.tools, "continue_final_message": is_open}
        return NeutralRequest(options, messages, drops_old_turns=self.truncate)


class GenerateRequest(_Generating):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    raw: bool = False
    context: Items[int] = Field([], description="As the reply before this one gave it.")
    template: Literal[""] = ""
    images: Items[str] = Field([], description="In base64. They go before the prompt.")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def neutral(self, has_template: bool) -> NeutralRequest:
        options = self._options()
        if self.images and (self.raw or self.suffix):
            raise UsageError("images need the chat template, and so cannot go with raw or suffix")
        if self.raw or self.suffix or not (has_template or self.system or self.images):
            options |= {"suffix": self.suffix or None, "think": None, "reasoning_effort": None}
            request = NeutralRequest(options, prompts=[self.prompt])
        else:
            question = [with_pictures(self.prompt, self.images)]
            request = NeutralRequest(options, question, system=self.system or None)
        return replace(request, earlier_ids=self.context)


def _message(given: Json) -> Json:
    message = {key: value for key, value in given.items() if value} | {
        "content": given.get("content")
    }
    name = message.pop("tool_name", None)
    return message | ({"name": name} if name else {})


class EmbedRequest(_Shared):
    input: str | Items[str] = []  # noqa: RUF012
    dimensions: Annotated[int, Field(ge=1)] | None = None

    def task(self, truncate: str | None) -> tuple[list[Any], VectorOptions]:
        texts = [self.input] if isinstance(self.input, str) and self.input else list(self.input)
        check_count(texts or [""], "input")  # with none, the model is only loaded
        part = (truncate or "tail") if self.truncate else None
        return texts, VectorOptions(truncate=part, dimensions=self.dimensions)

    def response(self, model: str, result: Embedded) -> Json:
        vectors = result.rows.tolist()
        return {"model": model, "embeddings": vectors, "prompt_eval_count": result.tokens}


class OneEmbeddingRequest(_Shared):
    """Ollama's older route, which many libraries still call."""

    prompt: str

    def task(self, truncate: str | None) -> tuple[list[Any], VectorOptions]:
        return EmbedRequest(input=[self.prompt], truncate=self.truncate).task(truncate)

    def response(self, model: str, result: Embedded) -> Json:
        return {"model": model, "embedding": result.rows[0].tolist()}
