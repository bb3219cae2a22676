"""Reads a GGUF header. `gguf.GGUFReader` takes seconds on a vocabulary, and trusts its counts."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.blocks import BlockType, Bytes
from rlx_run.checkpoint.gguf.dialects import use_usual_keys, usual_tensor_name
from rlx_run.checkpoint.mapped import MappedFile
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.native import core

MAGIC = b"GGUF"
NUMBER_TYPES = {
    0: "u1", 1: "i1", 2: "<u2", 3: "<i2", 4: "<u4", 5: "<i4", 6: "<f4", 7: "?",
    10: "<u8", 11: "<i8", 12: "<f8",
}  # fmt: skip
STRING, ARRAY = 8, 9
MAX_ENTRIES = 1 << 16  # of keys, and of tensors
MAX_DIMENSIONS = 4
MAX_NAME_LENGTH = 1024  # of a key or a tensor
PART_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})(?P<rest>-of-(?P<count>\d{5})\.gguf)", re.I)


class Entry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


class Header:
    def __init__(self, file: MappedFile) -> None:
        self.file = file
        self.at = 0

    def take(self, size: int) -> Bytes:
        self.at += size
        return self.file.span(self.at - size, size, "the header").copy()  # the file may change

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size).data, "little")

    def text(self) -> str:
        return str(self.take(self.integer(8)).data, "utf-8", "replace")

    def name(self) -> str:
        if len(name := self.text()) > MAX_NAME_LENGTH:
            raise self.file.damaged(f"the name of a key or a tensor has {len(name):,} characters")
        return name

    def numbers(self, type_id: int, count: int) -> np.ndarray:
        if type_id not in NUMBER_TYPES:
            raise self.file.damaged(f"a metadata value has the unknown type {type_id}")
        dtype = np.dtype(NUMBER_TYPES[type_id])
        return self.take(count * dtype.itemsize).view(dtype)

    def value(self) -> Any:
        """Numbers keep their numpy types, so that they can be written again as they were."""
        type_id = self.integer(4)
        if type_id != ARRAY:
            return self.text() if type_id == STRING else self.numbers(type_id, 1)[0]
        type_id, count = self.integer(4), self.integer(8)
        if type_id == ARRAY:
            raise RlxError(f"{self.file.path} has an array of arrays, which is not supported")
        if type_id != STRING:
            return self.numbers(type_id, count)
        try:
            size = core.StringTable(self.file.bytes[self.at :], count).nbytes
            return core.StringTable(self.take(size), count)
        except IndexError:
            raise self.file.truncated("the header") from None

    def entry(self) -> Entry:
        name, dimensions = self.name(), self.integer(4)
        if dimensions > MAX_DIMENSIONS:
            raise self.file.damaged(f"tensor {name} has {dimensions} dimensions")
        shape = tuple(self.integer(8) for _ in range(dimensions))[::-1]
        return Entry(usual_tensor_name(name), shape, self.integer(4), self.integer(8))


class Part(NamedTuple):
    """One file. A split model has several, and its metadata in the first."""

    file: MappedFile
    metadata: Metadata
    entries: list[Entry]
    data_start: int
    alignment: int


def read_gguf(path: Path) -> Checkpoint:
    parts = _all_parts(_read_part(path))
    first = parts[0]
    entries = [entry for part in parts for entry in part.entries]
    shapes = {entry.name: entry.shape for entry in entries}
    if len(shapes) < len(entries):
        raise first.file.damaged("it has two tensors of one name")
    if len(parts) > 1 and first.metadata.value("split.tensors.count", int) != len(entries):
        raise first.file.damaged("its parts do not hold the number of tensors that it lists")
    kept = {key: value for key, value in first.metadata.items() if not key.startswith("split.")}
    metadata = Metadata(first.file.path, kept)
    use_usual_keys(metadata)
    return Checkpoint(
        first.file.path,
        "gguf",
        metadata,
        lambda: shapes,
        lambda: {tensor.name: tensor for part in parts for tensor in _tensors(part)},
        lambda: metadata,
    )


def _read_part(path: Path) -> Part:
    file = MappedFile(path)
    header = Header(file)
    if header.take(4).tobytes() != MAGIC:
        raise RlxError(f"{path} is not a GGUF file")
    if (version := header.integer(4)) not in (2, 3):
        raise RlxError(f"{path} is GGUF version {version}; little-endian versions 2 and 3 are read")
    tensor_count, key_count = header.integer(8), header.integer(8)
    if max(tensor_count, key_count) > MAX_ENTRIES:
        raise file.damaged(f"it claims {tensor_count} tensors and {key_count} keys")
    metadata = Metadata(path, {header.name(): header.value() for _ in range(key_count)})
    entries = [header.entry() for _ in range(tensor_count)]
    alignment = metadata.value("general.alignment", int, 32)
    if alignment < 1 or alignment.bit_count() != 1:
        raise file.damaged(f"its alignment is {alignment}")
    return Part(file, metadata, entries, header.at + -header.at % alignment, alignment)


def _all_parts(given: Part) -> list[Part]:
    path, count = given.file.path, given.metadata.value("split.count", int, 1)
    if count <= 1:
        return [given]
    if not (match := PART_NAME.fullmatch(path.name)) or int(match["count"]) != count:
        raise RlxError(
            f"{path} is one of {count} parts of a split GGUF; to find the rest, "
            f"they must keep their names, such as NAME-00001-of-{count:05}.gguf"
        )
    parts = []
    for number in range(count):
        sibling = path.with_name(f"{match['stem']}-{number + 1:05}{match['rest']}")
        if not sibling.is_file():
            raise RlxError(f"the part {sibling} of this split GGUF is missing; download it too")
        parts.append(part := _read_part(sibling))
        if [part.metadata.optional(f"split.{key}", int) for key in ("no", "count")] != [
            number,
            count,
        ]:
            raise RlxError(f"{sibling} is not part {number + 1} of {count}, as its name says")
    return parts


def _tensors(part: Part) -> Iterator[Tensor]:
    file, entries = part.file, sorted(part.entries, key=lambda entry: entry.offset)
    ends = [entry.offset for entry in entries[1:]] + [len(file.bytes) - part.data_start]
    rooms = {entry: end - entry.offset for entry, end in zip(entries, ends, strict=False)}
    two_bit = _two_bit_type(rooms, part.alignment)
    for entry in entries:
        name, shape, type_id, offset = entry
        kind = two_bit if type_id == blocks.Q2_0.gguf_id else blocks.type_with_id(type_id)
        if kind is None:
            raise RlxError(f"{file.path}: tensor {name} has type {type_id}, which is not supported")
        tensor = file.tensor(name, kind, shape, part.data_start + offset)
        if tensor.nbytes > rooms[entry]:
            raise file.damaged(f"tensor {name} overlaps the next one")
        yield tensor


def _two_bit_type(rooms: dict[Entry, int], alignment: int) -> BlockType:
    """Type 42 has had two group sizes. Only the room that its tensors take tells them apart."""
    sizes = [
        (math.prod(entry.shape), room)
        for entry, room in rooms.items()
        if entry.type_id == blocks.Q2_0.gguf_id
    ]
    # The last tensor's room is what the file has left, which says nothing if the file was cut.
    sizes = sizes[:-1] or sizes

    def fits(kind: BlockType) -> bool:
        return all(0 <= room - kind.bytes_for(weights) < alignment for weights, room in sizes)

    return blocks.Q2_0_G128 if fits(blocks.Q2_0_G128) and not fits(blocks.Q2_0) else blocks.Q2_0
