"""The ways in which weights are stored, and turning them to and from floats."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rlx_run.errors import RlxError

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


@dataclass(frozen=True)
class BlockType:
    name: str
    gguf_id: int
    weights: int  # in one block
    size: int  # of one block, in bytes

    def bytes_for(self, weights: int) -> int:
        return weights // self.weights * self.size


F32 = BlockType("F32", 0, 1, 4)
F16 = BlockType("F16", 1, 1, 2)
BF16 = BlockType("BF16", 30, 1, 2)
Q1_0 = BlockType("Q1_0", 41, 128, 18)
Q2_0 = BlockType("Q2_0", 42, 64, 18)
Q2_0_G128 = BlockType("Q2_0_g128", 142, 128, 34)  # older files call this 42 as well
Q4_0 = BlockType("Q4_0", 2, 32, 18)
Q8_0 = BlockType("Q8_0", 8, 32, 34)
Q4_K = BlockType("Q4_K", 12, 256, 144)
Q6_K = BlockType("Q6_K", 14, 256, 210)

TYPES = {t.name: t for t in (F32, F16, BF16, Q1_0, Q2_0, Q2_0_G128, Q4_0, Q8_0, Q4_K, Q6_K)}
_BY_ID = {kind.gguf_id: kind for kind in TYPES.values()}


def type_with_id(gguf_id: int) -> BlockType | None:
    if gguf_id in _BY_ID:
        return _BY_ID[gguf_id]
    import gguf  # slow to import, and only rare types need it

    for kind, (weights, size) in gguf.GGML_QUANT_SIZES.items():
        if kind == gguf_id:
            return BlockType(kind.name, gguf_id, weights, size)
    return None


@np.errstate(all="ignore")  # values that are not finite are refused where they are used
def decode(kind: BlockType, rows: Bytes) -> Floats:
    """[rows, bytes] to [rows, weights]."""
    if kind in (F32, F16):
        return rows.view(f"<f{kind.size}").astype(np.float32)
    if kind == BF16:
        return (rows.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if kind in (Q1_0, Q2_0, Q2_0_G128):
        blocks = rows.reshape(-1, kind.size)
        bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").view(np.int8)
        levels = 2 * bits - 1 if kind == Q1_0 else bits[:, ::2] + 2 * bits[:, 1::2] - 1
        return (decode(F16, blocks[:, :2]) * levels).reshape(len(rows), -1)
    import gguf

    try:
        return gguf.quants.dequantize(rows, gguf.GGMLQuantizationType(kind.gguf_id))
    except NotImplementedError:
        raise RlxError(f"weights of type {kind.name} are not supported") from None


@np.errstate(all="ignore")
def encode(kind: BlockType, rows: Floats) -> Bytes:
    """[rows, weights] to [rows, bytes]."""
    if kind in (F32, F16):
        return rows.astype(f"<f{kind.size}", copy=False).view(np.uint8)
    import gguf

    return gguf.quants.quantize(rows, gguf.GGMLQuantizationType(kind.gguf_id)).view(np.uint8)
