"""Llama. Mistral adds a sliding window, and Mixtral has experts in its feed-forward blocks."""

from pathlib import Path
from typing import ClassVar

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.blocks import Bytes
from rlx_run.checkpoint.hf.config import DECODER_KEYS, HfModel
from rlx_run.checkpoint.hf.weights import with_gguf_pairs
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


def forward(config: LlamaBaseConfig, layers: Layers) -> Op:
    rotation = layers.rotation(config.head_dim, interleaved=True)
    x = layers.inputs()
    for layer in range(config.num_layers):
        x = layers.attention(x, layer, rotation)
        x = layers.feed_forward(x, layer)
    return layers.logits(x)


class HfLlama(HfModel):
    KEYS = f"{DECODER_KEYS} is_llama_config"

    def read_tensors(self, files: list[Path]) -> dict[str, Tensor]:
        tensors = super().read_tensors(files)
        if "QLlamaForCausalLM" in self.settings.value("architectures", list, []):
            _apply_row_scales(tensors)
        return tensors

    @classmethod
    def reordered(cls, tensor: Tensor, metadata: Metadata) -> Tensor:
        return with_gguf_pairs(tensor, metadata)


class HfIdefics3(HfLlama):
    """SmolVLM."""

    KEYS = f"""
        {HfLlama.KEYS} text_config vision_config perceiver_config scale_factor pixel_shuffle_factor
    """
    NOT_RUN = ("model.vision_model.", "model.connector.")

    @classmethod
    def tensor_name(cls, name: str) -> str:
        return super().tensor_name(name.replace("model.text_model.", "model.", 1))


class HfMistral(HfLlama):
    DEFAULTS: ClassVar = {"max_position_embeddings": 131072, "sliding_window": 4096}
    WINDOW_IS_OPTIONAL = False
    UNREAD_TOKENIZER_KEYS = ()


class HfMixtral(HfLlama):
    DEFAULTS: ClassVar = {
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
    }
    WINDOW_IS_OPTIONAL = False
    HAS_EXPERTS = True


def _apply_row_scales(tensors: dict[str, Tensor]) -> None:
    """deepgrove's Bonsai rounds each weight to -1, 0 or 1, and then scales each output."""
    for name, weight in list(tensors.items()):
        scales_name = name.removesuffix("weight") + "scales"
        scales = tensors.get(scales_name)
        if scales and len(weight.shape) == 2 and scales.shape in ((weight.rows,), (weight.rows, 1)):
            tensors[name] = _ternary(weight, tensors.pop(scales_name))


def _ternary(weight: Tensor, scales: Tensor) -> Tensor:
    def read(start: int, stop: int) -> Bytes:
        levels = weight.floats_of_rows(start, stop).clip(-1, 1).round()
        return blocks.encode(blocks.F32, levels * scales.floats().reshape(-1, 1)[start:stop])

    floats = weight.derived(blocks.F32, read)
    return floats if weight.shape[1] % blocks.Q2_0.weights else floats.as_type(blocks.Q2_0)


LLAMA = Architecture(
    LlamaBaseConfig,
    forward,
    takes_experts=True,
    hf_models={
        "llama": HfLlama,
        "idefics3": HfIdefics3,
        "smolvlm": HfIdefics3,
        "mistral": HfMistral,
        "ministral": HfMistral,
        "mixtral": HfMixtral,
    },
)
