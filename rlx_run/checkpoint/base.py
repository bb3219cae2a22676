"""What every format is read into."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError
from rlx_run.native import core

T = TypeVar("T")
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# It may be larger than all the other weights, and a token reads only a few of its rows.
LARGE_TABLE = "per_layer_token_embd.weight"
_EXPECTED = {int: "a whole number", float: "a number", str: "text", bool: "true or false"}


def string_table(strings: Iterable[str]) -> core.StringTable:
    encoded = [text.encode() for text in strings]
    data = b"".join(len(text).to_bytes(8, "little") + text for text in encoded)
    return core.StringTable(np.frombuffer(data, np.uint8), len(encoded))


class Metadata(dict[str, Any]):
    """Keys and values from a file that is not trusted to have the right types."""

    def __init__(self, source: Path, values: dict[str, Any] | None = None) -> None:
        super().__init__(values or {})
        self.source = source

    def optional(self, key: str, kind: type[T]) -> T | None:
        value = self.get(key)
        if isinstance(value, np.generic):
            value = value.item()
        if kind is float and type(value) is int and abs(value) < 2**63:
            value = float(value)
        if value is None:
            return None
        if type(value) is not kind or (isinstance(value, float) and not math.isfinite(value)):
            expected = _EXPECTED.get(kind, f"a {kind.__name__}")
            raise RlxError(f"{self.source}: {key} should be {expected}, not {value!r:.60}")
        return value

    def value(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.optional(key, kind)
        if value is None and (value := default) is None:
            raise RlxError(f"{self.source} does not give {key}")
        return value

    def section(self, key: str) -> "Metadata":
        """A nested JSON object, empty if it is absent."""
        return Metadata(self.source, self.value(key, dict, {}))


class Addition(NamedTuple):
    """Tensors, and the keys that a GGUF has when it holds them."""

    tensors: dict[str, Tensor]
    keys: dict[str, Any]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    format: str
    metadata: Metadata
    # Read on demand, so that a model can be refused from its header alone.
    shapes: Callable[[], dict[str, tuple[int, ...]]]
    read_tensors: Callable[[], dict[str, Tensor]]
    read_vocabulary: Callable[[], Metadata]  # GGUF's `tokenizer.*` keys
    # A folder's draft block is read apart, since no logit depends on it.
    read_draft_block: Callable[[], Addition] = lambda: Addition({}, {})

    @classmethod
    def of_tensors(
        cls,
        path: Path,
        format: str,
        metadata: Metadata,
        read_tensors: Callable[[], dict[str, Tensor]],
        read_vocabulary: Callable[[], Metadata],
    ) -> "Checkpoint":
        def shapes() -> dict[str, tuple[int, ...]]:
            return {name: tensor.shape for name, tensor in read_tensors().items()}

        return cls(path, format, metadata, shapes, read_tensors, read_vocabulary)

    @property
    def architecture(self) -> str:
        if self.metadata.get("general.type") == "adapter":
            raise RlxError(
                Message("{} is a LoRA adapter; pass it to {lora}, with its base model", self.path)
            )
        name = self.metadata.value("general.architecture", str)
        if name == "clip":
            raise RlxError(f"{self.path} is an mmproj (vision) file; use the language model's file")
        return name
