"""Copies weight matrices to the device, as they lie in their files, in pieces that it can bind."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.checkpoint.tensor import Tensor

TILE_ROWS = 64
MOST_PIECE_ROWS = 65536  # so that a dispatch over three has few enough workgroups
HALF, SINGLE = 0x7C00, 0x7F80  # the bits of an exponent, in the top 16 of a float
# The types that matrix.wgsl decodes. For each, where in a block the floats have their exponents.
FLOATS_IN = {
    "F32": {2: SINGLE},
    "BF16": {0: SINGLE},
    **{name: {0: HALF} for name in ("F16", "Q1_0", "Q2_0", "Q2_0_g128", "Q4_0", "Q8_0")},
    **{name: {0: HALF} for name in ("Q5_0", "IQ4_NL", "IQ4_XS")},
    **{name: {0: HALF, 2: HALF} for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")},
    "Q2_K": {80: HALF, 82: HALF},
    "Q3_K": {108: HALF},
    "Q6_K": {208: HALF},
    "PTQ1_0": {26: HALF},
    "TQ1_0": {52: HALF},
    "TQ2_0": {64: HALF},
    "MXFP4": {},
}


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a matrix, or whole matrices of a stack."""

    matrix: Tensor
    first: int
    rows: int
    buffer: Buffer

    def settings(self, name: str, offset: int = 0) -> dict[str, Any]:
        """For matrix.wgsl. The matrix's first row yields the result's column `offset`."""
        kind = self.matrix.type
        return {
            "name": name,
            "type": kind.name,
            "block_weights": kind.weights,
            "block_bytes": kind.size,
            "row_bytes": row_bytes(self.matrix),
            "first": offset + self.first,
            "rows": self.rows,
        }


def row_bytes(matrix: Tensor) -> int:
    """Shaders read four columns at a time."""
    return matrix.type.bytes_for(matrix.shape[-1] + -matrix.shape[-1] % 4)


def upload(device: Device, matrix: Tensor, widest_row: int) -> list[Piece]:
    """Matrices that are given the same `widest_row`, in bytes, are cut at the same rows."""
    fitting, unit = (device.largest_buffer - 4) // widest_row, matrix.height
    if len(matrix.shape) == 2:
        fitting, unit = min(fitting, MOST_PIECE_ROWS), TILE_ROWS
    step, width, pieces = max(fitting // unit, 1) * unit, row_bytes(matrix), []
    for first in range(0, matrix.rows, step):
        rows = min(step, matrix.rows - first)
        buffer = Buffer(device, rows * width + 4)  # a shader may read the word after a block
        for at, slab in matrix.slabs(first, first + rows):
            if not _is_finite(matrix, slab):
                raise matrix.not_finite()
            padding = width - slab.shape[1]
            buffer.write((at - first) * width, np.pad(slab, [(0, 0), (0, padding)]))
            buffer.read(0, 0)  # or copies would pile up on the host
        pieces.append(Piece(matrix, first, rows, buffer))
    return pieces


def _is_finite(matrix: Tensor, slab: Bytes) -> bool:
    if not (places := FLOATS_IN[matrix.type.name].items()):
        return True
    halves = np.ascontiguousarray(slab).reshape(-1, matrix.type.size).view("<u2")
    return not any((halves[:, at // 2] & exponent == exponent).any() for at, exponent in places)
