"""Reads JSON as models write it. A slip is repaired only if it can mean just one thing."""

import json
import re
from typing import Any

from rlx_run.files import finite

STRING = r'"(?:[^"\\]|\\.)*+"'
# Strings come first, so that nothing inside one is taken for structure.
PIECE = re.compile(rf'{STRING}|,(?=\s*+[\]}}])|\b(?:True|False|None)\b|[\[\]{{}}"]', re.S)
REPAIRS = {",": "", "True": "true", "False": "false", "None": "null"}
# With any of these, a backslash could be an escape or itself, as in "C:\new\path".
MAY_BE_AN_ESCAPE = re.compile(r"""\\["'\\/bfnrtux\d\n]""")


def leading_json(text: str) -> tuple[Any, str]:
    """The value that the text starts with, or None, and what follows it."""
    text = text.lstrip()
    value, rest = _decoded(text)
    if value is None and text.startswith(("{", "[")):
        value, rest = _decoded(_repaired(text))
    return (None, text) if value is None else (value, rest.lstrip())


def _decoded(text: str) -> tuple[Any, str]:
    """A string may hold a line break as it is."""
    decoder = json.JSONDecoder(
        parse_float=finite, parse_constant=finite, object_pairs_hook=_object, strict=False
    )
    try:
        value, end = decoder.raw_decode(text)
    except (ValueError, RecursionError):
        return None, text
    return value, text[end:]


def _repaired(text: str) -> str:
    """Mends the first value, and leaves the rest of the text as it is."""
    pieces, depth = list[re.Match[str]](), 0
    for found in PIECE.finditer(text):
        if found[0] == '"':  # a string that never ends
            break
        pieces.append(found)
        if (depth := depth + (found[0] in ("[", "{")) - (found[0] in ("]", "}"))) == 0:
            break
    # A model that leaves one backslash bare may have left the others bare too.
    are_bare = not any(MAY_BE_AN_ESCAPE.search(found[0]) for found in pieces)
    parts, done = [], 0
    for found in pieces:
        piece = found[0].replace("\\", "\\\\") if are_bare else found[0]
        parts += [text[done : found.start()], REPAIRS.get(piece, piece)]
        done = found.end()
    return "".join(parts) + text[done:]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs) and any(values[key] != value for key, value in pairs):
        raise ValueError("a key has two values")
    return values
