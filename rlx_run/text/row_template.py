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
    def __init__(self, text: str) -> None:
        self._text = text
        found = (match[1] for match in PLACEHOLDER.finditer(text) if match[1] is not None)
        self.names = list(dict.fromkeys(found))
        if not self.names:
            raise UsageError(
                Message(
                    "{template} names no column, so every row would get the same prompt; put a "
                    'name in single braces, as in "Is this spam? {{text}}"'
                )
            )

    def places_in(self, columns: Sequence[str], file: str) -> dict[str, int]:
        """The column of each name."""
        doubled = {folded(name) for name in re.findall(r"\{\{([^{}]+)\}\}", self._text)}
        for name in doubled & {*map(folded, columns)} - {*map(folded, self.names)}:
            log.warning(
                Message("{{{{{}}}}} in {template} is plain text; the column is {{{}}}", name, name)
            )
        return {name: _place(name, columns, file) for name in self.names}

    def fill(self, cells: dict[str, str]) -> str:
        """A cell stays text, whatever braces it has. Its line ends become newlines."""

        def filled(match: re.Match[str]) -> str:
            return match[0][0] if match[1] is None else _with_newlines(cells[match[1]])

        return PLACEHOLDER.sub(filled, self._text)


class Column(Template):
    """One cell, as --column names it."""

    def __init__(self, name: str | None, takes_documents: bool = False) -> None:
        self.takes_documents = takes_documents
        self.names, self.is_default = [name or "text"], name is None

    def places_in(self, columns: Sequence[str], file: str) -> dict[str, int]:
        return {self.names[0]: named_place(self.names[0], columns, file, "column")}

    def fill(self, cells: dict[str, str]) -> str:
        return _with_newlines(cells[self.names[0]])


class AnyColumns(Template):
    """For a table that is read for its cells alone."""

    def __init__(self) -> None:
        self._text, self.names = "", []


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
