"""Hands a checkpoint's tensors to the forward pass, and checks each against the config."""

import re
from pathlib import Path

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError


class Weights:
    def __init__(self, source: Path, tensors: dict[str, Tensor]) -> None:
        self._source = source
        self._unused = dict(tensors)
        self.skipped: set[str] = set()

    def optional(self, name: str, *shape: int) -> Tensor | None:
        tensor = self._unused.pop(name, None)
        if tensor and tensor.shape != shape:
            raise RlxError(
                f"{self._source}: tensor {name} has the shape {list(tensor.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return tensor

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.optional(name, *shape)
        if tensor is None:
            raise RlxError(f"{self._source} lacks the tensor {name}; it is not a whole model")
        return tensor

    def skip(self, layers: range, prefixes: tuple[str, ...]) -> None:
        """Sets aside the parts of a file that the next token's logits do not depend on."""
        for name in list(self._unused):
            block = re.match(r"blk\.([0-9]{1,9})\.", name)
            if name.startswith(prefixes) or (block and int(block[1]) in layers):
                self.skipped.add(self._unused.pop(name).name)

    def refuse_leftovers(self) -> None:
        """A model run without one of its tensors would write fluent nonsense."""
        if self._unused:
            raise RlxError(
                f"{self._source} has {len(self._unused)} tensor(s) that its architecture does not "
                f"use, such as {next(iter(self._unused))}; this variant is not supported"
            )
