"""From what a user typed to a Checkpoint: the files, their reader, and any overrides."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path

from rlx_run.checkpoint import llama2c
from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.detect import HUB_NAME, WEIGHT_SUFFIXES, format_of, weights_in
from rlx_run.checkpoint.gguf.reader import MAGIC
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.hf.folder import config_beside, read_hf_folder
from rlx_run.checkpoint.hf.tokenizer import (
    find_tokenizer,
    read_encoder_tokenizer,
    read_hf_tokenizer,
)
from rlx_run.checkpoint.mapped import first_bytes
from rlx_run.checkpoint.rules import Table, open_gguf, read_hf_config
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import accessing, expanded
from rlx_run.options.loading import SourceOptions
from rlx_run.progress import Progress, silent

TOOL_TEMPLATE = "tokenizer.chat_template.tool_use"
PROMPT_SETTINGS = (
    "tokenizer.chat_template",
    "tokenizer.ggml.bos_token_id",
    "tokenizer.ggml.eos_token_id",
)
IN_HUB_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([^/]+)/")
_may_download = ContextVar("may_download", default=True)


@contextmanager
def without_downloads() -> Iterator[None]:
    """For a model, and for the adapters and the draft model that its options name."""
    token = _may_download.set(False)
    try:
        yield
    finally:
        _may_download.reset(token)


def locate(
    name: str, progress: Progress = silent, check: Callable[[Path], None] | None = None
) -> Path:
    """The local file or folder for a name, downloaded first if it is one of the hub's.

    Before weights are downloaded, `check` is given a stand-in for them, which it may refuse.
    """
    path = expanded(name)
    with accessing(path):
        if path.exists():
            return path
        match = HUB_NAME.fullmatch(name)
        looks_local = ":" not in name and name.lower().endswith(WEIGHT_SUFFIXES)
        if not match or looks_local or path.parent.is_dir():
            hint = "; `rlx-run list` shows your models, and one on the hub is owner/name"
            is_a_word = re.fullmatch(r"\w[\w.:-]*", name) and not looks_local
            raise RlxError(f"no such file or folder: {name}{hint if is_a_word else ''}")
    from rlx_run.checkpoint.hub.fetch import fetch

    return expanded(fetch(match[1], match[2], match[3], progress, check, _may_download.get()))


def open_checkpoint(
    options: SourceOptions,
    table: Table,
    progress: Progress = silent,
    check: Callable[[Path, SourceOptions], None] | None = None,
) -> Checkpoint:
    path = locate(options.required_weights(), progress, check and (lambda at: check(at, options)))
    file = weights_in(path, options.format) if path.is_dir() else path
    config = None
    if isinstance(options.config, str | os.PathLike):
        config = read_hf_config(expanded(options.config), table)
    first_bytes(file)  # which refuses a pipe, whatever --format says
    if (kind := options.format or format_of(file)) == "safetensors":
        config = config or read_hf_config(config_beside(path, file), table)
        checkpoint = read_hf_folder(path, file, config)
    else:
        checkpoint = open_gguf(file, table) if kind == "gguf" else llama2c.read_llama2c(file)
        checkpoint = _reconfigured(checkpoint, config) if config else checkpoint
    if options.tokenizer is not None:
        with accessing(options.tokenizer):
            vocabulary = _read_tokenizer(Path(options.tokenizer), checkpoint.architecture, table)
        _inherit_settings(vocabulary, checkpoint)
        checkpoint = replace(checkpoint, read_vocabulary=lambda: vocabulary)
    return checkpoint


def _reconfigured(checkpoint: Checkpoint, config: HfModel) -> Checkpoint:
    """A checkpoint whose shape and RoPE settings all come from a config.json."""
    arch = checkpoint.architecture
    if config.architecture != arch:
        raise RlxError(
            f"{config.settings.source} describes a {config.architecture} model, "
            f"but {checkpoint.path} holds a {arch} one"
        )
    kept = {key: v for key, v in checkpoint.metadata.items() if not key.startswith(f"{arch}.")}

    def read_tensors() -> dict[str, Tensor]:
        own = {k: v for k, v in checkpoint.read_tensors().items() if not k.startswith("rope_")}
        return own | config.rope.tensors()

    metadata = Metadata(config.settings.source, kept | config.metadata())
    return Checkpoint.of_tensors(
        checkpoint.path, checkpoint.format, metadata, read_tensors, checkpoint.read_vocabulary
    )


def _read_tokenizer(path: Path, arch: str, table: Table) -> Metadata:
    is_encoder = arch in table and table[arch].hf_model.IS_ENCODER
    if is_encoder and (path.is_dir() or path.suffix.lower() == ".json"):
        return read_encoder_tokenizer(path)
    file = find_tokenizer(path) if path.is_dir() else path
    if file is None:
        raise RlxError(f"{path} holds no tokenizer.json or tokenizer.model")
    start = first_bytes(file)
    if start.startswith(MAGIC):
        return open_gguf(file, table).read_vocabulary()
    if start[1:4] == bytes(3):  # the length of its longest token
        return llama2c.read_tokenizer_bin(file)
    return read_hf_tokenizer(file, Metadata(file))


def _inherit_settings(vocabulary: Metadata, checkpoint: Checkpoint) -> None:
    """A tokenizer file alone does not say how the model is prompted."""
    if checkpoint.format == "llama2c":
        vocabulary |= llama2c.PROMPT_SETTINGS
    with suppress(RlxError):  # the model's own may be replaced because it is damaged
        own = checkpoint.read_vocabulary()
        wanted = [*PROMPT_SETTINGS, *[TOOL_TEMPLATE] * (PROMPT_SETTINGS[0] not in vocabulary)]
        wanted += [key for key in own if key.startswith("general.sampling.")]
        vocabulary |= {key: own[key] for key in wanted if key in own and key not in vocabulary}


def locate_mmproj(name: str, model: Path, progress: Progress = silent) -> Path | None:
    """`name` is what the user called the model, and `model` is the GGUF file that it stands for."""
    from rlx_run.checkpoint.mmproj import mmproj_beside

    if not (match := IN_HUB_CACHE.search(model.as_posix())):
        return mmproj_beside(model)
    from rlx_run.checkpoint.hub.fetch import fetch_mmproj

    may_download = _may_download.get() and not os.path.exists(expanded(name))  # noqa: PTH110
    return fetch_mmproj(model, f"{match[1]}/{match[2]}", match[3], progress, may_download)
