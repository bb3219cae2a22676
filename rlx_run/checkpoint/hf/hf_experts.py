"""The settings of experts in a Hugging Face config.json, said in GGUF's keys."""

from typing import Any

from rlx_run.checkpoint.base import Metadata

MODEL_TYPES = ("mixtral", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")
# The tensors show which layers are dense. The router's other settings serve for training.
KEYS = """
    num_experts num_local_experts num_experts_per_tok norm_topk_prob moe_intermediate_size
    shared_expert_intermediate_size decoder_sparse_step mlp_only_layers
    router_aux_loss_coef router_jitter_noise output_router_logits
"""


def keys(settings: Metadata) -> dict[str, Any]:
    count = settings.optional("num_experts", int) or settings.value("num_local_experts", int)
    always_rescales = settings["model_type"] != "qwen3_moe"
    rescales = always_rescales or settings.value("norm_topk_prob", bool, False)
    return {
        "expert_count": count,
        "expert_used_count": settings.value("num_experts_per_tok", int),
        "expert_feed_forward_length": settings.optional("moe_intermediate_size", int),
        "expert_shared_feed_forward_length": settings.optional(
            "shared_expert_intermediate_size", int
        ),
        "expert_weights_norm": None if rescales else False,
    }
