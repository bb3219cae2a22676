"""OpenAI's Responses API: its request."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from rlx_run.errors import UsageError, log
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Items, Json, ModelName, Strict
from rlx_run.protocol.content import (
    content_of,
    record_of,
    result_content,
    text_of,
    unsupported,
    warn_of_verbosity,
)
from rlx_run.protocol.errors import OPENAI_NAMES, Dialect
from rlx_run.protocol.openai_chat import JsonSchema
from rlx_run.protocol.picture_parts import joined_messages
from rlx_run.protocol.request import Effort, NeutralRequest, effort_options
from rlx_run.protocol.responses_tools import SEARCH, Toolbox

TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), "text")
TEXT_KEYS["refusal"] = "refusal"
RESPONSES_NAMES = OPENAI_NAMES | {
    "max_tokens": "max_output_tokens",
    "schema": "text.format",
    **dict.fromkeys(("think", "reasoning_effort"), "reasoning.effort"),
}
RESPONSES = Dialect(RESPONSES_NAMES, "Your input exceeds the context window of this model")
HOSTED_ITEM = re.compile(r"\w+_call(_output)?|mcp_\w+")
# All of these but the first are parts of what hosted tools give.
Included = Annotated[str, Field(pattern=r"^(reasoning\.encrypted_content$|\w+_call\w*\.)")]


class Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Strict):
    format: Format = Format.model_construct()
    verbosity: Literal["low", "medium", "high"] = "medium"


class Reasoning(Strict):
    effort: Effort | None = None
    summary: str | None = None
    context: str | None = None  # The chat template decides whose reasoning the model sees.


class ResponsesRequest(Strict):
    model: ModelName = ""
    input: str | Items[Json] = []  # noqa: RUF012 - pydantic copies it
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: Annotated[int, Field(ge=0)] | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    tools: Items[Json] = []  # noqa: RUF012
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: Json | None = None
    # These change no result.
    cache_salt: str | None = None
    include: Items[Included] = []  # noqa: RUF012
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    max_tool_calls: int | None = None  # of hosted tools
    stream_options: Any = None
    metadata: Any = None
    client_metadata: Any = None
    user: str = ""
    service_tier: str = ""
    prompt_cache_key: str = ""
    prompt_cache_options: Any = None
    prompt_cache_retention: str = ""
    safety_identifier: str = ""

    @property
    def items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        )

    def neutral(self, messages: list[Json], toolbox: Toolbox) -> NeutralRequest:
        """`messages` are the whole conversation: its own, after those of any previous response."""
        if self.reasoning.summary:
            log.warning("the reasoning comes whole, as reasoning_text, and with no summary")
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        form = self.text.format
        if (form.type == "json_schema") != ("content" in form.model_fields_set):
            raise UsageError("text.format has a schema if, and only if, its type is json_schema")
        warn_of_verbosity(self.text.verbosity)
        options = self.model_dump(
            include={*PLAIN_OPTIONS, "parallel_tool_calls", "chat_template_kwargs"}
        )
        options["max_tokens"] = self.max_output_tokens
        options["schema"] = {"json_object": {"type": "object"}, "json_schema": form.content}.get(
            form.type
        )
        options |= toolbox.options(self.tool_choice)
        options |= effort_options(self.reasoning.effort)
        return NeutralRequest(
            options, joined_messages(first + messages), drops_old_turns=self.truncation == "auto"
        )


def messages_of(items: list[Json], toolbox: Toolbox) -> list[Json]:
    spoken = (item for item in items if item.get("type") != "additional_tools")
    return joined_messages([_message({"type": "message"} | item, toolbox) for item in spoken])


def _message(item: Json, toolbox: Toolbox) -> Json:
    def call(call_id: str, name: str, arguments: Any) -> Json:
        function = {"name": toolbox.name_for(name, item.get("namespace")), "arguments": arguments}
        calls = [{"id": call_id, "function": function}]
        return {"role": "assistant", "content": "", "tool_calls": calls}

    match item:
        case {"type": "message", "role": str(role), "content": content}:
            role = "system" if role == "developer" else role
            return {"role": role, "content": content_of(content, TEXT_KEYS)}
        case {"type": "reasoning"}:
            thoughts = text_of(
                item.get("content") or item.get("summary") or "", TEXT_KEYS, "content"
            )
            return {"role": "assistant", "content": "", "reasoning_content": thoughts}
        case {"type": "function_call", "call_id": str(id_), "name": str(name), "arguments": str()}:
            return call(id_, name, item["arguments"])
        case {"type": "custom_tool_call", "call_id": str(id_), "name": str(name), "input": str()}:
            return call(id_, name, {"input": item["input"]})
        case {"type": "tool_search_call", "call_id": str(id_)}:
            return call(id_, SEARCH, item.get("arguments"))
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(id_)}:
            result = result_content(item.get("output"), TEXT_KEYS)
            return {"role": "tool", "tool_call_id": id_, "content": result}
        case {"type": "tool_search_output", "call_id": str(id_)}:
            found = "The tools that were found are now among yours."
            result = found if item.get("tools") else "No tool was found."
            return {"role": "tool", "tool_call_id": id_, "content": result}
        case {"type": "tool_search_call" | "tool_search_output"}:  # a hosted search has no call_id
            return {"role": "assistant", "content": record_of(item | {"tools": None})}
        case {"type": str(kind)} if _is_hosted(kind):
            return {"role": "assistant", "content": record_of(item)}
    raise unsupported("an input item", item)


def _is_hosted(kind: str) -> bool:
    """Computers and image generators give pictures."""
    is_refused = kind.startswith(("function", "custom", "computer", "image"))
    return bool(HOSTED_ITEM.fullmatch(kind)) and not is_refused
