"""`embed` and `rerank`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rlx_run.cli import terminal
from rlx_run.cli.batch import job_files, log_rows
from rlx_run.cli.inputs import STDIN
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.families import FAMILIES
from rlx_run.files import to_json
from rlx_run.options.commands import ReportOptions, TextFileOptions, TopOptions
from rlx_run.options.generation import EmbeddingOptions, RerankOptions, VectorOptions
from rlx_run.options.loading import ModelOptions

if TYPE_CHECKING:
    from rlx_run.runner.embedder import Embedded

OUTPUT_SUFFIXES = (".npy", ".jsonl", ".ndjson")


def embed(
    model: ModelOptions, task: VectorOptions, options: TextFileOptions, output: ReportOptions
) -> None:
    """Turn texts into vectors, for search.

    rlx-run embed sentence-transformers/all-MiniLM-L6-v2 "First text" "Second text" --json
    rlx-run embed MODEL -i lines.txt -o vectors.npy
    rlx-run embed MODEL -i reviews.csv --column body -o vectors.jsonl --truncate
    """
    if options.output:
        return _to_file(model, task, options, output)
    _, result = _in_memory(model, task, options)
    if output.json:
        return terminal.write_json({"embeddings": result.rows.tolist(), "tokens": result.tokens})
    return terminal.write("".join(to_json(row.tolist()) + "\n" for row in result.rows))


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
    texts, result = _in_memory(model, task, options)
    ranked = result.ranked(top.top)
    if output.json:
        return terminal.write_json({"results": ranked})
    lines = (
        f"{one['relevance_score']:.4f}\t{one['index']}\t{' '.join(texts[one['index']].split())}\n"
        for one in ranked
    )
    return terminal.write("".join(lines))


def _in_memory(
    model: ModelOptions, task: EmbeddingOptions, options: TextFileOptions
) -> tuple[list[str], "Embedded"]:
    model.required_weights()
    if clash := options.changed("resume", "overwrite", "ray"):
        raise UsageError(Message("{} needs {output}", clash[0]))
    texts, names = list(options.text), list[str]()
    if not texts:
        from rlx_run.jobs.embed import read_texts

        with job_files(name := _input_of(options)) as stream:
            texts, names = read_texts(stream, name, options.column)
    builder = FAMILIES["run"].builder(**vars(model)).progress(terminal.progress)
    with builder.build_for(task.USE) as runner:
        return texts, runner.embedder.embed(texts, task, names, terminal.progress)


def _to_file(
    model: ModelOptions,
    task: EmbeddingOptions,
    options: TextFileOptions,
    output: ReportOptions,
) -> None:
    from rlx_run.jobs.embed import embed_file, unfinished_file
    from rlx_run.jobs.rows.output import check_free

    model.required_weights()
    if options.text or output.json:
        raise UsageError(
            Message("{output} takes the rows of {input}, and neither texts nor {json}")
        )
    target = None if options.output == STDIN else Path(str(options.output))
    if target and target.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UsageError(
            Message("{output} must end in .npy or .jsonl, or be - for JSON Lines on stdout")
        )
    started, name = time.perf_counter(), _input_of(options)
    with job_files(name, target, options.resume, options.overwrite) as stream:
        if target:
            check_free(kept := unfinished_file(target), options.resume, options.overwrite)
            if target.exists() and not (options.overwrite or kept.exists()):
                raise RlxError(
                    Message(
                        "{} exists already, and is whole; pass {overwrite} to replace it", target
                    )
                )
        tally = embed_file(
            model, task, options, name, stream, target or terminal.write, terminal.progress
        )
    log_rows(tally, started)
    if tally.truncated:
        log.warning("--truncate cut %s of the texts", f"{tally.truncated:,}")


def _input_of(options: TextFileOptions) -> str:
    if options.input is None and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError(
            Message("no text was given; add some after the model, or pass {input} a file")
        )
    return options.input or STDIN
