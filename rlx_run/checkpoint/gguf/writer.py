"""Writes a GGUF that appears whole or not at all."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from rlx_run.checkpoint.gguf.reader import NUMBER_TYPES
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.files import replacing
from rlx_run.native import core
from rlx_run.progress import Progress, silent

_VALUE_TYPES = {np.dtype(name): gguf.GGUFValueType(id_) for id_, name in NUMBER_TYPES.items()}
_NUMPY_TYPES: dict[type, Any] = {bool: np.bool_, int: np.uint32, float: np.float32}


def write_gguf(
    path: Path, metadata: Mapping[str, Any], tensors: Sequence[Tensor], progress: Progress = silent
) -> None:
    writer = gguf.GGUFWriter(None, metadata["general.architecture"])
    for key, value in metadata.items():
        if key not in ("general.architecture", "general.alignment"):
            _add_value(writer, key, value)
    for tensor in tensors:
        type_id: Any = tensor.type.gguf_id  # the package's enum lacks the low-bit types
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("i1"), tensor.nbytes, type_id)
    with replacing(path) as draft:
        with closing(writer):
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        _append_data(draft, tensors, progress)


def _add_value(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if type(value) in _NUMPY_TYPES:
        value = _NUMPY_TYPES[type(value)](value)
    if isinstance(value, str):
        writer.add_string(key, value)
    elif isinstance(value, np.generic):
        writer.add_key_value(key, value.item(), _VALUE_TYPES[value.dtype])
    elif len(value) == 0:
        pass  # the package cannot write an empty array
    elif isinstance(value, core.StringTable):
        writer.add_key_value(key, list(value), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.STRING)
    else:
        writer.add_key_value(
            key, value.tolist(), gguf.GGUFValueType.ARRAY, _VALUE_TYPES[value.dtype]
        )


def _append_data(path: Path, tensors: Sequence[Tensor], progress: Progress) -> None:
    total = path.stat().st_size + sum(tensor.nbytes for tensor in tensors)
    with path.open("ab") as file:

        def align() -> None:
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))

        align()
        for tensor in tensors:
            for _, slab in tensor.slabs():
                file.write(slab.data)
                progress("Writing", min(file.tell(), total), total)
            align()
