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
PTQ1_0 = BlockType("PTQ1_0", 143, 128, 28)
Q4_0 = BlockType("Q4_0", 2, 32, 18)
Q8_0 = BlockType("Q8_0", 8, 32, 34)
# Codes whose scales lie apart from them. A reader joins the two into one of the types above.
PLAIN_INT8 = BlockType("I8", 24, 1, 1)
PLAIN_NIBBLES = BlockType("Q4", -1, 32, 16)
MXFP4 = BlockType("MXFP4", 39, 32, 17)
# Safetensors of these types are no weights, until an architecture's reader has made sense of them.
RAW_TYPES = {"U8": BlockType("U8", -2, 1, 1), "I64": BlockType("I64", 27, 1, 8)}
# Their blocks hold places in a grid of runs of weights.
GRIDDED = {
    "IQ1_S": (19, 256, 50),
    "IQ1_M": (29, 256, 56),
    "IQ2_XXS": (16, 256, 66),
    "IQ2_XS": (17, 256, 74),
    "IQ2_S": (22, 256, 82),
    "IQ3_XXS": (18, 256, 98),
    "IQ3_S": (21, 256, 110),
}
_OTHERS = {
    "Q4_1": (3, 32, 20),
    "Q5_0": (6, 32, 22),
    "Q5_1": (7, 32, 24),
    "Q2_K": (10, 256, 84),
    "Q3_K": (11, 256, 110),
    "Q4_K": (12, 256, 144),
    "Q5_K": (13, 256, 176),
    "Q6_K": (14, 256, 210),
    "IQ4_NL": (20, 32, 18),
    "IQ4_XS": (23, 256, 136),
    "TQ1_0": (34, 256, 54),
    "TQ2_0": (35, 256, 66),
    "NVFP4": (40, 64, 36),
}

# The types that have kernels.
TYPES = {kind.name: kind for kind in (F32, F16, BF16, Q1_0, Q2_0, Q2_0_G128, PTQ1_0, Q4_0, Q8_0)}
TYPES |= {name: BlockType(name, *sizes) for name, sizes in (_OTHERS | GRIDDED).items()}
TYPES[MXFP4.name] = MXFP4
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
    if kind == PTQ1_0:
        return _decode_base_three(rows.reshape(-1, kind.size)).reshape(len(rows), -1)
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
    if kind in (Q1_0, Q2_0):
        return _encode_low_bit(kind, rows.reshape(-1, kind.weights)).reshape(len(rows), -1)
    import gguf

    return gguf.quants.quantize(rows, gguf.GGMLQuantizationType(kind.gguf_id)).view(np.uint8)


def with_scales(scales: NDArray[np.floating], codes: Bytes) -> Bytes:
    """Blocks that each have an F16 scale and then their row of `codes`."""
    with np.errstate(over="ignore"):
        return np.hstack([scales.astype("<f2").reshape(-1, 1).view(np.uint8), codes])


def _decode_base_three(blocks: Bytes) -> Floats:
    """A byte is a fraction of 256. Each run of bytes gives its first digits, then its second."""
    powers = np.array([1, 3, 9, 27, 81], np.uint8)[:, None]
    runs = [
        (run[:, None] * powers).reshape(len(run), -1) for run in np.hsplit(blocks[:, :26], [16, 24])
    ]
    digits = np.hstack(runs)[:, : PTQ1_0.weights].astype(np.int16) * 3 >> 8
    return decode(F16, blocks[:, 26:]) * (digits - 1).astype(np.float32)


def _encode_low_bit(kind: BlockType, groups: Floats) -> Bytes:
    if kind == Q1_0:  # cumsum, unlike mean, adds in one order on every CPU
        means = np.abs(groups).cumsum(axis=1, dtype=np.float64)[:, -1] / kind.weights
        return with_scales(means, np.packbits(groups >= 0, axis=1, bitorder="little"))
    largest = np.abs(groups).max(axis=1, keepdims=True)
    codes = 1 + (2 * groups >= largest).view(np.uint8) - (2 * groups <= -largest).view(np.uint8)
    packed = codes[:, ::4] | codes[:, 1::4] << 2 | codes[:, 2::4] << 4 | codes[:, 3::4] << 6
    return with_scales(largest, packed)
