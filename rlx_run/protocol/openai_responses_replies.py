"""OpenAI's Responses API: its reply, as events."""

import itertools
import json
import secrets
import time
from collections.abc import Iterator
from typing import Any

from rlx_run.errors import ModelError
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.openai_responses import ResponsesRequest
from rlx_run.protocol.reply_blocks import Block, Blocks, Change
from rlx_run.protocol.responses_tools import Toolbox
from rlx_run.runner.results import Generation

KEY_BYTES = 16  # of the random part that the ids of a response and its items share
ITEM_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
ECHOED = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id",
    "reasoning", "store", "temperature", "text", "tool_choice", "tools", "top_p", "truncation",
}  # fmt: skip


def response_id_of(item_id: str) -> str:
    return f"resp_{item_id.partition('_')[2][: 2 * KEY_BYTES]}"


class ResponseWriter:
    def __init__(
        self, model: str, request: ResponsesRequest, blocks: Blocks, toolbox: Toolbox
    ) -> None:
        self._blocks, self._toolbox = blocks, toolbox
        self._numbers, self._key = itertools.count(), secrets.token_hex(KEY_BYTES)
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
        yield self.heartbeat()

    def heartbeat(self) -> Json:
        return self._event("in_progress", response=self.body)

    def change(self, change: Change) -> Iterator[Json]:
        if (
            change.block.kind != "call"
            or self._toolbox.origin_of(change.block.name).kind == "function"
        ):
            yield from self._streamed(change)
        elif change.step == "close":
            yield from self._all_at_once(change.block)

    def _all_at_once(self, block: Block) -> Iterator[Json]:
        """A call whose item does not hold the JSON that the model writes."""
        item, at = self._item(block), {"output_index": block.index}
        yield self._event(
            "output_item.added", **at, item=item | {"input": ""} if "input" in item else item
        )
        if "input" in item:
            place = at | {"item_id": item["id"]}
            yield self._event("custom_tool_call_input.delta", **place, delta=item["input"])
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
        yield self._event("output_item.done", **at, item=item)

    def _streamed(self, change: Change) -> Iterator[Json]:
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
                called = self._toolbox.origin_of(block.name).name
                yield self._event(f"{name}.done", **place, name=called, arguments=block.text)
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

    def failure(self, body: Json, status: int) -> Json:
        cause = {
            "code": body["error"]["code"] or "server_error",
            "message": body["error"]["message"],
        }
        return self._event("failed", response=self.body | {"status": "failed", "error": cause})

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _id(self, block: Block) -> str:
        return f"{ITEM_PREFIXES[block.kind]}_{self._key}{block.index:x}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "call":
            return item | self._call(block)
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        return item | {"type": "message", "role": "assistant", "content": [_part(block)]}

    def _call(self, block: Block) -> Json:
        kind, name, namespace = self._toolbox.origin_of(block.name)
        call = {"call_id": block.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "function":
            return call | {"type": "function_call", "arguments": block.text}
        arguments = json.loads(block.text) if block.is_whole else {"input": ""}
        if kind == "tool_search":
            search = {"type": "tool_search_call", "execution": "client", "arguments": arguments}
            return search | {"call_id": block.id}
        match list(arguments.values()):
            case [str(text)]:  # whatever the model has named it
                return call | {"type": "custom_tool_call", "input": text}
        raise ModelError(f"the model called {name} with something other than one text")


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
