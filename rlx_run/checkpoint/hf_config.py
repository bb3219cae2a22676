"""A Hugging Face config.json, said in GGUF's keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint import hf_bert, hf_experts, hf_gemma3, hf_qwen35
from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.hf_rope import HfRope
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object

# Each architecture, and the model types whose configs describe it.
_TYPES_OF = {
    "llama": ("llama", "mistral", "ministral", "mixtral"),
    "qwen2": ("qwen2",),
    "qwen3": ("qwen3",),
    "qwen3moe": ("qwen3_moe",),
    "qwen35": ("qwen3_5", "qwen3_5_text"),
    "qwen35moe": ("qwen3_5_moe", "qwen3_5_moe_text"),
    "gemma3": hf_gemma3.MODEL_TYPES,
    "phi3": ("phi3",),
    "bert": ("bert", "roberta", "xlm-roberta"),
}
MODEL_TYPES = {name: arch for arch, names in _TYPES_OF.items() for name in names}
# Transformers' values for the keys that a config leaves out, where they are not Llama's.
DEFAULTS: dict[str, dict[str, Any]] = {
    "mixtral": {"rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen35": hf_qwen35.DEFAULTS,
    "qwen35moe": hf_qwen35.DEFAULTS | {"num_key_value_heads": 2},
    "gemma3": hf_gemma3.DEFAULTS,
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
}
MAX_HEAD_DIM = 1024
MOST_LAYERS = 4096


@dataclass(frozen=True)
class HfConfig:
    settings: Metadata

    @classmethod
    def read(cls, path: Path) -> "HfConfig":
        """Beside a vision model, the language model's settings are in a section of their own."""
        config = Metadata(path, read_json_object(path))
        defaults = DEFAULTS.get(cls(config).architecture) or DEFAULTS.get(config["model_type"], {})
        outer = {key: config[key] for key in ("model_type", "tie_word_embeddings") if key in config}
        return cls(Metadata(path, defaults | config | config.section("text_config") | outer))

    @property
    def architecture(self) -> str:
        model_type = self.settings.value("model_type", str)
        return MODEL_TYPES.get(model_type, model_type)

    @property
    def tied(self) -> bool:
        return self.settings.value("tie_word_embeddings", bool, False)

    @property
    def has_row_scales(self) -> bool:
        return "QLlamaForCausalLM" in self.settings.value("architectures", list, [])

    @property
    def head_dim(self) -> int:
        size = self.settings.optional("head_dim", int) or (
            self._positive("hidden_size") // self._positive("num_attention_heads")
        )
        if not 0 < size <= MAX_HEAD_DIM:
            raise self._refusal(f"a head size of {size}")
        return size

    def metadata(self) -> Metadata:
        arch = self.architecture
        keys = {}
        if arch == "bert":
            keys = hf_bert.keys(self.settings)
        elif arch in _TYPES_OF:
            keys = self._model_keys() | self._window_keys()
        if self.settings["model_type"] in hf_experts.MODEL_TYPES:
            keys |= hf_experts.keys(self.settings)
        if arch in ("qwen35", "qwen35moe"):
            keys |= hf_qwen35.delta_net_keys(self.settings)
        if arch == "gemma3":
            keys |= hf_gemma3.keys(self.settings)
        prefixed = {f"{arch}.{key}": value for key, value in keys.items() if value is not None}
        return Metadata(self.settings.source, {"general.architecture": arch, **prefixed})

    def rope_tensors(self) -> dict[str, Tensor]:
        return HfRope(self.settings, self.head_dim).tensors()

    def _model_keys(self) -> dict[str, Any]:
        settings, is_gemma = self.settings, self.architecture == "gemma3"
        known = ("gelu_pytorch_tanh",) if is_gemma else ("silu", "swish")
        activation = settings.value(
            "hidden_activation" if is_gemma else "hidden_act", str, known[0]
        )
        if activation not in known:
            raise self._refusal(f"the activation {activation}")
        if settings.get("quantization_config") or settings.get("quantization"):
            raise self._refusal("quantized safetensors (GPTQ, AWQ, MLX and the like)")
        is_dense = "intermediate_size" in settings or "moe_intermediate_size" not in settings
        return {
            "block_count": self._positive("num_hidden_layers"),
            "context_length": settings.value("max_position_embeddings", int, 2048),
            "embedding_length": self._positive("hidden_size"),
            "feed_forward_length": self._positive("intermediate_size") if is_dense else None,
            "vocab_size": settings.optional("vocab_size", int),
            "attention.head_count": self._positive("num_attention_heads"),
            "attention.head_count_kv": settings.optional("num_key_value_heads", int),
            "attention.causal": False if settings.get("is_causal") is False else None,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": settings.value("rms_norm_eps", float, 1e-6),
            **HfRope(settings, self.head_dim).keys(),
        }

    def _window_keys(self) -> dict[str, Any]:
        settings, model_type = self.settings, self.settings["model_type"]
        is_optional = model_type == "llama" or self.architecture.startswith("qwen")
        if is_optional and not settings.get("use_sliding_window"):
            return {}
        pattern: Any = None  # for which all layers slide
        if settings.get("layer_types"):
            kinds = settings.value("layer_types", list)
            if odd := [k for k in kinds if k not in ("sliding_attention", "full_attention")]:
                raise self._refusal(f"the layer type {odd[0]!r:.40}")
            pattern = np.array([kind == "sliding_attention" for kind in kinds])
        elif self.architecture == "gemma3":
            pattern = self._positive("sliding_window_pattern")
        elif self.architecture in ("qwen2", "qwen3"):
            layers = np.arange(min(self._positive("num_hidden_layers"), MOST_LAYERS))
            pattern = layers >= settings.value("max_window_layers", int, 28)
        return {
            "attention.sliding_window": settings.optional("sliding_window", int),
            "attention.sliding_window_pattern": pattern,
        }

    def _positive(self, key: str) -> int:
        if (value := self.settings.value(key, int)) < 1:
            raise RlxError(f"{self.settings.source}: {key} should be positive, not {value}")
        return value

    def _refusal(self, what: str) -> RlxError:
        return RlxError(f"{self.settings.source} asks for {what}, which is not supported")
