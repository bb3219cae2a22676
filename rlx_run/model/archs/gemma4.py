"""Gemma 4. Its last layers may share earlier keys, and each layer may have an input of its own."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.base import LARGE_TABLE, Checkpoint, Metadata
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.hf.config import DECODER_KEYS, MAX_HEAD_DIM, MOST_LAYERS, HfModel
from rlx_run.checkpoint.hf.names import IMAGE_TOWER
from rlx_run.errors import RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.gemma3 import HfGemma3
from rlx_run.model.config import (
    LayerConfig,
    LlamaBaseConfig,
    check_rope_base,
    check_rope_dims,
    check_scales,
    single,
)
from rlx_run.model.layers import Layers, divided, filled
from rlx_run.model.ops import Add, Attention, Embed, Gate, Heads, Norm, Op, Rope, SharedAttention
from rlx_run.model.rope import RopeConfig, Rotation

SLIDING, FULL = "sliding_attention", "full_attention"
PERIOD = 6
SLIDING_SIZES = (
    "attention.key_length_swa",
    "attention.value_length_swa",
    "rope.dimension_count_swa",
)


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(LlamaBaseConfig):
    sliding_head_dim: int
    sliding_rope_base: float
    shared_layers: int  # at the end, which have no keys and values of their own
    layer_input_size: int
    logit_cap: float = 0.0

    KEYS = (
        *LlamaBaseConfig.KEYS, *SLIDING_SIZES, "rope.freq_base_swa", "final_logit_softcapping",
        "attention.shared_kv_layers", "embedding_length_per_layer_input",
    )  # fmt: skip
    _SLIDING_PERIOD = PERIOD

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rope_dims(self.sliding_head_dim, MAX_HEAD_DIM)
        check_rope_base(self, "sliding_rope_base")
        check_scales(self, *(["logit_cap"] if self.logit_cap else []))
        if not 0 <= self.shared_layers < self.num_layers or self.layer_input_size < 0:
            raise RlxError("the model's shared_layers or layer_input_size is out of range")

    def layer(self, index: int) -> LayerConfig:
        usual = super().layer(index)
        return usual._replace(head_dim=self.sliding_head_dim) if usual.window else usual

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        size = metadata.value(f"gemma4.{SLIDING_SIZES[0]}", int)
        if any(metadata.value(f"gemma4.{key}", int, size) != size for key in SLIDING_SIZES):
            raise RlxError(f"{metadata.source}: {' and '.join(SLIDING_SIZES)} should be equal")
        return fields | {
            "sliding_head_dim": size,
            "sliding_rope_base": single(metadata, "gemma4.rope.freq_base_swa", 10000.0),
            "shared_layers": metadata.value("gemma4.attention.shared_kv_layers", int, 0),
            "layer_input_size": metadata.value("gemma4.embedding_length_per_layer_input", int, 0),
            "logit_cap": single(metadata, "gemma4.final_logit_softcapping", 0.0),
        }


def forward(config: Gemma4Config, layers: Layers) -> Op:
    layers.weights.skip(range(0), prefixes=("v.", "a.", "mm."))  # for images and sound
    layers.last_layer -= config.shared_layers
    far = layers.rotation(config.head_dim)
    near = RopeConfig(config.sliding_rope_base).rotation(config.sliding_head_dim)
    x = layers.inputs(scale=math.sqrt(config.hidden_size))
    inputs = _layer_inputs(config, layers, x) if config.layer_input_size else None
    stored: dict[Rotation, Attention] = {}  # the last layer of each kind that has keys
    for layer in range(config.num_layers):
        block, rotation = f"blk.{layer}", near if layer in config.sliding_layers else far
        h = _attended(config, layers, layers.norm(x, f"{block}.attn_norm"), layer, rotation, stored)
        x = layers.added(layers.needed(layer, x), h, block, "attn_output", "post_attention_norm")
        h = _feed_forward(config, layers, x, layer)
        if inputs:
            x, size, inputs = Add(x, h), config.layer_input_size, layers.needed(layer, inputs)
            gate = layers.linear(x, f"{block}.inp_gate", size)
            h = layers.added(
                None, Gate(Heads(inputs, size, (layer,)), gate, "gelu"), block, "proj", "post_norm"
            )
        scale = layers.weights.optional(f"{block}.layer_output_scale.weight", 1)
        x = Add(x, h, scale.floats().item() if scale else 1.0)
    return layers.logits(x, config.logit_cap)


def _layer_inputs(config: Gemma4Config, layers: Layers, x: Op) -> Op:
    """Of all layers, side by side. The norm's epsilon stands for dividing its input by a root."""
    size, width = config.layer_input_size, config.layer_input_size * config.num_layers
    normed = layers.norm(
        layers.linear(x, "per_layer_model_proj", width), "per_layer_proj_norm", size
    )
    table = layers.weights.take(LARGE_TABLE, config.vocab_size, width)
    normed = replace(normed, epsilon=layers.epsilon * config.hidden_size)
    return Add(normed, Embed(table, math.sqrt(size)), math.sqrt(0.5))


def _attended(
    config: Gemma4Config,
    layers: Layers,
    h: Op,
    layer: int,
    rotation: Rotation,
    stored: dict[Rotation, Attention],
) -> Op:
    block, own = f"blk.{layer}", config.layer(layer)
    size, queries, keys = (
        own.head_dim,
        own.num_heads * own.head_dim,
        own.num_kv_heads * own.head_dim,
    )
    layers.split(block, "attn_qkv", attn_q=queries, attn_k=keys, attn_v=keys)
    q: Op = layers.linear(layers.needed(layer, h), f"{block}.attn_q", queries)
    q = Rope(layers.norm(q, f"{block}.attn_q_norm", size), rotation)
    if layer > layers.last_layer:
        layers.weights.skip(range(0), prefixes=(f"{block}.attn_k", f"{block}.attn_v"))
        if rotation not in stored or stored[rotation].keys.width != keys:
            raise RlxError(f"layer {layer} shares keys, but no earlier layer has such keys")
        return SharedAttention(q, stored[rotation])
    k = v = layers.linear(h, f"{block}.attn_k", keys)
    if f"{block}.attn_v.weight" in layers.weights:
        v = layers.linear(h, f"{block}.attn_v", keys)
    rotated = Rope(layers.norm(k, f"{block}.attn_k_norm", size), rotation)
    values = Norm(v, filled(size, 1), layers.epsilon)
    stored[rotation] = layers.attend(q, rotated, values, layer, scale=1.0)
    return stored[rotation]


def _feed_forward(config: Gemma4Config, layers: Layers, x: Op, layer: int) -> Op:
    """Any experts run beside the plain block."""
    block, width = f"blk.{layer}", config.hidden_size
    h = layers.fed(layers.norm(x, f"{block}.ffn_norm"), layer, activation="gelu")
    if config.experts and f"{block}.ffn_gate_inp.weight" in layers.weights:
        weight = divided(
            layers.weights.take(f"{block}.ffn_gate_inp.scale", width), math.sqrt(width)
        )
        normed, routed = layers.norm(x, f"{block}.pre_ffw_norm_2"), Norm(x, weight, layers.epsilon)
        mixed = layers.experts(normed, routed, layer, None, "gelu")
        h = Add(
            layers.norm(h, f"{block}.post_ffw_norm_1"),
            layers.norm(mixed, f"{block}.post_ffw_norm_2"),
        )
    return layers.norm(h, f"{block}.post_ffw_norm")


class HfGemma4(HfModel):
    DEFAULTS: ClassVar = {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "global_head_dim": 512,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
        },
    }
    # The tensors show which layers have values of their own.
    KEYS = f"""
        {DECODER_KEYS} hidden_activation=gelu_pytorch_tanh final_logit_softcapping
        use_bidirectional_attention=vision global_head_dim num_global_key_value_heads
        per_layer_config attention_k_eq_v num_kv_shared_layers use_double_wide_mlp
        *_size_per_layer_input enable_moe_block num_experts top_k_experts moe_intermediate_size
        expert_intermediate_size text_config vision_* audio_* *_token_index
    """
    NAMES: ClassVar = HfGemma3.NAMES | {
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": "layer_output_scale.weight",
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "experts.down_proj": "ffn_down_exps.weight",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    }
    NOT_RUN = (*IMAGE_TOWER, "model.audio_tower.", "model.embed_vision.", "model.embed_audio.")
    WINDOW_IS_OPTIONAL = False
    MERGES_BY_RANK = True

    def gguf_keys(self) -> dict[str, Any]:
        settings, slides = self.settings, self._slides
        shared = settings.value("num_kv_shared_layers", int, 0)
        is_wide = np.arange(len(slides)) >= len(slides) - shared * bool(
            settings.get("use_double_wide_mlp")
        )
        kv_heads = np.where(slides, self.positive("num_key_value_heads"), self._full_sizes[1])
        keys = super().gguf_keys() | dict.fromkeys(SLIDING_SIZES, self.positive("head_dim"))
        if settings.get("enable_moe_block"):
            older_size = settings.optional("expert_intermediate_size", int)
            keys["expert_count"] = self.positive("num_experts")
            keys["expert_used_count"] = self.positive("top_k_experts")
            keys["expert_feed_forward_length"] = settings.value(
                "moe_intermediate_size", int, older_size
            )
        return keys | {
            "attention.sliding_window_pattern": slides,
            "attention.head_count_kv": kv_heads.astype(np.int32),
            "feed_forward_length": (self.positive("intermediate_size") * (1 + is_wide)).astype(
                np.int32
            ),
            "attention.shared_kv_layers": shared,
            "embedding_length_per_layer_input": settings.value(
                "hidden_size_per_layer_input", int, 0
            ),
            "rope.freq_base_swa": self.sliding_rope_base(10000.0),
            "final_logit_softcapping": settings.optional("final_logit_softcapping", float),
        }

    @property
    def head_dim(self) -> int:
        """Of the layers that see all positions."""
        if not 0 < (size := self._full_sizes[0]) <= MAX_HEAD_DIM:
            raise self.refusal(f"a head size of {size}")
        return size

    @property
    def _slides(self) -> NDArray[np.bool_]:
        """Transformers lets the last layer see all positions, whatever the config says."""
        count = min(self.positive("num_hidden_layers"), MOST_LAYERS)
        usual = [SLIDING if (layer + 1) % PERIOD else FULL for layer in range(count)]
        kinds = self.settings.value("layer_types", list, []) or usual
        return np.array([kind == SLIDING for kind in kinds[:-1]] + [False])

    @property
    def _full_sizes(self) -> tuple[int, int]:
        """The head size and the KV heads of the layers that see all positions."""
        settings, usual = self.settings, self.positive("num_key_value_heads")
        if "per_layer_config" not in settings:
            own = settings.optional("num_global_key_value_heads", int)
            return self.positive("global_head_dim"), (
                settings.get("attention_k_eq_v") and own
            ) or usual
        listed = {
            key.lstrip("0") or "0": one for key, one in settings.section("per_layer_config").items()
        }
        full = [str(layer) for layer in np.flatnonzero(~self._slides)]
        last = Metadata(settings.source, listed).section(full[-1])
        if listed != (dict.fromkeys(full, last) if last else {}):
            raise self.refusal("a per_layer_config that differs between layers of one kind")
        check_keys(settings.source, last, "head_dim num_key_value_heads")
        return last.value("head_dim", int, self.positive("head_dim")), last.value(
            "num_key_value_heads", int, usual
        )


class HfGemma4Unified(HfGemma4):
    """The 12B, which takes images and sound in another way."""

    DEFAULTS: ClassVar = HfGemma4.DEFAULTS | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
    NOT_RUN = (*HfGemma4.NOT_RUN, "model.vision_embedder.")


def _mend_ollamas(metadata: Metadata, shapes: dict[str, tuple[int, ...]]) -> None:
    """Its files call their tokenizer SentencePiece, though they have the merges."""
    if "tokenizer.ggml.merges" in metadata and metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"


GEMMA4 = Architecture(
    Gemma4Config,
    forward,
    takes_experts=True,
    hf_models=dict.fromkeys(("gemma4", "gemma4_text"), HfGemma4)
    | dict.fromkeys(("gemma4_unified", "gemma4_unified_text"), HfGemma4Unified),
    mend_gguf=_mend_ollamas,
)
