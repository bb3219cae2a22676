"""The GGUF keys that change no result. Any other must be one that its architecture implements."""

from typing import Any

from rlx_run.model.rope import YARN_FAST_TURNS, YARN_SLOW_TURNS

# No value of these changes the result for a text. A name that ends in a dot covers a group.
HARMLESS_KEYS = (
    # For images and sound.
    "vision.", "mm.", "image_token_id", "vision_start_token_id", "vision_end_token_id",
    "ple.image_token_id", "audio.",
    # They share RoPE's pairs among an image's axes, whose positions are all equal in a text.
    "rope.dimension_sections", "rope.mrope_section", "mrope_sections", "rope.mrope_interleaved",
    "mrope_interleaved",
    # Converters copy these from any config. A model has only one kind of norm, and one head size.
    "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "attention.head_dim",
    "use_parallel_residual",
    # The tensors show these sizes.
    "dense_2_feat_in", "dense_2_feat_out", "dense_3_feat_in", "dense_3_feat_out",
    # Descriptions. Ollama puts the architecture's name before the last two.
    "classifier.output_labels", "rope.scaling.finetuned", "tensor_data_layout", "split.",
    "quantize.",
)  # fmt: skip
# These would change the results, except with the values given.
NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "nextn_predict_layers": (0,),
    "attention.temperature_scale": (0,),
    "n_deepstack_layers": (0,),
    "expert_weights_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "rope.scaling.yarn_beta_fast": (YARN_FAST_TURNS,),
    "rope.scaling.yarn_beta_slow": (YARN_SLOW_TURNS,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
    "rope.scaling.yarn_truncate": (True,),
}
