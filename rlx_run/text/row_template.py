"""`--template`: a prompt with {column} in the places of a row's cells."""

import re
from collections.abc import Sequence

from rlx_run.errors import Message, Option, UsageError, log
from rlx_run.options.base import did_you_mean

PLACEHOLDER = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def folded(name: str) -> str:
    """Letter case and spacing do not tell columns apart, unless two differ in nothing else."""
    return " ".join(name.casefold().split())


class Template:
    def __init__(self, text: str, picture_columns: Sequence[str] = ()) -> None:
        """The `picture_columns` that the text does not name come before it."""
        self._text, self.picture_columns = text, list(picture_columns)
        found = (match[1] for match in PLACEHOLDER.finditer(text) if match[1] is not None)
        self.names = list(dict.fromkeys(found))
        for name in reversed(self.picture_columns):
            if folded(name) not in map(folded, self.names):
                self._text, self.names = f"{{{name}}}{self._text}", [name, *self.names]

    def with_pictures(self, columns: Sequence[str]) -> "Template":
        return Template(self._text, [*self.picture_columns, *columns])

    def check_names_a_column(self) -> None:
        if not self.names:
            raise UsageError(
                Message(
                    "{template} names no column, so every row would get the same prompt; put a "
                    'name in single braces, as in "Is this spam? {{text}}"'
                )
            )

    def places_in(self, columns: Sequence[str], file: str) -> dict[str, int]:
        """The column of each name."""
        self.check_names_a_column()
        doubled = {folded(name) for name in re.findall(r"\{\{([^{}]+)\}\}", self._text)}
        for name in doubled & {*map(folded, columns)} - {*map(folded, self.names)}:
            log.warning(
                Message("{{{{{}}}}} in {template} is plain text; the column is {{{}}}", name, name)
            )
        return {name: _place(name, columns, file) for name in self.names}

    def fill(self, cells: dict[str, str]) -> tuple[str, list[tuple[int, str]]]:
        """The text, and for each of its pictures the place in it and the name of the column.

        A cell stays text, whatever braces it has. Its line ends become newlines.
        """
        are_pictures = {*map(folded, self.picture_columns)}
        text, done, pictures = "", 0, []
        for match in PLACEHOLDER.finditer(self._text):
            text, done, name = text + self._text[done : match.start()], match.end(), match[1]
            if name is None:
                text += match[0][0]
            elif folded(name) not in are_pictures:
                text += _with_newlines(cells[name])
            elif cells[name].strip():
                pictures.append((len(text), name))
        return text + self._text[done:], pictures


class Column(Template):
    """One cell, as --column names it."""

    def __init__(self, name: str | None, takes_documents: bool = False) -> None:
        self.takes_documents, self.picture_columns = takes_documents, []
        self.names, self.is_default = [name or "text"], name is None

    def places_in(self, columns: Sequence[str], file: str) -> dict[str, int]:
        return {self.names[0]: named_place(self.names[0], columns, file, "column")}

    def fill(self, cells: dict[str, str]) -> tuple[str, list[tuple[int, str]]]:
        return _with_newlines(cells[self.names[0]]), []


class AnyColumns(Template):
    """For a table that is read for its cells alone."""

    def __init__(self) -> None:
        super().__init__("")

    def check_names_a_column(self) -> None:
        pass


def _with_newlines(cell: str) -> str:
    return re.sub(r"\r\n?", "\n", cell)


def place_of(name: str, columns: Sequence[str], file: str) -> int | None:
    """Of the column with that name."""
    exact = [at for at, column in enumerate(columns) if column == name]
    places = exact or [at for at, column in enumerate(columns) if folded(column) == folded(name)]
    if len(places) > 1:
        raise UsageError(f"{file} has {len(places)} columns named {name!r}; rename all but one")
    return places[0] if places else None


def named_place(name: str, columns: Sequence[str], file: str, option: str) -> int:
    """Of the column that an option names."""
    if (place := place_of(name, columns, file)) is None:
        listed = ", ".join(filter(None, columns)) or "none"
        problem = "{} has no column {!r:.80}; give {} one of {}"
        raise UsageError(Message(problem, file, name, Option(option), listed))
    return place


def _place(name: str, columns: Sequence[str], file: str) -> int:
    if (place := place_of(name, columns, file)) is None:
        hint = did_you_mean(name, columns)
        if not hint and not re.fullmatch(r"[\w ]+", name):
            hint = "; for a plain brace, write {{ or }}"
        listed = ", ".join(filter(None, columns)) or "none"
        raise UsageError(
            Message(
                "{template} has {{{}}}, but the columns of {} are {}{}", name, file, listed, hint
            )
        )
    return place
