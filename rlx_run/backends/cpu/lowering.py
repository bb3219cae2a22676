"""Turns a model's operations into a native program, and shares memory among their results."""

import itertools
import re

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.native import core


class Lowering:
    def __init__(
        self, operations: list[ops.Op], matrices: dict[Tensor, core.Matrix], tier: str
    ) -> None:
        self.program = core.Program(tier)
        self.labels: list[str] = []  # of each native operation, for profiles
        self._matrices = matrices  # the program points into these
        # Each live result, as floats (None) and as rounded for each weight type that reads it.
        self._live: dict[ops.Op, dict[str | None, core.Value]] = {}

        last_reader = {x: op for op in operations for x in op.inputs}
        for op in operations:
            self._live[op] = {None: self._lower(op)}
            for x in op.inputs:
                if last_reader[x] is op:
                    self._live.pop(x, None)
        self.result = self._live[operations[-1]][None]

    def _lower(self, op: ops.Op) -> core.Value:
        program, inputs = self.program, [self._live[x][None] for x in op.inputs]
        match op:
            case ops.Embed():
                return program.embed(self._slot("embed"), self._matrices[op.table])
            case ops.Wanted():
                return program.select(self._slot("select"), *inputs)
            case ops.Norm():
                return program.norm(self._slot("norm"), inputs[0], op.weight.floats(), op.epsilon)
            case ops.Rope(rotation=r):
                return program.rope(
                    self._slot("rope"), inputs[0], r.turns, r.magnitude, r.interleaved, r.unrotated
                )
            case ops.Attention():
                queries, keys, values = inputs
                return program.attention(
                    self._slot("attention"), queries, keys, values, op.head_dim
                )
            case ops.Heads():
                return program.heads(self._slot("heads"), inputs[0], op.head_dim, op.order)
            case ops.Gate():
                return program.gate(
                    self._slot("gate"), inputs[0], inputs[1], op.activation == "silu"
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
            case ops.Linear():
                product = self._projection(op.x, op.weight)
                gate = self._projection(op.x, op.gate) if op.gate else None
                bias = op.bias.floats().tolist() if op.bias else []
                names = (re.sub(r"^blk\.\d+\.|\.weight$", "", m.name) for m in op.matrices)
                slot = self._slot("matmul " + "+".join(names))
                return program.matmul(slot, product, gate, bias, inputs[1] if op.residual else None)
        raise TypeError(op)

    def _projection(self, x: ops.Op, weight: Tensor) -> core.Projection:
        matrix, forms = self._matrices[weight], self._live[x]
        form = weight.type.name if matrix.quantized else None
        if form not in forms:
            forms[form] = self.program.quantize(self._slot("quantize"), forms[None], matrix)
        return core.Projection(forms[form], matrix)

    def _slot(self, label: str) -> int:
        """Where the next native operation may write."""
        self.labels.append(label)
        taken = {value.slot for forms in self._live.values() for value in forms.values()}
        return next(slot for slot in itertools.count() if slot not in taken)
