"""The architectures that run, by their names in GGUF."""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import llama, qwen35
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.hadamard import RotatedBasis
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op, in_order
from rlx_run.model.rope import YARN_FAST_TURNS, YARN_SLOW_TURNS
from rlx_run.model.weights import Weights


class Architecture(NamedTuple):
    config: type[LlamaBaseConfig]
    forward: Callable[[Any, Layers], Op]  # takes that config, and returns the logits


ARCHITECTURES = {
    "llama": Architecture(LlamaBaseConfig, llama.forward),
    "qwen2": Architecture(LlamaBaseConfig, llama.forward),
    "qwen3": Architecture(LlamaBaseConfig, llama.forward),
    "qwen35": Architecture(qwen35.Qwen35Config, qwen35.forward),
}

# GGUF settings that would change the logits, and the values with which they do not.
_NEUTRAL_SETTINGS = {
    "attention.scale": (0,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "rope.scaling.yarn_beta_fast": (YARN_FAST_TURNS,),
    "rope.scaling.yarn_beta_slow": (YARN_SLOW_TURNS,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


def why_unsupported(checkpoint: Checkpoint) -> str | None:
    """What keeps any command from running this model, as far as its header tells."""
    arch, metadata = checkpoint.architecture, checkpoint.metadata
    if arch not in ARCHITECTURES:
        return f"the architecture {arch}, which is not supported"
    if metadata.value(f"{arch}.expert_count", int, 0) > 0:
        return "a mixture of experts, which is not supported"
    if any(key.startswith(f"{arch}.attention.indexer.") for key in metadata):
        return "sparse attention (attention.indexer), which is not supported"
    if not metadata.value(f"{arch}.attention.causal", bool, True):
        return "attention that is not causal; it is an embedding model, and cannot generate"
    for key, neutral in _NEUTRAL_SETTINGS.items():
        if (value := metadata.optional(f"{arch}.{key}", float)) not in (None, *neutral):
            return f"{arch}.{key} set to {value:g}, which is not supported"
    return None


def build_program(
    config: LlamaBaseConfig, checkpoint: Checkpoint, tensors: dict[str, Tensor], kv_type: str
) -> list[Op]:
    """The operations that turn tokens into the logits of the wanted ones."""
    weights = Weights(checkpoint.path, tensors)
    basis = RotatedBasis(checkpoint.metadata, config.tied_embeddings)
    logits = ARCHITECTURES[config.arch].forward(config, Layers(config, weights, basis, kv_type))
    weights.refuse_leftovers()
    basis.refuse_leftovers(weights.skipped)
    return in_order(logits)
