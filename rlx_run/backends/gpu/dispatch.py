"""One launch of a shader: what it reads and writes, and how many workgroups a step gives it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.weights import TILE_ROWS

MOST_TOKENS, MOST_WANTED = 512, 64  # in one pass through the model
FEW_TOKENS = 8  # so many do not fill a GPU, unless workgroups share the work of each
LONG_CONTEXT = 512  # from here on, splitting attention is worth one more dispatch
SPLITS = 16  # of one head's positions
UNTILED_ROWS, TILE_TOKENS = 4, 64  # that a workgroup of matmul.wgsl takes
TOKENS_WORTH_A_TILE = 2  # for each expert, on average
QUEUE_SIZE = 1 + MOST_TOKENS  # in routes.wgsl


@dataclass(eq=False)
class Result:
    """What a dispatch writes: a row of F32 for each token or, if short, for each wanted one."""

    stride: int
    is_short: bool
    spare_rows: int = 0


class StepSize(NamedTuple):
    """All that a recording depends on."""

    tokens: int
    wanted: int
    is_long: bool

    @property
    def splits_attention(self) -> bool:
        return self.is_long and self.tokens <= FEW_TOKENS


class Workgroups(NamedTuple):
    x: int
    y: int
    z: int = 1
    is_tiled: bool = False


Bindings = dict[str, Buffer | Result]
# From the number of rows that a dispatch has in a step. None means that it does not run.
Grid = Callable[[int, StepSize], Workgroups | None]


@dataclass(frozen=True)
class Dispatch:
    shader: str
    settings: dict[str, Any]
    reads: Bindings
    writes: Bindings
    grid: Grid
    is_short: bool

    def workgroups(self, size: StepSize) -> Workgroups | None:
        rows = size.wanted if self.is_short else size.tokens
        return self.grid(rows, size) if rows else None


def for_each_row(count: int) -> Grid:
    return lambda rows, size: Workgroups(count, rows)


def for_attention(heads: int) -> Grid:
    return lambda rows, size: Workgroups(heads, rows, SPLITS if size.splits_attention else 1)


def for_merging(heads: int) -> Grid:
    return lambda rows, size: Workgroups(heads, rows) if size.splits_attention else None


class Routing(NamedTuple):
    """Each token uses some of the experts. A plain matrix is one expert that all of them use."""

    experts: int = 1
    used: int = 1

    @property
    def settings(self) -> dict[str, Any]:
        return self._asdict() | {"queue_size": QUEUE_SIZE}

    def is_tiled(self, rows: int) -> bool:
        return rows > FEW_TOKENS and rows * self.used > TOKENS_WORTH_A_TILE * self.experts

    def for_queueing(self) -> Grid:
        return lambda rows, size: Workgroups(self.experts, 1) if self.is_tiled(rows) else None

    def for_product(self, height: int, held: int = 1) -> Grid:
        """Of `held` matrices of this height."""

        def grid(rows: int, size: StepSize) -> Workgroups:
            if self.is_tiled(rows):
                return Workgroups(height // TILE_ROWS, math.ceil(rows / TILE_TOKENS), held, True)
            return Workgroups(height // UNTILED_ROWS, rows * self.used)

        return grid


def place_results(
    dispatches: list[Dispatch], size: Callable[[Result], int], device: Device
) -> dict[Result, Buffer]:
    """Gives each result a buffer, which the next of its size takes when it is no longer needed."""
    uses = [
        [x for x in (*one.reads.values(), *one.writes.values()) if isinstance(x, Result)]
        for one in dispatches
    ]
    last_use = {result: number for number, used in enumerate(uses) for result in used}
    places: dict[Result, Buffer] = {}
    free: dict[int, list[Buffer]] = defaultdict(list)
    for number, used in enumerate(uses):
        for result in used:
            if result not in places:
                spare = free[size(result)]
                places[result] = spare.pop() if spare else Buffer(device, size(result))
        for result in dict.fromkeys(used):
            if last_use[result] == number:
                free[size(result)].append(places[result])
    return places
