"""`--retry-failed`: runs the failed rows of an output again, and puts their records in place."""

import itertools
import pickle
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import IO, Any

from rlx_run.files import replacing
from rlx_run.jobs.rows import output
from rlx_run.jobs.rows.output_formats import OutputFormat
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import error_of
from rlx_run.progress import Progress

BLOCK = 1 << 20


def retry_failed(
    path: Path,
    form: OutputFormat,
    rows: Iterator[Row],
    mended: Container[int],
    answer: Callable[[Iterator[Row]], Iterator[Record]],
    progress: Progress,
) -> int:
    """Returns how many were run. If it is interrupted, the rows that it has run are kept."""
    count, stopped = 0, None
    with replacing(path) as draft, path.open("rb") as old, tempfile.TemporaryFile() as patches:
        output.lock(old, path)
        with tempfile.TemporaryFile() as failed:
            start, total = len(form.header.encode()), 0
            for end, row, record in output.whole_records(old, path, form, rows, mended):
                if error_of(record) or record.get("finish_reason") == "length":
                    pickle.dump((start, end, row), failed)
                    total += 1
                start = end
            asked, answered = itertools.tee(_loaded(failed, total))
            try:
                for record in answer(row for _, _, row in asked):
                    start, end, row = next(answered)
                    pickle.dump((start, end, form.text(row, record).encode()), patches)
                    progress("Rows", count := count + 1, total)
            except KeyboardInterrupt as interrupt:
                stopped = interrupt
        with draft.open("wb") as new:
            old.seek(0)
            for start, end, text in _loaded(patches, count):
                while (left := start - old.tell()) > 0:
                    new.write(old.read(min(left, BLOCK)))
                new.write(text)
                old.seek(end)
            shutil.copyfileobj(old, new)
    if stopped:
        raise stopped
    return count


def _loaded(file: IO[bytes], count: int) -> Iterator[Any]:
    file.seek(0)
    return (pickle.load(file) for _ in range(count))
