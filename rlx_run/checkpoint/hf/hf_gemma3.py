"""What Gemma 3's Hugging Face checkpoints hold differently from its GGUF files."""

import math
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

MODEL_TYPES = ("gemma3", "gemma3_text")
KEYS = """
    hidden_activation=gelu_pytorch_tanh hidden_act=gelu_pytorch_tanh|gelu query_pre_attn_scalar
    rope_local_base_freq sliding_window_pattern attn_logit_softcapping final_logit_softcapping
    use_bidirectional_attention text_config vision_config mm_tokens_per_image *_token_index
"""
# The published configs leave out whatever has these values.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
NOT_RUN = ("vision_tower.", "multi_modal_projector.")
NORMS = {".ffn_norm.": ".post_attention_norm.", ".pre_ffw_norm.": ".ffn_norm."}


def keys(settings: Metadata) -> dict[str, Any]:
    near = settings.section("rope_parameters").section("sliding_attention")
    check_keys(settings.source, near, "rope_type=default type=default rope_theta")
    if (scalar := settings.value("query_pre_attn_scalar", float)) <= 0:
        raise RlxError(f"{settings.source}: query_pre_attn_scalar should be positive")
    near_base = settings.value("rope_local_base_freq", float)
    return {
        "rope.freq_base_swa": near.value("rope_theta", float, near_base),
        "attention.scale": 1 / math.sqrt(scalar),
        "attention.causal": False if settings.get("use_bidirectional_attention") else None,
        "attn_logit_softcapping": settings.optional("attn_logit_softcapping", float),
        "final_logit_softcapping": settings.optional("final_logit_softcapping", float),
    }


def as_in_gguf(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    kept = (t for name, t in tensors.items() if not name.removeprefix("model.").startswith(NOT_RUN))
    converted = (_norm(t) if t.name.endswith("_norm.weight") else t for t in kept)
    return {tensor.name: tensor for tensor in converted}


def _norm(tensor: Tensor) -> Tensor:
    name = tensor.name
    for old, new in NORMS.items():
        name = name.replace(old, new)
    return Tensor.of_floats(name, tensor.floats() + np.float32(1))
