"""What a job's rows came to."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from rlx_run.jobs.rows.row import Record, Row

MOST_MENDED = 10_000


@dataclass
class SomeRows:
    """Any number of the input's rows, as a message names them."""

    first: str = ""
    count: int = 0

    def add(self, row: Row) -> None:
        self.first, self.count = self.first or row.where, self.count + 1

    def __str__(self) -> str:
        return self.first + (f" and {self.count - 1:,} more" if self.count > 1 else "")


@dataclass
class Tally:
    watch: Callable[[Row, Record], None] | None = None  # also sees every record, in order
    rows: int = 0
    kept: int = 0  # of them, from an earlier run
    failed: int = 0
    cut_short: int = 0  # of those that failed
    unreadable: int = 0  # likewise: the fault is in the input, which must be mended
    failed_places: list[int] = field(default_factory=list)  # of the first so many
    truncated: int = 0
    at_the_limit: SomeRows = field(default_factory=SomeRows)
    first_error: str = ""
    labels: Counter[str] = field(default_factory=Counter)
    masses: int = 0  # how many records have a `choice_mass`,
    total_mass: float = 0.0  # and the sum of those

    def count(self, row: Row, record: Record) -> None:
        self.rows += 1
        self.truncated += bool(record.get("truncated_tokens"))
        if error := error_of(record):
            self.failed += 1
            self.failed_places += [row.place] * (self.failed <= MOST_MENDED)
            self.cut_short += bool(record.get("cut_short"))
            self.unreadable += bool(row.error or row.is_blank)
            self.first_error = self.first_error or f"{row.where}: {error}"
        elif record.get("finish_reason") == "length":
            self.at_the_limit.add(row)
        elif record.get("choice_probabilities"):
            self.labels[record["text"].strip()] += 1
        if (mass := record.get("choice_mass")) is not None:
            self.masses, self.total_mass = self.masses + 1, self.total_mass + mass
        if self.watch:
            self.watch(row, record)


def error_of(record: Record) -> str:
    error = record.get("error") or ""
    return str(error.get("message") if isinstance(error, dict) else error)
