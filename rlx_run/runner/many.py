"""Many prompts in order, with enough of them under way to fill each step."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from rlx_run.engine.scheduler import MOST_RUNNING
from rlx_run.options.generation import GenerationOptions

T = TypeVar("T")
ROWS_AHEAD = 2 * MOST_RUNNING


def ahead(items: Iterable[T], count: int = ROWS_AHEAD) -> Iterator[T]:
    """The same items, each made `count` before it is asked for. A failure comes in its turn."""
    made: deque[T] = deque()
    try:
        for item in items:
            made.append(item)
            if len(made) > count:
                yield made.popleft()
    except Exception:
        yield from made
        raise
    while made:
        yield made.popleft()


def row_seed(job_seed: int | None, row: object) -> int:
    """In 32 bits, which every JSON reader keeps exactly."""
    return int.from_bytes(hashlib.sha256(f"{job_seed or 0} {row!a}".encode()).digest()[:4])


def seeded(options: GenerationOptions, row: object) -> GenerationOptions:
    """A job's options for one of its rows."""
    return replace(options, seed=row_seed(options.seed, row) if options.temperature else None)
