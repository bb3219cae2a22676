"""Nomic's BERT, which has RoPE in place of a table of positions, and a gated feed-forward block."""

from dataclasses import dataclass
from typing import Any, ClassVar

from rlx_run.checkpoint.base import Metadata
from rlx_run.model import ops
from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.bert import BertConfig, HfBert, encoded
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op

# The names that Nomic's own code has for Transformers' settings.
OLDER_KEYS = {
    "n_layer": "num_hidden_layers",
    "n_embd": "hidden_size",
    "n_inner": "intermediate_size",
    "n_head": "num_attention_heads",
    "layer_norm_epsilon": "layer_norm_eps",
    "max_trained_positions": "max_position_embeddings",
    "rotary_emb_base": "rope_theta",
}


@dataclass(frozen=True, kw_only=True)
class NomicBertConfig(BertConfig):
    KEYS = (*BertConfig.KEYS, "rope.freq_base", "rope.dimension_count")
    NEUTRAL_SETTINGS: ClassVar = BertConfig.NEUTRAL_SETTINGS | {"hidden_activation": ("silu",)}


def forward(config: NomicBertConfig, layers: Layers) -> Op:
    segments = layers.weights.take("token_types.weight", config.segments, config.hidden_size)
    x = ops.Add(layers.embed(), ops.Embed(segments, by="segment"))
    return encoded(config, layers, x, layers.rotation(config.head_dim))


class HfNomicBert(HfBert):
    # Its RoPE is scaled only past the positions that it was trained on. Tensors show the biases.
    KEYS = f"""
        {HfBert.KEYS} {" ".join(OLDER_KEYS)} hidden_act=silu activation_function=swiglu head_dim
        rope_theta rope_parameters rotary_emb_fraction=1 rotary_scaling_factor n_positions
        scale_attn_weights=true *_bias fused_* dense_seq_output pad_vocab_size_multiple summary_*
        use_xentropy reorder_and_upcast_attn
    """
    NAMES: ClassVar = HfBert.NAMES | {
        "emb_ln": "token_embd_norm",
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm2": "layer_output_norm",
    }
    IS_IN_TRANSFORMERS = True

    def __init__(self, architecture: str, settings: Metadata) -> None:
        older = {new: settings[old] for old, new in OLDER_KEYS.items() if settings.get(old)}
        usual = {"rope_theta": 1000.0, "max_position_embeddings": 2048}
        super().__init__(architecture, Metadata(settings.source, usual | older | settings))

    def gguf_keys(self) -> dict[str, Any]:
        return super().gguf_keys() | self.rope.keys()


NOMIC_BERT = Architecture(NomicBertConfig, forward, hf_models={"nomic_bert": HfNomicBert})
