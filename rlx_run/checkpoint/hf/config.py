"""A Hugging Face config.json, said in GGUF's keys."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.hf import hf_bert, hf_experts, hf_gemma3, hf_qwen35
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.hf.rope import HfRope
from rlx_run.checkpoint.hf.settings import DECODING_ADVICE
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
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "ministral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "mixtral": {"max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen2": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32768, "sliding_window": 4096, "head_dim": 128},
    "qwen3moe": {"max_position_embeddings": 32768, "sliding_window": 4096},
    "qwen35": hf_qwen35.DEFAULTS,
    "qwen35moe": hf_qwen35.DEFAULTS | {"num_key_value_heads": 2},
    "gemma3": hf_gemma3.DEFAULTS,
    "phi3": {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
}
# What a config may say. First come the keys that are followed, then those that change no logit.
COMMON_KEYS = f"""
    model_type architectures vocab_size hidden_size intermediate_size num_hidden_layers
    num_attention_heads max_position_embeddings tie_word_embeddings *_token_id
    initializer_* *drop* *gradient_checkpointing *_loss* *_lr num_labels id2label label2id
    problem_type finetuning_task task_specific_params custom_pipelines tokenizer_* processor_class
    *_token *padding_side *max_length max_seq* seq_len* chunk_size_feed_forward return_dict
    torchscript use_bfloat16 *fp16 *bf16 *flash_att* keys_to_ignore_at_inference {DECODING_ADVICE}
"""
# The tensors show whether there are biases, and norms of queries and keys.
DECODER_KEYS = """
    hidden_act=silu|swish num_key_value_heads head_dim rms_norm_eps is_causal rope_theta
    rope_scaling rope_parameters partial_rotary_factor original_max_position_embeddings
    layer_types=full_attention|sliding_attention sliding_window use_sliding_window max_window_layers
    attention_bias qkv_bias mlp_bias use_qk_norm no_rope_layers=1 pretraining_tp
"""
LLAMA_KEYS = "is_llama_config"
QWEN_KEYS = "dual_chunk_attention_config"  # vLLM's way past the stated context
PHI3_KEYS = "full_attn_mod=1 interpolate_factor=1"
OWN_KEYS = {
    "llama": LLAMA_KEYS,
    "qwen2": QWEN_KEYS,
    "qwen3": QWEN_KEYS,
    "qwen3moe": QWEN_KEYS,
    "qwen35": hf_qwen35.KEYS,
    "qwen35moe": hf_qwen35.KEYS,
    "gemma3": hf_gemma3.KEYS,
    "phi3": PHI3_KEYS,
    "bert": hf_bert.KEYS,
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
        """Refuses a config that asks for more than these keys can say."""
        if (arch := self.architecture) not in _TYPES_OF:
            return Metadata(self.settings.source, {"general.architecture": arch})
        self._check()
        if arch == "bert":
            keys = hf_bert.keys(self.settings)
        else:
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

    def _check(self) -> None:
        settings, arch = self.settings, self.architecture
        if settings.get("quantization_config") or settings.get("quantization"):
            raise self._refusal("quantized safetensors (GPTQ, AWQ, MLX and the like)")
        lists = [COMMON_KEYS, "" if arch == "bert" else DECODER_KEYS, OWN_KEYS[arch]]
        if settings["model_type"] in hf_experts.MODEL_TYPES:
            lists.append(hf_experts.KEYS)
        check_keys(settings.source, settings, " ".join(lists))

    def _model_keys(self) -> dict[str, Any]:
        settings = self.settings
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
