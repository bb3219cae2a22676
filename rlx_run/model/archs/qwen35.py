"""Qwen3.5, Bonsai 27B and Bonsai 2. Most layers have a gated delta net in place of attention."""

import re
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rlx_run.checkpoint.base import Addition, Checkpoint, Metadata
from rlx_run.checkpoint.hf.config import DECODER_KEYS, HfModel
from rlx_run.checkpoint.hf.names import DECODER_NAMES
from rlx_run.checkpoint.hf.safetensors import read_safetensors
from rlx_run.checkpoint.hf.weights import reordered_columns, reordered_rows
from rlx_run.checkpoint.rope_math import fixed_precision
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.checkpoint.vocabulary import USUAL_PRE_TOKENIZER
from rlx_run.errors import RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig, check_rope_dims, check_sizes, marked_layers
from rlx_run.model.gguf_keys import NEUTRAL_SETTINGS
from rlx_run.model.layers import Layers
from rlx_run.model.ops import (
    Activation,
    BlockResults,
    Concat,
    DeltaNet,
    DraftBlock,
    Gate,
    Given,
    Norm,
    Op,
    Wanted,
)
from rlx_run.model.rope import Rotation

SIZE_KEYS = {
    "rope_dims": "rope.dimension_count",
    "key_heads": "ssm.group_count",
    "value_heads": "ssm.time_step_rank",
    "key_dim": "ssm.state_size",
    "values_size": "ssm.inner_size",
    "convolution_taps": "ssm.conv_kernel",
}
# How many of RoPE's pairs each of a picture's axes has. It changes nothing for text.
ROPE_SECTIONS = np.array([11, 11, 10, 0], np.int32)


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(LlamaBaseConfig):
    attention_layers: tuple[int, ...]  # the others are delta nets, with the sizes below
    rope_dims: int
    key_heads: int
    value_heads: int
    key_dim: int
    values_size: int  # of all the value heads together
    convolution_taps: int
    draft_layers: int = 0  # after the others. The first can draft further tokens

    KEYS = (
        *LlamaBaseConfig.KEYS, *SIZE_KEYS.values(), "nextn_predict_layers",
        "full_attention_interval", "attention.recurrent_layers",
    )  # fmt: skip
    # This is Ollama's word for llama.cpp's order of value heads.
    NEUTRAL_SETTINGS: ClassVar = NEUTRAL_SETTINGS | {"ssm.v_head_reordered": (True,)}
    _HEAD_SIZED_KEYS = ("attention.value_length",)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_sizes(self, SIZE_KEYS)
        check_rope_dims(self.rope_dims, self.head_dim)
        if self.value_heads % self.key_heads or self.values_size % self.value_heads:
            raise RlxError(
                f"a delta net cannot have {self.key_heads} key heads, and {self.value_heads} "
                f"value heads with {self.values_size} values in all"
            )

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        arch = checkpoint.architecture
        drafts = max(0, metadata.value(f"{arch}.nextn_predict_layers", int, 0))
        count = fields["num_layers"] - drafts
        if (every := metadata.value(f"{arch}.full_attention_interval", int, 4)) < 1:
            raise RlxError(f"{metadata.source} does not say which of its layers are recurrent")
        recurrent = marked_layers(checkpoint, count, "attention.recurrent_layers", every)
        fields |= {name: metadata.value(f"{arch}.{key}", int) for name, key in SIZE_KEYS.items()}
        attention = tuple(sorted(set(range(count)) - set(recurrent)))
        return fields | {"num_layers": count, "draft_layers": drafts, "attention_layers": attention}


def forward(config: Qwen35Config, layers: Layers) -> Op:
    drafts = range(config.num_layers, config.num_layers + max(config.draft_layers, layers.drafts))
    rotation, x = picture_rotation(config, layers), layers.inputs()
    for layer in range(config.num_layers):
        if layer in config.attention_layers:
            x = layers.attention(x, layer, rotation, head_norms=True, gated=True)
        else:
            h = layers.norm(x, f"blk.{layer}.attn_norm")
            x = delta_net(config, layers, h, layer, residual=layers.needed(layer, x))
        x = layers.feed_forward(x, layer, "post_attention_norm")
    if layers.drafts:
        hidden = layers.norm(x, "output_norm")
        logits: Op = layers.head(Wanted(hidden))
        layers.draft_block = DraftBlock(hidden, _draft_block(layers, hidden, rotation))
    else:
        logits = layers.logits(x)
    layers.weights.skip(drafts, prefixes=("v.", "mm.", "mtp."))  # the first two are for images
    return logits


def picture_rotation(config: Qwen35Config, layers: Layers) -> Rotation:
    """M-RoPE: the pairs take turns at a token's place in time, its row and its column."""
    rotation = layers.rotation(config.rope_dims)
    sections = layers.metadata.get(f"{config.arch}.rope.dimension_sections", ROPE_SECTIONS)
    if np.shape(sections) not in ((3,), (4,)) or np.asarray(sections).dtype.kind not in "iu":
        raise RlxError(
            f"{layers.metadata.source}: rope.dimension_sections should be 3 or 4 numbers"
        )
    pairs = range(len(rotation.turns))
    return replace(rotation, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in pairs))


def _draft_block(layers: Layers, hidden: Norm, rotation: Rotation) -> BlockResults:
    """Multi-token prediction: one more layer reads a token, and the hidden state before it."""
    layer, size = layers.last_layer, hidden.width
    own = f"blk.{layer}.nextn"
    token, before = (
        layers.norm(layers.embed(), f"{own}.enorm"),
        layers.norm(Given(size), f"{own}.hnorm"),
    )
    x: Op = layers.linear(Concat(token, before), f"{own}.eh_proj", size)
    x = layers.attention(x, layer, rotation, head_norms=True, gated=True)
    x = layers.feed_forward(x, layer, "post_attention_norm")
    weight = layers.weights.optional(f"{own}.shared_head_norm.weight", size) or hidden.weight
    result = replace(hidden, x=x, weight=weight)
    return BlockResults(layers.head(result), result)


def delta_net(
    config: Qwen35Config,
    layers: Layers,
    h: Op,
    layer: int,
    residual: Op | None = None,
    activation: Activation = "silu",
) -> Op:
    block, take, heads = f"blk.{layer}", layers.weights.take, config.value_heads
    channels = 2 * config.key_heads * config.key_dim + config.values_size
    value_dim = config.values_size // heads
    if (log_decay := take(f"{block}.ssm_a", heads)).floats().max() > 0:
        raise RlxError(f"tensor {log_decay.name} holds a value above 0; it is damaged")

    layers.split(block, "attn_qkv_gate", attn_qkv=channels, attn_gate=config.values_size)
    layers.split(block, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    mixed: Op = DeltaNet(
        qkv=layers.linear(h, f"{block}.attn_qkv", channels),
        alpha=layers.linear(h, f"{block}.ssm_alpha", heads),
        beta=layers.linear(h, f"{block}.ssm_beta", heads),
        convolution=take(f"{block}.ssm_conv1d.weight", channels, config.convolution_taps),
        log_decay=log_decay,
        step_bias=take(f"{block}.ssm_dt.bias", heads),
        key_heads=config.key_heads,
        key_dim=config.key_dim,
        epsilon=config.rms_norm_eps,
    )
    h, mixed = layers.needed(layer, h), layers.needed(layer, mixed)
    gate = layers.linear(h, f"{block}.attn_gate", config.values_size)
    h = Gate(layers.norm(mixed, f"{block}.ssm_norm", value_dim), gate, activation)
    regrouped = layers.basis.regrouped(f"{block}.ssm_out.weight", h, heads, config.key_heads)
    return layers.linear(h, f"{block}.ssm_out", config.hidden_size, residual, regrouped)


class HfQwen35(HfModel):
    DEFAULTS: ClassVar = {
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }
    KEYS = f"""
        {DECODER_KEYS}
        layer_types=full_attention|linear_attention full_attention_interval attn_output_gate=true
        output_gate_type=swish|silu linear_conv_kernel_dim linear_key_head_dim
        linear_value_head_dim linear_num_key_heads linear_num_value_heads text_config vision_config
        language_model_only mtp_*
    """
    NOT_RUN = ("model.visual.", "mtp.", "model.mtp.")  # the parts for images, and for drafts
    NAMES: ClassVar = DECODER_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    DRAFT_NAMES: ClassVar = {
        "fc": "eh_proj",
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "norm": "shared_head_norm",
    }
    NORMS_LESS_ONE = re.compile(r"(?!.*\.ssm_).*norm(_[a-z]+)?\.weight")

    def gguf_keys(self) -> dict[str, Any]:
        settings = self.settings
        recurrent = [kind == "linear_attention" for kind in settings.value("layer_types", list, [])]
        value_heads = settings.value("linear_num_value_heads", int)
        rope = settings.section("rope_parameters") or settings.section("rope_scaling")
        sections = rope.value("mrope_section", list, ROPE_SECTIONS[:3].tolist())
        if [type(one) for one in sections] != [int] * 3 or not 0 <= min(sections) <= max(
            sections
        ) < 2**31:
            raise self.refusal(f"an mrope_section of {sections!r:.40}")
        return super().gguf_keys() | {
            "attention.recurrent_layers": np.array(recurrent) if recurrent else None,
            "full_attention_interval": settings.value("full_attention_interval", int, 4),
            "rope.dimension_sections": np.array([*sections, 0], np.int32),
            "ssm.conv_kernel": settings.value("linear_conv_kernel_dim", int),
            "ssm.state_size": settings.value("linear_key_head_dim", int),
            "ssm.group_count": settings.value("linear_num_key_heads", int),
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * settings.value("linear_value_head_dim", int),
        }

    @classmethod
    def with_gguf_values(cls, tensor: Tensor) -> Tensor:
        name = tensor.name
        if name.endswith("_conv1d.weight") and len(tensor.shape) == 3 and tensor.shape[1] == 1:
            return Tensor.of_floats(name, tensor.floats()[:, 0])
        if name.endswith(".ssm_a") and len(tensor.shape) == 1:  # stored as a logarithm
            with fixed_precision():
                rates = [-float(Decimal(min(x, 88)).exp()) for x in tensor.floats().tolist()]
            return Tensor.of_floats(name, np.array(rates, np.float32))
        return super().with_gguf_values(tensor)

    def read_draft_block(self, files: list[Path]) -> Addition:
        layer = self.positive("num_hidden_layers")

        def renamed(name: str) -> str:
            if not (own := re.fullmatch(r"(?:model\.)?mtp\.(layers\.0\.)?(.+)", name)):
                return f"other.{name}"
            if own[1]:
                return self.tensor_name(f"model.layers.{layer}.{own[2]}")
            part, _, ending = own[2].rpartition(".")
            known = self.DRAFT_NAMES.get(part)
            return f"blk.{layer}.nextn.{known}.{ending}" if known else name

        stored = read_safetensors(files, renamed, self.RAW)
        tensors = {
            name: self.with_gguf_values(t) for name, t in stored.items() if name.startswith("blk.")
        }
        kinds = self.gguf_keys()["attention.recurrent_layers"]
        keys: dict[str, Any] = {"block_count": layer + 1, "nextn_predict_layers": 1}
        keys |= {} if kinds is None else {"attention.recurrent_layers": np.append(kinds, False)}
        return Addition(tensors, {f"{self.architecture}.{key}": one for key, one in keys.items()})

    @classmethod
    def reordered(cls, tensor: Tensor, metadata: Metadata) -> Tensor:
        """Here a key head's value heads are neighbours. In GGUF, the key heads take turns."""
        key_heads, heads, inner_size = (
            metadata.value(f"{metadata['general.architecture']}.ssm.{key}", int)
            for key in ("group_count", "time_step_rank", "inner_size")
        )
        part = re.sub(r"^blk\.\d+\.|\.(weight|bias)(\.lora_.)?$", "", tensor.name)
        if part in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"):
            size = 1
        elif part in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out"):
            size = inner_size // max(heads, 1)
        else:
            return tensor
        if tensor.name.endswith(".lora_b" if part == "ssm_out" else ".lora_a"):
            return tensor  # An adapter's B follows the order of rows, and its A that of columns.
        is_by_column = part == "ssm_out" or len(tensor.shape) == 1
        length = tensor.shape[-1] if is_by_column else tensor.rows
        if not 0 < key_heads < heads <= heads * size <= length or heads % key_heads:
            return tensor  # the order is the same, or the model refuses this shape
        order = np.arange(length)
        values = order[length - heads * size :]  # which follow any queries and keys
        values[:] = values.reshape(key_heads, -1, size).swapaxes(0, 1).flatten()
        return reordered_columns(tensor, order) if is_by_column else reordered_rows(tensor, order)


class HfQwen35Moe(HfQwen35):
    DEFAULTS: ClassVar = HfQwen35.DEFAULTS | {"num_key_value_heads": 2}
    HAS_EXPERTS = True


QWEN35 = Architecture(
    Qwen35Config,
    forward,
    hf_models=dict.fromkeys(("qwen3_5", "qwen3_5_text"), HfQwen35),
    takes_draft_block=True,
    usual_vocabulary={USUAL_PRE_TOKENIZER: "qwen35"},
)
QWEN35_MOE = replace(
    QWEN35,
    takes_experts=True,
    hf_models=dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), HfQwen35Moe),
)
