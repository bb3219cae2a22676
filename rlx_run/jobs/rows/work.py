"""What one kind of job does with its rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rlx_run.jobs.rows.on_ray import Answer
from rlx_run.jobs.rows.output_formats import OutputFormat
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import Tally

Run = Callable[[Answer, Iterable[Row]], Iterator[Record]]  # here or on Ray


@dataclass(frozen=True)
class Work:
    prepare: Callable[[Run], Answer]  # may first run rows of its own
    form: OutputFormat
    parts: dict[str, str]  # what its records depend on, besides the model and the input
    checked: Callable[[Iterator[Row]], Iterator[Row]]  # sees all rows before any is run
    # Writes the real output from the file of all records, which is then kept beside it meanwhile.
    finish: Callable[[Path, Tally], None] | None = None
    old_parts: dict[str, str] = field(default_factory=dict)  # as a release may have spelled them
    facts: dict[str, Any] = field(default_factory=dict)  # for the note
    watch: Callable[[Row, Record], None] | None = None
    leaves_note: bool = False  # beside a finished output, by which `--resume` knows it is whole
    retries: bool = False  # the rows that failed
