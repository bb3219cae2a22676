"""Digests of all that a job's answers depend on. They are the same on any machine."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from rlx_run.checkpoint.embedding_keys import DIMENSIONS, LOWERCASES
from rlx_run.checkpoint.vocabulary import FLAGS_KEY
from rlx_run.errors import RlxError
from rlx_run.files import expanded, read_text
from rlx_run.jobs.rows.row import Job, Row
from rlx_run.jobs.rows.row_pictures import pictures_of
from rlx_run.model import hadamard
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.native import ARITHMETIC_VERSION, core
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource
from rlx_run.text.chat.template import read_template

if TYPE_CHECKING:
    from rlx_run.model.vision.base import ImageEncoder

MAY_NAME_A_FILE = ("schema", "grammar", "tools", "chat_template")
# A released job must resume, so its digests are frozen. These fields are always in them, and any
# other only when it is not at its default.
RELEASED_FIELDS = {
    "arch", "num_layers", "hidden_size", "intermediate_size", "num_heads", "num_kv_heads",
    "head_dim", "vocab_size", "context_length", "rms_norm_eps", "tied_embeddings", "rope",
    "base", "scaling", "factor", "original_context", "attention_factor",
}  # fmt: skip
RELEASED_ARCHITECTURES = ("llama", "qwen2", "qwen3")
# Keys that the first release did not read from Hugging Face's files have a digest of their own.
LATER_KEYS = (
    FLAGS_KEY, "tokenizer.chat_template.", "tokenizer.ggml.padding_", "tokenizer.ggml.unknown_",
)  # fmt: skip


def of_input(rows: Iterable[Row]) -> tuple[str, int]:
    """With the files that its lines name. Also returns the number of rows."""
    digest, count, of_file = hashlib.sha256(), 0, lru_cache(_of_file)
    for row in rows:
        named = (row.given.get(key) for key in MAY_NAME_A_FILE)
        files = [of_file(name) for name in named if isinstance(name, str)]
        if "images" in row.given:
            files += _of_pictures(row)
        digest.update(ascii((row.given, files)).encode())
        count += 1
    return digest.hexdigest(), count


def _of_pictures(row: Row) -> list[str]:
    with suppress(RlxError):  # The row then fails, and says why.
        return [repr(picture) for _, picture in pictures_of(row)]
    return []


def _of_file(name: str) -> str | None:
    with suppress(RlxError, OSError, ValueError):
        if expanded(name).is_file():
            return hashlib.sha256(read_text(expanded(name)).encode()).hexdigest()
    return None


def of_model(source: ModelSource, options: ModelOptions) -> str:
    """Reads every weight."""
    rest = f"{options.quantize!r}, {options.packed}, {options.device}"
    rest += f", {options.kv_type}" if options.changed("kv_type") else ""
    digest = hashlib.sha256(
        f"({ARITHMETIC_VERSION}, {_spelled(_as_released(source.config))}, {rest})".encode()
    )
    tensors = sorted(source.checkpoint.read_tensors().items())
    for number, adapter in enumerate(source.adapters):  # which come times their strengths
        updates = sorted(adapter.updates.items())
        tensors += [(f"{number} {one.name}", one) for _, update in updates for one in update]
    for name, tensor in tensors:
        digest.update(f"{name} {tensor.type.name}".encode())
        for _, slab in tensor.slabs():
            digest.update(np.ascontiguousarray(slab).data)
    digest.update(_tokenizer_keys(source, later=False))
    for key, value in sorted(source.checkpoint.metadata.items()):
        if key.startswith((hadamard.PREFIX, LOWERCASES, DIMENSIONS)):
            digest.update(_spelled_key(key, value).encode())
    return digest.hexdigest()


def of_encoder(encoder: "ImageEncoder") -> str:
    digest = hashlib.sha256()
    for matrix in (one for op in encoder.tower + encoder.projector for one in op.matrices):
        for _, slab in matrix.slabs():
            digest.update(np.ascontiguousarray(slab).data)
    return digest.hexdigest()


def of_later_tokenizer_keys(source: ModelSource) -> str:
    return hashlib.sha256(_tokenizer_keys(source, later=True)).hexdigest()


def _as_released(config: LlamaBaseConfig) -> LlamaBaseConfig:
    """The first release limited a model's context to its window, and recorded only that."""
    if config.sliding_window and config.arch in RELEASED_ARCHITECTURES and not config.experts:
        window = config.sliding_window
        return replace(config, context_length=window, sliding_window=0, sliding_layers=())
    return config


def _spelled(value: Any, name: str = "LlamaBaseConfig") -> str:
    if not is_dataclass(value):
        return repr(value)
    spelled = (
        f"{field.name}={_spelled(getattr(value, field.name), 'RopeConfig')}"
        for field in fields(value)
        if field.name in RELEASED_FIELDS or getattr(value, field.name) != field.default
    )
    return f"{name}({', '.join(spelled)})"


def _tokenizer_keys(source: ModelSource, later: bool) -> bytes:
    spelled = []
    for key, value in sorted(source.vocabulary.items()):
        is_later = key.startswith(LATER_KEYS) and key not in source.checkpoint.metadata
        if key.startswith("tokenizer.") and is_later == later:
            spelled.append(_spelled_key(key, value))
    return "".join(spelled).encode()


def _spelled_key(key: str, value: Any) -> str:
    is_table = isinstance(value, core.StringTable)
    return ascii((key, list(value) if is_table else np.array(value).tolist()))


def of_options(job: Job, model: ModelOptions, **old_defaults: Any) -> str:
    options = vars(job.options) | vars(job.framing) | {"max_seq": model.max_seq}
    options |= {"speculate": None, "cache_salt": None, "seed": job.options.seed or 0}
    if job.options.chat_template:
        options["chat_template"] = read_template(
            job.options.chat_template, bool(job.options.functions)
        )
    # An option at its default is left out, so that a release with more of them can resume.
    defaults = vars(type(job.options)()) | vars(type(job.framing)()) | old_defaults
    changed = sorted(item for item in options.items() if item[1] != defaults.get(item[0]))
    return hashlib.sha256(ascii(changed).encode()).hexdigest()
