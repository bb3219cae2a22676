"""Says in llama.cpp's usual terms what other GGUF writers, chiefly Ollama, say their own way."""

import base64
import binascii
from contextlib import suppress

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.embedding_keys import NORMALIZES
from rlx_run.native import core

OTHER_NAMES = {
    "{}.norm_top_k_prob": "{}.expert_weights_norm",
    "{}.normalize_embeddings": NORMALIZES,
}
MAY_BE_PER_LAYER = ("_count", "_count_kv", "_length", "_window", "_epsilon", "freq_base")
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def usual_tensor_name(name: str) -> str:
    return f"{name}.bias" if name.endswith(".ssm_dt") else name


def use_usual_keys(metadata: Metadata) -> None:
    arch = str(metadata.get("general.architecture"))
    _join_layers(metadata, arch)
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
