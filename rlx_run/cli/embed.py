"""`embed` and `rerank`."""

import os
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rlx_run.cli import terminal
from rlx_run.cli.jobs import job_target, log_rows
from rlx_run.errors import Message, PromptTooLongError, RlxError, UsageError, log
from rlx_run.families import FAMILIES
from rlx_run.files import STDIN, is_terminal, to_json
from rlx_run.options.commands import ChunkOptions, ReportOptions, TextFileOptions, TopOptions
from rlx_run.options.generation import EmbeddingOptions, RerankOptions, VectorOptions
from rlx_run.options.loading import ModelOptions

if TYPE_CHECKING:
    from rlx_run.jobs.rows.row import Row
    from rlx_run.runner.embedder import Embedded

OUTPUT_SUFFIXES = (".npy", ".jsonl", ".ndjson")


def embed(
    model: ModelOptions,
    task: VectorOptions,
    options: TextFileOptions,
    split: ChunkOptions,
    output: ReportOptions,
) -> None:
    """Turn texts into vectors, for search.

    rlx-run embed sentence-transformers/all-MiniLM-L6-v2 "First text" "Second text" --json
    rlx-run embed MODEL -i lines.txt -o vectors.npy
    rlx-run embed MODEL -i reviews.csv --column body -o vectors.jsonl --truncate
    rlx-run embed MODEL -i documents/ -o passages.jsonl --chunk
    """
    if split.chunk and task.truncate:
        raise UsageError(Message("{chunk} cannot be used with {truncate}"))
    try:
        if options.output:
            return _to_file(model, task, options, output, split.chunk)
        rows, result = _in_memory(model, task, options, split.chunk)
    except PromptTooLongError as error:
        raise RlxError(Message("{}. {chunk} splits it into passages", error)) from None
    passages = [row.given["passage"] for row in rows] if split.chunk else []
    if output.json:
        found = {"embeddings": result.rows.tolist(), "tokens": result.tokens}
        return terminal.write_json(found | ({"passages": passages} if split.chunk else {}))
    lines: list[Any] = result.rows.tolist()
    if split.chunk:
        lines = [one | {"embedding": row} for one, row in zip(passages, lines, strict=True)]
    return terminal.write("".join(to_json(line) + "\n" for line in lines))


def rerank(
    model: ModelOptions,
    task: RerankOptions,
    top: TopOptions,
    options: TextFileOptions,
    output: ReportOptions,
) -> None:
    """Sort documents by how well they answer a query.

    rlx-run rerank cross-encoder/ms-marco-MiniLM-L6-v2 --query "Who wrote it?" "One" "Another"
    rlx-run rerank MODEL --query "Who wrote it?" -i lines.txt --top 5
    """
    if options.output:
        if top.top:
            raise UsageError(
                Message("{top} cannot be used with {output}, which has a score for each row")
            )
        return _to_file(model, task, options, output)
    rows, result = _in_memory(model, task, options)
    # A folder's documents are shown by their paths.
    is_folder = options.input is not None and os.path.isdir(options.input)  # noqa: PTH112 - never raises
    texts, ranked = (
        [row.id if is_folder else row.given["prompt"] for row in rows],
        result.ranked(top.top),
    )
    if output.json:
        return terminal.write_json({"results": ranked})
    lines = (
        f"{one['relevance_score']:.4f}\t{one['index']}\t{' '.join(texts[one['index']].split())}\n"
        for one in ranked
    )
    return terminal.write("".join(lines))


def _in_memory(
    model: ModelOptions, task: EmbeddingOptions, options: TextFileOptions, chunk: bool = False
) -> tuple[list["Row"], "Embedded"]:
    from rlx_run.jobs.embed import Passages, all_rows, reading_texts
    from rlx_run.jobs.rows.inputs import Texts

    model.required_weights()
    if clash := options.changed("resume", "overwrite", "ray"):
        raise UsageError(Message("{} needs {output}", clash[0]))
    name = "the arguments" if options.text else _input_of(options)
    with (
        nullcontext(Texts(options.text))
        if options.text
        else reading_texts(name, options, chunk) as given
    ):
        rows = [] if chunk else all_rows(given, name, options.limit)
        builder = FAMILIES["run"].builder(**vars(model)).progress(terminal.progress)
        with builder.build_for(task.USE) as runner:
            if chunk:
                rows = all_rows(Passages(given, runner.embedder.framer, task), name, options.limit)
            texts = [row.given["prompt"] for row in rows]
            names = [] if options.text else [row.where for row in rows]
            return rows, runner.embedder.embed(texts, task, names, terminal.progress)


def _to_file(
    model: ModelOptions,
    task: EmbeddingOptions,
    options: TextFileOptions,
    output: ReportOptions,
    chunk: bool = False,
) -> None:
    from rlx_run.jobs.embed import embed_file

    model.required_weights()
    if options.text or output.json:
        raise UsageError(
            Message("{output} takes the rows of {input}, and neither texts nor {json}")
        )
    if options.output != STDIN and Path(str(options.output)).suffix.lower() not in OUTPUT_SUFFIXES:
        raise UsageError(
            Message("{output} must end in .npy or .jsonl, or be - for JSON Lines on stdout")
        )
    started, name = time.perf_counter(), _input_of(options)
    with job_target(name, options.output, options) as target:
        tally = embed_file(model, task, options, name, chunk, target, terminal.progress)
    log_rows(tally, started)
    if tally.truncated:
        log.warning("--truncate cut %s of the texts", f"{tally.truncated:,}")


def _input_of(options: TextFileOptions) -> str:
    if options.input is None and (sys.stdin is None or is_terminal(sys.stdin)):
        raise UsageError(
            Message("no text was given; add some after the model, or pass {input} a file")
        )
    return options.input or STDIN
