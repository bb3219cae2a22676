"""Brings an output that an earlier release began up to date, so that it can be resumed."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rlx_run.errors import Message, RlxError
from rlx_run.files import accessing, replacing
from rlx_run.jobs.rows import cuts, output
from rlx_run.jobs.rows.inputs import Input
from rlx_run.jobs.rows.output_formats import Csv, OutputFormat
from rlx_run.jobs.rows.row import NO_TEXT, Record, Row

ROWS_TO_REPEAT = 8  # of each set of keys that the input's lines have
MOST_REPEATED = 64
# These show how a model was asked and how it scored. A sampled text may differ, and be as good.
COMPARED = ("prompt_token_ids", "choice_probabilities", "values")


def upgrade(
    path: Path,
    form: OutputFormat,
    job: dict[str, str],
    old_parts: dict[str, str],
    given: Input,
    answer: Callable[[Iterator[Row]], Iterator[Record]],
) -> None:
    """Refuses a job whose rows are now read or answered differently, and mends any other."""
    with accessing(path, "write"):
        if isinstance(form, Csv):
            with path.open("rb") as file:
                form.follow(file)
        if (written := output.read_note(path)).get(output.VERSION_KEY) != 1:
            return
        if written.get("input") != job["input"]:
            cause = (
                "was begun with a different input, or by an earlier release that found "
                "different rows in it"
            )
            raise _refusal(path, cause)
        same = job | dict(part for part in old_parts.items() if part in written.items())
        if "tokenizer" not in written:  # which the first release did not write
            del same["tokenizer"]
        output.check_same(same, path)
        with replacing(path) as draft, path.open("rb") as old, draft.open("wb") as new:
            output.lock(old, path)
            sample = _copy_mended(old, new, form, given, path)
            records = list(answer(row for row, _ in sample)) if sample else []
            for (row, kept), record in zip(sample, records, strict=True):
                now = form.text(row, record) if isinstance(form, Csv) else record
                if _compared(form, kept) != _compared(form, now):
                    raise _refusal(
                        path,
                        "was begun by an earlier release, "
                        f"whose result for line {row.line} has since been corrected",
                    )
        output.write_note(job, path)


def _refusal(path: Path, cause: str) -> RlxError:
    return RlxError(Message("{} {}; {}", path, cause, output.START_AGAIN))


def _copy_mended(
    old: BinaryIO, new: BinaryIO, form: OutputFormat, given: Input, path: Path
) -> list[tuple[Row, Any]]:
    """Returns some rows of each kind, with their records. What is torn is copied as it is."""
    kinds: dict[frozenset[str], list[tuple[Row, Any]]] = {}
    written, rows = form.written(old), given.rows()
    if isinstance(form, Csv):
        data, content = next(written)
        new.write(data if content is None else form.header.encode())
    for data, content in written:
        if content is not None and (row := next(rows, None)):
            if (text := _mended(form, row, content)) is None:
                raise _refusal(path, f"does not have the record of line {row.line} in its place")
            data, kind = text.encode(), kinds.setdefault(frozenset(row.given), [])
            if len(kind) < ROWS_TO_REPEAT and not row.is_blank and any(_compared(form, content)):
                kind.append((row, content))
        new.write(data)
    return list(itertools.islice(itertools.chain(*kinds.values()), MOST_REPEATED))


def _mended(form: OutputFormat, row: Row, content: Any) -> str | None:
    """With the row's own id, no formula, and an error if its answer was cut or invented."""
    is_invented = row.is_blank and bool(row.used)
    if isinstance(form, Csv):
        cells, start = form.cells_of(content), len(row.cells)
        own = form.carried(row.cells)
        if form.line(form.carried(cells[:start])) != form.line(own):
            return None
        return form.text(row, {"error": NO_TEXT}) if is_invented else form.line(own + cells[start:])
    if content.get("custom_id", content.get("id")) not in (row.id, row.line):
        return None
    if is_invented and "text" in content:
        return form.text(row, row.failure(NO_TEXT))
    if why := cuts.why_unusable(content, "cut_short" in content):
        error = {"code": "cut_short", "message": why} if row.is_openai else why
        content = content | {"cut_short": True, "error": error}
    return form.text(row, content if row.is_openai else content | {"id": row.id})


def _compared(form: OutputFormat, content: Any) -> list[Any]:
    if isinstance(form, Csv):
        added = form.cells_of(content)[-len(form.added.names) :]
        return added[1:2] if form.added.has_probability else []
    return [content.get(key) for key in COMPARED]
