"""A job's input: requests in JSON, a table whose rows fill a template, or lines of text."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.files import read_lines
from rlx_run.jobs.rows.row import Row
from rlx_run.jobs.rows.row_pictures import USUAL_COLUMN, filled, with_usual_column
from rlx_run.jobs.tables.folder import Folder
from rlx_run.jobs.tables.table import MAX_COLUMNS, Table, unique_names
from rlx_run.text.cells import cell_text, json_text
from rlx_run.text.row_template import Template, folded

Objects = Callable[[], Iterator[Row]]  # reads the objects of a JSON file from its start


class Input(ABC):
    is_streamed = False  # and so its rows can be read only once
    is_list = False  # of JSON objects
    columns: Sequence[str] = ()  # of each row's cells
    table: Table | None = None  # which JSON and plain text lack
    template: Template | None = None  # which requests lack

    @abstractmethod
    def rows(self) -> Iterator[Row]:
        """In the order of the file."""


class Requests(Input):
    """Objects that each give a prompt and options."""

    def __init__(self, objects: Objects, columns: Sequence[str]) -> None:
        """`columns` are keys that are no options. They may be in the `metadata` too."""
        self._objects, self.columns = objects, columns

    def rows(self) -> Iterator[Row]:
        for row in self._objects():
            given = {key: value for key, value in row.given.items() if value is not None}
            inner = given["metadata"] if isinstance(given.get("metadata"), dict) else {}
            cells = tuple(json_text(given.pop(key, inner.get(key))) for key in self.columns)
            yield row._replace(given=given, cells=cells)


class TableRows(Input):
    table: Table
    template: Template

    def __init__(self, table: Table, name: str, template: Template | None) -> None:
        usual = table.columns[-1] if isinstance(table, Folder) else "prompt"
        if template is None and usual not in map(folded, table.columns):
            problem = 'a table needs {template}, such as "Is this spam? {{text}}"'
            listed = ", ".join(table.columns)
            raise UsageError(Message(problem + "; the columns of {} are {}", name, listed))
        template = template or Template(f"{{{usual}}}")
        if isinstance(table, Folder):
            template = template.with_pictures([usual]) if usual == USUAL_COLUMN else template
        elif USUAL_COLUMN in (names := [*map(folded, table.columns)]):
            at = names.index(USUAL_COLUMN)
            table.check()
            template = with_usual_column(
                template, (x for line in table.lines() for x in line.cells[at:][:1])
            )
        self.table, self.template = table, template
        self._folder = Path() if isinstance(table, Folder) else Path(name).parent
        self._places = template.places_in(table.columns, name)
        table.check()
        self.columns = table.columns[: len(table.columns) - table.left_out]
        self._id_at = 0 if isinstance(table, Folder) else _id_place(self.columns)

    def rows(self) -> Iterator[Row]:
        keys, width = unique_names(self.columns), len(self.columns)
        for place, line in enumerate(self.table.lines()):
            cells = [cell_text(value) for value in line.cells]
            used = {name: cells[at] for name, at in self._places.items()}
            by_name = dict(zip(keys, cells[:width], strict=True))
            yield Row(
                place,
                line.number,
                filled(self.template, used, self._folder) | {"metadata": by_name},
                line.error,
                cells=tuple(cells[:width]),
                used=tuple(used.values()),
                name=None if self._id_at is None else cells[self._id_at],
                follows_a_gap=line.follows_a_gap and len(cells) == 1,
                values=tuple(line.cells[:width]),
                called=self.table.place_of(line),
            )


class JsonTable(Input):
    """Each key of an object is a column, and none is an option."""

    template: Template

    def __init__(self, objects: Objects, name: str, template: Template) -> None:
        self._objects, self._folder = objects, Path(name).parent
        keys: dict[str, Any] = {}
        for row in objects():
            keys |= dict.fromkeys(row.given)
            if len(keys) > MAX_COLUMNS:
                raise RlxError(f"{name} has more than {MAX_COLUMNS:,} different keys")
        if (first := next(objects(), None)) is None:
            raise RlxError(f"{name} has no rows")
        if not keys and first.error:
            raise RlxError(f"{first.where} of {name}: {first.error}")
        self.columns = list(keys)
        self.template = with_usual_column(template, (x.given.get(USUAL_COLUMN) for x in objects()))
        places = self.template.places_in(self.columns, name)
        self._keys = {name: self.columns[at] for name, at in places.items()}
        self._id_at = _id_place(self.columns)

    def rows(self) -> Iterator[Row]:
        return map(self._filled, self._objects())

    def _filled(self, row: Row) -> Row:
        found, values = row.given, tuple(map(row.given.get, self.columns))
        kept = {key: found[key] for key in ("id", "metadata") if found.get(key) is not None}
        row = row._replace(
            given=kept, carried=found, cells=tuple(map(json_text, values)), values=values
        )
        if self._id_at is not None:
            row = row._replace(name=values[self._id_at])
        if absent := [key for key in self._keys.values() if key not in found]:
            return row._replace(error=row.error or RlxError(f"it has no key {absent[0]!r}"))
        used = {name: cell_text(found[key]) for name, key in self._keys.items()}
        given = kept | filled(self.template, used, self._folder)
        return row._replace(given=given, used=tuple(used.values()))


class Texts(Input):
    """Given as arguments. The id of each is its index."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._texts = texts

    def rows(self) -> Iterator[Row]:
        for index, text in enumerate(self._texts):
            yield Row(index, index + 1, {"id": index, "prompt": text}, called=f"text {index + 1}")


class TextLines(Input):
    """Each line that is not blank is a text."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self._stream, self._start, self._name = stream, stream.tell(), name

    def rows(self) -> Iterator[Row]:
        self._stream.seek(self._start)
        places, returns, previous = itertools.count(), 0, 0
        for line, decode in read_lines(self._stream, self._name):
            texts = decode().split("\n")  # several, if they end in a carriage return alone
            for number, text in enumerate(texts, line + returns):
                if text.strip():
                    gap, previous = number > previous + 1, number
                    yield Row(next(places), number, {"prompt": text}, follows_a_gap=gap)
            returns += len(texts) - 1


def noting_gaps(rows: Iterator[Row]) -> Iterator[Row]:
    """In a single column, a blank line may have been meant as an empty text."""
    first = ""
    for row in rows:
        if row.follows_a_gap and not first:
            first = row.where
        yield row
    if first:
        log.warning("blank lines are not rows; the first is above %s", first)


def _id_place(columns: Sequence[str]) -> int | None:
    names = columns if "id" in columns else [*map(folded, columns)]
    return names.index("id") if "id" in names else None
