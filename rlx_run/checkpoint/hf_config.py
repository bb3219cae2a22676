"""A Hugging Face config.json, said in GGUF's keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint import hf_qwen35
from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.rope_math import llama3_divisors
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object

# The model types whose configs are understood, and the architecture of each.
MODEL_TYPES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
MODEL_TYPES |= {"qwen3_5": "qwen35", "qwen3_5_text": "qwen35"}
MAX_HEAD_DIM = 1024
# GGUF cannot say these, so other values are refused.
YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
YARN_UNSUPPORTED = ("attention_factor", "mscale", "mscale_all_dim")


@dataclass(frozen=True)
class HfConfig:
    settings: Metadata

    @classmethod
    def read(cls, path: Path) -> "HfConfig":
        config = cls(Metadata(path, read_json_object(path)))
        is_hybrid = config.architecture == "qwen35"
        return cls(hf_qwen35.text_settings(config.settings)) if is_hybrid else config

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
        keys = self._model_keys() if arch in MODEL_TYPES.values() else {}
        if arch == "qwen35":
            keys |= hf_qwen35.delta_net_keys(self.settings)
        prefixed = {f"{arch}.{key}": value for key, value in keys.items() if value is not None}
        return Metadata(self.settings.source, {"general.architecture": arch, **prefixed})

    def rope_tensors(self) -> dict[str, Tensor]:
        """GGUF keeps Llama 3's scaling as a tensor of divisors, and in no key."""
        rope = self._rope
        if self._rope_type != "llama3":
            return {}
        factor = rope.value("factor", float)
        low, high = rope.value("low_freq_factor", float), rope.value("high_freq_factor", float)
        if min(factor, self._rope_base) <= 0 or high <= low:
            raise self._refusal(f"the RoPE scaling {dict(rope)}")
        context = rope.value("original_max_position_embeddings", int)
        divisors = llama3_divisors(self._rope_base, self.head_dim, factor, low, high, context)
        name = "rope_freqs.weight"
        return {name: Tensor.of_floats(name, np.array(divisors, np.float32))}

    def _model_keys(self) -> dict[str, Any]:
        settings = self.settings
        if (activation := settings.value("hidden_act", str, "silu")) not in ("silu", "swish"):
            raise self._refusal(f"the activation {activation}")
        if settings.get("quantization_config") or settings.get("quantization"):
            raise self._refusal("quantized safetensors (GPTQ, AWQ, MLX and the like)")
        rotated = self._rope.value(
            "partial_rotary_factor", float, settings.value("partial_rotary_factor", float, 1.0)
        )
        slides = settings["model_type"] == "mistral" or settings.get("use_sliding_window")
        return {
            "block_count": self._positive("num_hidden_layers"),
            "context_length": settings.value("max_position_embeddings", int, 2048),
            "embedding_length": self._positive("hidden_size"),
            "feed_forward_length": self._positive("intermediate_size"),
            "vocab_size": settings.optional("vocab_size", int),
            "attention.head_count": self._positive("num_attention_heads"),
            "attention.head_count_kv": settings.optional("num_key_value_heads", int),
            "attention.sliding_window": settings.optional("sliding_window", int)
            if slides
            else None,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": settings.value("rms_norm_eps", float, 1e-6),
            "rope.dimension_count": int(self.head_dim * rotated),
            "rope.freq_base": self._rope_base,
            **self._scaling_keys(),
        }

    def _scaling_keys(self) -> dict[str, Any]:
        rope = self._rope
        if self._rope_type in ("default", "llama3"):
            return {}
        changed = [
            key for key, usual in YARN_DEFAULTS.items() if rope.get(key) not in (None, usual)
        ]
        odd = changed + [key for key in YARN_UNSUPPORTED if rope.get(key) is not None]
        if odd and self._rope_type == "yarn":  # other kinds do not read them
            raise self._refusal(f"the RoPE setting {odd[0]}")
        return {
            "rope.scaling.type": self._rope_type,
            "rope.scaling.factor": rope.optional("factor", float),
            "rope.scaling.original_context_length": rope.optional(
                "original_max_position_embeddings", int
            ),
        }

    @property
    def _rope(self) -> Metadata:
        return self.settings.section("rope_scaling") or self.settings.section("rope_parameters")

    @property
    def _rope_type(self) -> str:
        return self._rope.value("rope_type", str, self._rope.value("type", str, "default"))

    @property
    def _rope_base(self) -> float:
        outer = self.settings.value("rope_theta", float, 10000.0)
        return self.settings.section("rope_parameters").value("rope_theta", float, outer)

    def _positive(self, key: str) -> int:
        if (value := self.settings.value(key, int)) < 1:
            raise RlxError(f"{self.settings.source}: {key} should be positive, not {value}")
        return value

    def _refusal(self, what: str) -> RlxError:
        return RlxError(f"{self.settings.source} asks for {what}, which is not supported")
