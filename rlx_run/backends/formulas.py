"""The arithmetic of the reference backend's operations, in numpy."""

import math

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.blocks import Floats
from rlx_run.model import ops
from rlx_run.model.rope import Rotation
from rlx_run.model.vision.layout import Layout
from rlx_run.native import core


def round_to_int8(x: Floats, group: int) -> Floats:
    groups = x.reshape(-1, group)
    scale = np.abs(groups).max(axis=1, keepdims=True) / 127
    return np.where(scale > 0, np.rint(groups / scale) * scale, 0).reshape(x.shape)


def round_rotated(x: Floats, head_dim: int, group: int) -> Floats:
    block = head_dim & -head_dim
    return hadamard(round_to_int8(hadamard(x, block), group), block)


def runs_of(x: Floats, size: int) -> Floats:
    return x.reshape(len(x), x.shape[1] // size, size)


def rms_norm(x: Floats, weight: Floats, epsilon: float, run: int = 0) -> Floats:
    runs = runs_of(x, run or len(weight))
    normed: Floats = runs / np.sqrt((runs * runs).mean(axis=2, keepdims=True) + epsilon)
    return (normed.reshape(-1, len(weight)) * weight).reshape(x.shape)


def sigmoid(x: Floats) -> Floats:
    share: Floats = 1 / (1 + np.exp(-x))
    return share


def gated(x: Floats, gate: Floats, activation: ops.Activation) -> Floats:
    if activation == "clamped":
        gate = np.minimum(gate, 7)
        clamped: Floats = (x.clip(-7, 7) + 1) * gate * sigmoid(1.702 * gate)
        return clamped
    return x * activate(gate, activation)


def activate(x: Floats, activation: ops.Activation) -> Floats:
    if activation == "exact_gelu":
        return x * activate(x, "cdf")
    if activation == "cdf":
        shares: Floats = np.vectorize(math.erfc, otypes="f")(-x / 2**0.5) / 2
        return shares
    if activation in ("gelu", "tanh_cdf"):
        smooth: Floats = (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
        return x * smooth if activation == "gelu" else smooth
    return x * sigmoid(x) if activation == "silu" else sigmoid(x)


def softmax(x: Floats) -> Floats:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares


def hadamard(x: Floats, block: int) -> Floats:
    indices = np.arange(block)
    signs = np.where(np.bitwise_count(indices[:, None] & indices) % 2, -1, 1).astype(np.float32)
    runs: Floats = x.reshape(-1, block) @ signs / block**0.5
    return runs.reshape(x.shape)


def rotate(
    x: Floats, positions: NDArray[np.int_], rotation: Rotation, layout: Layout | None = None
) -> Floats:
    pairs = len(rotation.turns)
    head_dim = 2 * pairs + rotation.unrotated
    heads = x.reshape(len(x), x.shape[1] // head_dim, head_dim).copy()
    first = np.arange(pairs) * (2 if rotation.interleaved else 1)
    second = first + (1 if rotation.interleaved else pairs)
    places = positions[:, None]
    if layout and rotation.axes:
        earlier = np.maximum(positions - rotation.lag, 0)
        places = layout.places_of(earlier)[:, rotation.axes] + (positions - earlier)[:, None]
    turn = np.exp(2j * np.pi * (places + rotation.shift) * rotation.turns)[:, None]
    turn *= (
        1
        + rotation.growth * np.log1p((positions + rotation.shift) // rotation.period)[:, None, None]
    )
    turned = (heads[..., first] + 1j * heads[..., second]) * turn * rotation.magnitude
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def unchosen(
    queries: Floats, keys: Floats, positions: NDArray[np.int_], blocks: int
) -> NDArray[np.bool_]:
    """For each query, the positions that its index hides. Of equal scores, the earlier wins."""
    size, hidden = core.INDEX_BLOCK, np.zeros((len(queries), len(keys)), bool)
    for heads, position, own in zip(
        runs_of(queries, keys.shape[1]), positions, hidden, strict=True
    ):
        scores = np.maximum(heads @ keys[size - 1 : position + 1 : size].T, 0).sum(axis=0)
        worst = np.argsort(-scores, kind="stable")[blocks:]
        own[worst[:, None] * size + np.arange(size)] = True
    return hidden


def attend(
    x: Floats, stored: Floats, terms: Floats, sinks: Floats | None, op: ops.Attention
) -> Floats:
    """`terms` are added to the scores. They are [head, token, position], or alike for all heads."""
    head_dim = op.head_dim
    # keys and values are [kv head, 1, position, dim]; queries are [kv head, sharer, token, dim].
    keys, values = stored.reshape(len(stored), 2, -1, 1, head_dim).transpose(1, 2, 3, 0, 4)
    sharers = x.shape[1] // stored.shape[2]
    queries = x.reshape(len(x), len(keys), sharers, head_dim).transpose(1, 2, 0, 3)
    scores = queries @ keys.swapaxes(2, 3) * (op.scale or head_dim**-0.5)
    scores += terms.reshape(scores.shape) if len(terms) > 1 else terms
    last = -np.inf if sinks is None else sinks.reshape(len(keys), sharers, 1, 1)
    scores = np.concatenate([scores, np.full((*scores.shape[:3], 1), last, np.float32)], axis=3)
    mixed: Floats = softmax(scores)[..., :-1] @ values
    return mixed.transpose(2, 0, 1, 3).reshape(x.shape)


def spread(x: Floats, gates: Floats, scale: float) -> Floats:
    runs = np.float32(scale) * sigmoid(gates)[:, :, None] * x[:, None]
    return runs.reshape(len(x), gates.shape[1] * x.shape[1])


def likeness(x: Floats, y: Floats, size: int) -> Floats:
    products = runs_of(x * y, size).sum(axis=2)
    roots: Floats = np.sign(products) * np.sqrt(np.maximum(np.abs(products) / size**0.5, 1e-6))
    return roots


def fold(x: Floats, size: int) -> Floats:
    sums: Floats = runs_of(x, size).sum(axis=1)
    return sums


def ngram_rows(op: ops.Ngrams, history: list[int]) -> list[int]:
    token, *earlier = (number - 1 for number in reversed(history))
    hashes, has_ended = [token * op.multipliers[0]], False
    for token, multiplier in zip(earlier, op.multipliers[1:], strict=True):
        has_ended |= token in (-1, op.end_token)
        hashes.append(hashes[-1] ^ (op.end_token if has_ended else token) * multiplier)
    each = len(op.sizes) // len(earlier)
    heads = enumerate(zip(op.sizes, op.offsets, strict=True))
    return [offset + hashes[1 + head // each] % 2**64 % size for head, (size, offset) in heads]


def look_back(op: ops.History, state: Floats, row: Floats) -> Floats:
    """Takes one token into `state`, and returns its output."""
    rows = np.vstack([state.reshape(-1, len(row)), row])
    state[:] = rows[1:].ravel()
    return rows[:: op.step].ravel()


def delta_rule(
    op: ops.DeltaNet, state: Floats, row: Floats, taps: Floats, log_decay: Floats, step_bias: Floats
) -> Floats:
    """Takes one token into `state`, and returns its output."""
    heads, keys_size = len(log_decay), op.key_heads * op.key_dim
    memory, history = np.split(state, [op.key_dim * op.width])
    qkv, alpha, beta = np.split(row, [-2 * heads, -heads])
    window = np.vstack([history.reshape(-1, len(qkv)), qkv])
    history[:] = window[1:].ravel()
    mixed = (window * taps.T).sum(axis=0)
    q, k, v = np.split(mixed * sigmoid(mixed), [keys_size, 2 * keys_size])

    def for_each_value_head(x: Floats) -> Floats:
        x = x.reshape(op.key_heads, 1, op.key_dim)
        x = x / np.sqrt((x * x).sum(axis=2, keepdims=True) + op.epsilon)
        return np.tile(x, (heads // op.key_heads, 1, 1))

    q, k, v = for_each_value_head(q), for_each_value_head(k), v.reshape(heads, 1, -1)
    memory = memory.reshape(heads, op.key_dim, -1)
    memory *= np.exp(log_decay * np.logaddexp(0, alpha + step_bias))[:, None, None]
    memory += k.swapaxes(1, 2) * (v - k @ memory) * sigmoid(beta)[:, None, None]
    output: Floats = q @ memory / op.key_dim**0.5
    return output.ravel()
