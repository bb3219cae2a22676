"""The operations that a backend must run. Each stands for its own result: a row for each token.

backends/reference.py says exactly what they compute.
"""

from dataclasses import dataclass
from graphlib import TopologicalSorter

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.rope import Rotation


class Op:
    @property
    def inputs(self) -> list["Op"]:
        return [value for value in vars(self).values() if isinstance(value, Op)]

    @property
    def width(self) -> int:
        """Of its rows."""
        return self.inputs[0].width

    @property
    def matrices(self) -> list[Tensor]:
        return [t for t in vars(self).values() if isinstance(t, Tensor) and len(t.shape) == 2]


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    table: Tensor

    @property
    def width(self) -> int:
        return self.table.shape[1]


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Op):
    """RMS norm of each run of len(weight) elements: a whole row, or each head of it."""

    x: Op
    weight: Tensor
    epsilon: float


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """silu(gate x) * (weight x + bias) + residual, with whichever parts are given."""

    x: Op
    weight: Tensor
    bias: Tensor | None = None
    gate: Tensor | None = None
    residual: Op | None = None

    @property
    def width(self) -> int:
        return self.weight.rows


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    x: Op
    rotation: Rotation


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Adds keys and values to their sequences, then attends causally. It owns that memory."""

    queries: Op
    keys: Op
    values: Op
    head_dim: int


@dataclass(frozen=True, eq=False, repr=False)
class Wanted(Op):
    """Only the rows of tokens whose logits are wanted."""

    x: Op


def in_order(result: Op) -> list[Op]:
    """Every operation that `result` needs, each after its inputs, and `result` last."""
    inputs: dict[Op, list[Op]] = {}
    pending = [result]
    while pending:
        if (op := pending.pop()) not in inputs:
            inputs[op] = op.inputs
            pending += op.inputs
    return list(TopologicalSorter(inputs).static_order())


def kv_bytes(program: list[Op]) -> int:
    """What each token of a sequence takes: an F16 key and value in each attention."""
    return sum(4 * op.keys.width for op in program if isinstance(op, Attention))
