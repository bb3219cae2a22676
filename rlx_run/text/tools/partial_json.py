"""Reads JSON that is still being written."""

from typing import Any

from pydantic_core import from_json

from rlx_run.files import to_json


def value_so_far(text: str) -> Any:
    """With the start of a string that is unfinished. None if it cannot become JSON."""
    try:
        return from_json(text, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        return None


def settled_start(value: Any) -> str:
    """The start of its JSON that no later text changes. It is never whole, and so cannot be run."""
    if isinstance(value, dict) and value:
        *earlier, (key, last) = value.items()
        return to_json(dict(earlier) | {key: 0})[:-2] + settled_start(last)
    if isinstance(value, list) and value:
        return to_json([*value[:-1], 0])[:-2] + settled_start(value[-1])
    return to_json(value)[:-1] if isinstance(value, str | dict | list) else ""
