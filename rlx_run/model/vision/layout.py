"""The pictures of a prompt, as the engine and the backends see them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.blocks import Floats
from rlx_run.pictures import Picture

if TYPE_CHECKING:
    from rlx_run.model.vision.base import ImageEncoder, Pixels, Plan


class PictureToken(int):
    """It counts as the model's token for pictures, but equals only the same part of the same one.

    The caches compare tokens, and so they never mistake one picture for another.
    """

    key: bytes

    def __new__(cls, token_id: int, key: bytes) -> Self:
        token = super().__new__(cls, token_id)
        token.key = key
        return token

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PictureToken) and other.key == self.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.key)


class Shown(NamedTuple):
    """A picture, as one prompt shows it to one encoder."""

    picture: Picture
    plan: "Plan"
    encoder: "ImageEncoder"

    @property
    def key(self) -> bytes:
        parts = self.picture.digest, self.plan.size, self.plan.grids, self.encoder.identity
        return hashlib.sha256(repr(parts).encode()).digest()[:16]

    def views(self) -> list["Pixels"]:
        return [np.asarray(view) for view in self.encoder.views(self.picture.pixels(), self.plan)]


@dataclass(eq=False)
class Encoding:
    """A picture on its way from pixels to vectors."""

    views: list["Pixels"]  # that are still to be encoded
    vectors: Floats | None = None


class Run(NamedTuple):
    """Consecutive tokens of a picture."""

    start: int
    end: int
    encoding: Encoding
    first: int  # of its vectors


class Layout:
    """Where a sequence's pictures are."""

    def __init__(
        self, ids: Sequence[int], shown: Sequence[Shown], encodings: Sequence[Encoding]
    ) -> None:
        encoder = shown[0].encoder
        self._blank_id, self._sees_ahead = encoder.blank_id, encoder.sees_ahead
        at = (place for place, token in enumerate(ids) if isinstance(token, PictureToken))
        self._runs = list[Run]()
        self._places = np.repeat(np.arange(len(ids), dtype=np.int32), 3).reshape(-1, 3)
        self._drift = 0
        for one, encoding in zip(shown, encodings, strict=True):
            first = 0
            for rows, columns in one.plan.grids:
                start, *_ = islice(at, count := rows * columns)
                self._runs.append(Run(start, start + count, encoding, first))
                first += count
                if encoder.HAS_PLACES:  # The text goes on after the longer side.
                    grid = np.indices((1, rows, columns), np.int32).reshape(3, -1).T
                    self._places[start : start + count] = start + self._drift + grid
                    self._places[start + count :] += max(rows, columns) - count
                    self._drift += max(rows, columns) - count

    @property
    def geometry(self) -> tuple[NDArray[np.int32], int, bool]:
        """The fields of the native `Layout`, after its inserts."""
        return self._places, self._drift, self._sees_ahead

    def places_of(self, positions: NDArray[np.int_]) -> NDArray[np.int_]:
        """In time, by row and by column."""
        known = self._places[np.minimum(positions, len(self._places) - 1)]
        is_known = positions[:, None] < len(self._places)
        return np.where(is_known, known, positions[:, None] + self._drift)

    def inserts(self, start: int, end: int) -> list[tuple[int, Floats]]:
        """The runs that reach into these positions, each as its start and its vectors."""
        found = []
        for run in self._runs:
            if run.start < end and start < run.end:
                assert run.encoding.vectors is not None
                found.append((run.start, run.encoding.vectors[run.first :][: run.end - run.start]))
        return found

    def ids_of(self, tokens: list[int]) -> list[int]:
        """As the model's tables are to see them."""
        blank = self._blank_id
        return [
            blank if blank is not None and isinstance(x, PictureToken) else int(x) for x in tokens
        ]

    def first_unready(self, start: int) -> Run | None:
        """Among the runs that end after `start`."""
        return next((x for x in self._runs if x.end > start and x.encoding.vectors is None), None)

    def whole_until(self, end: int) -> int:
        """Where a step must end, if it cannot end inside a picture."""
        inside = (run.end for run in self._runs if run.start < end < run.end and self._sees_ahead)
        return next(inside, end)


def with_picture_tokens(ids: list[int], token_id: int, shown: Sequence[Shown]) -> list[int]:
    """Each of those ids becomes the next token of these pictures."""
    keys = ((one.key, one.plan.tokens) for one in shown)
    own = (key + index.to_bytes(4) for key, count in keys for index in range(count))
    return [PictureToken(token, next(own)) if token == token_id else token for token in ids]
