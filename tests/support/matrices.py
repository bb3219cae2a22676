"""Inputs for the kernels, and weights as the `gguf` package decodes them."""

import gguf
import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops


def rows_of(values):
    return ops.Embed(Tensor.of_floats("x", np.asarray(values, np.float32)))


def true_weights(tensor):
    data, kind = tensor.read(0, tensor.rows), tensor.type
    if kind.gguf_id not in (41, 42, 142, 143):
        return gguf.quants.dequantize(data, gguf.GGMLQuantizationType(kind.gguf_id))
    data, j = data.reshape(-1, kind.size), np.arange(kind.weights)
    if kind == blocks.PTQ1_0:
        byte = np.select([j < 80, j < 120], [j % 16, 16 + j % 8], 24 + j % 2)
        digit = np.select([j < 80, j < 120], [j // 16, (j - 80) // 8], (j - 120) // 2)
        levels = data[:, byte].astype(int) * 3 ** (digit + 1) // 256 % 3 - 1
        return (data[:, 26:].view("<f2").astype(np.float32) * levels).reshape(tensor.shape)
    scale, codes = data[:, :2].view("<f2").astype(np.float32), data[:, 2:].astype(int)
    if kind == blocks.Q1_0:
        levels = np.where(codes[:, j // 8] >> j % 8 & 1, 1, -1)
    else:
        levels = (codes[:, j // 4] >> 2 * (j % 4) & 3) - 1
    return (scale * levels).reshape(tensor.shape)
