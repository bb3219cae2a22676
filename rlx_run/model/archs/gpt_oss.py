"""gpt-oss. Its experts have biases and a clamped gate, and each attention head has a sink."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.checkpoint.hf.config import DECODER_KEYS, HfModel
from rlx_run.checkpoint.hf.names import DECODER_NAMES
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.gguf_keys import NEUTRAL_SETTINGS
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op

EXPERTS = re.compile(r"(.*)\.mlp\.experts\.(gate_up|down)_proj(_blocks|_scales|_bias|)")


@dataclass(frozen=True, kw_only=True)
class GptOssConfig(LlamaBaseConfig):
    KEYS = (*LlamaBaseConfig.KEYS, "rope.scaling.yarn_truncate")
    NEUTRAL_SETTINGS: ClassVar = NEUTRAL_SETTINGS | {"rope.freq_base_swa": (150000,)}
    _SLIDING_PERIOD = 2

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        """The published files do not say that YaRN's ramp is not rounded, as it is in others."""
        fields = super().read_fields(checkpoint)
        rounds = checkpoint.metadata.value("gpt-oss.rope.scaling.yarn_truncate", bool, False)
        return fields | {"rope": replace(fields["rope"], rounds_ramp=rounds)}


def forward(config: GptOssConfig, layers: Layers) -> Op:
    rotation = layers.rotation(config.head_dim)
    x = layers.embed()
    for layer in range(config.num_layers):
        sinks = layers.weights.take(f"blk.{layer}.attn_sinks.weight", config.layer(layer).num_heads)
        x = layers.attention(x, layer, rotation, sinks=sinks)
        x = layers.feed_forward(x, layer, "post_attention_norm", activation="clamped")
    return layers.logits(x)


class HfGptOss(HfModel):
    DEFAULTS: ClassVar = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000.0,
    }
    KEYS = f"""
        {DECODER_KEYS} swiglu_limit=7 swiglu_alpha=1.702 experts_per_token initial_context_length
    """
    NAMES: ClassVar = DECODER_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "self_attn.sinks": "attn_sinks.weight",
        "mlp.router": "ffn_gate_inp",
    }
    RAW, QUANTIZATION, ROPE_KEYS = ("_proj_blocks", "_proj_scales"), "mxfp4", "truncate=true|false"
    HAS_EXPERTS, WINDOW_IS_OPTIONAL = True, False

    def gguf_keys(self) -> dict[str, Any]:
        if not (rope := self.rope.stated):
            raise RlxError(f"{self.settings.source} does not give rope_parameters")
        return super().gguf_keys() | {
            "expert_feed_forward_length": self.positive("intermediate_size"),
            "rope.scaling.yarn_truncate": rope.value("truncate", bool, True),
        }

    @classmethod
    def tensor_name(cls, name: str) -> str:
        return name if EXPERTS.fullmatch(name) else super().tensor_name(name)

    def read_tensors(self, files: list[Path]) -> dict[str, Tensor]:
        """The rows of each expert's gate alternate with those of its `up`."""
        tensors = super().read_tensors(files)
        for name in list(tensors):
            if not (match := EXPERTS.fullmatch(name)) or match[3] == "_scales":
                continue
            both, ending = tensors.pop(name), "bias" if match[3] == "_bias" else "weight"
            if match[3] == "_blocks":
                both = _mxfp4(both, tensors.pop(name.replace("_blocks", "_scales"), None))
            elif not match[3]:
                both = _transposed(both)
            block, parts = f"blk.{match[1].rpartition('.')[2]}", match[2].split("_")
            for first, part in enumerate(parts):
                own = f"{block}.ffn_{part}_exps.{ending}"
                tensors[own] = replace(_every(both, first, len(parts)), name=own)
        return tensors


def _mxfp4(codes: Tensor, scales: Tensor | None) -> Tensor:
    """Here a byte holds two neighbours. In GGUF it holds weights that are 16 apart."""
    if (
        not scales
        or len(scales.shape) != 3
        or codes.shape != (*scales.shape, 16)
        or {codes.type.name, scales.type.name} != {"U8"}
    ):
        raise RlxError(f"tensor {codes.name} is not MXFP4, or lacks its scales")
    count = scales.shape[-1]

    def read(start: int, stop: int) -> Bytes:
        pairs = codes.read(start * count, stop * count)
        low, high = pairs[:, :8], pairs[:, 8:]
        joined = np.empty((len(pairs), blocks.MXFP4.size), np.uint8)
        joined[:, 0] = scales.read(start, stop).ravel()
        joined[:, 1::2], joined[:, 2::2] = low & 15 | high << 4, low >> 4 | high & 0xF0
        return joined.reshape(stop - start, -1)

    shape = (*scales.shape[:2], count * blocks.MXFP4.weights)
    return replace(codes.derived(blocks.MXFP4, read), shape=shape)


def _transposed(stack: Tensor) -> Tensor:
    if len(stack.shape) != 3 or stack.type.weights > 1:
        return stack  # the model refuses this shape
    count, columns, height = stack.shape

    def matrix(index: int) -> Tensor:
        def read(start: int, stop: int) -> Bytes:
            stored = stack.read(index * columns, (index + 1) * columns).view(f"u{stack.type.size}")
            return np.ascontiguousarray(stored[:, start:stop].T).view(np.uint8)

        return replace(stack.derived(stack.type, read), shape=(height, columns))

    return Tensor.stacked(stack.name, [matrix(index) for index in range(count)])


def _every(tensor: Tensor, first: int, step: int) -> Tensor:
    """Some outputs of each expert."""
    if len(tensor.shape) < 3:
        return Tensor.of_floats(tensor.name, tensor.floats()[..., first::step].copy())

    def read(start: int, stop: int) -> Bytes:
        return np.ascontiguousarray(tensor.read(start * step, stop * step)[first::step])

    shape = (tensor.shape[0], tensor.height // step, tensor.shape[-1])
    return replace(tensor.derived(tensor.type, read), shape=shape)


GPT_OSS = Architecture(GptOssConfig, forward, takes_experts=True, hf_models={"gpt_oss": HfGptOss})
