"""The life of a job's output file: begun, resumed or retried, and finished."""

import hashlib
import itertools
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rlx_run.errors import Message, RlxError
from rlx_run.files import accessing, check_not_an_input
from rlx_run.jobs.rows import identity, output
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.retry import retry_failed
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.jobs.rows.tally import Tally
from rlx_run.jobs.rows.upgrade import upgrade
from rlx_run.jobs.rows.work import Work
from rlx_run.options.commands import JobOptions
from rlx_run.progress import Progress

Answering = Callable[[Iterator[Row]], Iterator[Record]]
# In the note: the places of the rows that failed, and the digest of the input without those.
FAILED, OTHERS = "failed", "other rows"


class JobFile:
    def __init__(
        self,
        target: Path,
        work: Work,
        given: Input,
        parts: dict[str, str],
        options: JobOptions,
        total: int,
    ) -> None:
        """`parts` are all that its records depend on, and `total` is the number of its rows."""
        self._target, self._work, self._given, self._parts = target, work, given, parts
        self._kept = output.unfinished_file(target) if work.finish else target
        self._resumes, self._total = options.resume or work.retries, total
        self._limit = total if total == options.limit else None
        for path in (target, self._kept, output.note_of(self._kept), output.note_of(target)):
            check_not_an_input(path, "output")

    def is_whole(self) -> bool:
        """Whether this job has written its target already, and has no records left beside it."""
        if not self._resumes or self._kept.exists() or not self._target.exists():
            return False
        output.check_same(self._parts, self._target)
        if self._work.watch:
            problem = "{} is whole, and its records are gone; to score it again, pass {overwrite}"
            raise RlxError(Message(problem, self._target))
        return True

    @contextmanager
    def continuing(
        self, answer: Answering, tally: Tally, progress: Progress
    ) -> Iterator[tuple[Iterator[Row], Callable[[str], None]]]:
        """Yields the rows that are left, and what writes their records."""
        work, kept, parts, retried = self._work, self._kept, self._parts, 0
        if self._resumes and output.read_note(kept):
            self._check_unedited()
            upgrade(kept, work.form, parts, work.old_parts, self._given, answer)
            self._lift_limit()
            if work.retries:
                retried = self._retry(answer, progress)
        rows, facts = self._rows(self._total), work.facts | {"rows": self._limit}
        is_private = work.finish is not None
        with output.continuing(
            kept, work.form, parts, facts, self._resumes, rows, tally, is_private
        ) as write:
            tally.kept = tally.rows - retried
            yield rows, write
            self._note_failures(tally.failed_places)
            if work.finish:
                work.finish(kept, tally)
        if work.finish:
            self._tidy(may_go_on=bool(self._limit or tally.failed or tally.at_the_limit.count))

    def _rows(self, count: int) -> Iterator[Row]:
        return itertools.islice(self._given.rows(), count)

    def _retry(self, answer: Answering, progress: Progress) -> int:
        """The rows that failed may have been mended, if all the others are as they were."""
        kept, parts, note = self._kept, self._parts, output.read_note(self._kept)
        mended = set[int]()
        if note.get("input") != parts.get("input") and isinstance(note.get(FAILED), list):
            mended = {place for place in note[FAILED] if isinstance(place, int)}
            if note.get(OTHERS) != self._input_digest(mended):
                problem = "since {} was begun, rows that did not fail were changed or moved; {}"
                raise RlxError(Message(problem, self._target, output.START_AGAIN))
        output.check_same(parts | ({"input": note.get("input", "")} if mended else {}), kept)
        if mended:  # If this is interrupted, the records belong to neither input.
            output.write_note(note | {"input": ""}, kept)
        count = retry_failed(
            kept, self._work.form, self._rows(self._total), mended, answer, progress
        )
        output.write_note(note | parts, kept)
        return count

    def _note_failures(self, places: list[int]) -> None:
        note = output.read_note(self._kept)
        new = {key: value for key, value in note.items() if key not in (FAILED, OTHERS)}
        if places and not self._given.is_streamed:
            with suppress(RlxError):  # The input may be gone by now.
                others = self._input_digest(set(places))
                if identity.of_input(self._rows(self._total))[0] == self._parts["input"]:
                    new |= {FAILED: places, OTHERS: others}
        if new != note:
            output.write_note(new, self._kept)

    def _input_digest(self, without: Container[int]) -> str:
        rows = self._rows(self._total)
        blanked = (row._replace(given={}) if row.place in without else row for row in rows)
        return identity.of_input(blanked)[0]

    def _lift_limit(self) -> None:
        """A job that `--limit` ended early may go on to more rows."""
        note = output.read_note(self._kept)
        if not isinstance(count := note.get("rows"), int) or count < 0 or count == self._total:
            return
        if self._limit and self._limit < count:
            problem = "{} was begun with a {limit} of {}; {}"
            raise RlxError(Message(problem, self._target, count, output.START_AGAIN))
        first, _ = identity.of_input(self._rows(count))
        output.check_same(self._parts | {"input": first}, self._kept)
        output.write_note(note | {"input": self._parts["input"], "rows": self._limit}, self._kept)

    def _check_unedited(self) -> None:
        written = output.read_note(self._kept).get("output")
        if written and self._target.exists() and written != self._digest():
            raise RlxError(
                f"{self._target} was changed after this job last ran, and would be written anew; "
                "move it away first"
            )

    def _tidy(self, may_go_on: bool) -> None:
        note = output.read_note(self._kept)
        if may_go_on:
            output.write_note(note | {"output": self._digest()}, self._kept)
            return
        if self._work.leaves_note:
            output.write_note(note | self._parts, self._target)
        output.remove(self._kept)

    def _digest(self) -> str:
        with accessing(self._target, "write"), self._target.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
