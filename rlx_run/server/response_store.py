"""The latest responses, kept in memory for `previous_response_id`."""

import json
import threading
from collections import OrderedDict
from typing import NamedTuple

from starlette.exceptions import HTTPException

from rlx_run.files import to_json
from rlx_run.protocol.bodies import Json
from rlx_run.protocol.openai_responses_replies import response_id_of

MOST_RESPONSES, MOST_BYTES = 1000, 128 << 20
MOST_BYTES_EACH = 8 << 20  # or a chain of them could outgrow the limit on a request's body


class Stored(NamedTuple):
    """Each part is JSON, so that its size is known, and is parsed only where it is needed."""

    messages: bytes  # the whole conversation before it, with only what the model reads
    output: bytes
    body: bytes

    @property
    def size(self) -> int:
        return sum(map(len, self))


class ResponseStore:
    """A response is found only with the API key that made it. Any thread may call."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[str, str], Stored] = OrderedDict()  # least recent first
        self._bytes, self._lock = 0, threading.RLock()

    def add(self, key: str, messages: list[Json], body: Json) -> None:
        stored = Stored(*(to_json(part).encode() for part in (messages, body["output"], body)))
        with self._lock:
            if stored.size <= MOST_BYTES_EACH:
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
            del self._kept[key, response_id]
