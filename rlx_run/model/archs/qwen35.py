"""Qwen3.5, Bonsai 27B and Bonsai 2. Most layers have a gated delta net in place of attention."""

from dataclasses import dataclass
from typing import Any

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.errors import RlxError
from rlx_run.model.config import LlamaBaseConfig, check_rope_dims, check_sizes, marked_layers
from rlx_run.model.layers import Layers
from rlx_run.model.ops import DeltaNet, Gate, Op

SIZE_KEYS = {
    "rope_dims": "rope.dimension_count",
    "key_heads": "ssm.group_count",
    "value_heads": "ssm.time_step_rank",
    "key_dim": "ssm.state_size",
    "values_size": "ssm.inner_size",
    "convolution_taps": "ssm.conv_kernel",
}


@dataclass(frozen=True, kw_only=True)
class Qwen35Config(LlamaBaseConfig):
    attention_layers: tuple[int, ...]  # the others are delta nets, with the sizes below
    rope_dims: int
    key_heads: int
    value_heads: int
    key_dim: int
    values_size: int  # of all the value heads together
    convolution_taps: int
    draft_layers: int = 0  # after the others. They predict further tokens, and are not run

    KEYS = (
        *LlamaBaseConfig.KEYS, *SIZE_KEYS.values(), "nextn_predict_layers",
        "full_attention_interval", "attention.recurrent_layers",
    )  # fmt: skip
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

    @property
    def kv_bytes_per_token(self) -> int:
        return super().kv_bytes_per_token // self.num_layers * len(self.attention_layers)

    @classmethod
    def _read(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super()._read(checkpoint), checkpoint.metadata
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
    drafts = range(config.num_layers, config.num_layers + config.draft_layers)
    layers.weights.skip(drafts, prefixes=("v.", "mm.", "mtp."))  # the first two are for images
    rotation = layers.rotation(config.rope_dims)
    x = layers.embed()
    for layer in range(config.num_layers):
        if layer in config.attention_layers:
            x = layers.attention(x, layer, rotation, head_norms=True, gated=True)
        else:
            x = _delta_net(config, layers, x, layer)
        x = layers.feed_forward(x, layer, "post_attention_norm")
    return layers.logits(x)


def _delta_net(config: Qwen35Config, layers: Layers, x: Op, layer: int) -> Op:
    block, take, heads = f"blk.{layer}", layers.weights.take, config.value_heads
    channels = 2 * config.key_heads * config.key_dim + config.values_size
    value_dim = config.values_size // heads
    if (log_decay := take(f"{block}.ssm_a", heads)).floats().max() > 0:
        raise RlxError(f"tensor {log_decay.name} holds a value above 0; it is damaged")

    layers.split(block, "attn_qkv_gate", attn_qkv=channels, attn_gate=config.values_size)
    layers.split(block, "ssm_beta_alpha", ssm_beta=heads, ssm_alpha=heads)
    h = layers.norm(x, f"{block}.attn_norm")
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
    x, h, mixed = (layers.needed(layer, rows) for rows in (x, h, mixed))
    gate = layers.linear(h, f"{block}.attn_gate", config.values_size)
    h = Gate(layers.norm(mixed, f"{block}.ssm_norm", value_dim), gate, "silu")
    regrouped = layers.basis.regrouped(f"{block}.ssm_out.weight", h, heads, config.key_heads)
    return layers.linear(h, f"{block}.ssm_out", x.width, residual=x, regrouped=regrouped)
