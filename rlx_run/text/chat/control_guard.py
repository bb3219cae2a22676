"""Keeps the spellings of control tokens in a message plain text while a template renders."""

from collections.abc import Collection, Mapping
from typing import Any

from rlx_run.errors import RlxError
from rlx_run.text.tokenizer.base import check_unicode
from rlx_run.text.tokenizer.roles import spelled_in

# A noncharacter, put inside such a spelling. Where a message had one to begin with, it is doubled.
GUARD = "\ufdd0"
MAX_NESTING, MAX_VALUES = 64, 250_000


def guarded(data: Any, spellings: Collection[str]) -> Any:
    """A copy of JSON-like data. Nothing else is let in, so a template gets no Python object."""
    starts, count = {spelling[:2] for spelling in spellings}, 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        if depth > MAX_NESTING:
            raise RlxError(f"a message is nested more than {MAX_NESTING} deep")
        if (count := count + 1) > MAX_VALUES:
            raise RlxError(f"the messages hold more than the limit of {MAX_VALUES:,} values")
        match value:
            case str():
                check_unicode(value)  # the template would put U+FFFD in its place
                value = value.replace(GUARD, 2 * GUARD)
                is_suspect = any(start in value for start in starts)
                for spelling in spelled_in(value, spellings) if is_suspect else ():
                    while len(spelling) > 1 and spelling in value:  # again, if they overlap
                        value = value.replace(spelling, spelling[0] + GUARD + spelling[1:])
                return value
            case Mapping():
                return {copy(k, depth + 1): copy(item, depth + 1) for k, item in value.items()}
            case list() | tuple():
                return [copy(item, depth + 1) for item in value]
            case None | int() | float():
                return value
        raise RlxError(f"a message holds a {type(value).__name__}, which is not JSON data")

    return copy(data, 0)


def unguarded(text: str) -> str:
    return GUARD.join(part.replace(GUARD, "") for part in text.split(2 * GUARD))
