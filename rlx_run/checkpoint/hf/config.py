"""A Hugging Face model's config.json and tensors, said in GGUF's keys and names."""

import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rlx_run.checkpoint.base import Addition, Metadata
from rlx_run.checkpoint.hf import weights
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.hf.names import DECODER_NAMES, gguf_name
from rlx_run.checkpoint.hf.rope import HfRope
from rlx_run.checkpoint.hf.safetensors import read_safetensors
from rlx_run.checkpoint.hf.settings import DECODING_ADVICE
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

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
# The tensors show which layers are dense. The router's other settings serve for training.
EXPERT_KEYS = """
    num_experts num_local_experts num_experts_per_tok norm_topk_prob moe_intermediate_size
    shared_expert_intermediate_size decoder_sparse_step mlp_only_layers
    router_aux_loss_coef router_jitter_noise output_router_logits
"""
MAX_HEAD_DIM, MOST_LAYERS = 1024, 4096


class HfModel:
    """Reads a plain decoder. Each architecture subclasses it, and states how it differs."""

    # Transformers' values for the keys that a config leaves out, where they are not Llama's.
    DEFAULTS: ClassVar[dict[str, Any]] = {}
    KEYS = DECODER_KEYS  # that its config may have besides COMMON_KEYS, as allowed.py lists them
    NAMES: ClassVar[dict[str, str]] = DECODER_NAMES
    NOT_RUN: tuple[str, ...] = ()  # the starts of the names of tensors that text never meets
    RAW: tuple[str, ...] = ()  # the endings of the names of tensors that hold integers
    NORMS_LESS_ONE: re.Pattern[str] | None = (
        None  # the GGUF names of weights that are stored less 1
    )
    ROPE_KEYS = ""  # that its RoPE settings may have besides the usual ones
    QUANTIZATION = ""  # the `quant_method` that it can read
    IS_IN_TRANSFORMERS = False  # though its folders name code of their own, for older versions
    IS_ENCODER = HAS_EXPERTS = False
    WINDOW_IS_OPTIONAL = True  # and so needs `use_sliding_window`
    LONGROPE_NAMES: tuple[str, ...] = ("longrope",)
    UNREAD_TOKENIZER_KEYS: tuple[str, ...] = ("fix_mistral_regex",)  # by Transformers
    LACKS_ROWS_OF_ADDED_TOKENS = False
    MERGES_BY_RANK = False  # though its tokens are spelled as SentencePiece's are

    def __init__(self, architecture: str, settings: Metadata) -> None:
        self.architecture, self.settings = architecture, settings

    @classmethod
    def reads(cls, settings: Metadata) -> bool:
        """Where one `model_type` stands for several architectures."""
        return True

    def metadata(self) -> Metadata:
        """Refuses a config that asks for more than these keys can say."""
        settings, arch = self.settings, self.architecture
        quantization = settings.section("quantization_config")
        is_readable = not quantization or quantization.get("quant_method") == self.QUANTIZATION
        if not is_readable or settings.get("quantization"):
            raise self.refusal("quantized safetensors (GPTQ, AWQ, MLX and the like)")
        expert_keys = EXPERT_KEYS if self.HAS_EXPERTS else ""
        check_keys(
            settings.source,
            settings,
            f"{COMMON_KEYS} {self.KEYS} {expert_keys} quantization_config",
        )
        keys = {
            f"{arch}.{key}": value for key, value in self.gguf_keys().items() if value is not None
        }
        return Metadata(settings.source, {"general.architecture": arch, **keys})

    def gguf_keys(self) -> dict[str, Any]:
        """Without the architecture's name in front. Those that are None are left out."""
        settings = self.settings
        is_dense = "intermediate_size" in settings or "moe_intermediate_size" not in settings
        keys = {
            "block_count": self.positive("num_hidden_layers"),
            "context_length": settings.value("max_position_embeddings", int, 2048),
            "embedding_length": self.positive("hidden_size"),
            "feed_forward_length": self.positive("intermediate_size") if is_dense else None,
            "vocab_size": settings.optional("vocab_size", int),
            "attention.head_count": self.positive("num_attention_heads"),
            "attention.head_count_kv": settings.optional("num_key_value_heads", int),
            "attention.causal": False if settings.get("is_causal") is False else None,
            "attention.key_length": self.head_dim,
            "attention.value_length": self.head_dim,
            "attention.layer_norm_rms_epsilon": settings.value("rms_norm_eps", float, 1e-6),
            **self.rope.keys(),
        }
        if settings.get("use_sliding_window") or not self.WINDOW_IS_OPTIONAL:
            slides = [
                kind == "sliding_attention" for kind in settings.value("layer_types", list, [])
            ]
            keys["attention.sliding_window"] = settings.optional("sliding_window", int)
            keys["attention.sliding_window_pattern"] = (
                np.array(slides) if slides else self.usual_window_pattern()
            )
        return keys | (self._expert_keys() if self.HAS_EXPERTS else {})

    def sliding_rope_base(self, usual: float) -> float:
        """Where the layers with a window have a plain RoPE of their own."""
        near = self.settings.section("rope_parameters").section("sliding_attention")
        check_keys(self.settings.source, near, "rope_type=default type=default rope_theta")
        return near.value("rope_theta", float, usual)

    def usual_window_pattern(self) -> Any:
        """For a config without `layer_types`. With None, every layer slides."""
        return None

    @classmethod
    def tensor_name(cls, name: str) -> str:
        return gguf_name(name, cls.NAMES)

    def read_tensors(self, files: list[Path]) -> dict[str, Tensor]:
        """With the values that GGUF has, but not yet `reordered`."""
        stored = read_safetensors(files, self.tensor_name, self.RAW)
        tensors = {
            name: self.with_gguf_values(one)
            for name, one in stored.items()
            if not name.startswith(self.NOT_RUN)
        }
        weights.join_block_scales(tensors)
        return tensors if self.IS_ENCODER else tensors | self.rope.tensors()

    @classmethod
    def with_gguf_values(cls, tensor: Tensor) -> Tensor:
        if cls.NORMS_LESS_ONE and cls.NORMS_LESS_ONE.fullmatch(tensor.name):
            return Tensor.of_floats(tensor.name, tensor.floats() + np.float32(1))
        return tensor

    def take_keys(self, tensors: dict[str, Tensor]) -> dict[str, Any]:
        """Removes the tensors that GGUF has as keys, and returns those."""
        return {}

    def read_draft_block(self, files: list[Path]) -> Addition:
        return Addition({}, {})

    @classmethod
    def reordered(cls, tensor: Tensor, metadata: Metadata) -> Tensor:
        """With its rows or columns in GGUF's order. It may be one of an adapter's two matrices."""
        return tensor

    @property
    def rope(self) -> HfRope:
        return HfRope(self.settings, self.head_dim, self.LONGROPE_NAMES, self.ROPE_KEYS)

    @property
    def head_dim(self) -> int:
        size = self.settings.optional("head_dim", int) or (
            self.positive("hidden_size") // self.positive("num_attention_heads")
        )
        if not 0 < size <= MAX_HEAD_DIM:
            raise self.refusal(f"a head size of {size}")
        return size

    def positive(self, key: str) -> int:
        if (value := self.settings.value(key, int)) < 1:
            raise RlxError(f"{self.settings.source}: {key} should be positive, not {value}")
        return value

    def refusal(self, what: str) -> RlxError:
        return RlxError(f"{self.settings.source} asks for {what}, which is not supported")

    def _expert_keys(self) -> dict[str, Any]:
        optional, value = self.settings.optional, self.settings.value
        return {
            "expert_count": optional("num_experts", int) or value("num_local_experts", int),
            "expert_used_count": value("num_experts_per_tok", int),
            "expert_feed_forward_length": optional("moe_intermediate_size", int),
            "expert_shared_feed_forward_length": optional("shared_expert_intermediate_size", int),
        }


class UnknownHfModel(HfModel):
    """It is not refused yet, so that `inspect` and `tokenize` can work."""

    def metadata(self) -> Metadata:
        return Metadata(self.settings.source, {"general.architecture": self.architecture})
