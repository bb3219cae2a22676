"""A Hugging Face model: safetensors weights, with the config and tokenizer beside them."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import EMBEDDING, HEAD, Checkpoint, Metadata
from rlx_run.checkpoint.hf import pooling
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.hf.safetensors import is_safetensors, with_other_shards
from rlx_run.checkpoint.hf.tokenizer import (
    find_tokenizer,
    read_encoder_tokenizer,
    read_hf_tokenizer,
)
from rlx_run.checkpoint.mapped import first_bytes, not_weights
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError, log


def config_beside(path: Path, file: Path) -> Path:
    """`path` is what the user named: `file` itself, or its folder."""
    folder = file.parent
    if not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise RlxError(
                Message("{} is a LoRA adapter; pass it to {lora}, with its base model", path)
            )
        raise RlxError(Message("there is no config.json beside {}; name one with {config}", file))
    return folder / "config.json"


def read_hf_folder(path: Path, file: Path, model: HfModel) -> Checkpoint:
    folder, metadata = file.parent, model.metadata()
    metadata |= (embedding_keys := pooling.keys(folder, model.architecture, model.IS_ENCODER))
    has_code = "AutoModel" in model.settings.section("auto_map") and not model.IS_IN_TRANSFORMERS
    if embedding_keys and has_code:
        raise RlxError(f"{path} embeds with code of its own (auto_map), which is not supported")

    @cache
    def read_tensors() -> dict[str, Tensor]:
        files = with_other_shards(file)
        for shard in files:
            if not is_safetensors(first_bytes(shard)):
                raise not_weights(shard)
        tensors = model.read_tensors(files) | pooling.dense_tensors(folder)
        metadata.update(model.take_keys(tensors))
        if model.settings.value("tie_word_embeddings", bool, False):
            _tie(tensors, path)
        elif HEAD not in tensors and not embedding_keys:
            raise RlxError(f"{path} has no lm_head, and its config does not tie the embeddings")
        return {name: model.reordered(tensor, metadata) for name, tensor in tensors.items()}

    def read_vocabulary() -> Metadata:
        if model.IS_ENCODER:
            return read_encoder_tokenizer(folder)
        tokenizer = find_tokenizer(folder)
        return (
            read_hf_tokenizer(tokenizer, model.settings, type(model))
            if tokenizer
            else Metadata(path)
        )

    return replace(
        Checkpoint.of_tensors(path, "safetensors", metadata, read_tensors, read_vocabulary),
        read_draft_block=lambda: model.read_draft_block(with_other_shards(file)),
    )


def _tie(tensors: dict[str, Tensor], path: Path) -> None:
    """Either name may be the one that was saved, or both."""
    if HEAD not in tensors:
        return
    if EMBEDDING not in tensors:
        tensors[EMBEDDING] = replace(tensors.pop(HEAD), name=EMBEDDING)
    elif _are_equal(tensors[HEAD], tensors[EMBEDDING]):
        del tensors[HEAD]
    else:
        log.warning("%s has an lm_head of its own, which is used though it is tied", path)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.type != other.type:
        one, other = one.as_type(blocks.F32), other.as_type(blocks.F32)
    slabs = zip(one.slabs(), other.slabs(), strict=True)
    return one.shape == other.shape and all(np.array_equal(a, b) for (_, a), (_, b) in slabs)
