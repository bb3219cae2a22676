"""LoRA adapters, from a GGUF or a PEFT folder. Each adds B(Ax) to some matrices' products."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import EMBEDDING, Checkpoint
from rlx_run.checkpoint.blocks import BlockType, Bytes
from rlx_run.checkpoint.detect import format_of, weights_in
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.hf import peft
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError

GGUF_KEYS = ("adapter.type", "adapter.lora.alpha", "adapter.lora.task_name")  # the last is a label


class Update(NamedTuple):
    a: Tensor  # [rank, in], but for the embedding [token, rank]
    b: Tensor  # [out, rank], times the adapter's strength and scale

    @property
    def shape(self) -> tuple[int, ...]:
        """[out, in]"""
        return self.b.shape[0], self.a.shape[0 if self.a.name.startswith(EMBEDDING) else 1]


@dataclass(frozen=True)
class Adapter:
    path: Path
    strength: float
    updates: dict[str, Update]  # by the name of the matrix in GGUF


def read_adapter(
    path: Path, strength: float, base: Checkpoint, model: type[HfModel], kind: BlockType
) -> Adapter:
    """Its matrices are converted to `kind`."""
    if path.is_dir():
        file = path / peft.WEIGHTS if (path / peft.WEIGHTS).is_file() else weights_in(path, None)
    else:
        file = path.with_name(peft.WEIGHTS) if path.name == peft.CONFIG else path
    is_gguf = format_of(file) == "gguf"
    tensors, scale_of = _read_gguf(file, base) if is_gguf else peft.read_peft(file, base, model)
    if other := [name for name in tensors if not re.search(r"\.weight\.lora_[ab]$", name)]:
        raise RlxError(
            f"the adapter {path} has the tensor {other[0]:.200}, which is no LoRA matrix; "
            "merge the adapter into its base model"
        )
    updates = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in tensors):
        a, b = (tensors.get(f"{name}.lora_{half}") for half in "ab")
        is_pair = a and b and len(a.shape) == len(b.shape) == 2
        if re.search(r"_exps\.|\.\d+\.weight$", name):
            raise RlxError(
                f"the adapter {path} changes experts ({name:.200}), which is not supported"
            )
        if not (a and b and is_pair and b.shape[1] == a.shape[name == EMBEDDING]):
            raise RlxError(f"the adapter {path} lacks a lora_a and lora_b of one rank for {name}")
        scaled = _times(b, strength * scale_of(name, b.shape[1]))
        updates[name] = Update(a.as_type(kind), scaled.as_type(kind))
    if not updates and (is_gguf or not peft.has_whole_tensors(file, model)):
        raise RlxError(f"the adapter {path} holds no tensors")
    return Adapter(path, strength, updates)


def _read_gguf(
    file: Path, base: Checkpoint
) -> tuple[dict[str, Tensor], Callable[[str, int], float]]:
    checkpoint = read_gguf(file)
    metadata = checkpoint.metadata
    if (metadata.get("general.type"), metadata.get("adapter.type")) != ("adapter", "lora"):
        raise RlxError(Message("{} is no LoRA adapter; a whole model goes after {weights}", file))
    if (made_for := metadata.value("general.architecture", str)) != base.architecture:
        raise RlxError(
            f"the adapter {file} is made for a {made_for:.40} model, "
            f"but {base.path} is {base.architecture}"
        )
    if any(key.startswith("adapter.alora.") for key in metadata):
        raise RlxError(f"{file} is an activated LoRA (aLoRA), which is not supported")
    for key in metadata:
        if key.startswith("adapter.") and key not in GGUF_KEYS and str(metadata[key]):
            raise RlxError(f"{file} has the setting {key:.100}, which is not supported")
    alpha = metadata.value("adapter.lora.alpha", float, 0.0)
    return checkpoint.read_tensors(), lambda name, rank: alpha / rank if alpha else 1.0


def _times(tensor: Tensor, factor: float) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        with np.errstate(all="ignore"):  # a result that is not finite is refused when it is read
            return blocks.encode(
                blocks.F32, tensor.floats_of_rows(start, stop) * np.float32(factor)
            )

    return replace(tensor.derived(blocks.F32, read), origin=(*tensor.origin, factor))
