"""What sentence-transformers' files say of an embedding model. GGUF has a key for little of it."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.embedding_keys import (
    DEFAULT_PROMPT,
    DENSE_NAMES,
    DENSE_TANH,
    DIMENSIONS,
    LOWERCASES,
    MOST_TOKENS,
    NORMALIZES,
    POOLING_TYPES,
    PROMPTS,
)
from rlx_run.checkpoint.hf.allowed import check_keys, unsupported
from rlx_run.checkpoint.hf.safetensors import read_safetensors
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import parse_json, read_json_object, read_text

MODULES, GENERAL = "modules.json", "config_sentence_transformers.json"
TRANSFORMER_FILES = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
FILES = (MODULES, GENERAL, *TRANSFORMER_FILES)
# Those that follow the pooling, in whichever place.
LATER_FILES = re.compile(r"\d_Dense/(config\.json|model\.safetensors)|\d_Normalize/config\.json")
USUAL_POOLING_FILE = "1_Pooling/config.json"
# A score is always the sigmoid of its logit, and the caller compares the vectors.
GENERAL_KEYS = """
    model_type=sentencetransformer|crossencoder prompts default_prompt_name truncate_dim
    activation_fn similarity_fn_name keep_in_fp32_modules requirements
"""
MODULE_KEYS = {
    "Transformer": """
        max_seq_length do_lower_case transformer_task=feature-extraction|sequence-classification
        modality_config module_output_name=token_embeddings|scores unpad_inputs
    """,
    "Pooling": "pooling_mode* include_prompt *embedding_dimension",
    "Dense": """
        in_features out_features bias module_input_name=sentence_embedding
        module_output_name=sentence_embedding
        activation_function=torch.nn.modules.activation.tanh|torch.nn.modules.linear.identity
    """,
    "Normalize": "module_input_name=sentence_embedding module_output_name=sentence_embedding",
}
TEXT_KEYS = "method=forward method_output_name=last_hidden_state|logits"
MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "first", "cls_token": "first"}
MODES["lasttoken"] = "last"


def keys(folder: Path, arch: str, is_encoder: bool) -> dict[str, Any]:
    """None for a model that writes text."""
    listed = _modules(folder)
    if "Pooling" not in (modules := dict(listed)) and not is_encoder:
        return {}
    dense = [_read(path, MODULE_KEYS["Dense"]) for kind, path in listed if kind == "Dense"]
    order = ["Transformer", "Pooling", *["Dense"] * min(len(dense), len(DENSE_NAMES)), "Normalize"]
    for at, (kind, _) in enumerate(listed):
        if kind not in order[at : at + 1]:
            raise RlxError(f"{folder / MODULES} has a {kind:.80} module, which is not supported")
    transformer, general = _transformer(folder), _read(folder / GENERAL, GENERAL_KEYS)
    if (dimensions := general.optional("truncate_dim", int)) is not None and dimensions < 1:
        raise unsupported(general.source, "truncate_dim", dimensions)
    prompts = general.section("prompts")
    found: dict[str, Any] = {PROMPTS + name: prompts.value(name, str, "") for name in prompts} | {
        DEFAULT_PROMPT: general.optional("default_prompt_name", str),
        NORMALIZES: "Normalize" in modules,
        DIMENSIONS: dimensions,
        LOWERCASES: transformer.optional("do_lower_case", bool),
        MOST_TOKENS: transformer.optional("max_seq_length", int) or _tokenizer_limit(folder),
    }
    if "Pooling" in modules:
        found[f"{arch}.pooling_type"] = _pooling_type(modules["Pooling"], any(prompts.values()))
    if dense:
        activations = (one.value("activation_function", str, "Tanh") for one in dense)
        found[DENSE_TANH] = np.array([name.endswith("Tanh") for name in activations])
    if "Normalize" in modules:
        _read(modules["Normalize"], MODULE_KEYS["Normalize"])
    return {key: value for key, value in found.items() if value is not None}


def dense_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    configs = (path for kind, path in _modules(folder) if kind == "Dense")
    for name, config in zip(DENSE_NAMES, configs, strict=False):
        if not (file := config.with_name("model.safetensors")).is_file() or not config.is_file():
            raise RlxError(f"{config.parent} lacks its config.json or its model.safetensors")
        tensors |= read_safetensors([file], partial(re.sub, "^linear", name))
    return tensors


def _modules(folder: Path) -> list[tuple[str, Path]]:
    """Each one's kind and config file. A class from outside the library keeps its whole name."""
    if not (path := folder / MODULES).is_file():
        return []
    listed = parse_json(read_text(path), path)
    if not isinstance(listed, list) or not all(isinstance(module, dict) for module in listed):
        raise RlxError(f"{path} should hold a JSON list of objects")
    modules = []
    for module in (Metadata(path, module) for module in listed):
        kind = re.sub(r"^sentence_transformers\..*\.", "", module.value("type", str))
        modules.append((kind, folder / Path(module.value("path", str)).name / "config.json"))
    return modules


def _transformer(folder: Path) -> Metadata:
    name = next((name for name in TRANSFORMER_FILES if (folder / name).is_file()), "")
    config = _read(folder / name, MODULE_KEYS["Transformer"])
    inputs = config.section("modality_config")
    if "message" in inputs:
        raise RlxError(f"{config.source} puts texts in a chat template, which is not supported")
    check_keys(config.source, inputs.section("text"), TEXT_KEYS)
    return config


def _pooling_type(path: Path, has_prompts: bool) -> int:
    config, prefix = Metadata(path, read_json_object(path)), "pooling_mode_"
    check_keys(path, config, MODULE_KEYS["Pooling"])
    older = [key.removeprefix(prefix) for key in config if key.startswith(prefix) and config[key]]
    stated = config.get("pooling_mode") or older
    mode = " and ".join(map(str, stated)) if isinstance(stated, list) else str(stated)
    if mode not in MODES:
        raise RlxError(
            f"{path} asks for pooling by {mode or 'nothing':.80}, which is not supported"
        )
    if has_prompts and not config.value("include_prompt", bool, True):
        raise RlxError(f"{path} leaves the prompt out of the pooling, which is not supported")
    return POOLING_TYPES[MODES[mode]]


def _tokenizer_limit(folder: Path) -> int | None:
    """Transformers writes a huge number for none."""
    limit = _read(folder / "tokenizer_config.json", "*").get("model_max_length")
    return limit if type(limit) is int and limit < 2**31 else None


def _read(path: Path, allowed: str) -> Metadata:
    config = Metadata(path, read_json_object(path) if path.is_file() else {})
    check_keys(path, config, allowed)
    return config
