"""OpenAI's Responses API: its request, and its reply as events."""

import itertools
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from rlx_run.errors import UsageError, log
from rlx_run.protocol.bodies import PLAIN_OPTIONS, Items, Json, Strict
from rlx_run.protocol.content import (
    function_tool,
    text_of,
    tool_options,
    unsupported,
    warn_of_verbosity,
)
from rlx_run.protocol.errors import OPENAI_NAMES
from rlx_run.protocol.openai_chat import JsonSchema
from rlx_run.protocol.reply_blocks import Block, Blocks, Change
from rlx_run.protocol.request import Effort, NeutralRequest, effort_options
from rlx_run.runner.results import Generation
from rlx_run.text.chat.fitting import joined_turns

KEY_BYTES = 16  # of the random part that the ids of a response and its items share
ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
TEXT_KEYS = dict.fromkeys(("input_text", "output_text", "reasoning_text", "summary_text"), "text")
TEXT_KEYS["refusal"] = "refusal"
ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "reasoning", "store", "temperature", "text", "tool_choice", "tools", "top_p", "truncation",
}  # fmt: skip
RESPONSES_NAMES = OPENAI_NAMES | {
    "max_tokens": "max_output_tokens",
    "schema": "text.format",
    **dict.fromkeys(("think", "think_budget"), "reasoning.effort"),
}


class Format(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class Text(Strict):
    format: Format = Format.model_construct()
    verbosity: Literal["low", "medium", "high"] = "medium"


class Reasoning(Strict):
    effort: Effort | None = None
    summary: str | None = None


class ResponsesRequest(Strict):
    model: str = Field("", description="Any name gets the one model that writes text.")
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
    # These change no result.
    cache_salt: str | None = None
    include: Items[Literal["reasoning.encrypted_content"]] = []  # noqa: RUF012
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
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

    def neutral(self, messages: list[Json]) -> NeutralRequest:
        """`messages` are the whole conversation: its own, after those of any previous response."""
        if self.reasoning.summary:
            log.warning("the reasoning comes whole, as reasoning_text, and with no summary")
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        choice, form = self.tool_choice, self.text.format
        if (form.type == "json_schema") != ("content" in form.model_fields_set):
            raise UsageError("text.format has a schema if, and only if, its type is json_schema")
        if isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"type": "function", "function": {"name": choice.get("name")}}
        elif isinstance(choice, dict) and choice.get("type") != "allowed_tools":
            raise unsupported("a tool_choice", choice)
        warn_of_verbosity(self.text.verbosity)
        options = self.model_dump(include={*PLAIN_OPTIONS, "parallel_tool_calls"})
        options["max_tokens"] = self.max_output_tokens
        options["schema"] = {"json_object": {"type": "object"}, "json_schema": form.content}.get(
            form.type
        )
        options |= tool_options(list(map(_tool, self.tools)), choice)
        options |= effort_options(self.reasoning.effort)
        return NeutralRequest(
            options, joined_turns(first + messages), drops_old_turns=self.truncation == "auto"
        )


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2][: 2 * KEY_BYTES]}"


def messages_of(items: list[Json]) -> list[Json]:
    return joined_turns(list(map(_message, items)))


def _message(item: Json) -> Json:
    match {"type": "message"} | item:
        case {"type": "message", "role": str(role), "content": content}:
            return {"role": "system" if role == "developer" else role, "content": _text(content)}
        case {"type": "reasoning"}:
            thoughts = _text(item.get("content") or item.get("summary") or "")
            return {"role": "assistant", "content": "", "reasoning_content": thoughts}
        case {
            "type": "function_call",
            "call_id": str(id_),
            "name": str(name),
            "arguments": str(given),
        }:
            call = {"id": id_, "function": {"name": name, "arguments": given}}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case {"type": "function_call_output", "call_id": str(id_), "output": output}:
            return {"role": "tool", "tool_call_id": id_, "content": _text(output)}
    raise unsupported("an input item", {"type": "message"} | item)


def _text(content: Any) -> str:
    return text_of(content, TEXT_KEYS, "content")


def _tool(tool: Json) -> Json:
    if tool.get("type") != "function":
        raise unsupported("a tool", tool)
    return function_tool(tool, "parameters", hints=("output_schema",))


class ResponseWriter:
    def __init__(self, model: str, request: ResponsesRequest, blocks: Blocks) -> None:
        self._blocks, self._numbers, self._key = (
            blocks,
            itertools.count(),
            secrets.token_hex(KEY_BYTES),
        )
        self.body: Json = request.model_dump(include=ECHOED, by_alias=True) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }
        if request.text.format.type != "json_schema":
            self.body["text"]["format"] = {"type": request.text.format.type}

    def start(self) -> Iterator[Json]:
        yield self._event("created", response=self.body)
        yield self._event("in_progress", response=self.body)

    def change(self, change: Change) -> Iterator[Json]:
        block, name = change.block, EVENT_NAMES[change.block.kind]
        at, is_call = {"output_index": block.index}, block.kind == "call"
        place: Json = at | {"item_id": self._id(block)} | ({} if is_call else {"content_index": 0})
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if change.step == "open":
            empty: Json = (
                self._item(block) | {"status": "in_progress"} | ({} if is_call else {"content": []})
            )
            yield self._event("output_item.added", **at, item=empty)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block))
        elif change.step == "add":
            yield self._event(f"{name}.delta", **place, **logprobs, delta=change.text)
        else:
            if is_call:
                yield self._event(f"{name}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{name}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block))
            yield self._event("output_item.done", **at, item=self._item(block))

    def end(self, result: Generation, stop_string: str | None) -> Iterator[Json]:
        prompt, reply = len(result.prompt_token_ids), len(result.token_ids)
        is_cut = result.finish_reason == "length"
        self.body |= {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [self._item(block) for block in self._blocks.all if block.is_whole],
            "usage": {
                "input_tokens": prompt,
                "input_tokens_details": {
                    "cached_tokens": result.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": reply,
                "output_tokens_details": {"reasoning_tokens": self._blocks.reasoning_tokens},
                "total_tokens": prompt + reply,
            },
        }
        yield self._event(self.body["status"], response=self.body)

    def failure(self, error: Json, status: int) -> Json:
        cause = {"code": "server_error", "message": error["message"]}
        return self._event("failed", response=self.body | {"status": "failed", "error": cause})

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _id(self, block: Block) -> str:
        return f"{ITEM_PREFIXES[block.kind]}_{self._key}{block.index:x}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "call":
            return item | {
                "type": "function_call",
                "call_id": block.id,
                "name": block.name,
                "arguments": block.text,
            }
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
