"""How a model that writes no text turns a text into a vector, or a pair of texts into a score."""

from dataclasses import dataclass

import numpy as np

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.embedding_keys import (
    DEFAULT_PROMPT,
    DENSE_NAMES,
    DENSE_TANH,
    NORMALIZES,
    POOLING_TYPES,
    PROMPTS,
)
from rlx_run.errors import RlxError


@dataclass(frozen=True)
class PoolingConfig:
    kind: str  # mean, first, last or rank
    normalizes: bool = True  # to length 1
    prompts: tuple[tuple[str, str], ...] = ()  # each name, and the text that goes first
    default_prompt: str | None = None
    dense: tuple[tuple[int, bool], ...] = ()  # the size of each later layer, and if it ends in tanh

    @classmethod
    def read(cls, checkpoint: Checkpoint, is_causal: bool) -> "PoolingConfig | None":
        """None for a model that writes text."""
        metadata, key = checkpoint.metadata, f"{checkpoint.architecture}.pooling_type"
        if (number := metadata.value(key, int, 0)) in (0, -1, 2**32 - 1):
            if is_causal:
                return None
            if "cls.output.weight" in checkpoint.shapes():
                number = POOLING_TYPES["rank"]
            elif checkpoint.format != "gguf" or (NORMALIZES in metadata and key not in metadata):
                number = POOLING_TYPES["mean"]  # as sentence-transformers does for a plain folder
            else:
                raise RlxError(
                    f"{checkpoint.path} does not say how to pool its tokens ({key}), "
                    "and models differ in that; use the model's Hugging Face folder"
                )
        kind = next((kind for kind, own in POOLING_TYPES.items() if own == number), str(number))
        if kind not in ("rank", *(["last"] if is_causal else ["mean", "first"])):
            raise RlxError(
                f"{checkpoint.path} asks for pooling of the kind {kind}, "
                f"which is not supported in {checkpoint.architecture}"
            )
        names = [key.removeprefix(PROMPTS) for key in metadata if key.startswith(PROMPTS)]
        shapes = checkpoint.shapes()
        sizes = [shapes[name][0] for name in (f"{n}.weight" for n in DENSE_NAMES) if name in shapes]
        tanh = [*metadata.value(DENSE_TANH, np.ndarray, np.array([])).tolist(), False, False]
        return cls(
            kind,
            normalizes=kind != "rank" and metadata.value(NORMALIZES, bool, True),
            prompts=tuple((name, metadata.value(PROMPTS + name, str)) for name in names),
            default_prompt=metadata.optional(DEFAULT_PROMPT, str),
            dense=tuple(zip(sizes, map(bool, tanh), strict=False)),
        )
