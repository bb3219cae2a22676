"""Hands a checkpoint's tensors to the forward pass, and checks each against the config."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.adapter import Adapter, Update
from rlx_run.checkpoint.base import T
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
        """llama.cpp drops leading dimensions of 1, so a matrix of one row may come as a vector."""
        if (tensor := self._unused.pop(name, None)) is None:
            return None
        if len(shape) > 1 and name.endswith(".weight"):
            tensor = self._with_factors(tensor, shape[:-2] or (1,))
        if tensor.shape == shape:
            return tensor
        if (1,) * (len(shape) - len(tensor.shape)) + tensor.shape != shape:
            raise RlxError(
                f"{self._source}: tensor {name} has the shape {list(tensor.shape)}, "
                f"but the config implies {list(shape)}"
            )
        return replace(tensor, shape=shape)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self.optional(name, *shape)
        if tensor is None:
            raise RlxError(f"{self._source} lacks the tensor {name}; it is not a whole model")
        return tensor

    def number(self, name: str) -> float | None:
        """A tensor of one value, which may be infinite."""
        tensor = self.optional(name, 1)
        return float(blocks.decode(tensor.type, tensor.read(0, 1)).item()) if tensor else None

    def height(self, name: str) -> int:
        """For a matrix whose size no setting gives. 0 if there is none."""
        return self._unused[name].height if name in self else 0

    def flat(self, name: str, runs: int, size: int) -> Tensor:
        """A vector, which some files store with a row for each run."""
        is_cut = name in self and len(self._unused[name].shape) > 1
        stored = self.take(name, runs, size) if is_cut else self.take(name, runs * size)
        return Tensor.of_floats(name, stored.floats().ravel())

    def updates(self, name: str, shape: tuple[int, ...]) -> list[Update]:
        """What the adapters add to a matrix. One of no strength is checked, and adds nothing."""
        found = (
            (one, self._take_update(one, rest, name, shape)) for one, rest in self._unused_updates
        )
        return [update for adapter, update in found if update and adapter.strength]

    def split(self, fused: str, heights: dict[str, int], columns: int, *stack: int) -> bool:
        """Replaces a fused matrix, or a stack of them, with these runs of its rows.

        Its bias and each adapter may be fused or not, whatever the matrix is. Returns whether the
        matrix was.
        """
        total, weight = sum(heights.values()), f"{fused}.weight"
        bounds = itertools.pairwise(itertools.accumulate(heights.values(), initial=0))
        parts = {name: range(*run) for name, run in zip(heights, bounds, strict=True)}

        def is_whole(height: int) -> bool:
            return fused not in parts or height == total  # It may be named after one of its parts.

        for adapter, rest in self._unused_updates:
            if weight in rest and is_whole(rest[weight].shape[0]):
                update = self._take_update(adapter, rest, weight, (total, columns))
                assert update
                for name, rows in parts.items():
                    part = update._replace(b=update.b.part(f"{name}.weight.lora_b", rows))
                    _add_part(rest, f"{name}.weight", part, adapter.path, fused)
        if (name := f"{fused}.bias") in self and is_whole(self._unused[name].shape[-1]):
            values = self.take(name, *stack, total).floats()
            for name, rows in parts.items():
                bias = Tensor.of_floats(f"{name}.bias", values.take(rows, axis=-1))
                _add_part(self._unused, bias.name, bias, self._source, fused)
        if weight not in self or not is_whole(self._unused[weight].height):
            return False
        whole = self.take(weight, *stack, total, columns)
        for name, rows in parts.items():
            matrix = whole.part(f"{name}.weight", rows)
            _add_part(self._unused, matrix.name, matrix, self._source, fused)
        return True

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

    def _with_factors(self, matrix: Tensor, count: tuple[int, ...]) -> Tensor:
        """NVFP4 has a factor for each matrix beside it, and one for engines with 4-bit inputs."""
        stem = matrix.name.removesuffix(".weight")
        self._unused.pop(f"{stem}.input_scale", None)
        scale = self.optional(f"{stem}.scale", *count)
        return replace(matrix, factors=tuple(scale.floats().tolist())) if scale else matrix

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


def _add_part(parts: dict[str, T], name: str, part: T, source: Path, fused: str) -> None:
    if parts.setdefault(name, part) is not part:
        raise RlxError(f"{source} has both {fused} and its part {name}")
