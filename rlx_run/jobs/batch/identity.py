"""Digests of all that a job's answers depend on. They are the same on any machine."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import numpy as np

from rlx_run.errors import RlxError
from rlx_run.files import expanded, read_text
from rlx_run.jobs.batch.rows import Job, Row
from rlx_run.native import ARITHMETIC_VERSION, core
from rlx_run.options import ModelOptions
from rlx_run.runner.source import ModelSource
from rlx_run.text.template import read_template

MAY_NAME_A_FILE = ("schema", "grammar", "tools", "chat_template")


def of_input(rows: Iterable[Row]) -> tuple[str, int]:
    """With the files that its lines name. Also returns the number of rows."""
    digest, count, of_file = hashlib.sha256(), 0, lru_cache(_of_file)
    for row in rows:
        named = (row.given.get(key) for key in MAY_NAME_A_FILE)
        files = [of_file(name) for name in named if isinstance(name, str)]
        digest.update(ascii((row.given, files)).encode())
        count += 1
    return digest.hexdigest(), count


def _of_file(name: str) -> str | None:
    with suppress(RlxError, OSError, ValueError):
        if expanded(name).is_file():
            return hashlib.sha256(read_text(expanded(name)).encode()).hexdigest()
    return None


def of_model(source: ModelSource, options: ModelOptions) -> str:
    """Reads every weight."""
    settings = (ARITHMETIC_VERSION, source.config, options.quantize, options.packed, options.device)
    digest = hashlib.sha256(repr(settings).encode())
    for name, tensor in sorted(source.checkpoint.read_tensors().items()):
        digest.update(f"{name} {tensor.type.name}".encode())
        for _, slab in tensor.slabs():
            digest.update(np.ascontiguousarray(slab).data)
    for key, value in sorted(source.checkpoint.read_vocabulary().items()):
        if key.startswith("tokenizer."):
            listed = (
                list(value) if isinstance(value, core.StringTable) else np.array(value).tolist()
            )
            digest.update(ascii((key, listed)).encode())
    return digest.hexdigest()


def of_options(job: Job, model: ModelOptions) -> str:
    options = vars(job.options) | vars(job.framing) | {"max_seq": model.max_seq}
    options |= {"speculate": None, "seed": job.options.seed or 0}
    if job.options.chat_template:
        options["chat_template"] = read_template(job.options.chat_template)
    # An option at its default is left out, so that a release with more of them can resume.
    defaults = vars(type(job.options)()) | vars(type(job.framing)())
    changed = sorted(item for item in options.items() if item[1] != defaults.get(item[0]))
    return hashlib.sha256(ascii(changed).encode()).hexdigest()
