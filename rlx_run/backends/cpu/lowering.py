"""Turns a model's operations into a native program, and shares memory among their results."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import cast

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.native import core


class Lowering:
    def __init__(
        self,
        operations: list[ops.Op],
        matrices: dict[Tensor, list[core.Matrix]],
        tier: str,
        emitted: ops.Op | None = None,
    ) -> None:
        """A step also hands back the rows of `emitted`, or those that a draft block reads."""
        self.program = core.Program(tier)
        self.labels: list[str] = []  # of each native operation, for profiles
        self._matrices = matrices  # the program points into these
        # Each live result, as floats (None) and as rounded for each weight type that reads it.
        self._live: dict[ops.Op, dict[str | None, core.Value]] = {}
        # What the last product or attention used. Its epilogue may write to none of these.
        self._job_slots: set[int] = set()
        self._attentions = [op for op in operations if isinstance(op, ops.Attention)]

        emitted = next((op.hidden for op in operations if isinstance(op, ops.DraftBlock)), emitted)
        operations = [op for op in operations if not isinstance(op, ops.DraftBlock)]
        self._last_reader = {x: op for op in operations for x in op.inputs}
        for group in _groups(operations):
            if isinstance(group[0], ops.Linear):
                self._multiply(cast(list[ops.Linear], group))
            elif isinstance(group[0], ops.Experts):
                self._mix_experts(group[0])
            else:
                self._live[group[0]] = {None: self._lower(group[0])}
            if emitted in group:
                self.labels.append("emit")
                self.program.emit(self._live[group[0]][None])
            if isinstance(group[0], ops.Linear | ops.Attention | ops.SharedAttention):
                self._job_slots = self._live_slots()
            for x in {x for op in group for x in op.inputs if self._last_reader[x] is op}:
                del self._live[x]
        self.result = self._live[operations[-1]][None]

    def _lower(self, op: ops.Op) -> core.Value:
        program, inputs = self.program, [self._live[x][None] for x in op.inputs]
        match op:
            case ops.Embed():
                return program.embed(
                    self._slot("embed"), self._matrices[op.table][0], op.scale, core.Lookup[op.by]
                )
            case ops.Given():
                return program.given(self._slot("given"), op.width)
            case ops.Splice():  # which is the only reader of its input
                self.labels.append("embed")
                return program.splice(inputs[0])
            case ops.Clamp():
                return program.clamp(self._slot_over_input("clamp", op), inputs[0], op.low, op.high)
            case ops.Concat():
                return program.concat(self._slot("concat"), inputs[0], inputs[1])
            case ops.Wanted():
                return program.select(self._slot("select"), *inputs)
            case ops.Pooled():
                return program.pool(self._slot("pool"), inputs[0], op.is_mean)
            case ops.Norm():
                slot, weight = self._slot_over_input("norm", op), op.weight.floats()
                return program.norm(slot, inputs[0], weight, op.epsilon, _listed(op.bias), op.run)
            case ops.Rope():
                slot = self._slot_over_input("rope", op)
                return program.rope(slot, inputs[0], core.Rope(*vars(op.rotation).values()))
            case ops.Attention():
                queries, keys, values, *indexed = inputs
                settings = core.Attention(
                    op.head_dim, op.kv_type == "q8", op.window, op.scale or 0, op.is_causal,
                    _listed(op.sinks), _listed(op.biases),
                )  # fmt: skip
                index = core.Index(indexed[0], indexed[1], op.blocks) if indexed else None
                return program.attention(
                    self._slot("attention"), queries, keys, values, settings, index
                )
            case ops.SharedAttention():
                number = self._attentions.index(op.earlier)
                return program.attend_again(self._slot("attention"), inputs[0], number)
            case ops.Heads():
                return program.heads(self._slot("heads"), inputs[0], op.head_dim, op.order)
            case ops.Gate():
                return program.gate(
                    self._slot_over_input("gate", op),
                    inputs[0],
                    inputs[1],
                    core.Activation[op.activation],
                )
            case ops.Add():
                return program.add(self._slot("add"), inputs[0], inputs[1], op.scale)
            case ops.Fold():
                return program.fold(self._slot("fold"), inputs[0], op.size)
            case ops.Spread():
                residual = inputs[2] if op.residual else None
                return program.spread(
                    self._slot("spread"), inputs[0], inputs[1], op.scale, residual
                )
            case ops.Likeness():
                return program.likeness(self._slot("likeness"), inputs[0], inputs[1], op.size)
            case ops.TokenIds():
                return program.token_ids(self._slot("token ids"))
            case ops.History():
                return program.history(self._slot("history"), inputs[0], op.length, op.step)
            case ops.Convolution():
                slot, by_tap = self._slot("convolution"), op.taps.floats().T
                return program.convolve(slot, inputs[0], len(by_tap), by_tap.ravel().tolist())
            case ops.Ngrams():
                hashing = core.Ngrams(op.multipliers, op.sizes, op.offsets, op.end_token)
                return program.ngrams(
                    self._slot("n-grams"), inputs[0], self._matrices[op.table], hashing
                )
            case ops.Hadamard():
                slot, signs = self._slot("hadamard"), op.signs.floats()
                return program.hadamard(slot, inputs[0], signs, op.block, op.signs_last)
            case ops.DeltaNet():
                qkv, alpha, beta = inputs
                taps, decays = op.convolution.floats().ravel(), op.log_decay.floats()
                net = core.DeltaNet(
                    op.key_heads, op.key_dim, op.epsilon, taps, decays, op.step_bias.floats()
                )
                return program.delta_net(self._slot("delta net"), qkv, alpha, beta, net)
        raise TypeError(op)

    def _multiply(self, group: list[ops.Linear]) -> None:
        """All in one job, and so with one barrier. A short, wide one must not come last."""
        group = sorted(group, key=lambda op: op.width)
        projections = [self._projections(op.x, op.matrices, [op.bias, None]) for op in group]
        label = _label(matrix for op in group for matrix in op.matrices)
        for op, (product, gate) in zip(group, projections, strict=True):
            residual = self._live[op.residual][None] if op.residual else None
            result = self.program.matmul(
                self._slot(label),
                product,
                gate,
                residual,
                op is not group[0],
                core.Activation[op.activation],
            )
            self._live[op] = {None: result}
        for op in group:
            if op.cap:
                self.labels.append("soft cap")
                self._live[op] = {None: self.program.soft_cap(self._live[op][None], op.cap)}

    def _mix_experts(self, op: ops.Experts) -> None:
        """Two products, over rows that are sorted by expert."""
        program, scores = self.program, self._live[op.scores][None]
        routed = self._live[op] = {}  # until the result takes its place
        for weight in (op.up, op.gate):
            if (form := self._form(weight)) not in routed:
                x = self._as_read_by(self._live[op.x], weight)
                routed[form] = program.route(self._slot("route"), x, scores, op.used, op.rescales)
        activation = core.Activation[op.activation]
        steps = ([op.up, op.gate], [op.up_bias, op.gate_bias]), ([op.down], [op.down_bias])
        for weights, biases in steps:
            product, gate = self._projections(op, weights, biases)
            slot = self._slot(_label(weights))
            result = program.matmul(slot, product, gate, None, False, activation)
            self._job_slots = self._live_slots() | {slot}
            self._live[op] = {None: result}
        residual = self._live[op.residual][None] if op.residual else None
        self._live[op] = {None: program.mix(self._slot("mix experts"), result, residual)}

    def _projections(
        self, x: ops.Op, weights: list[Tensor], biases: list[Tensor | None]
    ) -> tuple[core.Projection, core.Projection | None]:
        """Of a product, and of its gate if it has one."""
        product, *gate = (
            core.Projection(
                self._as_read_by(self._live[x], one), self._matrices[one], _listed(bias)
            )
            for one, bias in zip(weights, biases, strict=False)
        )
        return product, next(iter(gate), None)

    def _as_read_by(self, forms: dict[str | None, core.Value], weight: Tensor) -> core.Value:
        if (form := self._form(weight)) not in forms:
            slot = self._slot("quantize", self._job_slots)
            forms[form] = self.program.quantize(slot, forms[None], self._matrices[weight][0])
        return forms[form]

    def _form(self, weight: Tensor) -> str | None:
        return weight.type.name if self._matrices[weight][0].quantized else None

    def _live_slots(self) -> set[int]:
        return {value.slot for forms in self._live.values() for value in forms.values()}

    def _slot(self, label: str, avoided: Iterable[int] = ()) -> int:
        """Where the next native operation may write."""
        self.labels.append(label)
        taken = self._live_slots().union(avoided)
        return next(slot for slot in itertools.count() if slot not in taken)

    def _slot_over_input(self, label: str, op: ops.Norm | ops.Rope | ops.Gate | ops.Clamp) -> int:
        spare = self._slot(label)
        return self._live[op.x][None].slot if self._last_reader[op.x] is op else spare


def _listed(vector: Tensor | None) -> list[float]:
    values: list[float] = vector.floats().ravel().tolist() if vector else []
    return values


def _label(matrices: Iterable[Tensor]) -> str:
    return "matmul " + "+".join(re.sub(r"^blk\.\d+\.|\.weight", "", m.name) for m in matrices)


def _groups(operations: list[ops.Op]) -> Iterator[list[ops.Op]]:
    """Each operation alone, but for products that follow each other and are independent."""
    group = operations[:1]
    for op in operations[1:]:
        are_products = isinstance(op, ops.Linear) and isinstance(group[0], ops.Linear)
        if are_products and not set(group) & set(op.inputs):
            group.append(op)
        else:
            yield group
            group = [op]
    yield group
