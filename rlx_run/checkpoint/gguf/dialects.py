"""Says in llama.cpp's usual terms what other GGUF writers, chiefly Ollama, say their own way."""

import base64
import binascii
import itertools
import re
from contextlib import suppress

import numpy as np

from rlx_run.checkpoint.base import EMBEDDING, Metadata, string_table
from rlx_run.checkpoint.hf.pooling import NORMALIZES
from rlx_run.checkpoint.vocabulary import TokenType
from rlx_run.native import core

OTHER_NAMES = {
    "{}.norm_top_k_prob": "{}.expert_weights_norm",
    "{}.normalize_embeddings": NORMALIZES,
    "{}.rope.global.freq_base": "{}.rope.freq_base",
    "{}.rope.local.freq_base": "{}.rope.freq_base_swa",
}
MAY_BE_PER_LAYER = ("_count", "_count_kv", "_length", "_window", "_epsilon", "freq_base")
TOKENS, SCORES, TYPES, CHARACTER_MAP = (
    f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type", "precompiled_charsmap")
)
OLLAMA_GEMMA_KEYS = ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base")
LAYERS_OF_GEMMA_1B, LAYERS_OF_LARGER_GEMMAS = 26, (34, 48, 62)
GEMMA_TEMPLATE = r"""{{ bos_token }}
{%- set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{%- for message in (messages[1:] if system else messages) %}
{{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
{{- (system if loop.first else '') + message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{{- '<start_of_turn>model\n' if add_generation_prompt else '' }}"""


def usual_tensor_name(name: str) -> str:
    return f"{name}.bias" if name.endswith(".ssm_dt") else name


def use_usual_keys(metadata: Metadata, shapes: dict[str, tuple[int, ...]]) -> None:
    arch = str(metadata.get("general.architecture"))
    is_ollamas_gemma = any(f"gemma3.{key}" in metadata for key in OLLAMA_GEMMA_KEYS)
    _join_layers(metadata, arch)
    if is_ollamas_gemma:
        _complete_gemma(metadata)
        _mend_gemma_vocabulary(metadata, shapes)
    for other, usual in OTHER_NAMES.items():
        if (value := metadata.pop(other.format(arch), None)) is not None:
            metadata[usual.format(arch)] = value
    if isinstance(letters := metadata.get(CHARACTER_MAP), core.StringTable):
        with suppress(binascii.Error):  # a table that stays as it is, is refused when it is read
            metadata[CHARACTER_MAP] = np.frombuffer(base64.b64decode(b"".join(letters)), np.uint8)


def _join_layers(metadata: Metadata, arch: str) -> None:
    """A list with one value for every layer becomes that value. A recurrent layer has no heads."""
    for key, values in list(metadata.items()):
        is_setting = key.startswith(f"{arch}.") and key.endswith(MAY_BE_PER_LAYER)
        if not (is_setting and isinstance(values, np.ndarray)):
            continue
        if ".head_count" in key and f"{arch}.ssm.state_size" in metadata and not values.all():
            metadata.setdefault(f"{arch}.attention.recurrent_layers", values == 0)
            values = values[values != 0]
        if len(values) and (values == values[0]).all():
            metadata[key] = values[0]


def _complete_gemma(metadata: Metadata) -> None:
    """Ollama keeps these settings in its code, and not in its files."""
    layers = metadata.optional("gemma3.block_count", int)
    usual = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": 1e6,
        "tokenizer.ggml.add_space_prefix": False,
        "tokenizer.chat_template": GEMMA_TEMPLATE,
    }
    if layers in LAYERS_OF_LARGER_GEMMAS:
        usual |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    if layers == LAYERS_OF_GEMMA_1B or "gemma3.rope.global.freq_base" in metadata:
        metadata.pop("gemma3.final_logit_softcapping", None)  # its first converter invented one
    metadata |= usual | metadata


def _mend_gemma_vocabulary(metadata: Metadata, shapes: dict[str, tuple[int, ...]]) -> None:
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
        if re.fullmatch(
            rb"<.+>|\[.+\]", tokens[i]
        ):  # runs of spaces need no help: they merge first
            types[i] = TokenType.USER_DEFINED
