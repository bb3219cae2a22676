"""Many prompts in order, with enough of them under way to fill each step."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from rlx_run.engine.scheduler import MOST_RUNNING
from rlx_run.errors import UsageError
from rlx_run.options.generation import GenerationOptions

T = TypeVar("T")
ROWS_AHEAD = 2 * MOST_RUNNING


def ahead(
    items: Iterable[T], count: int = ROWS_AHEAD, weight: Callable[[T], int] = lambda item: 1
) -> Iterator[T]:
    """The same items, each made `count` before it is asked for. A failure comes in its turn."""
    made: deque[T] = deque()
    total = 0
    try:
        for item in items:
            made.append(item)
            total += weight(item)
            while total > count:
                total -= weight(made[0])
                yield made.popleft()
    except Exception:
        yield from made
        raise
    while made:
        yield made.popleft()


def row_weight(has_pictures: bool) -> int:
    """A picture takes much memory while it waits, and fills its steps alone."""
    return ROWS_AHEAD // 4 if has_pictures else 1


def row_seed(job_seed: int | None, row: object) -> int:
    """In 32 bits, which every JSON reader keeps exactly."""
    return int.from_bytes(hashlib.sha256(f"{job_seed or 0} {row!a}".encode()).digest()[:4])


def seeded(options: GenerationOptions, row: object) -> GenerationOptions:
    """A job's options for one of its rows."""
    return replace(options, seed=row_seed(options.seed, row) if options.temperature else None)


def check_several(prompts: object, method: str) -> None:
    """One text, conversation or list of ids could be iterated over too, with absurd results."""
    first = prompts[0] if isinstance(prompts, Sequence) and prompts else None
    is_one = isinstance(prompts, str | Mapping) or isinstance(first, Mapping | int)
    if is_one or not isinstance(prompts, Iterable):
        raise UsageError(f"{method}_many takes several prompts; for one, use {method}")
    if hasattr(prompts, "columns"):
        raise UsageError(f"{method}_many takes one column of a data frame, and not all of it")
