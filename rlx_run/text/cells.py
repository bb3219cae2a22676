"""The text of a cell, which is the same whichever kind of file or data frame holds its value."""

import datetime
import json
from typing import Any

from rlx_run.files import to_json


def cell_text(value: Any) -> str:
    """As pandas writes it in a CSV file, but with lists and objects as JSON."""
    if hasattr(value, "tolist"):  # from numpy
        value = value.tolist()
    elif hasattr(value, "as_py"):  # from Arrow
        value = value.as_py()
    match value:
        case str():
            return str(value)
        case list() | tuple() | dict():
            return to_json(json.loads(json.dumps(value, default=cell_text)))
        case bytes():
            return value.decode(errors="backslashreplace")
        case _ if value is None or (value != value) is not False:  # NaN, NaT and pandas.NA
            return ""
        case datetime.datetime(tzinfo=None):
            return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value)


def json_text(value: Any) -> str:
    """A value from JSON, in its own spelling."""
    return "" if value is None else value if isinstance(value, str) else to_json(value)
