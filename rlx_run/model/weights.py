"""Hands a checkpoint's tensors to the forward pass, and checks each against the config."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlx_run.checkpoint.adapter import Adapter, Update
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError


class Weights:
    def __init__(
        self, source: Path, tensors: dict[str, Tensor], adapters: Sequence[Adapter] = ()
    ) -> None:
        self._source = source
        self._unused = dict(tensors)
        self._unused_updates = [(adapter, dict(adapter.updates)) for adapter in adapters]
        self.skipped: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._unused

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

    def updates(self, name: str, shape: tuple[int, ...]) -> list[Update]:
        """What the adapters add to a matrix. One of no strength is checked, and adds nothing."""
        found = (
            (one, self._take_update(one, rest, name, shape)) for one, rest in self._unused_updates
        )
        return [update for adapter, update in found if update and adapter.strength]

    def split(
        self, layer: int, fused: str, columns: int, stack: tuple[int, ...] = (), **heights: int
    ) -> None:
        """Replaces a matrix, or a stack of them, with its runs of rows, under these names."""
        whole = self.take(f"blk.{layer}.{fused}.weight", *stack, sum(heights.values()), columns)
        firsts = itertools.accumulate(heights.values(), initial=0)
        parts = {
            f"blk.{layer}.{name}.weight": range(first, first + height)
            for (name, height), first in zip(heights.items(), firsts, strict=False)
        }
        if twice := parts.keys() & self._unused.keys():
            raise RlxError(f"{self._source} has both {whole.name} and its part {min(twice)}")
        self._unused |= {name: whole.part(name, rows) for name, rows in parts.items()}
        for adapter, rest in self._unused_updates:
            update = self._take_update(adapter, rest, whole.name, whole.shape)
            if apart := parts.keys() & rest.keys():
                raise self._misfit(
                    adapter, min(apart), f"in this model, that is part of {whole.name}"
                )
            if update:
                for name, rows in parts.items():
                    rest[name] = update._replace(b=update.b.part(f"{name}.lora_b", rows))

    def as_matrix(self, name: str) -> None:
        """Some programs write a matrix of one row as a vector."""
        if (tensor := self._unused.get(name)) and len(tensor.shape) == 1:
            self._unused[name] = replace(tensor, shape=(1, *tensor.shape))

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
        for adapter, rest in self._unused_updates:
            if name := next(iter(rest), None):
                raise self._misfit(
                    adapter, name, "this model has no such matrix that can be adapted"
                )

    def _take_update(
        self, adapter: Adapter, rest: dict[str, Update], name: str, shape: tuple[int, ...]
    ) -> Update | None:
        if (update := rest.pop(name, None)) and update.shape != shape:
            reason = (
                f"it is made for the shape {list(update.shape)}, and this model has {list(shape)}"
            )
            raise self._misfit(adapter, name, reason)
        return update

    def _misfit(self, adapter: Adapter, name: str, reason: str) -> RlxError:
        return RlxError(
            f"the adapter {adapter.path} does not fit {self._source} at {name}: {reason}"
        )
