"""Reads Hugging Face safetensors weights: one file, or shards with an index."""

from collections.abc import Callable
from pathlib import Path

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.mapped import MappedFile
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import MAX_TEXT_BYTES, parse_json, read_json_object

INDEX = "model.safetensors.index.json"
DTYPES = {"F32": blocks.F32, "F16": blocks.F16, "BF16": blocks.BF16}
DTYPES |= {"I8": blocks.PLAIN_INT8, "Q4": blocks.PLAIN_NIBBLES}
DERIVED = ("rotary_emb.inv_freq", ".position_ids")  # older checkpoints store what the config says


def is_safetensors(start: bytes) -> bool:
    return start[4:9] == b"\0\0\0\0{"


def shards_of(index: Path) -> list[Path]:
    for shard in (shards := _listed_in(index)):
        if not shard.is_file():
            raise RlxError(f"the shard {shard} is missing, though {index.name} lists it")
    return shards


def with_other_shards(file: Path) -> list[Path]:
    """Only the index tells which files belong together, since publishers name them freely."""
    index = file.with_name(INDEX)
    return shards_of(index) if index.is_file() and file in (index, *_listed_in(index)) else [file]


def _listed_in(index: Path) -> list[Path]:
    names = Metadata(index, read_json_object(index)).section("weight_map")
    return sorted({index.with_name(Path(names.value(key, str)).name) for key in names})


def read_safetensors(
    files: list[Path], rename: Callable[[str], str], raw: tuple[str, ...] = ()
) -> dict[str, Tensor]:
    """Those whose names have one of the endings in `raw` may hold integers."""
    tensors = [tensor for path in files for tensor in _read_file(MappedFile(path), rename, raw)]
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise RlxError(f"the shards beside {files[0]} hold two tensors of one name")
    return {tensor.name: tensor for tensor in tensors}


def _read_file(
    file: MappedFile, rename: Callable[[str], str], raw: tuple[str, ...]
) -> list[Tensor]:
    size = int.from_bytes(file.span(0, 8, "the header").data, "little")
    if size > MAX_TEXT_BYTES:
        raise RlxError(f"{file.path} is not a safetensors file")
    header = parse_json(file.span(8, size, "the header").tobytes(), f"the header of {file.path}")
    if not isinstance(header, dict):
        raise file.damaged("its header is not a JSON object")
    header.pop("__metadata__", None)
    entries = Metadata(file.path, header)
    tensors = []
    for name in (name for name in entries if not name.endswith(DERIVED)):
        entry = entries.section(name)
        dtype = entry.value("dtype", str)
        shape, offsets = entry.value("shape", list), entry.value("data_offsets", list)
        types = DTYPES | blocks.RAW_TYPES if name.endswith(raw) else DTYPES
        if dtype not in types:
            raise RlxError(f"{file.path}: tensor {name} has type {dtype}, which is not supported")
        if len(offsets) != 2 or not all(type(n) is int and n >= 0 for n in shape + offsets):
            raise file.damaged(f"tensor {name} has a malformed shape or offsets")
        tensor = file.tensor(
            rename(name), types[dtype], tuple(shape) or (1,), 8 + size + offsets[0]
        )
        if tensor.nbytes != offsets[1] - offsets[0]:
            raise file.damaged(f"the size of tensor {name} contradicts its shape")
        tensors.append(tensor)
    return tensors
