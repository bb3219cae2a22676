"""A Hugging Face model: safetensors weights, with the config and tokenizer beside them."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.detect import format_of
from rlx_run.checkpoint.hf import hf_bert, hf_gemma3, hf_qwen35, pooling, weights
from rlx_run.checkpoint.hf.config import HfConfig
from rlx_run.checkpoint.hf.safetensors import read_safetensors, with_other_shards
from rlx_run.checkpoint.hf.tokenizer import (
    find_tokenizer,
    read_encoder_tokenizer,
    read_hf_tokenizer,
)
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError, log


def read_hf_folder(path: Path, file: Path, override: HfConfig | None) -> Checkpoint:
    """`path` is what the user named: `file` itself, or its folder."""
    folder = file.parent
    if override is None and not (folder / "config.json").is_file():
        if (folder / "adapter_config.json").is_file():
            raise RlxError(
                Message("{} is a LoRA adapter; pass it to {lora}, with its base model", path)
            )
        raise RlxError(Message("there is no config.json beside {}; name one with {config}", file))
    config = override or HfConfig.read(folder / "config.json")
    metadata = config.metadata()
    metadata |= (embedding_keys := pooling.keys(folder, config.architecture))
    if embedding_keys and "AutoModel" in config.settings.section("auto_map"):
        raise RlxError(f"{path} embeds with code of its own (auto_map), which is not supported")

    @cache
    def read_tensors() -> dict[str, Tensor]:
        files = with_other_shards(file)
        for shard in files:
            format_of(shard)
        if config.architecture == "bert":
            return hf_bert.as_in_gguf(read_safetensors(files, hf_bert.gguf_name), config.settings)
        tensors = read_safetensors(files) | config.rope_tensors()
        weights.join_block_scales(tensors)
        if config.architecture in ("qwen35", "qwen35moe"):
            tensors = hf_qwen35.as_in_gguf(tensors, metadata)
        if config.architecture == "gemma3":
            tensors = hf_gemma3.as_in_gguf(tensors)
        if config.has_row_scales:
            weights.apply_row_scales(tensors)
        if config.tied and "token_embd.weight" in tensors:
            head = tensors.get("output.weight")
            if head and not _are_equal(head, tensors["token_embd.weight"]):
                log.warning("%s has an lm_head of its own, which is used though it is tied", path)
            elif head:
                del tensors["output.weight"]
        elif config.tied and "output.weight" in tensors:  # either name may be the one saved
            head = tensors.pop("output.weight")
            tensors["token_embd.weight"] = replace(head, name="token_embd.weight")
        elif "output.weight" not in tensors and not embedding_keys:
            raise RlxError(f"{path} has no lm_head, and its config does not tie the embeddings")
        return {name: weights.with_gguf_pairs(one, metadata) for name, one in tensors.items()}

    def read_vocabulary() -> Metadata:
        if config.architecture == "bert":
            return read_encoder_tokenizer(folder)
        tokenizer = find_tokenizer(folder)
        return read_hf_tokenizer(tokenizer, config.settings) if tokenizer else Metadata(path)

    return Checkpoint.of_tensors(path, "safetensors", metadata, read_tensors, read_vocabulary)


def _are_equal(one: Tensor, other: Tensor) -> bool:
    if one.type != other.type:
        one, other = one.as_type(blocks.F32), other.as_type(blocks.F32)
    slabs = zip(one.slabs(), other.slabs(), strict=True)
    return one.shape == other.shape and all(np.array_equal(a, b) for (_, a), (_, b) in slabs)
