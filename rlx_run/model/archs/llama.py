"""The forward pass of Llama, Qwen2 (which adds biases) and Qwen3 (which normalizes Q and K).

Mistral adds a sliding window. Mixtral and Qwen3-MoE have experts in their feed-forward blocks.
"""

from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


def forward(config: LlamaBaseConfig, layers: Layers) -> Op:
    rotation = layers.rotation(config.head_dim, interleaved=config.arch == "llama")
    x = layers.embed()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation, head_norms=config.arch in ("qwen3", "qwen3moe"))
        x = layers.feed_forward(x, layer)
    return layers.logits(x)
