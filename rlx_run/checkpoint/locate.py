"""From what a user typed to a Checkpoint: where the files are, and which format they have."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from rlx_run.checkpoint import gguf_reader, safetensors_reader
from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.hf_config import HfConfig
from rlx_run.checkpoint.hf_tokenizer import find_tokenizer, read_hf_tokenizer
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import accessing
from rlx_run.options import SourceOptions
from rlx_run.progress import Progress, silent

WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth")
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::(.+))?", re.ASCII)
PROMPT_SETTINGS = (
    "tokenizer.chat_template",
    "tokenizer.ggml.bos_token_id",
    "tokenizer.ggml.eos_token_id",
)
# What people have in place of weights, by its first bytes.
IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "an HTML page, not the weights; download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "a zip or pickle file; use the GGUF or safetensors weights",
    rb"lmgg|fmgg|tjgg": "in the old GGML format; use a GGUF",
}


def locate(name: str, progress: Progress = silent) -> Path:
    """The local file or folder for a name, downloaded first if it is one of the hub's."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - leaves an unknown ~user as it is
    with accessing(path):
        if path.exists():
            return path
        match = HUB_NAME.fullmatch(name)
        looks_local = ":" not in name and name.lower().endswith(WEIGHT_SUFFIXES)
        if not match or looks_local or path.parent.is_dir():
            raise RlxError(f"no such file or folder: {name}")
    from rlx_run.checkpoint import hub

    return hub.fetch(match[1], match[2], match[3], progress)


def open_checkpoint(options: SourceOptions, progress: Progress = silent) -> Checkpoint:
    path = locate(options.required_weights(), progress)
    file = _weights_in(path, options.format) if path.is_dir() else path
    config = None
    if isinstance(options.config, str | os.PathLike):
        config = HfConfig.read(Path(options.config))
    if (options.format or _format_of(file)) == "safetensors":
        checkpoint = _open_safetensors(path, file, config)
    else:
        checkpoint = gguf_reader.read_gguf(file)
        checkpoint = _reconfigured(checkpoint, config) if config else checkpoint
    if options.tokenizer is not None:
        with accessing(options.tokenizer):
            vocabulary = _read_tokenizer(Path(options.tokenizer))
        _inherit_settings(vocabulary, checkpoint)
        checkpoint = replace(checkpoint, read_vocabulary=lambda: vocabulary)
    return checkpoint


def _first_bytes(file: Path) -> bytes:
    with accessing(file):
        if file.exists() and not file.is_file():
            raise RlxError(f"{file} is not a regular file, and so cannot be mapped")
        with file.open("rb") as stream:
            return stream.read(64)


def _format_of(file: Path) -> str:
    start = _first_bytes(file)
    if start.startswith(gguf_reader.MAGIC):
        return "gguf"
    if start[4:9] == b"\0\0\0\0{" or file.name == safetensors_reader.INDEX:
        return "safetensors"
    for pattern, what in IMPOSTORS.items():
        if re.match(pattern, start):
            raise RlxError(f"{file} is {what}")
    what = "empty or truncated" if len(start) < 9 else "neither a GGUF nor a safetensors file"
    raise RlxError(f"{file} is {what}")


def _weights_in(folder: Path, only: str | None) -> Path:
    if only != "gguf" and (index := folder / safetensors_reader.INDEX).is_file():
        return index
    with accessing(folder):
        files = sorted(file for file in folder.iterdir() if "mmproj" not in file.name.lower())
    for kind in [only] if only else ["safetensors", "gguf"]:
        found = [file for file in files if file.suffix.lower() == f".{kind}"]
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(file.name for file in found)
            raise RlxError(f"{folder} holds several {kind} files and no index; name one of {names}")
    raise RlxError(f"{folder} holds no {only or 'GGUF or safetensors'} weights")


def _open_safetensors(path: Path, file: Path, override: HfConfig | None) -> Checkpoint:
    folder, index = file.parent, file.with_name(safetensors_reader.INDEX)
    if override is None and not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise RlxError(f"{path} is a LoRA adapter; merge it into its base model first")
        raise RlxError(f"there is no config.json beside {file}; name one with --config")
    config = override or HfConfig.read(folder / "config.json")
    is_shard = file == index or (index.is_file() and re.search(r"-\d+-of-\d+\.", file.name))

    @cache
    def read_tensors() -> dict[str, Tensor]:
        files = safetensors_reader.shards_of(index) if is_shard else [file]
        for shard in files:
            _format_of(shard)
        tensors = safetensors_reader.read_safetensors(files) | config.rope_tensors()
        if config.tied and "token_embd.weight" in tensors:
            tensors.pop("output.weight", None)
        elif "output.weight" not in tensors:
            raise RlxError(f"{path} has no lm_head, and its config does not tie the embeddings")
        for name, tensor in tensors.items():
            if config.architecture == "llama" and re.search(r"\.attn_[qk]\.", name):
                tensors[name] = safetensors_reader.interleave_halves(tensor, config.head_dim)
        return tensors

    def read_vocabulary() -> Metadata:
        tokenizer = find_tokenizer(folder)
        return read_hf_tokenizer(tokenizer, config.settings) if tokenizer else Metadata(path)

    return Checkpoint(
        path, "safetensors", config.metadata(), _shapes(read_tensors), read_tensors, read_vocabulary
    )


def _reconfigured(checkpoint: Checkpoint, config: HfConfig) -> Checkpoint:
    """A GGUF whose shape and RoPE settings all come from a config.json."""
    arch = checkpoint.architecture
    if config.architecture != arch:
        raise RlxError(
            f"{config.settings.source} describes a {config.architecture} model, "
            f"but {checkpoint.path} holds a {arch} one"
        )
    kept = {key: v for key, v in checkpoint.metadata.items() if not key.startswith(f"{arch}.")}

    def read_tensors() -> dict[str, Tensor]:
        tensors = checkpoint.read_tensors()
        tensors.pop("rope_freqs.weight", None)
        return tensors | config.rope_tensors()

    metadata = Metadata(config.settings.source, kept | config.metadata())
    return replace(
        checkpoint, metadata=metadata, shapes=_shapes(read_tensors), read_tensors=read_tensors
    )


def _shapes(read: Callable[[], dict[str, Tensor]]) -> Callable[[], dict[str, tuple[int, ...]]]:
    return lambda: {name: tensor.shape for name, tensor in read().items()}


def _read_tokenizer(path: Path) -> Metadata:
    file = find_tokenizer(path) if path.is_dir() else path
    if file is None:
        raise RlxError(f"{path} holds no tokenizer.json or tokenizer.model")
    if _first_bytes(file).startswith(gguf_reader.MAGIC):
        return gguf_reader.read_gguf(file).metadata
    return read_hf_tokenizer(file, Metadata(file))


def _inherit_settings(vocabulary: Metadata, checkpoint: Checkpoint) -> None:
    """A tokenizer file alone does not say how the model is prompted."""
    if all(key in vocabulary for key in PROMPT_SETTINGS):
        return
    with suppress(RlxError):  # the model's own may be replaced because it is damaged
        own = checkpoint.read_vocabulary()
        vocabulary |= {key: own[key] for key in PROMPT_SETTINGS if key in own.keys() - vocabulary}
