"""Bonsai 2's matrices expect their inputs in a rotated basis, which its header describes."""

from collections.abc import Container, Iterable

import numpy as np

from rlx_run.checkpoint.base import EMBEDDING, Metadata, string_table
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model.ops import Hadamard, Heads, Op
from rlx_run.native import core

PREFIX = "prism.hadamard."
ALLOWED_VALUES = {
    "version": (1, 2),
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("explicit", "identity"),
    "block_size": tuple(core.HADAMARD_RUN << doublings for doublings in range(13)),
}
OTHER_KEYS = (
    "tied_output", "sign_widths", "sign_values", "weight_names", "inverse_weight_names",
    "gdn_v_grouped",
)  # fmt: skip


class RotatedBasis:
    """For a file without these keys, it changes nothing."""

    def __init__(self, metadata: Metadata, tied_embeddings: bool) -> None:
        self._metadata = metadata
        self._rotated: dict[Op, Op] = {}  # so that matrices with one input share its rotation
        self._names, self._used, self._has_rotated_rows = set[str](), set[str](), False
        if keys := [key.removeprefix(PREFIX) for key in metadata if key.startswith(PREFIX)]:
            self._check_keys(keys)
            self._block = metadata.value(f"{PREFIX}block_size", int)
            self._signs = self._read_signs()
            self._read_names(tied_embeddings)

    def after_embedding(self, x: Op) -> Op:
        return self._hadamard(x, signs_last=True) if self._has_rotated_rows else x

    def input_of(self, matrix: Tensor, x: Op) -> Op:
        if matrix.name not in self._names:
            return x
        self._used.add(matrix.name)
        if x not in self._rotated:
            self._rotated[x] = self._hadamard(x, signs_last=False)
        return self._rotated[x]

    def split(self, fused: str, parts: Iterable[str]) -> None:
        """The parts of a rotated matrix are rotated too."""
        if f"{fused}.weight" in self._names:
            self._names.remove(f"{fused}.weight")
            self._names |= {f"{part}.weight" for part in parts}

    def regrouped(self, name: str, x: Op, heads: int, key_heads: int) -> Op:
        """This matrix may read a delta net's value heads in the order of their key heads."""
        if name in self._names and self._metadata.value(f"{PREFIX}gdn_v_grouped", bool, False):
            order = sorted(range(heads), key=lambda head: head % key_heads)
            return Heads(x, x.width // heads, tuple(order))
        return x

    def refuse_leftovers(self, skipped: Container[str]) -> None:
        for name in sorted(self._names - self._used):
            if name not in skipped:
                raise self._refusal("weight_names", f"lists {name!r:.80}, which is no matrix of it")

    def _hadamard(self, x: Op, signs_last: bool) -> Op:
        if x.width % self._block:
            raise self._refusal("block_size", f"is {self._block}, which does not divide {x.width}")
        if self._signs is None:
            return Hadamard(x, _signs(np.ones(x.width)), self._block, signs_last)
        if x.width not in self._signs:
            raise self._refusal("sign_widths", f"lacks the width {x.width}")
        return Hadamard(x, self._signs[x.width], self._block, signs_last)

    def _check_keys(self, keys: list[str]) -> None:
        for key, allowed in ALLOWED_VALUES.items():
            if (value := self._metadata.value(PREFIX + key, type(allowed[0]))) not in allowed:
                raise self._refusal(key, f"is {value!r:.60}, which is not supported")
        for key in keys:
            if key not in ALLOWED_VALUES and key not in OTHER_KEYS:
                raise self._refusal(f"{key:.60}", "is not known, and may change the results")

    def _read_signs(self) -> dict[int, Tensor] | None:
        """By their width. None if they are all 1."""
        if self._metadata[f"{PREFIX}sign_mode"] == "identity":
            values = self._metadata.optional(f"{PREFIX}sign_values", np.ndarray)
            if values is not None and (values != 1).any():
                raise self._refusal("sign_mode", "is identity, but not all the signs are 1")
            return None
        listed = self._metadata.value(f"{PREFIX}sign_widths", np.ndarray)
        values = self._metadata.value(f"{PREFIX}sign_values", np.ndarray)
        widths = listed.tolist()
        if listed.dtype.kind not in "iu" or len(set(widths)) < len(widths) or (listed < 1).any():
            raise self._refusal("sign_widths", "must be positive whole numbers, all different")
        if len(values) != sum(widths) or not np.isin(values, (-1, 1)).all():
            raise self._refusal("sign_values", f"must be {sum(widths):,} values of 1 or -1")
        parts = np.split(values, np.cumsum(widths))[:-1] if widths else []
        return {len(part): _signs(part) for part in parts}

    def _read_names(self, tied_embeddings: bool) -> None:
        def names(key: str, default: core.StringTable | None = None) -> set[str]:
            table = self._metadata.value(PREFIX + key, core.StringTable, default)
            return {name.decode(errors="replace") for name in table}

        self._names = names("weight_names")
        inverse = names("inverse_weight_names", string_table([]))
        if inverse - {EMBEDDING} or EMBEDDING in self._names:
            raise self._refusal("inverse_weight_names", f"alone may list {EMBEDDING}, and no other")
        self._has_rotated_rows = bool(inverse)
        is_tied = self._metadata.value(f"{PREFIX}tied_output", bool, False)
        if is_tied != (self._metadata[f"{PREFIX}version"] == 2):
            raise self._refusal("tied_output", "must be true in version 2, and only there")
        if is_tied != (tied_embeddings and self._has_rotated_rows):
            raise self._refusal("tied_output", "must say whether a rotated embedding is the head")
        if is_tied:
            self._names.add(EMBEDDING)

    def _refusal(self, key: str, problem: str) -> RlxError:
        return RlxError(f"{self._metadata.source}: the Hadamard key {PREFIX}{key} {problem}")


def _signs(values: np.ndarray) -> Tensor:
    return Tensor.of_floats("signs", values.astype(np.float32))
