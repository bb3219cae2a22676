"""The architectures that run, by their names in GGUF."""

import os
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import cast

from rlx_run.checkpoint.adapter import Adapter
from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.rules import open_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.gguf_keys import HARMLESS_KEYS
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op, in_order
from rlx_run.model.weights import Weights
from rlx_run.native import standard_floats

# Each one's file in archs/, and its name there.
_ROWS = {
    "llama": "llama.LLAMA",
    "qwen2": "qwen2.QWEN2",
    "qwen3": "qwen3.QWEN3",
    "qwen3moe": "qwen3.QWEN3_MOE",
    "qwen35": "qwen35.QWEN35",
    "qwen35moe": "qwen35.QWEN35_MOE",
    "qwen4exp": "qwen4.QWEN4",
    "gemma3": "gemma3.GEMMA3",
    "gemma4": "gemma4.GEMMA4",
    "gpt-oss": "gpt_oss.GPT_OSS",
    "phi3": "phi3.PHI3",
    "granite": "granite.GRANITE",
    "smollm3": "smollm3.SMOLLM3",
    "mistral3": "mistral3.MISTRAL3",
    "bert": "bert.BERT",
    "mpnet": "mpnet.MPNET",
    "nomic-bert": "nomic_bert.NOMIC_BERT",
    "modern-bert": "modern_bert.MODERN_BERT",
    "gemma-embedding": "gemma_embedding.GEMMA_EMBEDDING",
}


class _Table(Mapping[str, Architecture]):
    """A file is imported only when it is needed, since each would add to the time of every run."""

    def __getitem__(self, arch: str) -> Architecture:
        module, name = _ROWS[arch].split(".")
        return cast(Architecture, getattr(import_module(f"rlx_run.model.archs.{module}"), name))

    def __iter__(self) -> Iterator[str]:
        return iter(_ROWS)

    def __len__(self) -> int:
        return len(_ROWS)


ARCHITECTURES = _Table()


@standard_floats()
def read_config(checkpoint: Checkpoint) -> LlamaBaseConfig:
    """An architecture with settings of its own gives a subclass that has them."""
    if reason := why_unsupported(checkpoint):
        raise RlxError(f"{checkpoint.path} has {reason}")
    kind = ARCHITECTURES[checkpoint.architecture].config
    return kind(**kind.read_fields(checkpoint))


def config_of_gguf(path: str | os.PathLike[str]) -> LlamaBaseConfig:
    """Reads the header only."""
    return read_config(open_gguf(Path(path), ARCHITECTURES))


# The class cannot define this itself, since the table is built from its subclasses.
LlamaBaseConfig.from_gguf_path = staticmethod(config_of_gguf)


def why_unsupported(checkpoint: Checkpoint) -> str | None:
    """What keeps any command from running this model, as far as its header tells."""
    arch, metadata = checkpoint.architecture, checkpoint.metadata
    if (own := ARCHITECTURES.get(arch)) is None:
        return f"the architecture {arch}, which is not supported"
    if metadata.value(f"{arch}.expert_count", int, 0) > 0 and not own.takes_experts:
        return f"a mixture of experts, which is not supported in {arch}"
    usual = own.config.IS_CAUSAL
    if metadata.value(f"{arch}.attention.causal", bool, usual) != usual:
        kind_of_attention = "not causal" if usual else "causal"
        return f"attention that is {kind_of_attention}, which is not supported in {arch}"
    for name in (name for name in metadata if name.startswith(f"{arch}.")):
        key = name.removeprefix(f"{arch}.")
        known = (*own.config.KEYS, *HARMLESS_KEYS, "attention.causal")
        if key in known or f"{key.partition('.')[0]}." in known:
            continue
        if (neutral := own.config.NEUTRAL_SETTINGS.get(key)) is None:
            return f"the setting {name:.100}, which is not supported and may change the results"
        kind = float if type(neutral[0]) is int else type(neutral[0])
        if (value := metadata.value(name, kind)) not in neutral:
            return f"{name} set to {value!r:.40}, which is not supported"
    return None


def build_program(
    config: LlamaBaseConfig,
    checkpoint: Checkpoint,
    tensors: dict[str, Tensor],
    adapters: Sequence[Adapter],
    kv_type: str,
    context: int,
    drafts: bool = False,
) -> list[Op]:
    """The operations that turn tokens into the logits of the wanted ones, or into a pooled row."""
    weights = Weights(checkpoint.path, tensors, adapters)
    layers = Layers(config, weights, checkpoint.metadata, kv_type, context, drafts)
    logits = ARCHITECTURES[config.arch].forward(config, layers)
    weights.refuse_leftovers()
    layers.basis.refuse_leftovers(weights.skipped)
    program = in_order(logits)
    if block := layers.draft_block:
        program.insert(program.index(block.hidden) + 1, block)
    return program
