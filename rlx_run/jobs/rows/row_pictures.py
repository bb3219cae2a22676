"""Rows whose cells name pictures."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rlx_run.errors import Message, UsageError, log
from rlx_run.jobs.rows.row import Row
from rlx_run.pictures import DATA_URL, from_user, is_picture_name
from rlx_run.text.chat.messages import Placed
from rlx_run.text.row_template import AnyColumns, Column, Template, folded

USUAL_COLUMN = "image"


def with_usual_column(template: Template, cells: Iterable[Any]) -> Template:
    """A column named `image` holds pictures if its `cells` name some, and the prompt needs them.

    It does if its template names that column, or no other.
    """
    is_wanted = not template.names or USUAL_COLUMN in map(folded, template.names)
    if isinstance(template, Column | AnyColumns) or not is_wanted:
        return template
    has_pictures = any(isinstance(cell, str) and is_picture_name(cell) for cell in cells)
    return template.with_pictures([USUAL_COLUMN]) if has_pictures else template


def warn_of_unshown(template: Template, row: Row, folder: Path) -> None:
    """A column that names pictures may be meant as text, but seldom is."""
    for column, cell in zip(template.names, row.used, strict=False):
        if is_picture_name(cell) and os.path.isfile(_found(cell.strip(), folder)):  # noqa: PTH113
            problem = "the model sees only names in {!r}; to show it pictures, use {image_column}"
            log.warning(Message(problem, column))


def filled(template: Template, cells: dict[str, str], folder: Path) -> dict[str, Any]:
    """A row's prompt. A relative path starts at its table's folder, if the file is there."""
    text, pictures = template.fill(cells)
    images = [[at, _found(cells[name].strip(), folder)] for at, name in pictures]
    return {"prompt": text} | ({"images": images} if images else {})


def _found(name: str, folder: Path) -> str:
    is_beside = not DATA_URL.match(name) and os.path.isfile(folder / name)  # noqa: PTH113 - never raises
    return (folder / name).as_posix() if is_beside else name


def named_by(row: Row) -> list[tuple[int, str]]:
    """Each picture's place in the prompt and its name. A request lists only the names."""
    listed = row.given.get("images", [])
    pairs: list[Any]
    pairs = (
        [[0, x] if isinstance(x, str) else x for x in listed] if isinstance(listed, list) else [0]
    )
    if not all(map(_is_pair, pairs)):
        raise UsageError("images must be a list of paths")
    return [(at, name) for at, name in pairs]


def _is_pair(given: Any) -> bool:
    return isinstance(given, list) and [type(one) for one in given] == [int, str]


def pictures_of(row: Row) -> tuple[Placed, ...]:
    return tuple(Placed(at, from_user(name)) for at, name in named_by(row))
