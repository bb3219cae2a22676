"""The encoder of Qwen3.5, Qwen4 and Bonsai 27B. It sees a picture whole, in its own shape."""

import itertools
import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.ops import Given, Op
from rlx_run.model.vision.base import ImageEncoder, Plan, gelu, usual_keys

BLOCK = r"model\.visual\.blocks\.(\d+)\."
FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")  # A still picture is two equal frames.
LEAST_PIXELS = 256 * 256


class Qwen(ImageEncoder):
    ARCHITECTURES = ("qwen35", "qwen35moe", "qwen4exp")
    TOKEN = PLACEHOLDER = "<|image_pad|>"
    AROUND = "<|vision_start|>", "<|vision_end|>"
    SQUARE = "spatial_merge_size", 2
    HAS_PLACES = True
    HF_NAMES: ClassVar = {
        r"model\.visual\.patch_embed\.proj": "v.patch_embd",
        r"model\.visual\.pos_embed": "v.position_embd",
        BLOCK + r"norm(\d)": r"v.blk.\1.ln\2",
        BLOCK + r"attn\.qkv": r"v.blk.\1.attn_qkv",
        BLOCK + r"attn\.proj": r"v.blk.\1.attn_out",
        BLOCK + r"mlp\.linear_fc1": r"v.blk.\1.ffn_up",
        BLOCK + r"mlp\.linear_fc2": r"v.blk.\1.ffn_down",
        r"model\.visual\.merger\.norm": "v.post_ln",
        r"model\.visual\.merger\.linear_fc1": "mm.0",
        r"model\.visual\.merger\.linear_fc2": "mm.2",
        r"model\.visual": "v",
    }

    @classmethod
    def keys_of_folder(cls, config: Metadata, processor: Metadata) -> dict[str, Any]:
        vision = config.section("vision_config")
        fixed = {"act": vision.get("hidden_act")} | vision.section("rope_parameters")
        check_keys(config.source, fixed, "act=gelu_pytorch_tanh rope_type=axial rope_theta=10000")
        size = processor.section("size")
        return usual_keys(
            vision,
            processor,
            embedding_length=("hidden_size", 1152),
            block_count=("depth", 27),
            attention__head_count=("num_heads", 16),
            patch_size=("patch_size", 16),
            spatial_merge_size=("spatial_merge_size", 2),
        ) | {
            "image_min_pixels": processor.get("min_pixels") or size.get("shortest_edge"),
            "image_max_pixels": processor.get("max_pixels") or size.get("longest_edge"),
        }

    @classmethod
    def tensors_of_folder(cls, tensors: dict[str, Tensor], keys: Metadata) -> dict[str, Tensor]:
        both = tensors.get(FRAMES[0])
        if not both or len(both.shape) != 5 or both.shape[2] != len(FRAMES):
            return tensors  # which are then refused by their shapes
        frames = zip(FRAMES, both.floats().transpose(2, 0, 1, 3, 4), strict=True)
        return tensors | {name: Tensor.of_floats(name, values) for name, values in frames}

    def patch_weight(self, name: str = FRAMES[0]) -> Tensor:
        first, second = map(super().patch_weight, FRAMES)
        return Tensor.of_floats(name, first.floats() + second.floats())

    def tower_of(self, x: Op) -> Op:
        side = math.isqrt(self.weights.height("v.position_embd.weight"))
        self._positions = self.square_table(side)
        return self.plain_blocks(x, self.axial_rotation(10000.0, axes=(0, 1)))

    def projector_of(self) -> Op:
        x = Given(self.square**2 * self.width)
        return self.linear(
            gelu(self.linear(x, "mm.0", x.width), "cdf"), "mm.2", self.model.hidden_size
        )

    def position_rows(self, rows: NDArray[np.int32], columns: NDArray[np.int32]) -> Floats:
        """The table is stretched over the view, from corner to corner."""
        last, total = len(self._positions) - 1, np.zeros((len(rows), self.width), np.float32)

        def neighbours(places: NDArray[np.int32]) -> list[tuple[NDArray[np.int32], Floats]]:
            before, rest = np.divmod(places * last, steps := max(1, places.max()))
            share = (rest / steps).astype(np.float32)[:, None]
            return [(before, 1 - share), (np.minimum(before + 1, last), share)]

        for (row, down), (column, across) in itertools.product(
            neighbours(rows), neighbours(columns)
        ):
            total += self._positions[row, column] * (down * across)
        return total

    def plan(self, size: tuple[int, int], most_tokens: int) -> Plan:
        """Near its own size, unless that has too many tokens or too few pixels."""
        step, area = self.patch * self.square, size[0] * size[1]
        most = min(
            most_tokens * step**2, self.keys.value("clip.vision.image_max_pixels", int, 2**62)
        )
        least = min(most, self.keys.value("clip.vision.image_min_pixels", int, LEAST_PIXELS))
        sides = [round(side / step) for side in size]
        if math.prod(sides) * step**2 < least:
            sides = [math.ceil(side * math.sqrt(least / area) / step) for side in size]
        if math.prod(sides) * step**2 > most:
            sides = [math.floor(side / math.sqrt(area / most) / step) for side in size]
        across, down = (min(max(side, 1), most_tokens) for side in sides)  # as for a thin strip
        return Plan((across * step, down * step), [(down, across)], self.TOKEN * (across * down))
