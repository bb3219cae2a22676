"""The latest responses, kept in memory for `previous_response_id`."""

import json
import sys
import threading
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException

from rlx_run.files import to_json
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.openai_responses_replies import response_id_of
from rlx_run.protocol.picture_parts import pictures_in
from rlx_run.server.body_size import MAX_BYTES_WITH_PICTURES

MOST_RESPONSES, MOST_BYTES = 1000, 128 << 20
MOST_BYTES_EACH = 8 << 20  # or a chain of them could outgrow the limit on a request's body


class Stored(NamedTuple):
    """Each part is JSON, so that its size is known, and is parsed only where it is needed."""

    messages: bytes  # the whole conversation before it, with only what the model reads
    output: bytes
    body: bytes
    pictures: list[str]  # Their data is left out of `messages`, so that responses can share it.

    @property
    def size(self) -> int:
        """Without its pictures."""
        return len(self.messages) + len(self.output) + len(self.body)

    def conversation(self) -> list[Json]:
        return _with_data(json.loads(self.messages), iter(self.pictures).__next__)


class ResponseStore:
    """A response is found only with the API key that made it. Any thread may call."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], Stored] = OrderedDict()  # least recent first
        self._bytes, self._lock = 0, threading.RLock()
        # For each API key and picture: the one copy of its data, and how often that is used.
        self._pictures, self._uses = dict[tuple[str, str], str](), Counter[tuple[str, str]]()

    def add(self, key: str, messages: list[Json], body: Json) -> None:
        pictures = [data for message in messages for data in pictures_in(message)]
        parts = (_with_data(messages, lambda: ""), body["output"], body)
        stored = Stored._make([*(to_json(part).encode() for part in parts), []])
        with self._lock:
            if (
                stored.size <= MOST_BYTES_EACH
                and sum(map(len, pictures)) <= MAX_BYTES_WITH_PICTURES
            ):
                stored.pictures.extend(self._shared(key, data) for data in pictures)
                self._kept[key, body["id"]] = stored
                self._bytes += stored.size
            while len(self._kept) > MOST_RESPONSES or self._bytes > MOST_BYTES:
                self.remove(*next(iter(self._kept)))

    def find(self, key: str, response_id: str) -> Stored:
        with self._lock:
            if (key, response_id) not in self._kept:
                raise HTTPException(
                    404,
                    f"the response {response_id!r:.60} is not stored; the server keeps only the "
                    "latest ones, until it stops. Send the whole conversation as input",
                )
            self._kept.move_to_end((key, response_id))
            return self._kept[key, response_id]

    def resolved(self, key: str, items: list[Json]) -> list[Json]:
        """With each reference replaced by the item of a stored response that it names."""
        known: dict[str, Json] = {}
        size = 0

        def resolve(item_id: str) -> Json:
            nonlocal size
            if item_id not in known:
                output = json.loads(self.find(key, response_id_of(item_id)).output)
                known.update({one["id"]: one for one in output})
            if item_id not in known:
                raise HTTPException(404, f"the item {item_id!r:.60} is not stored")
            if (size := size + len(json.dumps(known[item_id]))) > MOST_BYTES_EACH:
                raise HTTPException(413, "the items that the input refers to are too large")
            return known[item_id]

        return [
            resolve(str(item.get("id"))) if item.get("type") == "item_reference" else item
            for item in items
        ]

    def remove(self, key: str, response_id: str) -> None:
        with self._lock:
            self._bytes -= self.find(key, response_id).size
            for data in self._kept.pop((key, response_id)).pictures:
                self._uses[key, data] -= 1
                if not self._uses[key, data]:
                    self._bytes -= sys.getsizeof(self._pictures.pop((key, data)))
                    del self._uses[key, data]

    def _shared(self, key: str, data: str) -> str:
        if (key, data) not in self._pictures:
            self._pictures[key, data] = data
            self._bytes += sys.getsizeof(data)
        self._uses[key, data] += 1
        return self._pictures[key, data]


def _with_data(messages: list[Json], next_data: Callable[[], str]) -> list[Json]:
    """Copies, in which each picture in turn has other data."""

    def changed(content: Any) -> Any:
        if isinstance(content, str):
            return content
        return [part if isinstance(part, str) else part | {"data": next_data()} for part in content]

    return [message | {"content": changed(message["content"])} for message in messages]
