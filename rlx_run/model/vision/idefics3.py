"""SmolVLM's encoder. It sees a picture as square tiles, and then once more as a whole."""

import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.errors import RlxError
from rlx_run.model.ops import Given, Op
from rlx_run.model.vision.base import ImageEncoder, Plan, usual_keys

if TYPE_CHECKING:
    from PIL.Image import Image

EDGE, WHOLE = "<fake_token_around_image>", "<global-img>"
MOST_TILES_ALONG = 6  # for which the vocabulary has tokens
LAYER = r"model\.vision_model\.encoder\.layers\.(\d+)\."


class Idefics3(ImageEncoder):
    ARCHITECTURES = ("llama",)
    TOKEN = PLACEHOLDER = "<image>"
    SQUARE = "projector.scale_factor", 4
    HF_NAMES: ClassVar = {
        r"model\.vision_model\.embeddings\.patch_embedding": "v.patch_embd",
        r"model\.vision_model\.embeddings\.position_embedding": "v.position_embd",
        LAYER + r"layer_norm(\d)": r"v.blk.\1.ln\2",
        LAYER + r"self_attn\.(q|k|v|out)_proj": r"v.blk.\1.attn_\2",
        LAYER + r"mlp\.fc1": r"v.blk.\1.ffn_up",
        LAYER + r"mlp\.fc2": r"v.blk.\1.ffn_down",
        r"model\.vision_model\.post_layernorm": "v.post_ln",
        r"model\.connector\.modality_projection\.proj": "mm.model.fc",
        r"model\.(vision_model|connector)": r"v.\1",
    }

    @classmethod
    def keys_of_folder(cls, config: Metadata, processor: Metadata) -> dict[str, Any]:
        vision = config.section("vision_config")
        check_keys(config.source, {"act": vision.get("hidden_act")}, "act=gelu_pytorch_tanh")
        keys = usual_keys(
            vision,
            processor,
            embedding_length=("hidden_size", 1152),
            block_count=("num_hidden_layers", 12),
            attention__head_count=("num_attention_heads", 16),
            patch_size=("patch_size", 32),
            image_size=("image_size", 224),
        )
        longest = processor.section("size").optional("longest_edge", int)
        is_tiled = processor.value("do_image_splitting", bool, True)
        return keys | {
            "attention.layer_norm_epsilon": vision.optional("layer_norm_eps", float),
            "projector.scale_factor": config.value("scale_factor", int, 2),
            "preproc_image_size": longest if is_tiled else keys["image_size"],
        }

    def tower_of(self, x: Op) -> Op:
        self._tile = self.size("image_size")
        self._longest = self.size("preproc_image_size", 4 * self._tile)
        if self._tile % (self.patch * self.square):
            raise RlxError(f"{self.keys.source}: a tile of {self._tile} pixels has no whole tokens")
        self._positions = self.square_table(self._tile // self.patch)
        return self.plain_blocks(x)

    def projector_of(self) -> Op:
        return self.linear(
            Given(self.square**2 * self.width), "mm.model.fc", self.model.hidden_size
        )

    def position_rows(self, rows: NDArray[np.int32], columns: NDArray[np.int32]) -> Floats:
        return self._positions[rows, columns]

    def plan(self, size: tuple[int, int], most_tokens: int) -> Plan:
        """With as many tiles along its longer side as the tokens allow."""
        side = self._tile // (self.patch * self.square)
        view = self.TOKEN * side**2
        whole = f"{EDGE}{WHOLE}{view}{EDGE}"
        for along in range(min(math.ceil(self._longest / self._tile), MOST_TILES_ALONG), 1, -1):
            scaled = _scaled(size, min(along * self._tile, self._longest))
            across, down = (pixels // self._tile for pixels in self._in_tiles(scaled))
            if (across * down + 1) * side**2 <= most_tokens:
                tiles = (
                    "".join(f"{EDGE}<row_{row}_col_{at}>{view}" for at in range(1, across + 1))
                    for row in range(1, down + 1)
                )
                grids = [(side, side)] * (across * down + 1)
                return Plan(scaled, grids, "\n".join(tiles) + "\n\n" + whole)
        return Plan(_scaled(size, self._tile), [(side, side)], whole)

    def views(self, image: "Image", plan: Plan) -> Iterator["Image"]:
        """Transformers resizes twice, and the model was trained on what comes of that."""
        from PIL.Image import Resampling

        tile, (width, height) = self._tile, self._in_tiles(plan.size)
        image = image.resize(plan.size, Resampling.LANCZOS).resize(
            (width, height), Resampling.LANCZOS
        )
        if len(plan.grids) > 1:
            for top, left in itertools.product(range(0, height, tile), range(0, width, tile)):
                yield image.crop((left, top, left + tile, top + tile))
        yield image.resize((tile, tile), Resampling.LANCZOS)

    def _in_tiles(self, size: tuple[int, int]) -> tuple[int, int]:
        def whole_tiles(pixels: int) -> int:
            return max(1, math.ceil(pixels / self._tile)) * self._tile

        longer = whole_tiles(max(size))
        return _with_sides(size, longer, whole_tiles(_shorter_side(size, longer)))


def _scaled(size: tuple[int, int], longer: int) -> tuple[int, int]:
    shorter = _shorter_side(size, longer)
    return _with_sides(size, longer, max(1, shorter + shorter % 2))


def _shorter_side(size: tuple[int, int], longer: int) -> int:
    """It is rounded as in Transformers, where the ratio is a float."""
    ratio = size[0] / size[1]
    return int(longer / ratio if ratio >= 1 else longer * ratio)


def _with_sides(size: tuple[int, int], longer: int, shorter: int) -> tuple[int, int]:
    return (longer, shorter) if size[0] >= size[1] else (shorter, longer)
