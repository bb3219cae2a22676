"""The same job as Ray tasks, each for some rows. Ray places them, and runs again those it loses."""

import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from rlx_run.errors import Message, RlxError
from rlx_run.families import SAMPLING_BY_TYPE
from rlx_run.jobs.rows import identity
from rlx_run.jobs.rows.row import Record, Row
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.many import ahead
from rlx_run.runner.source import ModelSource

ROWS_IN_A_TASK = 64
TASKS_AHEAD = 3  # for each worker
RETRIES = 5
Answer = Callable[[LlamaBaseRunner, Iterable[Row]], Iterator[Record]]


def records_on_ray(
    address: str, model: ModelOptions, digest: str, answer: Answer, rows: Iterable[Row]
) -> Iterator[Record]:
    ray = _connect(address)
    try:
        sizes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
        threads = model.threads or min(filter(None, sizes), default=1)
        if not (workers := sum(size // threads for size in sizes)):
            raise RlxError(Message("no node of the cluster has {} CPUs; lower {threads}", threads))
        model = replace(
            model,
            threads=threads,
            lora=tuple(one._replace(**absolute(one, "path")) for one in model.lora),
            **absolute(model, "weights", "tokenizer", "config", "draft_weights", "mmproj"),
        )
        task = ray.remote(num_cpus=threads, max_retries=RETRIES)(_run_rows)
        rows = iter(rows)
        chunks = iter(lambda: list(itertools.islice(rows, ROWS_IN_A_TASK)), [])
        submitted = (task.remote(model, digest, answer, chunk) for chunk in chunks)
        for result in ahead(submitted, TASKS_AHEAD * workers):
            yield from ray.get(result)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", None) or error
        raise RlxError(Message("a Ray worker failed: {}", cause)) from None
    finally:
        ray.shutdown()


def _connect(address: str) -> Any:
    if address == "local":  # Ray would start a cluster, with a dashboard and usage reports
        raise RlxError(
            Message("{ray} joins a cluster that is running; for this machine alone, leave it out")
        )
    try:
        import ray
    except ImportError:
        raise RlxError(Message('{ray} needs Ray; install it with `pip install ".[ray]"`')) from None
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.CRITICAL)
    except (ConnectionError, ValueError, RuntimeError, ImportError) as error:
        raise RlxError(f"cannot join the Ray cluster at {address}: {error}") from None
    return ray


def absolute(options: object, *names: str) -> dict[str, Any]:
    """A worker has a working folder of its own."""
    values = {name: getattr(options, name) for name in names}
    return {k: str(Path(v).absolute()) for k, v in values.items() if v and os.path.exists(v)}  # noqa: PTH110


def _run_rows(model: ModelOptions, digest: str, answer: Answer, rows: list[Row]) -> list[Record]:
    return list(answer(_runner(model, digest), rows))


@lru_cache(1)
def _runner(model: ModelOptions, digest: str) -> LlamaBaseRunner:
    """Loaded once in each worker process."""
    source = ModelSource(model, sampling_by_type=SAMPLING_BY_TYPE)
    if identity.of_model(source, model) != digest:
        raise RlxError(f"its copy of {model.weights} differs from the one here")
    return LlamaBaseRunner(source, model, silent)
