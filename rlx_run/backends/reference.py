"""The specification of every operation, in numpy.

It agrees with the CPU backend within rounding, and does not promise the same bits.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from rlx_run.backends.base import not_finite
from rlx_run.backends.budget import plan
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.cache.store import HostStore
from rlx_run.backends.formulas import (
    activate,
    attend,
    delta_rule,
    fold,
    gated,
    hadamard,
    likeness,
    look_back,
    ngram_rows,
    rms_norm,
    rotate,
    round_rotated,
    round_to_int8,
    softmax,
    spread,
    unchosen,
)
from rlx_run.backends.span import PAGE_TOKENS, Span
from rlx_run.checkpoint.blocks import F32, Floats
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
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
        self._recurrent = [op for op in program if isinstance(op, ops.Recurrent)]
        self._in_page, size = dict[ops.Op, slice](), 0  # the bytes of each attention
        for op in program:
            if isinstance(op, ops.Attention):
                self._in_page[op] = slice(size, size := size + PAGE_TOKENS * _entry_of(op).itemsize)
        self.groups.pages.store = HostStore(size)

    def seconds_by_op(self) -> dict[str, float]:
        return dict(self._seconds)

    @np.errstate(all="ignore")
    def step(self, spans: list[Span]) -> Floats:
        with self.groups.extending(spans):
            return np.concatenate([self._run(span) for span in spans])

    def _run(self, span: Span) -> Floats:
        if span.layout:
            span = span._replace(tokens=span.layout.ids_of(span.tokens))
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
        if isinstance(op, ops.TokenIds):
            return np.array(span.tokens, np.float32)[:, None] + np.float32(1)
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
                return rms_norm(x, self._weights[op.weight], op.epsilon, op.run)
            case ops.Rope():
                return rotate(x, positions, op.rotation, span.layout)
            case ops.Splice():
                x = x.copy()
                for start, rows in span.layout.inserts(span.start, end) if span.layout else ():
                    inside = (start <= positions) & (positions < start + len(rows))
                    x[inside] = rows[positions[inside] - start]
                return x
            case ops.Clamp():
                return x.clip(op.low, op.high)
            case ops.Heads():
                heads = x.reshape(len(x), op.x.width // op.head_dim, op.head_dim)
                return heads[:, op.order].reshape(len(x), op.width)
            case ops.Gate():
                return gated(x, inputs[1], op.activation)
            case ops.Add():
                return (x + inputs[1]) * np.float32(op.scale)
            case ops.Fold():
                return fold(x, op.size)
            case ops.Spread():
                return spread(x, inputs[1], op.scale) + (
                    inputs[2] if op.residual else np.float32(0)
                )
            case ops.Likeness():
                return likeness(x, inputs[1], op.size)
            case ops.Convolution():
                return activate(fold(x * self._weights[op.taps].T.ravel(), op.width), "silu")
            case ops.Ngrams():
                picked = [ngram_rows(op, ids) for ids in x.astype(int).tolist()]
                return self._weights[op.table][picked].reshape(len(x), op.width)
            case ops.Experts():
                return self._mix_experts(op, x, inputs[1]) + (inputs[2] if op.residual else 0)
            case ops.Hadamard():
                signs = self._weights[op.signs]
                return (
                    hadamard(x, op.block) * signs
                    if op.signs_last
                    else hadamard(x * signs, op.block)
                )
            case ops.DeltaNet():
                weights = [self._weights[t] for t in (op.convolution, op.log_decay, op.step_bias)]
                return self._recur(
                    op, span, np.hstack(inputs), lambda *both: delta_rule(op, *both, *weights)
                )
            case ops.History():
                return self._recur(op, span, x, partial(look_back, op))
            case ops.Linear():
                y = self._multiply(x, op.weight, op.bias)
                if op.gate:
                    y = gated(y, self._multiply(x, op.gate), op.activation)
                y = y + inputs[1] if op.residual else y
                return np.tanh(y / op.cap) * op.cap if op.cap else y
            case ops.Attention():
                self._store(op, span, *inputs[1:3], *inputs[4:])
                return self._attend(op, span, x, *inputs[3:4])
            case ops.SharedAttention():
                return self._attend(op.earlier, span, x)
        raise TypeError(op)

    def _pages(self, op: ops.Attention, span: Span) -> list[NDArray[np.void]]:
        return [page[self._in_page[op]].view(_entry_of(op)) for page in span.sequence.pages]

    def _store(
        self, op: ops.Attention, span: Span, keys: Floats, values: Floats, *index: Floats
    ) -> None:
        if op.kv_type == "q8":
            keys, values = (
                round_rotated(keys, op.head_dim, 32),
                round_rotated(values, op.head_dim, op.head_dim),
            )
        new, pages = np.zeros(len(keys), _entry_of(op)), self._pages(op, span)
        new["pair"] = np.stack([keys, values], axis=1).clip(-65504, 65504)
        new["index"] = index[0] if index else 0
        for position, entry in enumerate(new, span.start):
            pages[position // PAGE_TOKENS][position % PAGE_TOKENS] = entry

    def _attend(self, op: ops.Attention, span: Span, x: Floats, *index: Floats) -> Floats:
        if op.kv_type == "q8":  # the CPU also rounds the weight of each position
            x = round_rotated(x, op.head_dim, 32)
        stored = np.concatenate(self._pages(op, span))[: span.end]
        positions = np.arange(span.end - len(x), span.end)
        distances = positions[:, None] - np.arange(span.end)
        hidden = ((distances < 0) & op.is_causal) | (abs(distances) >= (op.window or np.inf))
        if op.window and span.layout:
            ends = np.array([span.layout.whole_until(at + 1) for at in positions.tolist()])
            hidden &= (distances >= 0) | (np.arange(span.end) >= ends[:, None])
        if index:
            hidden |= unchosen(index[0], stored["index"], positions, op.blocks)
        terms = np.where(hidden, np.float32("-inf"), np.float32(0))[None]
        if op.biases:
            terms = terms + self._weights[op.biases][:, op.biases.shape[1] // 2 - distances]
        sinks = self._weights[op.sinks] if op.sinks else None
        return attend(x, stored["pair"].astype(np.float32), terms, sinks, op)

    def _recur(
        self, op: ops.Recurrent, span: Span, new: Floats, step: Callable[[Floats, Floats], Floats]
    ) -> Floats:
        """A row of `new`, or of the journal, is a token's inputs. `step` takes it into a state."""
        entry, replayed = (
            self.groups.states.part(span.sequence).entry,
            self.groups.states.replayed(span),
        )
        nets, at = self._recurrent, self._recurrent.index(op)
        sizes = [net.state_size for net in nets] + [net.journal_size for net in nets]
        parts = np.split(entry.view(np.float32), np.cumsum(sizes))
        kept, journal = parts[at], parts[len(nets) + at].reshape(-1, new.shape[1])
        if span.start == 0:
            kept[:] = 0
        state, rows, outputs = kept.copy(), np.vstack([journal[:replayed], new]), []
        for count, row in enumerate(rows, 1):
            outputs.append(step(state, row))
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
            gate = self._multiply(x[rows], op.gate, op.gate_bias, expert)
            up = self._multiply(x[rows], op.up, op.up_bias, expert)
            result = self._multiply(gated(up, gate, op.activation), op.down, op.down_bias, expert)
            mixed[rows] += weights[rows, ranks, None] * result
        return mixed

    def _multiply(
        self, x: Floats, matrix: Tensor, bias: Tensor | None = None, *expert: int
    ) -> Floats:
        if self._packed and (kind := matrix.type).weights > 1:
            x = round_to_int8(
                x, group=kind.weights if kind.weights == 256 or kind.name == "NVFP4" else 32
            )
        product: Floats = x @ self._weights[matrix][expert].T
        return product + self._weights[bias][expert] if bias else product


def _entry_of(op: ops.Attention) -> np.dtype[np.void]:
    """What a page holds for one position."""
    index = op.index_keys.width if op.index_keys else 0
    return np.dtype([("pair", np.float16, (2, op.keys.width)), ("index", np.float32, (index,))])
