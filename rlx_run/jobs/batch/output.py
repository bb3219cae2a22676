"""A file of records that a later run can continue, with a note beside it of what made them."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from rlx_run.errors import RlxError, log
from rlx_run.files import accessing, check_not_an_input, read_json_object, replacing, to_json
from rlx_run.jobs.batch.output_formats import OutputFormat
from rlx_run.jobs.batch.rows import Record, Row

NOTE_VERSION = 1
LATER_PARTS = ("tokenizer",)  # which the first release did not write


@dataclass
class Tally:
    rows: int = 0
    kept: int = 0  # of them, from an earlier run
    failed: int = 0
    cut_short: int = 0
    out_of_memory: int = 0
    truncated: int = 0
    first_error: str = ""

    def count(self, record: Record) -> None:
        self.rows += 1
        self.cut_short += "cut_short" in record
        self.out_of_memory += "out_of_memory" in record
        self.truncated += bool(record.get("truncated_tokens"))
        if error := record.get("error"):
            self.failed += 1
            message = error.get("message") if isinstance(error, dict) else error
            self.first_error = self.first_error or f"line {record.get('line')}: {message}"


def check_free(path: Path, resume: bool, overwrite: bool) -> None:
    with accessing(path, "write"):
        if path.exists() and not (resume or overwrite):
            raise RlxError(f"{path} exists already; pass --resume to continue it, or --overwrite")


@contextmanager
def continuing(
    path: Path,
    form: OutputFormat,
    job: dict[str, str],
    resume: bool,
    rows: Iterator[Row],
    tally: Tally,
) -> Iterator[Callable[[str], None]]:
    """Yields what adds a line. The rows that have their records are first taken, and counted."""
    note = _note_of(path)
    for target in (path, note):
        check_not_an_input(target, "--output")
    with accessing(path, "write"), path.open("a+b") as file:
        _lock(file, path)
        if resume and file.tell() > 0:
            _check_same(note, job, path)
            file.truncate(_count_whole(file, path, form, rows, tally))
        else:
            if note.exists() and "rlx-run batch" not in read_json_object(note):
                raise RlxError(f"{note} is in the way; move it, or choose another --output")
            file.truncate(0)
            with replacing(note) as draft:
                draft.write_text(to_json({"rlx-run batch": NOTE_VERSION, **job}, indent=2) + "\n")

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
        _note_of(path).unlink(missing_ok=True)


def _note_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.job")


def _lock(file: BinaryIO, path: Path) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RlxError(f"another job is writing {path}") from None


def _check_same(note: Path, job: dict[str, str], path: Path) -> None:
    remedy = "choose another --output, or start again with --overwrite"
    if not note.is_file():
        raise RlxError(f"{path} cannot be resumed without {note.name}; {remedy}")
    written = read_json_object(note)
    earlier = {name: job[name] for name in LATER_PARTS} | written
    if different := [name for name, digest in job.items() if earlier.get(name) != digest]:
        named = {
            "model": "model (its weights, --lora, --quantize, --packed, --kv-type or --device)"
        }
        parts = " and ".join(named.get(name, name) for name in different)
        raise RlxError(f"{path} was begun with a different {parts}; {remedy}")
    if earlier != written:
        log.warning(
            "%s was begun by a release that got some results wrong, --choice among them; if "
            "docs/upgrading.md lists any that it holds, start again with --overwrite",
            path,
        )


def _count_whole(
    file: BinaryIO, path: Path, form: OutputFormat, rows: Iterator[Row], tally: Tally
) -> int:
    """The size of the header and the records that are whole. Only the last can have been torn."""
    header, line = form.header.encode(), 1 + form.header.count("\n")
    file.seek(0)
    if not header.startswith(start := file.read(len(header))):
        raise RlxError(f"the first row of {path} has been changed; start again with --overwrite")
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
        tally.count(record)
        size, line = size + len(written), line + written.count(b"\n")
    return size
