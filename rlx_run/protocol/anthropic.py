"""Anthropic's Messages API: its request, and its reply as events."""

import base64
import json
import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rlx_run.errors import ModelError, UsageError, log
from rlx_run.files import to_json
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Items, Json, ModelName, Strict
from rlx_run.protocol.content import (
    function_tool,
    leave_out,
    record_of,
    result_content,
    unsupported,
)
from rlx_run.protocol.errors import OPENAI_NAMES, Dialect
from rlx_run.protocol.picture_parts import Content, joined_messages, picture_part
from rlx_run.protocol.reply_blocks import Block, Blocks, Change
from rlx_run.protocol.request import NeutralRequest, effort_level
from rlx_run.runner.results import Generation
from rlx_run.text.reasoning import BUDGETS

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
}
MESSAGES_NAMES = OPENAI_NAMES | {
    "schema": "output_config.format",
    "stop": "stop_sequences",
    "think": "thinking",
    "think_budget": "thinking.budget_tokens",
}
# Coding clients put this line first. It is not meant for the model, and as it changes with each
# request, it would keep the whole prompt from being cached.
BILLING_LINE = "x-anthropic-billing-header:"
# Deferred tools are shown from the start, since the search for them may be a hosted tool.
TOOL_HINTS = ("cache_control", "eager_input_streaming", "defer_loading", "allowed_callers")
HOSTED_BLOCK = re.compile(r"(server|mcp)_tool_use|\w+_tool_result|search_result")
SIGNATURE_PREFIX = "rlx-run:"  # of one that carries omitted thinking, for the client to send back
FIELD_NAMES = {"reasoning": "thinking", "text": "text", "call": "partial_json"}
DELTA_TYPES = {"reasoning": "thinking_delta", "text": "text_delta", "call": "input_json_delta"}


class Thinking(Strict):
    type: Literal["enabled", "disabled", "adaptive"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Format(Strict):
    type: Literal["json_schema"]
    content: Json = Field(alias="schema")


class OutputConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] = "high"
    format: Format | None = None


class TurnConfig(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class Turn(Strict):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Json]
    output_config: TurnConfig = TurnConfig()  # from this turn on


class CountRequest(Strict):
    model: ModelName = ""
    messages: Items[Turn]
    system: str | Items[Json] = ""
    tools: Items[Json] = []  # noqa: RUF012 - pydantic copies it
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking = Thinking(type="adaptive")
    output_config: OutputConfig = OutputConfig()
    # These change no result.
    context_management: dict[Literal["edits"], Items[Json]] = {}  # noqa: RUF012
    cache_control: Any = None

    def neutral(self) -> NeutralRequest:
        if any(edit.get("keep") != "all" for edit in self.context_management.get("edits", ())):
            log.warning("context_management has no effect; the model sees the whole conversation")
        system = [Turn(role="system", content=self.system)] if self.system else []
        messages = joined_messages([p for turn in (*system, *self.messages) for p in _parts(turn)])
        efforts = (turn.output_config.effort for turn in reversed(self.messages))
        effort = next(filter(None, efforts), self.output_config.effort)
        choice, output, budget = self.tool_choice, self.output_config, self.thinking.budget_tokens
        think = {"enabled": True, "disabled": False}.get(self.thinking.type)
        named = {"type": "function", "function": {"name": choice.name}}
        options = {
            "continue_final_message": bool(messages) and messages[-1]["role"] == "assistant",
            "tools": self._functions(),
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "think": think,
            # Here an effort alone does not turn reasoning on.
            "think_budget": BUDGETS.get(effort or "") if budget is None and not think else budget,
            "reasoning_effort": effort_level(effort) if think else None,
            "schema": output.format and output.format.content,
        }
        return NeutralRequest(options | self._sampling(), messages)

    def _functions(self) -> list[Json]:
        own = [tool for tool in self.tools if tool.get("type") in (None, "custom")]
        for tool in self.tools:
            if tool.get("type") not in (None, "custom"):
                # A client that offers only a search wants its results, and not a guess at them.
                leave_out(tool, required=not own or tool.get("name") == self.tool_choice.name)
        return list(map(_tool, own))

    def _sampling(self) -> Json:
        return {}


class MessagesRequest(CountRequest):
    max_tokens: Annotated[int, Field(ge=0)]
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop_sequences: Items[str] = []  # noqa: RUF012
    stream: bool = False
    cache_salt: str | None = None
    # These change no result.
    metadata: Any = None
    service_tier: str = ""
    inference_geo: str = ""
    speed: str = ""

    @property
    def streams_calls(self) -> bool:
        """A block cannot be taken back, so only if calls are sure to be valid, or if asked to."""
        return self.stream and (
            self.tool_choice.type in ("any", "tool")
            or all(tool.get("strict") for tool in self.tools)
            or any(tool.get("eager_input_streaming") for tool in self.tools)
        )

    def _sampling(self) -> Json:
        return self.model_dump(include=set(PLAIN_OPTIONS)) | {"stop": self.stop_sequences or None}


def _parts(turn: Turn) -> Iterator[Json]:
    """A message for each block. Those of one role are joined afterwards."""
    blocks = (
        [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content
    )
    if not blocks and turn.role == "user":
        raise UsageError("a message of the user's has no content")
    for block in blocks:
        match turn.role, block:
            case "system", {"type": "text", "text": str(text)} if text.startswith(BILLING_LINE):
                if rest := text.partition("\n")[2].lstrip("\n"):
                    yield {"role": "system", "content": rest}
            case (role, {"type": "text", "text": str(text)}) | (
                role,
                {"type": "document", "source": {"type": "text", "data": str(text)}},
            ):
                yield {"role": role, "content": text}
            case "user", {"type": "image"}:
                yield {"role": "user", "content": [picture_part(block)]}
            case role, {"type": str(kind)} if HOSTED_BLOCK.fullmatch(kind):
                yield {"role": role, "content": record_of(block)}
            case "assistant", {"type": "redacted_thinking"}:  # which only its own model can read
                yield {"role": "assistant", "content": ""}
            case "assistant", {"type": "thinking", "thinking": str(text)}:
                text = text or _thinking_in(block.get("signature"))
                yield {"role": "assistant", "content": "", "reasoning_content": text}
            case "assistant", {
                "type": "tool_use",
                "id": str(id_),
                "name": str(name),
                "input": dict(given),
            }:
                call = {"id": id_, "function": {"name": name, "arguments": given}}
                yield {"role": "assistant", "content": "", "tool_calls": [call]}
            case "user", {"type": "tool_result", "tool_use_id": str(id_)}:
                result = result_content(block.get("content") or "", {"text": "text"})
                result = _as_an_error(result) if block.get("is_error") else result
                yield {"role": "tool", "tool_call_id": id_, "content": result}
            case _:
                raise unsupported(f"a content block of the {turn.role}'s", block)


def _as_an_error(result: Content) -> Content:
    return f"Error: {result}" if isinstance(result, str) else ["Error:", *result]


def _thinking_in(signature: Any) -> str:
    if not (isinstance(signature, str) and signature.startswith(SIGNATURE_PREFIX)):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(SIGNATURE_PREFIX), validate=True).decode()
    except ValueError:
        raise UsageError("the signature of a thinking block is damaged") from None


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        raise unsupported("a tool", tool)
    if examples := (tool := dict(tool)).pop("input_examples", None):
        tool["description"] = f"{tool.get('description', '')}\nExamples: {to_json(examples)}"
    return function_tool(tool, "input_schema", TOOL_HINTS)


def _reshaped(body: Json, status: int) -> Json:
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": body["error"]["message"]}}


MESSAGES = Dialect(
    MESSAGES_NAMES, "prompt is too long: {tokens} tokens > {limit} maximum", _reshaped
)


class MessageWriter:
    def __init__(
        self, model: str, request: MessagesRequest, blocks: Blocks, prompt_tokens: int
    ) -> None:
        self._request, self._blocks = request, blocks
        self.body: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": prompt_tokens, "output_tokens": 0},
        }

    def start(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.body}

    def change(self, change: Change) -> Iterator[Json]:
        block, place = change.block, {"index": change.block.index}
        if change.step == "open":
            yield {"type": "content_block_start", **place, "content_block": self._content(block)}
        elif change.step == "add" and not self._is_omitted(block):
            delta = {"type": DELTA_TYPES[block.kind], FIELD_NAMES[block.kind]: change.text}
            yield {"type": "content_block_delta", **place, "delta": delta}
        elif change.step == "close":
            if signature := self._signature(block):
                delta = {"type": "signature_delta", "signature": signature}
                yield {"type": "content_block_delta", **place, "delta": delta}
            yield {"type": "content_block_stop", **place}

    def end(self, result: Generation, stop_string: str | None) -> Iterator[Json]:
        reason = {
            "tool_calls": "tool_use",
            "stop": "stop_sequence" if stop_string else "end_turn",
        }.get(result.finish_reason)
        if reason is None:
            at_limit = len(result.token_ids) == self._request.max_tokens
            reason = "max_tokens" if at_limit else "model_context_window_exceeded"
        elif not all(block.is_whole for block in self._blocks.all):
            # Its clients would run the call with the part of the input that they have.
            raise ModelError("the model began a tool call, and did not write it correctly")
        ending = {"stop_reason": reason, "stop_sequence": stop_string}
        usage = {
            "input_tokens": len(result.prompt_token_ids) - result.cached_tokens,
            "cache_read_input_tokens": result.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(result.token_ids),
        }
        content = list(map(self._content, self._blocks.all))
        self.body |= ending | {"usage": usage, "content": content}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def heartbeat(self) -> Json:
        return {"type": "ping"}

    def failure(self, body: Json, status: int) -> Json:
        return _reshaped(body, status)

    def _content(self, block: Block) -> Json:
        if block.kind == "call":
            given = json.loads(block.text) if block.is_whole else {}
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": given}
        if block.kind == "reasoning":
            shown = "" if self._is_omitted(block) else block.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(block)}
        return {"type": "text", "text": block.text}

    def _is_omitted(self, block: Block) -> bool:
        return block.kind == "reasoning" and self._request.thinking.display == "omitted"

    def _signature(self, block: Block) -> str:
        if not (self._is_omitted(block) and block.text):
            return ""
        return SIGNATURE_PREFIX + base64.b64encode(block.text.encode()).decode()
