"""A file of records that a later run can continue, with a note beside it of what made them."""

import os
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from rlx_run.errors import Message, RlxError
from rlx_run.files import (
    PARTIAL,
    accessing,
    read_json_object,
    remembering_inputs,
    replacing,
    to_json,
    when_closed,
)
from rlx_run.jobs.rows.output_formats import OutputFormat
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import Tally

VERSION_KEY, NOTE_VERSION = "rlx-run batch", 2
START_AGAIN = Message("choose another {output}, or start again with {overwrite}")
MODEL_PARTS = "model (its weights, {lora}, {quantize}, {packed}, {kv_type} or {device})"
PRIVATE = 0o600  # for the files beside an output, which hold a template or results


def unfinished_file(target: Path) -> Path:
    """Holds the records of an output that can be written only when they are all there."""
    return target.with_name(target.name + PARTIAL)


def check_free(target: Path, kept: Path, resume: bool, overwrite: bool) -> None:
    """`kept` is the file of its records, which may be the target itself."""
    with accessing(target, "write"):
        if kept.exists() and not (resume or overwrite):
            problem = "{} exists already; pass {resume} to continue it, or {overwrite}"
            raise RlxError(Message(problem, target if target.exists() else kept))
        is_finished = target.exists() and not kept.exists()
        if is_finished and not (overwrite or (resume and note_of(target).exists())):
            problem = "{} exists already, and is whole; pass {overwrite} to replace it"
            raise RlxError(Message(problem, target))


@contextmanager
def continuing(
    path: Path,
    form: OutputFormat,
    job: dict[str, str],
    facts: dict[str, Any],
    resume: bool,
    rows: Iterator[Row],
    tally: Tally,
    is_private: bool,
) -> Iterator[Callable[[str], None]]:
    """Yields what adds a line. The rows that have their records are first taken, and counted.

    The note holds the `job`, which a later run must match, and `facts`, which it need not.
    """
    note = note_of(path)
    opener = partial(os.open, mode=PRIVATE if is_private else 0o666)
    with accessing(path, "write"), open(path, "a+b", opener=opener) as file:
        lock(file, path)
        if is_private:
            _make_private(path)
        if resume and file.tell() > 0:
            check_same(job, path)
            size = 0
            for size, row, record in whole_records(file, path, form, rows):  # noqa: B007
                tally.count(row, record)
            file.truncate(size)
        else:
            if note.exists() and VERSION_KEY not in read_json_object(note):
                raise RlxError(
                    Message("{} is in the way; move it, or choose another {output}", note)
                )
            file.truncate(0)
            write_note(job | facts, path)

        def write(line: str) -> None:
            file.write(line.encode())
            file.flush()

        if file.seek(0, os.SEEK_END) == 0:
            write(form.header)
        yield write
        os.fsync(file.fileno())


def remove(path: Path) -> None:
    with accessing(path, "remove"):
        when_closed(path.unlink)
        when_closed(partial(note_of(path).unlink, missing_ok=True))


def note_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")


def read_note(path: Path) -> dict[str, Any]:
    """That of a job which has begun, or else nothing."""
    with accessing(path, "write"):
        has_begun = path.exists() and path.stat().st_size and note_of(path).is_file()
    with remembering_inputs():  # The note is no input of the command, which may write it again.
        return read_json_object(note_of(path)) if has_begun else {}


def write_note(job: dict[str, Any], path: Path) -> None:
    _make_private(note := note_of(path))
    with replacing(note, PRIVATE) as draft:
        draft.write_bytes(f"{to_json({VERSION_KEY: NOTE_VERSION, **job}, indent=2)}\n".encode())


def _make_private(path: Path) -> None:
    with suppress(OSError):  # It may not exist yet, and some file systems have no modes.
        path.chmod(PRIVATE)


def lock(file: BinaryIO, path: Path) -> None:
    """The lock is on the file itself, so it covers every name, and ends with a killed process."""
    try:
        if sys.platform == "win32":
            from rlx_run import windows

            windows.lock(file.fileno())
        else:
            import fcntl

            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise RlxError(f"another job is writing {path}") from None


def check_same(job: dict[str, str], path: Path) -> None:
    if not (note := note_of(path)).is_file():
        raise RlxError(Message("{} cannot be resumed without {}; {}", path, note.name, START_AGAIN))
    written = read_json_object(note)
    names = job | {name: None for name in written if name.startswith("--")}  # flags since dropped
    if different := [name for name in names if written.get(name) != job.get(name)]:
        parts = " and ".join(MODEL_PARTS if name == "model" else name for name in different)
        raise RlxError(Message(f"{{}} was begun with a different {parts}; {{}}", path, START_AGAIN))


def whole_records(
    file: BinaryIO, path: Path, form: OutputFormat, rows: Iterator[Row], mended: Container[int] = ()
) -> Iterator[tuple[int, Row, Record]]:
    """Each one, with its row and the place where it ends. Only the last can have been torn.

    The rows at the `mended` places may have changed, and their records count as failures.
    """
    header, line = form.header.encode(), 1 + form.header.count("\n")
    file.seek(0)
    if not header.startswith(file.read(len(header))):
        raise RlxError(
            Message("the first row of {} has been changed; start again with {overwrite}", path)
        )
    size = len(header)
    for written, content in form.written(file):
        if content is None:
            if file.read(1):
                raise RlxError(f"line {line} of {path} is damaged; cut the file there")
            break
        if (row := next(rows, None)) and row.place in mended:
            record: Record | None = row.failure("it is to be run again")
        else:
            record = form.record_of(content, row) if row else None
        if row is None or record is None:
            raise RlxError(
                f"line {line} of {path} is not the record of the input's next row; "
                "cut the file there"
            )
        size, line = size + len(written), line + written.count(b"\n")
        yield size, row, record
