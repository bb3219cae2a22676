"""Gemma 4's encoder. Its blocks are like those of the text, and a token is the mean of a square."""

import math
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.layers import filled
from rlx_run.model.ops import Add, Attention, Clamp, Gate, Given, Heads, Norm, Op, Rope
from rlx_run.model.vision.base import ImageEncoder, Plan, usual_keys

BUDGETS = (70, 140, 280, 560, 1120)  # of tokens, which it was trained on
TOWER = r"model\.vision_tower\."
LAYER = TOWER + r"encoder\.layers\.(\d+)\."


class Gemma4(ImageEncoder):
    ARCHITECTURES = ("gemma4",)
    TOKEN = PLACEHOLDER = "<|image|>"
    SQUARE = "projector.scale_factor", 3
    blank_id = 0
    HF_NAMES: ClassVar = {
        TOWER + r"patch_embedder\.input_proj": "v.patch_embd",
        TOWER + r"patch_embedder\.position_embedding_table": "v.position_embd.weight",
        LAYER + "input_layernorm": r"v.blk.\1.ln1",
        LAYER + "post_attention_layernorm": r"v.blk.\1.attn_post_norm",
        LAYER + "pre_feedforward_layernorm": r"v.blk.\1.ln2",
        LAYER + "post_feedforward_layernorm": r"v.blk.\1.ffn_post_norm",
        LAYER + r"self_attn\.(q|k)_norm": r"v.blk.\1.attn_\2_norm",
        LAYER + r"self_attn\.(q|k|v)_proj(\.linear)?": r"v.blk.\1.attn_\2",
        LAYER + r"self_attn\.o_proj(\.linear)?": r"v.blk.\1.attn_out",
        LAYER + r"mlp\.(gate|up|down)_proj(\.linear)?": r"v.blk.\1.ffn_\2",
        r"model\.embed_vision\.embedding_projection": "mm.input_projection",
        r"model\.(vision_tower|embed_vision)": "v",
    }

    @classmethod
    def keys_of_folder(cls, config: Metadata, processor: Metadata) -> dict[str, Any]:
        vision, text = config.section("vision_config"), config.section("text_config")
        fixed = {"act": vision.get("hidden_activation")} | vision.section("rope_parameters")
        check_keys(
            config.source, fixed, "act=gelu_pytorch_tanh rope_type=axial|default rope_theta=100"
        )
        return usual_keys(
            vision,
            processor,
            embedding_length=("hidden_size", 768),
            block_count=("num_hidden_layers", 16),
            attention__head_count=("num_attention_heads", 12),
            patch_size=("patch_size", 16),
            projector__scale_factor=("pooling_kernel_size", 3),
        ) | {
            "attention.layer_norm_epsilon": vision.optional("rms_norm_eps", float),
            "sees_ahead": text.get("use_bidirectional_attention") == "vision",
        }

    @classmethod
    def tensors_of_folder(cls, tensors: dict[str, Tensor], keys: Metadata) -> dict[str, Tensor]:
        """There, a patch's channels come last."""
        weight, side = tensors.get("v.patch_embd.weight"), keys["clip.vision.patch_size"]
        if not weight or weight.shape[-1] != 3 * side**2:
            return tensors  # which are then refused by their shapes
        values = weight.floats().reshape(-1, side, side, 3).transpose(0, 3, 1, 2)
        return tensors | {weight.name: Tensor.of_floats(weight.name, values)}

    def of_channels(self, key: str) -> Floats:
        return np.full(3, 0.5, np.float32)  # The model itself maps pixels to between -1 and 1.

    def tower_of(self, x: Op) -> Op:
        # A GGUF does not say. Only the small models, whose layers each have an input, are causal.
        usual = not getattr(self.model, "layer_input_size", 0)
        self.sees_ahead = self.keys.value("clip.vision.sees_ahead", bool, usual)
        name, width = "v.position_embd.weight", self.width
        self._positions = self.weights.take(name, 2, self.weights.height(name), width)
        for block in (f"v.blk.{layer}" for layer in range(self.layers)):
            h = self._attended(self._norm(x, f"{block}.ln1"), block)
            x = Add(
                x,
                self._norm(self._clamped(h, f"{block}.attn_out", width), f"{block}.attn_post_norm"),
            )
            h, size = self._norm(x, f"{block}.ln2"), self.weights.height(f"{block}.ffn_up.weight")
            up, gate = (self._clamped(h, f"{block}.ffn_{part}", size) for part in ("up", "gate"))
            h = self._clamped(Gate(up, gate, "gelu"), f"{block}.ffn_down", width)
            x = Add(x, self._norm(h, f"{block}.ffn_post_norm"))
        return x

    def projector_of(self) -> Op:
        bias, scale = (self.weights.optional(f"v.std_{x}", self.width) for x in ("bias", "scale"))
        self._bias = bias.floats().copy() if bias else np.float32(0)
        self._scale = scale.floats().copy() if scale else np.float32(1)
        x = Norm(Given(self.width), filled(self.width, 1), self.epsilon)
        return self.linear(x, "mm.input_projection", self.model.hidden_size)

    def joined(self, hidden: Floats) -> Floats:
        sums = hidden.reshape(-1, self.square**2, self.width).cumsum(axis=1)[:, -1]  # in one order
        means: Floats = sums * np.float32(math.sqrt(self.width) / self.square**2)
        return (means - self._bias) * self._scale

    def position_rows(self, rows: NDArray[np.int32], columns: NDArray[np.int32]) -> Floats:
        table, height = self._positions, self._positions.height
        by_column = table.floats_of_rows(0, int(columns.max()) + 1)[columns]
        return by_column + table.floats_of_rows(height, height + int(rows.max()) + 1)[rows]

    def plan(self, size: tuple[int, int], most_tokens: int) -> Plan:
        """Any picture, even a small one, is scaled to fill its tokens."""
        budget = max((one for one in BUDGETS if one <= most_tokens), default=most_tokens)
        step, longest = self.patch * self.square, min(budget, self._positions.height // self.square)
        factor = math.sqrt(budget * step**2 / (size[0] * size[1]))
        across, down = (math.floor(factor * side / step) for side in size)
        if not (across and down):  # a thin strip
            across, down = max(1, size[0] // size[1]), max(1, size[1] // size[0])
        across, down = min(across, longest), min(down, longest)
        spelling = f"<|image>{self.TOKEN * (across * down)}<image|>"
        return Plan((across * step, down * step), [(down, across)], spelling)

    def _attended(self, h: Op, block: str) -> Op:
        size = self.width // self.heads
        q, k, v = (self._clamped(h, f"{block}.attn_{part}", self.width) for part in "qkv")
        # Each half of a head has its pairs inside itself. This order puts them half a head apart.
        order = tuple(4 * head + quarter for head in range(self.heads) for quarter in (0, 2, 1, 3))
        rotation = self.axial_rotation(100.0, axes=(1, 0))
        q, k = (
            Rope(
                Heads(self._norm(one, f"{block}.attn_{part}_norm", size), size // 4, order),
                rotation,
            )
            for part, one in (("q", q), ("k", k))
        )
        return Attention(
            q, k, Norm(v, filled(size, 1), self.epsilon), size, scale=1.0, is_causal=False
        )

    def _norm(self, x: Op, name: str, size: int | None = None) -> Op:
        return Norm(x, self.weights.take(f"{name}.weight", size or x.width), self.epsilon)

    def _clamped(self, x: Op, name: str, rows: int) -> Op:
        """A product, with any limits that the file has for its input and its output."""

        def limited(y: Op, side: str) -> Op:
            low, high = (self.weights.number(f"{name}.{side}_{end}") for end in ("min", "max"))
            return y if low is None or high is None else Clamp(y, min(low, high), high)

        return limited(self.linear(limited(x, "input"), name, rows), "output")
