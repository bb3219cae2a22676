"""A file of records that a later run can continue, with a note beside it of what made them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import BinaryIO

from rlx_run.errors import Message, RlxError
from rlx_run.files import accessing, read_json_object, replacing, to_json
from rlx_run.jobs.rows.output_formats import OutputFormat
from rlx_run.jobs.rows.row import Record, Row

VERSION_KEY, NOTE_VERSION = "rlx-run batch", 2
START_AGAIN = Message("choose another {output}, or start again with {overwrite}")
MODEL_PARTS = "model (its weights, {lora}, {quantize}, {packed}, {kv_type} or {device})"
PRIVATE = 0o600  # for the files beside an output, which hold a template or results


@dataclass
class Lines:
    """Any number of the input's lines, as a message names them."""

    first: int = 0
    count: int = 0

    def add(self, line: int) -> None:
        self.first, self.count = self.first or line, self.count + 1

    def __str__(self) -> str:
        return f"line {self.first}" + (f" and {self.count - 1:,} more" if self.count > 1 else "")


@dataclass
class Tally:
    rows: int = 0
    kept: int = 0  # of them, from an earlier run
    failed: int = 0
    cut_short: int = 0  # of those that failed
    truncated: int = 0
    at_the_limit: Lines = field(default_factory=Lines)
    first_error: str = ""

    def count(self, row: Row, record: Record) -> None:
        self.rows += 1
        self.truncated += bool(record.get("truncated_tokens"))
        if error := record.get("error"):
            self.failed += 1
            self.cut_short += bool(record.get("cut_short"))
            message = error.get("message") if isinstance(error, dict) else error
            self.first_error = self.first_error or f"line {row.line}: {message}"
        elif record.get("finish_reason") == "length":
            self.at_the_limit.add(row.line)


def check_free(path: Path, resume: bool, overwrite: bool) -> None:
    with accessing(path, "write"):
        if path.exists() and not (resume or overwrite):
            raise RlxError(
                Message("{} exists already; pass {resume} to continue it, or {overwrite}", path)
            )


@contextmanager
def continuing(
    path: Path,
    form: OutputFormat,
    job: dict[str, str],
    resume: bool,
    rows: Iterator[Row],
    tally: Tally,
    is_private: bool,
) -> Iterator[Callable[[str], None]]:
    """Yields what adds a line. The rows that have their records are first taken, and counted."""
    note = note_of(path)
    opener = partial(os.open, mode=PRIVATE if is_private else 0o666)
    with accessing(path, "write"), open(path, "a+b", opener=opener) as file:
        lock(file, path)
        if is_private:
            _make_private(path)
        if resume and file.tell() > 0:
            check_same(job, path)
            file.truncate(_count_whole(file, path, form, rows, tally))
        else:
            if note.exists() and VERSION_KEY not in read_json_object(note):
                raise RlxError(
                    Message("{} is in the way; move it, or choose another {output}", note)
                )
            file.truncate(0)
            write_note(job, path)

        def write(line: str) -> None:
            file.write(line.encode())
            file.flush()

        if file.seek(0, os.SEEK_END) == 0:
            write(form.header)
        yield write
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    with accessing(path, "remove"):
        path.unlink()
        note_of(path).unlink(missing_ok=True)


def note_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")


def write_note(job: dict[str, str], path: Path) -> None:
    _make_private(note := note_of(path))
    with replacing(note, PRIVATE) as draft:
        draft.write_text(to_json({VERSION_KEY: NOTE_VERSION, **job}, indent=2) + "\n", "utf-8")


def _make_private(path: Path) -> None:
    with suppress(OSError):  # It may not exist yet, and some file systems have no modes.
        path.chmod(PRIVATE)


def lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RlxError(f"another job is writing {path}") from None


def check_same(job: dict[str, str], path: Path) -> None:
    if not (note := note_of(path)).is_file():
        raise RlxError(Message("{} cannot be resumed without {}; {}", path, note.name, START_AGAIN))
    written = read_json_object(note)
    if different := [name for name, digest in job.items() if written.get(name) != digest]:
        parts = " and ".join(MODEL_PARTS if name == "model" else name for name in different)
        raise RlxError(Message(f"{{}} was begun with a different {parts}; {{}}", path, START_AGAIN))


def _count_whole(
    file: BinaryIO, path: Path, form: OutputFormat, rows: Iterator[Row], tally: Tally
) -> int:
    """The size of the header and the records that are whole. Only the last can have been torn."""
    header, line = form.header.encode(), 1 + form.header.count("\n")
    file.seek(0)
    if not header.startswith(start := file.read(len(header))):
        raise RlxError(
            Message("the first row of {} has been changed; start again with {overwrite}", path)
        )
    size = len(header) if start == header else 0
    for written, content in form.written(file):
        if content is None:
            if file.read(1):
                raise RlxError(f"line {line} of {path} is damaged; cut the file there")
            break
        if (row := next(rows, None)) is None or (record := form.record_of(content, row)) is None:
            raise RlxError(
                f"line {line} of {path} is not the record of the input's next row; "
                "cut the file there"
            )
        tally.count(row, record)
        size, line = size + len(written), line + written.count(b"\n")
    return size
