"""EmbeddingGemma: a Gemma 3 whose tokens also see those after them."""

from dataclasses import dataclass
from typing import Any

from rlx_run.checkpoint.base import Checkpoint
from rlx_run.checkpoint.embedding_keys import NORMALIZES
from rlx_run.errors import RlxError
from rlx_run.model.archs import gemma3
from rlx_run.model.archs.base import Architecture


@dataclass(frozen=True, kw_only=True)
class GemmaEmbeddingConfig(gemma3.Gemma3Config):
    IS_CAUSAL = False

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields = super().read_fields(checkpoint)
        if not fields["pooling"].dense and NORMALIZES not in checkpoint.metadata:
            raise RlxError(
                f"{checkpoint.path} lacks the dense layers that follow its pooling, which "
                "llama.cpp's converter drops by default, and so would give other vectors; use "
                "its Hugging Face folder, or make a GGUF from that with `rlx-run convert`"
            )
        return fields


class HfGemmaEmbedding(gemma3.HfGemma3):
    IS_ENCODER = True

    def gguf_keys(self) -> dict[str, Any]:
        return super().gguf_keys() | {"attention.causal": False}


GEMMA_EMBEDDING = Architecture(
    GemmaEmbeddingConfig, gemma3.forward, hf_models={"gemma3_text": HfGemmaEmbedding}
)
