"""The files that were saved beside an adapter. It was trained with them, not with its base's."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rlx_run.checkpoint.base import EMBEDDING, Checkpoint, Metadata, string_table
from rlx_run.checkpoint.embedding_keys import EMBEDDING_PREFIX
from rlx_run.checkpoint.hf import peft, pooling
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.hf.tokenizer import (
    END_IDS_KEY,
    find_tokenizer,
    read_encoder_tokenizer,
    read_hf_tokenizer,
    read_prompt_settings,
)
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError
from rlx_run.native import core

TEMPLATE = "tokenizer.chat_template"


def with_files_of_adapters(
    base: Checkpoint, model: type[HfModel], paths: list[Path], tokenizers: bool
) -> Checkpoint:
    """Their whole tensors, sentence-transformers settings and, if `tokenizers`, tokenizers."""
    folders = [
        path if path.is_dir() else path.parent
        for path in paths
        if path.name in (peft.WEIGHTS, peft.CONFIG) or (path / peft.WEIGHTS).is_file()
    ]
    base = _with_whole_tensors(base, model, folders)
    for folder in folders:
        if (folder / pooling.MODULES).is_file():
            kept = {k: v for k, v in base.metadata.items() if not k.startswith(EMBEDDING_PREFIX)}
            own = pooling.keys(folder, base.architecture, model.IS_ENCODER)
            base = replace(base, metadata=Metadata(base.metadata.source, kept | own))
    if not (folders and tokenizers):
        return base
    return replace(base, read_vocabulary=lambda: _vocabulary(base, model, folders))


def _with_whole_tensors(base: Checkpoint, model: type[HfModel], folders: list[Path]) -> Checkpoint:
    replaced: dict[str, Tensor] = {}
    for folder in folders:
        own = peft.replaced_tensors(folder / peft.WEIGHTS, base, model) | pooling.dense_tensors(
            folder
        )
        if both := sorted(own.keys() & replaced.keys()):
            raise RlxError(f"the adapter {folder} replaces {both[0]}, and so does an earlier one")
        if own and any(key.startswith("prism.hadamard.") for key in base.metadata):
            raise RlxError(
                f"the adapter {folder} replaces tensors, which a rotated model cannot take"
            )
        replaced |= own
    if not replaced:
        return base
    shapes = {name: tensor.shape for name, tensor in replaced.items()}
    return replace(
        base,
        read_tensors=lambda: base.read_tensors() | replaced,
        shapes=lambda: base.shapes() | shapes,
    )


def _vocabulary(base: Checkpoint, model: type[HfModel], folders: list[Path]) -> Metadata:
    usual = base.read_vocabulary()
    rows = base.shapes().get(EMBEDDING, (0,))[0]
    keys, changed_by = Metadata(usual.source, usual), None
    for folder in folders:
        own = _read(folder, usual, model, rows)
        if (template := own.pop(TEMPLATE, None)) not in (None, usual.get(TEMPLATE)):
            if changed_by and template != keys[TEMPLATE]:
                raise RlxError(
                    Message(
                        "the adapters {} and {} have different chat templates; choose one by "
                        "passing its folder to {tokenizer}",
                        changed_by,
                        folder,
                    )
                )
            keys[TEMPLATE], changed_by = template, folder
            keys.pop(f"{TEMPLATE}.tool_use", None)
        elif changed_by:
            continue  # it would only bring back the base's settings
        if END_IDS_KEY in own:  # the base's end tokens still end a reply
            ends = [*own[END_IDS_KEY], *keys.get(END_IDS_KEY, ())]
            if 0 <= (eos := keys.value("tokenizer.ggml.eos_token_id", int, -1)) < 2**31:
                ends.append(eos)
            own[END_IDS_KEY] = np.array(list(dict.fromkeys(ends)), np.uint32)
        keys |= own
    return keys


def _read(folder: Path, usual: Metadata, model: type[HfModel], rows: int) -> Metadata:
    if model.IS_ENCODER:
        has_one = (folder / "tokenizer.json").is_file()
        return read_encoder_tokenizer(folder) if has_one else Metadata(folder)
    tokens = usual.value("tokenizer.ggml.tokens", core.StringTable, string_table([]))
    if file := find_tokenizer(folder):
        return read_hf_tokenizer(
            file,
            Metadata(file, {"vocab_size": max(len(tokens), rows) if len(tokens) else None}),
            model,
        )
    return Metadata(folder, read_prompt_settings(folder, tokens))
