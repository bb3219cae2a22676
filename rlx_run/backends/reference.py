"""The specification of every operation, in numpy.

It agrees with the CPU backend within rounding, and does not promise the same bits.
"""

import math
import time
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from rlx_run.backends.base import not_finite
from rlx_run.backends.budget import plan
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.cache.store import HostStore
from rlx_run.backends.span import PAGE_TOKENS, Span
from rlx_run.checkpoint.blocks import F32, Floats
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.model.rope import Rotation
from rlx_run.options.loading import ModelOptions


class ReferenceBackend:
    name, pool, draft_block = "reference", None, None

    def __init__(self, program: list[ops.Op], options: ModelOptions, context: int) -> None:
        self._program, self._packed = program, options.packed
        matrices = {matrix for op in program for matrix in op.matrices}
        sizes = {matrix: matrix.as_type(F32).nbytes for matrix in matrices}
        self.groups = CacheGroups.of(program, prefill_chunk=None)
        self.budget = plan(sizes, set(), program, self.groups, context, options)
        tensors = {t for op in program for t in vars(op).values() if isinstance(t, Tensor)}
        self._weights = {tensor: tensor.floats().copy() for tensor in tensors}  # not the file's own
        self._seconds: dict[str, float] = defaultdict(float)
        self._delta_nets = [op for op in program if isinstance(op, ops.DeltaNet)]
        self._in_page, size = dict[ops.Op, slice](), 0  # the bytes of each attention
        for op in program:
            if isinstance(op, ops.Attention):
                self._in_page[op] = slice(size, size := size + PAGE_TOKENS * 4 * op.keys.width)
        self.groups.pages.store = HostStore(size)

    def seconds_by_op(self) -> dict[str, float]:
        return dict(self._seconds)

    @np.errstate(all="ignore")
    def step(self, spans: list[Span]) -> Floats:
        with self.groups.extending(spans):
            return np.concatenate([self._run(span) for span in spans])

    def _run(self, span: Span) -> Floats:
        results: dict[ops.Op, Floats] = {}
        for op in self._program:
            started = time.perf_counter()
            results[op] = self._compute(op, span, *(results[x] for x in op.inputs))
            self._seconds[type(op).__name__.lower()] += time.perf_counter() - started
            if not np.isfinite(results[op]).all():
                raise not_finite()
        return results[self._program[-1]]

    def _compute(self, op: ops.Op, span: Span, *inputs: Floats) -> Floats:
        if isinstance(op, ops.Embed):
            table, places = self._weights[op.table], np.arange(span.start, span.end)
            segments = (places >= (span.second or np.inf)) * (len(table) > 1)
            rows = {"token": np.array(span.tokens), "position": places, "segment": segments}[op.by]
            found: Floats = table[rows.astype(int)]
            return found * np.float32(op.scale)
        x, end = inputs[0], span.end
        positions = np.arange(end - len(x), end)  # x has all of the rows, or only the last ones
        match op:
            case ops.Wanted():
                return x[len(x) - span.wanted :]
            case ops.Pooled():
                return (x.mean(axis=0, keepdims=True) if op.is_mean else x[:1])[: span.wanted]
            case ops.Norm(bias=Tensor() as bias):
                centered = x - x.mean(axis=1, keepdims=True)
                return (
                    rms_norm(centered, self._weights[op.weight], op.epsilon) + self._weights[bias]
                )
            case ops.Norm():
                return rms_norm(x, self._weights[op.weight], op.epsilon)
            case ops.Rope():
                return rotate(x, positions, op.rotation)
            case ops.Heads():
                heads = x.reshape(len(x), op.x.width // op.head_dim, op.head_dim)
                return heads[:, op.order].reshape(len(x), op.width)
            case ops.Gate():
                return x * activate(inputs[1], op.activation)
            case ops.Add():
                return x + inputs[1]
            case ops.Experts():
                return inputs[2] + self._mix_experts(op, x, inputs[1])
            case ops.Hadamard():
                signs = self._weights[op.signs]
                return (
                    hadamard(x, op.block) * signs
                    if op.signs_last
                    else hadamard(x * signs, op.block)
                )
            case ops.DeltaNet():
                return self._delta_net(op, span, np.hstack(inputs))
            case ops.Linear():
                y: Floats = self._multiply(x, op.weight) + (
                    self._weights[op.bias] if op.bias else 0
                )
                if op.gate:
                    y *= activate(self._multiply(x, op.gate), op.activation)
                y = y + inputs[1] if op.residual else y
                return np.tanh(y / op.cap) * op.cap if op.cap else y
            case ops.Attention():
                keys, values = inputs[1:]
                if op.kv_type == "q8":  # the CPU also rounds the weight of each position
                    x, keys = (round_rotated(part, op.head_dim, 32) for part in (x, keys))
                    values = round_rotated(values, op.head_dim, op.head_dim)
                new = np.stack([keys, values], axis=1).clip(-65504, 65504).astype(np.float16)
                own = (page[self._in_page[op]].view(np.float16) for page in span.sequence.pages)
                pages = [page.reshape(PAGE_TOKENS, 2, -1) for page in own]
                for position, pair in enumerate(new, span.start):
                    pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = pair
                stored = np.concatenate(pages)[:end]
                return attend(x, positions, stored.astype(np.float32), op)
        raise TypeError(op)

    def _delta_net(self, op: ops.DeltaNet, span: Span, new: Floats) -> Floats:
        """A row of `new`, or of the journal, is a token's qkv, alpha and beta."""
        entry, replayed = (
            self.groups.states.part(span.sequence).entry,
            self.groups.states.replayed(span),
        )
        nets, at = self._delta_nets, self._delta_nets.index(op)
        sizes = [net.state_size for net in nets] + [net.journal_size for net in nets]
        parts = np.split(entry.view(np.float32), np.cumsum(sizes))
        kept, journal = parts[at], parts[len(nets) + at].reshape(-1, new.shape[1])
        if span.start == 0:
            kept[:] = 0
        state, rows, outputs = kept.copy(), np.vstack([journal[:replayed], new]), []
        weights = [self._weights[t] for t in (op.convolution, op.log_decay, op.step_bias)]
        for count, row in enumerate(rows, 1):
            outputs.append(delta_rule(op, state, row, *weights))
            if count == len(rows) - span.tentative:
                kept[:] = state
        journal[: span.tentative] = rows[len(rows) - span.tentative :]
        return np.array(outputs[replayed:], np.float32)

    def _mix_experts(self, op: ops.Experts, x: Floats, scores: Floats) -> Floats:
        best = np.argsort(-scores, axis=1, kind="stable")[:, : op.used]
        weights, mixed = np.take_along_axis(softmax(scores), best, axis=1), np.zeros_like(x)
        weights /= weights.sum(axis=1, keepdims=True) if op.rescales else 1
        for expert in np.unique(best).tolist():
            rows, ranks = np.nonzero(best == expert)
            gate, up = (self._multiply(x[rows], matrix, expert) for matrix in (op.gate, op.up))
            result = self._multiply(activate(gate, "silu") * up, op.down, expert)
            mixed[rows] += weights[rows, ranks, None] * result
        return mixed

    def _multiply(self, x: Floats, matrix: Tensor, *expert: int) -> Floats:
        if self._packed and matrix.type.weights > 1:
            x = round_to_int8(x, group=256 if matrix.type.weights == 256 else 32)
        product: Floats = x @ self._weights[matrix][expert].T
        return product


def round_to_int8(x: Floats, group: int) -> Floats:
    groups = x.reshape(-1, group)
    scale = np.abs(groups).max(axis=1, keepdims=True) / 127
    return np.where(scale > 0, np.rint(groups / scale) * scale, 0).reshape(x.shape)


def round_rotated(x: Floats, head_dim: int, group: int) -> Floats:
    block = head_dim & -head_dim
    return hadamard(round_to_int8(hadamard(x, block), group), block)


def rms_norm(x: Floats, weight: Floats, epsilon: float) -> Floats:
    runs = x.reshape(-1, len(weight))
    normed: Floats = runs / np.sqrt((runs * runs).mean(axis=1, keepdims=True) + epsilon) * weight
    return normed.reshape(x.shape)


def sigmoid(x: Floats) -> Floats:
    share: Floats = 1 / (1 + np.exp(-x))
    return share


def activate(x: Floats, activation: ops.Activation) -> Floats:
    if activation == "cdf":
        shares: Floats = np.vectorize(math.erfc, otypes="f")(-x / 2**0.5) / 2
        return shares
    if activation == "gelu":
        smooth: Floats = x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        return smooth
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


def rotate(x: Floats, positions: NDArray[np.int_], rotation: Rotation) -> Floats:
    pairs = len(rotation.turns)
    head_dim = 2 * pairs + rotation.unrotated
    heads = x.reshape(len(x), x.shape[1] // head_dim, head_dim).copy()
    first = np.arange(pairs) * (2 if rotation.interleaved else 1)
    second = first + (1 if rotation.interleaved else pairs)
    turn = np.exp(2j * np.pi * np.outer(positions, rotation.turns))[:, None]
    turned = (heads[..., first] + 1j * heads[..., second]) * turn * rotation.magnitude
    heads[..., first], heads[..., second] = turned.real, turned.imag
    return heads.reshape(x.shape)


def attend(x: Floats, positions: NDArray[np.int_], stored: Floats, op: ops.Attention) -> Floats:
    head_dim = op.head_dim
    # keys and values are [kv head, 1, position, dim]; queries are [kv head, sharer, token, dim].
    keys, values = stored.reshape(len(stored), 2, -1, 1, head_dim).transpose(1, 2, 3, 0, 4)
    sharers = x.shape[1] // stored.shape[2]
    queries = x.reshape(len(x), len(keys), sharers, head_dim).transpose(1, 2, 0, 3)
    scores = queries @ keys.swapaxes(2, 3) * (op.scale or head_dim**-0.5)
    distances = positions[:, None] - np.arange(len(stored))
    scores[..., ((distances < 0) & op.is_causal) | (distances >= (op.window or np.inf))] = -np.inf
    mixed: Floats = softmax(scores) @ values
    return mixed.transpose(2, 0, 1, 3).reshape(x.shape)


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
