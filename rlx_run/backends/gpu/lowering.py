"""Turns a model's operations into few dispatches, since the host pays for each one.

A norm or a rotation is applied by whichever shader reads it, and matrices with one input are
multiplied at once. A layer then takes six: Q, K and V; storing; attention; its output; gate and up;
and down. Decoding at a long context splits attention over positions, and a seventh joins the parts.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from rlx_run.backends.gpu.device import Buffer, Device
from rlx_run.backends.gpu.weights import TILE_ROWS, Piece
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model import ops
from rlx_run.model.rope import Rotation

MOST_MATRICES = 3  # in one dispatch, which may bind no more than eight buffers on some devices
FEW_TOKENS = 8  # so many do not fill a GPU, unless workgroups share the work of each
SPLITS = 16  # of one head's positions
MIX_BYTES = 16  # in mix.wgsl, for each pair of values
# The fields that shaders follow. Any other must be at its default.
SHADED: dict[type, tuple[str, ...]] = {
    ops.Embed: ("table", "scale"),
    ops.Norm: ("x", "weight", "epsilon"),
    ops.Linear: ("x", "weight", "bias", "gate", "residual", "activation", "cap"),
    ops.Rope: ("x", "rotation"),
    Rotation: ("turns", "magnitude", "interleaved"),
    ops.Attention: ("queries", "keys", "values", "head_dim", "window", "scale"),
    ops.Gate: ("x", "gate", "activation"),
    ops.Add: ("x", "y"),
    ops.Wanted: ("x",),
}
ACTIVATIONS = ("silu", "sigmoid", "gelu")


@dataclass(eq=False)
class Result:
    """What a dispatch writes: a row of F32 for each token or, if short, for each wanted one."""

    stride: int
    is_short: bool


class Columns(NamedTuple):
    result: Result
    offset: int = 0


Bindings = dict[str, Buffer | Result]


@dataclass(frozen=True)
class Dispatch:
    shader: str
    settings: dict[str, Any]
    reads: Bindings
    writes: Bindings
    width: int  # in heads or, for a product, in its rows
    is_short: bool


def refuse_unknown(program: list[ops.Op]) -> None:
    if names := {name for op in program for name in _unshaded(op)}:
        raise RlxError(
            f"the GPU lacks operations that this model needs: {', '.join(sorted(names))}"
        )


def _unshaded(part: Any) -> Iterator[str]:
    """What no shader follows, of an operation or its rotation."""
    kind = type(part)
    if kind not in SHADED:
        yield kind.__name__
        return
    for field in fields(part):
        value, is_followed = getattr(part, field.name), field.name in SHADED[kind]
        if field.name == "activation":
            is_followed &= value in ACTIVATIONS
        if not is_followed and value != field.default:
            shown = f"={value}" if isinstance(value, str | int | float) else ""
            yield f"{kind.__name__} with {field.name}{shown}"
        if isinstance(value, Tensor) and value.factors:
            yield f"{kind.__name__} with a scaled matrix"
        if isinstance(value, Rotation):
            yield from _unshaded(value)


class Lowering:
    def __init__(
        self,
        device: Device,
        program: list[ops.Op],
        pieces: Mapping[Tensor, list[Piece]],
        pages: Mapping[ops.Attention, Buffer],
    ) -> None:
        self._device, self._pieces, self._pages = device, pieces, pages
        self.dispatches: list[Dispatch] = []
        self.rotations: list[Rotation] = []
        self._attention_parts = Buffer(device, 0)
        self._columns: dict[ops.Op, Columns] = {}
        self._siblings: dict[ops.Op, list[ops.Linear]] = defaultdict(list)
        for op in program:
            if isinstance(op, ops.Linear) and not _runs_alone(op):
                self._siblings[op.x].append(op)
        for op in program:
            if not isinstance(op, ops.Norm | ops.Rope):
                self._computed(op)
        last = self._computed(program[-1])
        self.logits = last if last.result.is_short else self._computed(ops.Wanted(program[-1]))

    def _computed(self, op: ops.Op) -> Columns:
        if op not in self._columns:
            match op:
                case ops.Embed():
                    self._embed(op)
                case ops.Linear():
                    self._multiply([op] if _runs_alone(op) else self._siblings[op.x])
                case ops.Attention():
                    self._attend(op)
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
            self._add("embed", settings, {"table_data": piece.buffer}, out, 1)

    def _copy(self, op: ops.Op) -> None:
        x, reads = op.x if isinstance(op, ops.Wanted) else op, Bindings()
        match x:
            case ops.Rope():
                head_dim = 2 * len(x.rotation.turns)
            case ops.Norm():
                head_dim = x.weight.shape[0]
            case _:
                head_dim = x.width
        source = self._source("x", x, head_dim, reads)
        out = self._result([op], source["is_short"] or x is not op)
        self._add(
            "copy", {"source": source, "head_dim": head_dim}, reads, out, op.width // head_dim
        )

    def _combine(self, op: ops.Gate | ops.Add) -> None:
        reads, terms = Bindings(), zip("xy", op.inputs, strict=True)
        sources = [self._source(name, x, op.width, reads) for name, x in terms]
        activation = op.activation if isinstance(op, ops.Gate) else None
        settings = {"sources": sources, "width": op.width, "activation": activation}
        self._add("combine", settings, reads, self._result([op], sources[0]["is_short"]), 1)

    def _attend(self, op: ops.Attention) -> None:
        heads, kv_heads = op.width // op.head_dim, op.keys.width // op.head_dim
        shape = {"head_dim": op.head_dim, "kv_heads": kv_heads, "sharers": heads // kv_heads}
        pages, reads = Bindings(pages=self._pages[op]), Bindings()
        stored = {"key": op.keys, "value": op.values}
        sources = [self._source(name, x, op.head_dim, reads) for name, x in stored.items()]
        store = Dispatch("store", shape | {"sources": sources}, reads, pages, kv_heads, False)
        self.dispatches.append(store)

        query = self._source("query", op.queries, op.head_dim, reads := dict(pages))
        out = self._result([op], query["is_short"])
        self._attention_parts.grow(FEW_TOKENS * SPLITS * out.stride // 2 * MIX_BYTES)
        shape["splits"], parts = SPLITS, self._attention_parts
        settings = {"source": query, "window": op.window, "scale": op.scale and f"{op.scale:e}"}
        self._add("attention", shape | settings, reads, out, heads, parts=parts)
        self._add("merge", shape, {"parts": parts}, out, heads)

    def _multiply(self, group: list[ops.Linear]) -> None:
        op, shared = group[0], Bindings()
        source = self._source("x", op.x, op.x.width, shared, rotates=False)
        residual = op.residual and self._source("residual", op.residual, 0, shared)
        out = self._result(group, source["is_short"])
        if any(member.bias for member in group):
            bias = np.zeros(out.stride, np.float32)
            for member in group:
                at = self._columns[member].offset
                bias[at : at + member.width] = member.bias.floats() if member.bias else 0
            shared["bias"] = Buffer.holding(self._device, bias)

        pieces = [(p, self._columns[m].offset) for m in group for p in self._pieces[m.weight]]
        at_once = 1 if _runs_alone(op) else MOST_MATRICES
        for start in range(0, len(pieces), at_once):
            reads, matrices = dict(shared), []
            for number, (piece, offset) in enumerate(pieces[start : start + at_once]):
                matrices.append(piece.settings(f"weight{number}", offset))
                reads[f"weight{number}_data"] = piece.buffer
            gate = op.gate and self._pieces[op.gate][start]
            reads |= {"gate_data": gate.buffer} if gate else {}
            settings: dict[str, Any] = {
                "matrices": matrices,
                "gate": gate and gate.settings("gate"),
            }
            settings |= {"source": source, "residual": residual, "columns": op.x.width}
            settings |= {"activation": op.activation, "cap": op.cap and f"{op.cap:e}"}
            self._add("matmul", settings, reads, out, sum(_padded(m["rows"]) for m in matrices))

    def _source(
        self, name: str, op: ops.Op, head_dim: int, reads: Bindings, rotates: bool = True
    ) -> dict[str, Any]:
        """Says how a shader reads `op`, taking on a norm and a rotation of heads of that size."""
        settings: dict[str, Any] = {"name": name, "first_turn": None, "epsilon": None}
        if rotates and isinstance(op, ops.Rope) and 2 * len(op.rotation.turns) == head_dim:
            if op.rotation not in self.rotations:
                self.rotations.append(op.rotation)
            earlier = self.rotations[: self.rotations.index(op.rotation)]
            settings["first_turn"] = sum(len(rotation.turns) for rotation in earlier)
            settings["interleaved"], op = op.rotation.interleaved, op.x
        if isinstance(op, ops.Norm) and op.weight.shape == (head_dim,):
            reads[f"{name}_norm"] = Buffer.holding(self._device, op.weight.floats())
            settings["epsilon"], op = f"{op.epsilon:e}", op.x
        result, offset = self._computed(op)
        reads[f"{name}_data"] = result
        return settings | vars(result) | {"offset": offset}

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
        width: int,
        **also_written: Buffer,
    ) -> None:
        settings, writes = settings | {"out": vars(out)}, Bindings(out=out, **also_written)
        self.dispatches.append(Dispatch(shader, settings, reads, writes, width, out.is_short))


def place_results(
    dispatches: list[Dispatch], size: Callable[[Result], int], device: Device
) -> dict[Result, Buffer]:
    """Gives each result a buffer, which the next of its size takes when it is no longer needed."""
    uses = [
        [x for x in (*one.reads.values(), *one.writes.values()) if isinstance(x, Result)]
        for one in dispatches
    ]
    last_use = {result: number for number, used in enumerate(uses) for result in used}
    places: dict[Result, Buffer] = {}
    free: dict[int, list[Buffer]] = defaultdict(list)
    for number, used in enumerate(uses):
        for result in used:
            if result not in places:
                spare = free[size(result)]
                places[result] = spare.pop() if spare else Buffer(device, size(result))
        for result in dict.fromkeys(used):
            if last_use[result] == number:
                free[size(result)].append(places[result])
    return places


def _runs_alone(op: ops.Linear) -> bool:
    return bool(op.gate or op.residual or op.cap)


def _padded(rows: int) -> int:
    return rows + -rows % TILE_ROWS
