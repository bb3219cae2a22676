"""What all encoders share: a tower of blocks over a view's patches, and a projector after it.

A picture has one view or several. The patches of each square that becomes one token are kept next
to each other, so that joining them is only a change of shape.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model import ops
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.ops import Activation, Op
from rlx_run.model.programs import identity_of
from rlx_run.model.rope import RopeConfig, Rotation
from rlx_run.model.weights import Weights

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[np.uint8]  # [row, column, channel]
LARGEST_SETTING = 1 << 16


class Plan(NamedTuple):
    """How a picture of some size is shown to the model."""

    size: tuple[int, int]  # the width and height that it is given
    grids: list[tuple[int, int]]  # the rows and columns of each view's tokens
    spelling: str  # all that stands for it in the prompt

    @property
    def tokens(self) -> int:
        return sum(rows * columns for rows, columns in self.grids)


class ImageEncoder(ABC):
    """It reads an mmproj file's keys and tensors. A Hugging Face folder is first said in those."""

    ARCHITECTURES: ClassVar[tuple[str, ...]]  # of the language models that have it
    TOKEN: ClassVar[str]  # in whose place each vector stands
    PLACEHOLDER: ClassVar[str]  # which a chat template writes for a picture, and a plan replaces
    AROUND: ClassVar = "", ""  # what the template writes before and after that
    SQUARE: ClassVar[tuple[str, int]]  # the key and the usual value of a square's side, in patches
    HF_NAMES: ClassVar[dict[str, str]]  # patterns of a folder's tensors, and their names here
    HAS_PLACES: ClassVar = False  # whether the language model sees each token's row and column
    sees_ahead = False
    blank_id: int | None = None  # the token that the model's other tables see, if it is not TOKEN

    def __init__(self, keys: Metadata, tensors: dict[str, Tensor], model: LlamaBaseConfig) -> None:
        self.keys, self.model, self.weights = keys, model, Weights(keys.source, tensors)
        self.width, self.patch = self.size("embedding_length"), self.size("patch_size")
        self.layers, self.heads = self.size("block_count"), self.size("attention.head_count")
        self.square = self.size(*self.SQUARE)
        self.epsilon = keys.value("clip.vision.attention.layer_norm_epsilon", float, 1e-6)
        if self.width % self.heads:
            raise RlxError(f"{keys.source}: {self.heads} heads cannot share {self.width} values")
        self._mean, self._deviation = map(self.of_channels, ("image_mean", "image_std"))

        inputs, channels = ops.Given(3 * self.patch**2 + self.width), 3 * self.patch**2
        run = math.gcd(channels, self.width)
        patches, places = (
            ops.Heads(inputs, run, tuple(range(start // run, end // run)))
            for start, end in ((0, channels), (channels, inputs.width))
        )
        weight = self.patch_weight()
        bias = self.weights.optional("v.patch_embd.bias", self.width)
        x: Op = ops.Linear(patches, weight, bias, residual=places)
        self.tower = ops.in_order(self.tower_of(x))
        self.projector = ops.in_order(self.projector_of())
        self.weights.skip(range(0), prefixes=("a.", "mm.a."))  # for sound
        self.weights.refuse_leftovers()

    @classmethod
    @abstractmethod
    def keys_of_folder(cls, config: Metadata, processor: Metadata) -> dict[str, Any]:
        """Without `clip.vision.` in front."""

    @classmethod
    def tensors_of_folder(cls, tensors: dict[str, Tensor], keys: Metadata) -> dict[str, Tensor]:
        """They have their names here already."""
        return tensors

    @abstractmethod
    def plan(self, size: tuple[int, int], most_tokens: int) -> Plan:
        """It has more tokens only where no picture can have so few."""

    def views(self, image: "Image", plan: Plan) -> Iterator["Image"]:
        from PIL.Image import Resampling

        yield image.resize(plan.size, Resampling.BICUBIC)

    @abstractmethod
    def tower_of(self, x: Op) -> Op: ...

    @abstractmethod
    def projector_of(self) -> Op:
        """Its input is `ops.Given`, and gets the rows of `joined`."""

    @abstractmethod
    def position_rows(self, rows: NDArray[np.int32], columns: NDArray[np.int32]) -> Floats:
        """What is added to each patch of a view, for where it is."""

    def joined(self, hidden: Floats) -> Floats:
        return hidden.reshape(-1, self.square**2 * self.width)

    def inputs(self, view: Pixels) -> tuple[Floats, NDArray[np.int32]]:
        """The rows that the tower is given, and the place of each: its row, its column and a 0."""
        patch, square = self.patch, self.square
        down, across = (side // (patch * square) for side in view.shape[:2])
        values = (view * np.float32(1 / 255) - self._mean) / self._deviation
        cut = values.reshape(down, square, patch, across, square, patch, 3)
        patches = cut.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3 * patch**2)
        outer_row, outer_column, row, column = np.indices((down, across, square, square), np.int32)
        rows, columns = (outer_row * square + row).ravel(), (outer_column * square + column).ravel()
        places = np.stack([rows, columns, np.zeros_like(rows)], axis=1)
        return np.hstack([patches, self.position_rows(rows, columns)]), places

    @cached_property
    def identity(self) -> str:
        return identity_of(self.tower + self.projector) + repr(
            (self._mean, self._deviation, self.sees_ahead)
        )

    @cached_property
    def weight_bytes(self) -> int:
        return sum(m.nbytes for op in self.tower + self.projector for m in op.matrices)

    def multiplications(self, plan: Plan) -> int:
        """In the tower's products and its attention."""
        weights = sum(math.prod(matrix.shape) for op in self.tower for matrix in op.matrices)
        views = (rows * columns * self.square**2 for rows, columns in plan.grids)
        return sum(count * (weights + 2 * self.layers * self.width * count) for count in views)

    def size(self, key: str, usual: int | None = None) -> int:
        if not 0 < (value := self.keys.value(f"clip.vision.{key}", int, usual)) <= LARGEST_SETTING:
            raise RlxError(
                f"{self.keys.source}: the encoder's {key} is {value}, which is out of range"
            )
        return value

    def patch_weight(self, name: str = "v.patch_embd.weight") -> Tensor:
        values = self.weights.take(name, self.width, 3, self.patch, self.patch).floats()
        return Tensor.of_floats(name, values.reshape(self.width, -1))

    def square_table(self, side: int) -> Floats:
        """The position of each patch in a square, by its row and its column."""
        table = self.weights.take("v.position_embd.weight", side * side, self.width)
        return table.floats().reshape(side, side, -1).copy()

    def linear(self, x: Op, name: str, rows: int, residual: Op | None = None) -> Op:
        weight = self.weights.take(f"{name}.weight", rows, x.width)
        return ops.Linear(x, weight, self.weights.optional(f"{name}.bias", rows), residual=residual)

    def layer_norm(self, x: Op, name: str) -> Op:
        weight, bias = (self.weights.take(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return ops.Norm(x, weight, self.epsilon, bias)

    def plain_blocks(self, x: Op, rotation: Rotation | None = None) -> Op:
        """As in SigLIP: a LayerNorm before each part, and a GELU without a gate."""
        width = self.width
        for block in (f"v.blk.{layer}" for layer in range(self.layers)):
            h = self.layer_norm(x, f"{block}.ln1")
            parts = {f"{block}.attn_{part}": width for part in "qkv"}
            self.weights.split(f"{block}.attn_qkv", parts, width)
            q, k, v = (self.linear(h, name, width) for name in parts)
            if rotation:
                q, k = ops.Rope(q, rotation), ops.Rope(k, rotation)
            h = ops.Attention(q, k, v, width // self.heads, is_causal=False)
            x = self.linear(h, f"{block}.attn_out", width, residual=x)
            # Older files swap the two names, and only their shapes tell.
            up, down = f"{block}.ffn_up", f"{block}.ffn_down"
            if self.weights.height(f"{up}.weight") < self.weights.height(f"{down}.weight"):
                up, down = down, up
            h = self.linear(
                self.layer_norm(x, f"{block}.ln2"), up, self.weights.height(f"{up}.weight")
            )
            x = self.linear(gelu(h, "tanh_cdf"), down, width, residual=x)
        return self.layer_norm(x, "v.post_ln")

    def axial_rotation(self, base: float, axes: tuple[int, int]) -> Rotation:
        """Half of a head's pairs turn with one axis, and the other half with the other."""
        if (head_dim := self.width // self.heads) % 4:
            raise RlxError(f"{self.keys.source}: the encoder's heads cannot have {head_dim} values")
        turns = RopeConfig(base).rotation(head_dim // 2).turns
        return Rotation(2 * turns, 1.0, False, axes=tuple(x for x in axes for _ in turns))

    def of_channels(self, key: str) -> Floats:
        given = np.asarray(self.keys.get(f"clip.vision.{key}", [0.5] * 3))
        is_numbers = given.shape == (3,) and given.dtype.kind in "fi" and np.isfinite(given).all()
        if not is_numbers or (key == "image_std" and given.min() <= 0):
            raise RlxError(f"{self.keys.source}: {key} should be three numbers")
        return given.astype(np.float32)


def gelu(x: Op, cdf: Activation) -> Op:
    return ops.Gate(x, x, cdf)


def usual_keys(vision: Metadata, processor: Metadata, **names: tuple[str, int]) -> dict[str, Any]:
    """`names` has the config's name and default for each key, in which __ stands for a dot."""
    keys: dict[str, Any] = {
        key.replace("__", "."): vision.value(name, int, usual)
        for key, (name, usual) in names.items()
    }
    return keys | {key: processor[key] for key in ("image_mean", "image_std") if key in processor}
