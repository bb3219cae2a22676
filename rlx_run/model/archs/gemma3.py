"""Gemma 3. Most of its layers see only a window, and a norm follows each block too."""

import itertools
import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from rlx_run.checkpoint.base import EMBEDDING, Checkpoint, Metadata, string_table
from rlx_run.checkpoint.hf.config import DECODER_KEYS, HfModel
from rlx_run.checkpoint.hf.names import DECODER_NAMES, IMAGE_TOWER
from rlx_run.checkpoint.vocabulary import TokenType
from rlx_run.errors import RlxError
from rlx_run.model.archs.base import Architecture
from rlx_run.model.config import LlamaBaseConfig, check_rope_base, check_scales, single
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op
from rlx_run.model.rope import RopeConfig
from rlx_run.native import core

LAYERS_OF_27B = 62  # whose GGUF files do not state its unusual attention scale
TOKENS, SCORES, TYPES = (f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type"))
OLLAMA_KEYS = ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base")
LAYERS_OF_1B, LAYERS_OF_LARGER = 26, (34, 48, 62)
TEMPLATE = r"""{{ bos_token }}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in (messages[1:] if system else messages) %}
{{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
{{- (system if loop.first else '') + message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""


@dataclass(frozen=True, kw_only=True)
class Gemma3Config(LlamaBaseConfig):
    sliding_rope_base: float
    attention_scale: float
    logit_cap: float = 0.0

    KEYS = (
        *LlamaBaseConfig.KEYS, "rope.freq_base_swa", "attention.scale", "final_logit_softcapping",
    )  # fmt: skip
    _SLIDING_PERIOD = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_scales(self, "attention_scale", *(["logit_cap"] if self.logit_cap else []))
        check_rope_base(self, "sliding_rope_base")

    @classmethod
    def read_fields(cls, checkpoint: Checkpoint) -> dict[str, Any]:
        fields, metadata = super().read_fields(checkpoint), checkpoint.metadata
        arch = checkpoint.architecture
        metadata.value(f"{arch}.rope.freq_base", float)  # whose usual default would be wrong here
        metadata.value(f"{arch}.attention.sliding_window", int)  # which also decides a layer's RoPE
        size = fields["head_dim"]
        if fields["num_layers"] == LAYERS_OF_27B:
            size = fields["hidden_size"] / max(fields["num_heads"], 1)
        return fields | {
            "sliding_rope_base": single(metadata, f"{arch}.rope.freq_base_swa", 10000.0),
            "attention_scale": single(
                metadata, f"{arch}.attention.scale", 1 / math.sqrt(max(size, 1))
            ),
            "logit_cap": single(metadata, f"{arch}.final_logit_softcapping", 0.0),
        }


def forward(config: Gemma3Config, layers: Layers) -> Op:
    layers.weights.skip(range(0), prefixes=("v.", "mm."))  # for images
    far = layers.rotation(config.head_dim)
    near = RopeConfig(config.sliding_rope_base).rotation(config.head_dim)
    x = layers.embed(scale=math.sqrt(config.hidden_size))
    for layer in range(config.num_layers):
        x = layers.attention(
            x,
            layer,
            near if layer in config.sliding_layers else far,
            head_norms=True,
            scale=config.attention_scale,
            norm_after="post_attention_norm",
        )
        x = layers.feed_forward(x, layer, activation="gelu", norm_after="post_ffw_norm")
    return layers.logits(x, config.logit_cap)


class HfGemma3(HfModel):
    # The published configs leave out whatever has these values.
    DEFAULTS: ClassVar = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "sliding_window_pattern": 6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    KEYS = f"""
        {DECODER_KEYS}
        hidden_activation=gelu_pytorch_tanh hidden_act=gelu_pytorch_tanh|gelu query_pre_attn_scalar
        rope_local_base_freq sliding_window_pattern attn_logit_softcapping final_logit_softcapping
        use_bidirectional_attention text_config vision_config mm_tokens_per_image *_token_index
    """
    NAMES: ClassVar = DECODER_NAMES | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    NOT_RUN = IMAGE_TOWER
    NORMS_LESS_ONE = re.compile(r".*_norm\.weight")
    WINDOW_IS_OPTIONAL = False
    LACKS_ROWS_OF_ADDED_TOKENS = True  # The small models have none for the image token.

    @classmethod
    def reads(cls, settings: Metadata) -> bool:
        return bool(settings.get("use_bidirectional_attention")) == cls.IS_ENCODER

    def gguf_keys(self) -> dict[str, Any]:
        settings = self.settings
        if (scalar := settings.value("query_pre_attn_scalar", float)) <= 0:
            raise RlxError(f"{settings.source}: query_pre_attn_scalar should be positive")
        return super().gguf_keys() | {
            "rope.freq_base_swa": self.sliding_rope_base(
                settings.value("rope_local_base_freq", float)
            ),
            "attention.scale": 1 / math.sqrt(scalar),
            "attn_logit_softcapping": settings.optional("attn_logit_softcapping", float),
            "final_logit_softcapping": settings.optional("final_logit_softcapping", float),
        }

    def usual_window_pattern(self) -> int:
        return self.positive("sliding_window_pattern")


def _mend_ollamas(metadata: Metadata, shapes: dict[str, tuple[int, ...]]) -> None:
    """Ollama keeps these settings in its code, and not in its files."""
    if not any(f"gemma3.{key}" in metadata for key in OLLAMA_KEYS):
        return
    layers = metadata.optional("gemma3.block_count", int)
    usual = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": TEMPLATE,
    }
    if layers in LAYERS_OF_LARGER:
        usual |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    if layers == LAYERS_OF_1B or "gemma3.rope.global.freq_base" in metadata:
        metadata.pop("gemma3.final_logit_softcapping", None)  # its first converter invented one
    metadata |= usual | metadata
    for theirs, ours in (("global.freq_base", "freq_base"), ("local.freq_base", "freq_base_swa")):
        if f"gemma3.rope.{theirs}" in metadata:
            metadata[f"gemma3.rope.{ours}"] = metadata.pop(f"gemma3.rope.{theirs}")
    _mend_vocabulary(metadata, shapes)


def _mend_vocabulary(metadata: Metadata, shapes: dict[str, tuple[int, ...]]) -> None:
    """Its last token, for images, may have no row. Its added tags are typed as ordinary tokens."""
    tokens = metadata.optional(TOKENS, core.StringTable)
    scores, types = (metadata.optional(key, np.ndarray) for key in (SCORES, TYPES))
    if tokens is None or scores is None or types is None:
        return
    if not len(tokens) == len(scores) == len(types):
        return
    rows = min((len(tokens), *shapes.get(EMBEDDING, ())[:1]))
    if rows < len(tokens) and TokenType.NORMAL not in types[rows:]:
        spellings = (token.decode(errors="replace") for token in itertools.islice(tokens, rows))
        metadata |= {TOKENS: string_table(spellings), SCORES: scores[:rows], TYPES: types[:rows]}
    for i in np.flatnonzero((scores == 0) & (types == TokenType.NORMAL)).tolist():
        if re.fullmatch(rb"<.+>|\[.+\]", tokens[i]):  # Runs of spaces merge first anyway.
            types[i] = TokenType.USER_DEFINED


GEMMA3 = Architecture(
    Gemma3Config,
    forward,
    hf_models=dict.fromkeys(("gemma3", "gemma3_text"), HfGemma3),
    mend_gguf=_mend_ollamas,
)
