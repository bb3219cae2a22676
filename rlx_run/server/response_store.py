"""The latest responses, kept in memory for `previous_response_id`."""

import json
from collections import OrderedDict

from starlette.exceptions import HTTPException

from rlx_run.protocol.responses import Json
from rlx_run.protocol.responses_api import response_id_of

MOST_RESPONSES, MOST_BYTES = 1000, 128 << 20
MOST_BYTES_EACH = 8 << 20  # or a chain of them could outgrow the limit on a request's body


class ResponseStore:
    """Each is kept as JSON, with the whole conversation before it, so that its size is known."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, str] = OrderedDict()  # least recently used first
        self._bytes = 0

    def add(self, items: list[Json], response: Json) -> None:
        if len(text := json.dumps([items, response])) <= MOST_BYTES_EACH:
            self._kept[response["id"]] = text
            self._bytes += len(text)
        while len(self._kept) > MOST_RESPONSES or self._bytes > MOST_BYTES:
            self.remove(next(iter(self._kept)))

    def find(self, response_id: str) -> tuple[list[Json], Json]:
        """The items before it, and the response."""
        self._check(response_id)
        self._kept.move_to_end(response_id)
        items, response = json.loads(self._kept[response_id])
        return items, response

    def resolved(self, items: list[Json]) -> list[Json]:
        """With each reference replaced by the item of a stored response that it names."""
        known: dict[str, Json] = {}
        size = 0

        def resolve(item_id: str) -> Json:
            nonlocal size
            if item_id not in known:
                output = self.find(response_id_of(item_id))[1]["output"]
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

    def remove(self, response_id: str) -> None:
        self._check(response_id)
        self._bytes -= len(self._kept.pop(response_id))

    def _check(self, response_id: str) -> None:
        if response_id not in self._kept:
            raise HTTPException(
                404,
                f"the response {response_id!r:.60} is not stored; the server keeps only the latest "
                "ones, until it stops. Send the whole conversation as input",
            )
