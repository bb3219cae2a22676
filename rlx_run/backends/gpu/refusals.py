"""The list of what the shaders follow. A model that needs anything else is refused by its name."""

from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from rlx_run.backends.gpu.weights import FLOATS_IN
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model import ops
from rlx_run.model.rope import Rotation

# Any other field must be at its default.
SHADED: dict[type, str] = {
    ops.Embed: "table scale",
    ops.Splice: "x",  # This and a rotation's axes change nothing without a picture.
    ops.Norm: "x weight epsilon",
    ops.Linear: "x weight bias gate residual activation cap",
    ops.Experts: "x scores residual gate up down used rescales activation",
    ops.Heads: "x head_dim order",
    ops.Hadamard: "x signs block signs_last",
    ops.Rope: "x rotation",
    Rotation: "turns magnitude interleaved unrotated axes",
    ops.Attention: "queries keys values head_dim window scale",
    ops.DeltaNet: "qkv alpha beta convolution log_decay step_bias key_heads key_dim epsilon",
    ops.Gate: "x gate activation",
    ops.Add: "x y",
    ops.Wanted: "x",
}
# Of some fields, only these values are followed. A block must fit in a workgroup's memory.
VALUES = {"activation": ("silu", "sigmoid", "gelu"), "block": range(2048 + 1)}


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
        value, is_followed = getattr(part, field.name), field.name in SHADED[kind].split()
        if field.name in VALUES:
            is_followed &= value in VALUES[field.name]
        if not is_followed and value != field.default:
            shown = f"={value}" if isinstance(value, str | int) else ""
            yield f"{kind.__name__} with {field.name}{shown}"
        if isinstance(value, Tensor) and value.factors:
            yield f"{kind.__name__} with a scaled matrix"
        if isinstance(value, Rotation):
            yield from _unshaded(value)
    if isinstance(part, ops.Experts):  # They are too large to be widened, as other matrices are.
        types = {stack.type.name for stack in part.matrices}
        yield from (f"Experts in {name}" for name in types - FLOATS_IN.keys())
