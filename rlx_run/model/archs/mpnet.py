"""MPNet: a RoBERTa without token types, whose attention has a term for each distance."""

from typing import ClassVar

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.model.archs.base import Architecture
from rlx_run.model.archs.bert import BertConfig, HfRoberta, encoded, positions_of
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op

BUCKETS = 32  # of distances: half of them for earlier positions, and half for later ones


def forward(config: BertConfig, layers: Layers) -> Op:
    x = ops.Add(layers.embed(), positions_of(config, layers))
    table = layers.weights.take("attn_rel_bias.weight", BUCKETS, config.num_heads)
    rows = list(map(_bucket, range(1 - layers.context, layers.context)))
    return encoded(
        config, layers, x, biases=Tensor.of_floats(table.name, table.floats()[rows].T.copy())
    )


def _bucket(ahead: int) -> int:
    """From 8 on, there is a bucket for each doubling of the squared distance."""
    size = abs(ahead) if abs(ahead) < 8 else min(15, 7 + (ahead * ahead // 64).bit_length())
    return size + BUCKETS // 2 * (ahead > 0)


class HfMpnet(HfRoberta):
    KEYS = f"{HfRoberta.KEYS} relative_attention_num_buckets={BUCKETS}"
    NAMES: ClassVar = HfRoberta.NAMES | {
        "encoder.relative_attention_bias": "attn_rel_bias",
        "attention.attn.q": "attn_q",
        "attention.attn.k": "attn_k",
        "attention.attn.v": "attn_v",
        "attention.attn.o": "attn_output",
        "attention.LayerNorm": "attn_output_norm",
    }


MPNET = Architecture(BertConfig, forward, hf_models={"mpnet": HfMpnet})
