"""Turns a model's operations into few dispatches, since the host pays for each one.

A norm, a rotation or a choice of heads is applied by whichever shader reads it, and matrices with
one input are multiplied at once. A layer then takes six: Q, K and V; storing; attention; its
output; gate and up; and down. Decoding at a long context splits attention over positions, and a
seventh joins the parts.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.dispatch import (
    FEW_TOKENS,
    QUEUE_SIZE,
    SPLITS,
    Bindings,
    Dispatch,
    Grid,
    Result,
    Routing,
    for_attention,
    for_each_row,
    for_merging,
)
from rlx_run.backends.gpu.weights import TILE_ROWS, Piece
from rlx_run.backends.span import MOST_TENTATIVE
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.model.rope import Rotation

MOST_MATRICES = 3  # in one dispatch, which may bind no more than eight buffers on some devices
MIX_BYTES = 16  # in mix.wgsl, for each pair of values
LANES = 64  # in a workgroup of delta_rule.wgsl or add_experts.wgsl, each with a column


class Columns(NamedTuple):
    result: Result
    offset: int = 0


class Lowering:
    def __init__(
        self,
        device: Device,
        program: list[ops.Op],
        pieces: Mapping[Tensor, list[Piece]],
        memory: Mapping[ops.Op, Mapping[str, Buffer]],
    ) -> None:
        """`memory` has the buffers in which each layer remembers its sequences."""
        self._device, self._pieces, self._memory = device, pieces, memory
        self.dispatches: list[Dispatch] = []
        self.rotations: list[Rotation] = []
        self._attention_parts, self._queues = Buffer(device, 0), Buffer(device, 0)
        self._vectors: dict[Tensor, Buffer] = {}
        self._columns: dict[ops.Op, Columns] = {}
        self._siblings: dict[ops.Op, list[ops.Linear]] = defaultdict(list)
        for op in program:
            if isinstance(op, ops.Linear) and not _runs_alone(op):
                self._siblings[op.x].append(op)
        for op in program:
            if not isinstance(op, ops.Norm | ops.Rope | ops.Heads):
                self._computed(op)
        last = self._computed(program[-1])
        self.logits = last if last.result.is_short else self._computed(ops.Wanted(program[-1]))

    def _computed(self, op: ops.Op) -> Columns:
        if op not in self._columns:
            match op:
                case ops.Embed():
                    self._embed(op)
                case ops.Splice():
                    self._columns[op] = self._computed(op.x)
                case ops.Linear():
                    self._multiply([op] if _runs_alone(op) else self._siblings[op.x])
                case ops.Attention():
                    self._attend(op)
                case ops.DeltaNet():
                    self._recur(op)
                case ops.Experts():
                    self._mix_experts(op)
                case ops.Hadamard():
                    self._transform(op)
                case ops.Gate() | ops.Add():
                    self._combine(op)
                case _:
                    self._copy(op)
        return self._columns[op]

    def _embed(self, op: ops.Embed) -> None:
        out = self._result([op], is_short=False)
        for piece in self._pieces[op.table]:
            settings = {"matrix": piece.settings("table"), "columns": op.width}
            settings["scale"] = f"{op.scale:e}"
            self._add("embed", settings, {"table_data": piece.buffer}, out, for_each_row(1))

    def _copy(self, op: ops.Op) -> None:
        x, reads = op.x if isinstance(op, ops.Wanted) else op, Bindings()
        source = self._source("x", x, reads, head_dim := _head_dim(x))
        out = self._result([op], source["is_short"] or x is not op)
        settings = {"source": source, "head_dim": head_dim}
        self._add("copy", settings, reads, out, for_each_row(op.width // head_dim))

    def _combine(self, op: ops.Gate | ops.Add) -> None:
        reads, head_dim = Bindings(), min(map(_head_dim, op.inputs))
        terms = zip("xy", op.inputs, strict=True)
        sources = [self._source(name, x, reads, head_dim) for name, x in terms]
        activation = op.activation if isinstance(op, ops.Gate) else None
        settings = {"sources": sources, "head_dim": head_dim, "activation": activation}
        out = self._result([op], sources[0]["is_short"])
        self._add("combine", settings, reads, out, for_each_row(op.width // head_dim))

    def _transform(self, op: ops.Hadamard) -> None:
        reads = Bindings(signs=self._vector(op.signs))
        source = self._source("x", op.x, reads, op.width)
        settings = {"source": source, "head_dim": op.width, "size": op.block}
        settings["signs_last"] = op.signs_last
        out = self._result([op], source["is_short"])
        self._add("hadamard", settings, reads, out, for_each_row(op.width // op.block))

    def _attend(self, op: ops.Attention) -> None:
        heads, kv_heads = op.width // op.head_dim, op.keys.width // op.head_dim
        shape = {"head_dim": op.head_dim, "kv_heads": kv_heads, "sharers": heads // kv_heads}
        shape["slides"] = op.slides
        pages, reads = Bindings(self._memory[op]), Bindings()
        stored = {"key": op.keys, "value": op.values}
        sources = [self._source(name, x, reads, op.head_dim) for name, x in stored.items()]
        settings: dict[str, Any] = shape | {"sources": sources}
        store = Dispatch("store", settings, reads, pages, for_each_row(kv_heads), False)
        self.dispatches.append(store)

        query = self._source("query", op.queries, reads := dict(pages), op.head_dim)
        out = self._result([op], query["is_short"])
        self._attention_parts.grow(FEW_TOKENS * SPLITS * out.stride // 2 * MIX_BYTES)
        shape["splits"], parts = SPLITS, self._attention_parts
        settings = {"source": query, "window": op.window, "scale": op.scale and f"{op.scale:e}"}
        self._add("attention", shape | settings, reads, out, for_attention(heads), parts=parts)
        self._add("merge", shape, {"parts": parts}, out, for_merging(heads))

    def _recur(self, op: ops.DeltaNet) -> None:
        """All that does not depend on the state is prepared first, for every token at once."""
        heads, memory, reads = op.alpha.width, self._memory[op], Bindings()
        inputs = zip(("qkv", "alpha", "beta"), op.inputs, strict=True)
        settings: dict[str, Any] = {name: self._source(name, x, reads) for name, x in inputs}
        by_tap = op.convolution.floats().T
        constants = np.concatenate([by_tap.ravel(), op.log_decay.floats(), op.step_bias.floats()])
        reads |= {"constants": Buffer.holding(self._device, constants)}
        reads |= {"history": memory["history"], "journal": memory["journal"]}

        key_quads, given = math.ceil(op.key_dim / 4), op.qkv.width + 2 * heads
        row = 8 * op.key_heads * key_quads + op.width + 2 * heads + given
        prepared = Result(_padded(row), is_short=False, spare_rows=MOST_TENTATIVE)
        shape = {"heads": heads, "key_heads": op.key_heads, "key_dim": op.key_dim}
        shape |= {"key_quads": key_quads, "width": op.width, "taps": len(by_tap)}
        shape |= {"stride": prepared.stride, "journal_rows": MOST_TENTATIVE}
        settings |= shape | {"epsilon": f"{op.epsilon:e}"}
        self._add("convolve", settings, reads, prepared, for_each_row(2 * op.key_heads + heads))
        out, grid = self._result([op], is_short=False), for_each_row(math.ceil(op.width / LANES))
        self._add("delta_rule", shape, {"prepared": prepared}, out, grid, **memory)

    def _mix_experts(self, op: ops.Experts) -> None:
        """The choices stay on the device, and a product takes all the experts of a buffer."""
        routing, reads = Routing(op.scores.width, op.used), Bindings()
        routes = self._route(op, routing)
        source = self._source("x", op.x, reads, norm=op.width)

        # A product's result has a line for each choice. The first reads its token's row.
        for stack, gating, sharers in ((op.up, op.gate, op.used), (op.down, None, 1)):
            height = _padded(stack.height)
            out = Result(op.used * height, routes.is_short)
            reads |= {"routes": routes, "queues": self._queues}
            settings = routing.settings | {"source": source, "out": {"stride": height}}
            settings |= {"activation": op.activation, "residual": None, "cap": 0}
            for number, piece in enumerate(self._pieces[stack]):
                first, held = piece.first // stack.height, piece.rows // stack.height
                routed = {"first": first, "held": held, "height": stack.height, "sharers": sharers}
                gate = self._pieces[gating][number] if gating else None
                grid, placed = routing.for_product(height, held), [(piece, -piece.first)]
                self._product(placed, gate, settings | {"routed": routed}, reads, out, grid)
            source, reads = {"stride": height, "offset": 0, "epsilon": None}, {"x_data": out}

        reads["routes"] = routes
        residual = op.residual and self._source("residual", op.residual, reads)
        settings = routing.settings | {"source": source, "residual": residual}
        out = self._result([op], routes.is_short)
        self._add("add_experts", settings, reads, out, for_each_row(out.stride // LANES))

    def _route(self, op: ops.Experts, routing: Routing) -> Result:
        """Gives each token its experts and, in a step with many, each expert its tokens."""
        scores = self._source("scores", op.scores, reads := Bindings())
        routes = Result(2 * op.used, is_short := scores["is_short"])
        settings = routing.settings | {"source": scores, "rescales": op.rescales}
        self._add("route", settings, reads, routes, for_each_row(1))
        self._queues.grow(4 * routing.experts * QUEUE_SIZE)
        reads, writes = {"routes": routes}, Bindings(queues=self._queues)
        grid = routing.for_queueing()
        self.dispatches.append(Dispatch("queue", settings, reads, writes, grid, is_short))
        return routes

    def _multiply(self, group: list[ops.Linear]) -> None:
        op, shared = group[0], Bindings()
        source = self._source("x", op.x, shared, norm=op.x.width)
        residual = op.residual and self._source("residual", op.residual, shared)
        out = self._result(group, source["is_short"])
        if any(member.bias for member in group):
            bias = np.zeros(out.stride, np.float32)
            for member in group:
                at = self._columns[member].offset
                bias[at : at + member.width] = member.bias.floats() if member.bias else 0
            shared["bias"] = Buffer.holding(self._device, bias)

        settings: dict[str, Any] = {"source": source, "residual": residual, "routed": None}
        settings |= {"activation": op.activation, "cap": op.cap and f"{op.cap:e}"}
        pieces = [(p, self._columns[m].offset) for m in group for p in self._pieces[m.weight]]
        at_once = 1 if _runs_alone(op) else MOST_MATRICES
        for start in range(0, len(pieces), at_once):
            placed = pieces[start : start + at_once]
            grid = Routing().for_product(sum(_padded(piece.rows) for piece, _ in placed))
            gate = self._pieces[op.gate][start] if op.gate else None
            self._product(placed, gate, settings, shared, out, grid)

    def _product(
        self,
        placed: list[tuple[Piece, int]],
        gate: Piece | None,
        settings: dict[str, Any],
        reads: Bindings,
        out: Result,
        grid: Grid,
    ) -> None:
        """Each piece comes with the column of the result that its matrix begins at."""
        reads, matrices = reads | ({"gate_data": gate.buffer} if gate else {}), []
        for number, (piece, offset) in enumerate(placed):
            matrices.append(piece.settings(f"weight{number}", offset))
            reads[f"weight{number}_data"] = piece.buffer
        own = {"matrices": matrices, "gate": gate and gate.settings("gate")}
        self._add("matmul", settings | own | {"columns": piece.matrix.shape[-1]}, reads, out, grid)

    def _source(
        self, name: str, op: ops.Op, reads: Bindings, head_dim: int = 0, norm: int = 0
    ) -> dict[str, Any]:
        """Says how a shader reads `op`, and what it takes on.

        Through heads.wgsl, that is a rotation and a norm of `head_dim`, and any choice of heads.
        Another shader may take on a norm of the size `norm`.
        """
        settings: dict[str, Any] = {"name": name, "first_turn": None, "epsilon": None, "run": None}
        if isinstance(op, ops.Rope) and _head_dim(op) == head_dim:
            if op.rotation not in self.rotations:
                self.rotations.append(op.rotation)
            earlier = self.rotations[: self.rotations.index(op.rotation)]
            settings["first_turn"] = sum(len(rotation.turns) for rotation in earlier)
            settings["pairs"] = len(op.rotation.turns)
            settings["interleaved"], op = op.rotation.interleaved, op.x
        if isinstance(op, ops.Norm) and op.weight.shape == (head_dim or norm,):
            reads[f"{name}_norm"] = self._vector(op.weight)
            settings["epsilon"], op = f"{op.epsilon:e}", op.x
        if isinstance(op, ops.Heads) and head_dim:
            reads[f"{name}_order"] = Buffer.holding(self._device, np.array(op.order, np.uint32))
            settings["run"], op = op.head_dim, op.x
        result, offset = self._computed(op)
        reads[f"{name}_data"] = result
        return settings | vars(result) | {"offset": offset}

    def _vector(self, tensor: Tensor) -> Buffer:
        if tensor not in self._vectors:
            self._vectors[tensor] = Buffer.holding(self._device, tensor.floats())
        return self._vectors[tensor]

    def _result(self, group: list[Any], is_short: bool) -> Result:
        """One for all of these operations, side by side."""
        result = Result(0, is_short)
        for op in group:
            self._columns[op] = Columns(result, result.stride)
            result.stride += _padded(op.width)
        return result

    def _add(
        self,
        shader: str,
        settings: dict[str, Any],
        reads: Bindings,
        out: Result,
        grid: Grid,
        **also_written: Buffer,
    ) -> None:
        settings, writes = {"out": vars(out)} | settings, Bindings(out=out, **also_written)
        self.dispatches.append(Dispatch(shader, settings, reads, writes, grid, out.is_short))


def _head_dim(op: ops.Op) -> int:
    """The size of the runs in which a shader must read it."""
    match op:
        case ops.Rope():
            return 2 * len(op.rotation.turns) + op.rotation.unrotated
        case ops.Norm():
            return op.weight.shape[0]
    return op.width


def _runs_alone(op: ops.Linear) -> bool:
    return bool(op.gate or op.residual or op.cap)


def _padded(rows: int) -> int:
    return rows + -rows % TILE_ROWS
