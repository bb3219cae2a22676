"""The operations that a backend must run. Each stands for its own result: a row for each token.

backends/reference.py says exactly what they compute, but for the three that only make drafts.
"""

from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Literal, NamedTuple

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.rope import Rotation
from rlx_run.native import core

# "gelu" is its approximation by tanh. The exact one is x times "cdf", the normal distribution's.
# "tanh_cdf" is what the approximation multiplies by. "clamped" is gpt-oss's,
# which also limits what it multiplies.
Activation = Literal["silu", "sigmoid", "gelu", "cdf", "exact_gelu", "clamped", "tanh_cdf"]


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
        """Its large tensors, which a backend keeps in their own type."""
        return []


@dataclass(frozen=True, eq=False, repr=False)
class Embed(Op):
    table: Tensor
    scale: float = 1.0
    by: Literal["token", "position", "segment"] = "token"  # a pair's second text is segment 1

    @property
    def width(self) -> int:
        return self.table.shape[1]

    @property
    def matrices(self) -> list[Tensor]:
        return [self.table]


@dataclass(frozen=True, eq=False, repr=False)
class Splice(Op):
    """The rows of x, but for those of a picture's tokens, which its vectors replace."""

    x: Op


@dataclass(frozen=True, eq=False, repr=False)
class Clamp(Op):
    x: Op
    low: float
    high: float


@dataclass(frozen=True, eq=False, repr=False)
class Norm(Op):
    """RMS norm of each run of len(weight) elements: a whole row, or each head of it."""

    x: Op
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None  # which makes it a LayerNorm: the mean is subtracted first
    run: int = 0  # if not 0, the runs have this size, and each has its own part of the weight


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Op):
    """activation(gate x) * (weight x + bias) + residual, with whichever parts are given.

    A soft cap then turns each result y into cap * tanh(y / cap).
    """

    x: Op
    weight: Tensor
    bias: Tensor | None = None
    gate: Tensor | None = None
    residual: Op | None = None
    activation: Activation = "silu"
    cap: float = 0.0

    @property
    def width(self) -> int:
        return self.weight.rows

    @property
    def matrices(self) -> list[Tensor]:
        return [self.weight, self.gate] if self.gate else [self.weight]


@dataclass(frozen=True, eq=False, repr=False)
class Gate(Op):
    """x * activation(gate)"""

    x: Op
    gate: Op
    activation: Activation


@dataclass(frozen=True, eq=False, repr=False)
class Add(Op):
    x: Op
    y: Op
    scale: float = 1.0  # of the sum


@dataclass(frozen=True, eq=False, repr=False)
class Experts(Op):
    """residual + the weighted sum of down(activation(gate x) * up x), over the best experts.

    Of equal scores, the lower index wins. The weights are the softmax of the scores.
    """

    x: Op
    scores: Op
    residual: Op | None
    gate: Tensor  # a stack of matrices, with one for each expert
    up: Tensor
    down: Tensor
    used: int
    rescales: bool  # so that the weights of those that are used sum to 1
    activation: Activation = "silu"
    gate_bias: Tensor | None = None  # with a row for each expert
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    @property
    def matrices(self) -> list[Tensor]:
        return [self.up, self.gate, self.down]


@dataclass(frozen=True, eq=False, repr=False)
class Heads(Op):
    """Some of the heads of x, in this order."""

    x: Op
    head_dim: int
    order: tuple[int, ...]

    @property
    def width(self) -> int:
        return self.head_dim * len(self.order)


@dataclass(frozen=True, eq=False, repr=False)
class Hadamard(Op):
    """H(signs * x), or signs * H(x). H is the orthonormal transform of each run of `block`."""

    x: Op
    signs: Tensor
    block: int
    signs_last: bool


@dataclass(frozen=True, eq=False, repr=False)
class Rope(Op):
    x: Op
    rotation: Rotation


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Op):
    """Adds keys and values to their sequences, then attends. It owns that memory."""

    queries: Op
    keys: Op
    values: Op
    head_dim: int
    kv_type: str = "f16"
    window: int = 0  # if not 0, a token sees only positions that are nearer than this
    scale: float | None = None  # of the scores; by default, head_dim ** -0.5
    is_causal: bool = True  # or each token sees its whole span, which must be the whole sequence
    sinks: Tensor | None = None  # for each head, one more score, which has no value
    biases: Tensor | None = None  # [head, distance], added to the scores. The middle one is for 0
    # With an index, a token sees only its best whole blocks of core.INDEX_BLOCK positions, and the
    # positions after the last whole one. A block has the index key of its last token, and scores
    # the sum of that key's positive products with the heads of the index query.
    index_queries: Op | None = None
    index_keys: Op | None = None
    blocks: int = 0

    @property
    def slides(self) -> bool:
        """Whether it can forget what is behind its window."""
        return self.window > 0 and self.is_causal

    @property
    def token_bytes(self) -> int:
        """In q8, each 32 of a key have an F16 scale, and each head's value has an F32 one."""
        width = self.keys.width
        index = 4 * self.index_keys.width // core.INDEX_BLOCK if self.index_keys else 0
        if self.kv_type == "f16":
            return 4 * width + index
        return 2 * width + width // 16 + 4 * width // self.head_dim + index


@dataclass(frozen=True, eq=False, repr=False)
class SharedAttention(Op):
    """Attends as an earlier layer did, to the keys and values that it stored."""

    queries: Op
    earlier: Attention


@dataclass(frozen=True, eq=False, repr=False)
class DeltaNet(Op):
    """A short convolution, and then the gated delta rule. It owns a state in each sequence."""

    qkv: Op
    alpha: Op  # for each value head, which takes its query and key from head j % key_heads
    beta: Op
    convolution: Tensor  # [channel, tap]
    log_decay: Tensor
    step_bias: Tensor
    key_heads: int
    key_dim: int
    epsilon: float

    @property
    def width(self) -> int:
        return self.qkv.width - 2 * self.key_heads * self.key_dim

    @property
    def state_size(self) -> int:
        """In floats: a matrix for each value head, and the convolution's last inputs."""
        return self.key_dim * self.width + (self.convolution.shape[1] - 1) * self.qkv.width

    @property
    def journal_size(self) -> int:
        """In floats: the inputs of each tentative token."""
        return core.MOST_TENTATIVE * (self.qkv.width + 2 * self.alpha.width)


@dataclass(frozen=True, eq=False, repr=False)
class History(Op):
    """Joins the rows of `length` tokens, which lie `step` apart and end with this one.

    It owns a state in each sequence. Before the first token, the rows are zeros.
    """

    x: Op
    length: int
    step: int = 1

    @property
    def width(self) -> int:
        return self.length * self.x.width

    @property
    def state_size(self) -> int:
        return (self.length - 1) * self.step * self.x.width

    @property
    def journal_size(self) -> int:
        return core.MOST_TENTATIVE * self.x.width


Recurrent = DeltaNet | History


@dataclass(frozen=True, eq=False, repr=False)
class Convolution(Op):
    """The silu of the sum of a history's rows, each multiplied by its own taps."""

    history: Op
    taps: Tensor  # [channel, tap]

    @property
    def width(self) -> int:
        return self.taps.shape[0]


@dataclass(frozen=True, eq=False, repr=False)
class TokenIds(Op):
    """Each token's id plus one, so that a history tells where its sequence begins."""

    @property
    def width(self) -> int:
        return 1


@dataclass(frozen=True, eq=False, repr=False)
class Ngrams(Op):
    """Joins a row of the table for each head, which hashes the token with some before it.

    The first heads hash two tokens, as many others three, and so on. The end token stands for
    itself and all before it, and for those before the first.
    """

    ids: Op  # a history of TokenIds
    table: Tensor
    multipliers: tuple[int, ...]  # for the token itself, and then for each earlier one
    sizes: tuple[int, ...]  # of each head's part of the table
    offsets: tuple[int, ...]
    end_token: int

    @property
    def width(self) -> int:
        return len(self.sizes) * self.table.shape[1]

    @property
    def matrices(self) -> list[Tensor]:
        return [self.table]


@dataclass(frozen=True, eq=False, repr=False)
class Fold(Op):
    """The sum of the runs of `size` elements."""

    x: Op
    size: int

    @property
    def width(self) -> int:
        return self.size


@dataclass(frozen=True, eq=False, repr=False)
class Spread(Op):
    """A run for each gate: scale * sigmoid(gate) * x, added to the same run of any residual."""

    x: Op
    gates: Op
    scale: float = 1.0
    residual: Op | None = None

    @property
    def width(self) -> int:
        return self.x.width * self.gates.width


@dataclass(frozen=True, eq=False, repr=False)
class Likeness(Op):
    """For each run, the signed square root of the product of x and y over the root of `size`."""

    x: Op
    y: Op
    size: int

    @property
    def width(self) -> int:
        return self.x.width // self.size


@dataclass(frozen=True, eq=False, repr=False)
class Wanted(Op):
    """Only the rows of tokens whose logits are wanted."""

    x: Op


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Op):
    """For a span whose last token is wanted, the mean of its rows, or else the first of them."""

    x: Op
    is_mean: bool


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Op):
    x: Op
    y: Op

    @property
    def width(self) -> int:
        return self.x.width + self.y.width


@dataclass(frozen=True, eq=False, repr=False)
class Given(Op):
    """Rows that a step takes from its caller.

    In a draft block, each is the hidden state of the token before, and the first is zeros.
    """

    size: int

    @property
    def width(self) -> int:
        return self.size


class BlockResults(NamedTuple):
    logits: Op
    hidden: Op  # which stands in for the model's own, when the next draft is made


@dataclass(frozen=True, eq=False, repr=False)
class DraftBlock(Op):
    """A small program of its own, which predicts the next token from a token and `Given`.

    The model's logits do not depend on it. It keeps its keys and values beside the model's.
    """

    hidden: Op  # the model's, for every token
    results: BlockResults

    @property
    def program(self) -> list[Op]:
        return in_order(self.results.logits)

    @property
    def matrices(self) -> list[Tensor]:
        return [matrix for op in self.program for matrix in op.matrices]


def in_order(result: Op) -> list[Op]:
    """Every operation that `result` needs, each after its inputs, and `result` last."""
    inputs: dict[Op, list[Op]] = {}
    pending = [result]
    while pending:
        if (op := pending.pop()) not in inputs:
            inputs[op] = op.inputs
            pending += op.inputs
    return list(TopologicalSorter(inputs).static_order())
