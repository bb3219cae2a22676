"""The architectures that run, by their names in GGUF."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlx_run.checkpoint.adapter import Adapter
from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.hf.pooling import POOLING_TYPES
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.archs import bert, gemma3, llama, phi3, qwen35
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.hadamard import RotatedBasis
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op, in_order
from rlx_run.model.rope import YARN_FAST_TURNS, YARN_SLOW_TURNS
from rlx_run.model.weights import Weights


class Architecture(NamedTuple):
    config: type[LlamaBaseConfig]
    forward: Callable[[Any, Layers], Op]  # takes that config, and returns the logits
    takes_experts: bool = False


ARCHITECTURES = {
    "llama": Architecture(LlamaBaseConfig, llama.forward, takes_experts=True),
    "qwen2": Architecture(LlamaBaseConfig, llama.forward),
    "qwen3": Architecture(LlamaBaseConfig, llama.forward),
    "qwen3moe": Architecture(LlamaBaseConfig, llama.forward, takes_experts=True),
    "qwen35": Architecture(qwen35.Qwen35Config, qwen35.forward),
    "qwen35moe": Architecture(qwen35.Qwen35Config, qwen35.forward, takes_experts=True),
    "gemma3": Architecture(gemma3.Gemma3Config, gemma3.forward),
    "phi3": Architecture(phi3.Phi3Config, phi3.forward),
    "bert": Architecture(bert.BertConfig, bert.forward),
}

# A model's GGUF key must be in its config's KEYS, or in one of these two lists.
# No value of these changes the result for a text. A name that ends in a dot covers a group.
_HARMLESS_KEYS = (
    # For images.
    "vision.", "mm.", "image_token_id", "vision_start_token_id", "vision_end_token_id",
    # They share RoPE's pairs among an image's axes, whose positions are all equal in a text.
    "rope.dimension_sections", "rope.mrope_section", "mrope_sections", "rope.mrope_interleaved",
    "mrope_interleaved",
    # Converters copy these from any config. A model has only one kind of norm, and one head size.
    "attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon", "attention.head_dim",
    "use_parallel_residual",
    # Descriptions. Ollama puts the architecture's name before the last two.
    "classifier.output_labels", "rope.scaling.finetuned", "tensor_data_layout", "split.",
    "quantize.",
)  # fmt: skip
# These would change the results, except with the values given. A few are for one architecture.
_NEUTRAL_SETTINGS: dict[str, tuple[Any, ...]] = {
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
    "n_deepstack_layers": (0,),
    "ssm.v_head_reordered": (True,),  # Ollama's word for llama.cpp's order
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
    "bert.hidden_activation": ("gelu",),
    "bert.classifier.activation": ("tanh",),
    "bert.classifier.pooling_type": (POOLING_TYPES["first"],),
}


def why_unsupported(checkpoint: Checkpoint) -> str | None:
    """What keeps any command from running this model, as far as its header tells."""
    arch, metadata = checkpoint.architecture, checkpoint.metadata
    if (own := ARCHITECTURES.get(arch)) is None:
        return f"the architecture {arch}, which is not supported"
    if metadata.value(f"{arch}.expert_count", int, 0) > 0 and not own.takes_experts:
        return f"a mixture of experts, which is not supported in {arch}"
    if any(key.startswith(f"{arch}.attention.indexer.") for key in metadata):
        return "sparse attention (attention.indexer), which is not supported"
    usual = own.config.IS_CAUSAL
    if metadata.value(f"{arch}.attention.causal", bool, usual) != usual:
        return f"attention that is {'not ' * usual}causal, which is not supported in {arch}"
    for name in (name for name in metadata if name.startswith(f"{arch}.")):
        key = name.removeprefix(f"{arch}.")
        if key in (*own.config.KEYS, "attention.causal") or _is_harmless(key):
            continue
        if (neutral := _NEUTRAL_SETTINGS.get(key, _NEUTRAL_SETTINGS.get(name))) is None:
            return f"the setting {name:.100}, which is not supported and may change the results"
        kind = float if type(neutral[0]) is int else type(neutral[0])
        if (value := metadata.value(name, kind)) not in neutral:
            return f"{name} set to {value!r:.40}, which is not supported"
    return None


def _is_harmless(key: str) -> bool:
    return key in _HARMLESS_KEYS or f"{key.partition('.')[0]}." in _HARMLESS_KEYS


def build_program(
    config: LlamaBaseConfig,
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    adapters: Sequence[Adapter],
    kv_type: str,
    context: int,
) -> list[Op]:
    """The operations that turn tokens into the logits of the wanted ones, or into a pooled row."""
    weights = Weights(checkpoint.path, tensors, adapters)
    basis = RotatedBasis(checkpoint.metadata, config.tied_embeddings)
    layers = Layers(config, weights, basis, kv_type, context)
    logits = ARCHITECTURES[config.arch].forward(config, layers)
    weights.refuse_leftovers()
    basis.refuse_leftovers(weights.skipped)
    return in_order(logits)
