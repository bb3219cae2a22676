"""A LoRA adapter as the PEFT library saves it, said in the names and layout of a GGUF adapter."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from rlx_run.checkpoint.base import EMBEDDING, HEAD, Checkpoint, Metadata
from rlx_run.checkpoint.hf.allowed import check_keys
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.hf.safetensors import read_safetensors
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(embedding_)?([AB])(?:\.weight)?")
WRAPPER = re.compile(r"^base_model\.model\.|\.(base_layer|modules_to_save|original_module)(?=\.)")
IMAGE_PARTS = re.compile(r"\b(visual|vision_tower|multi_modal_projector)\.")
# The tensors show the ranks and what is adapted, and the rest serves for training. Other keys ask
# for more than B(Ax), and other ways to start the training change the base model's weights.
KEYS = """
    peft_type=lora lora_alpha alpha_pattern use_rslora
    init_lora_weights=true|false|gaussian|eva|orthogonal|mica|nora
    r rank_pattern target_modules exclude_modules layers_to_transform layers_pattern bias
    modules_to_save fan_in_fan_out task_type inference_mode merge_weights lora_dropout lorap_*
    eva_config corda_config loftq_config lora_ga_config astra_config velora_config runtime_config
    megatron_core qalora_group_size ensure_weight_tying modules_to_tie target_modules_to_tie
"""
MATCH_SECONDS = 1
FLOAT_ROUNDING, QUANTIZED_ROUNDING = 0.02, 0.5  # the most that either changes a row


def read_peft(
    file: Path, base: Checkpoint, model: type[HfModel]
) -> tuple[dict[str, Tensor], Callable[[str, int], float]]:
    """Also returns a function that gives the scale for a matrix's name and rank."""
    config = _read_config(file)
    stored = read_safetensors([file], rename=str)
    tensors, modules = {}, {}
    rename = model.tensor_name
    for name in [name for name in stored if not IMAGE_PARTS.search(name)]:
        if not (match := TENSOR_NAME.fullmatch(name)):
            if not _whole_name(name, model):
                tensors[name] = stored[name]
            continue
        module, is_embedding, half = match[1], bool(match[2]), match[3].lower()
        modules[matrix := rename(f"{module}.weight")] = module
        tensor = replace(stored[name], name=f"{matrix}.lora_{half}")
        if is_embedding and half == "a":  # GGUF has a row for each token.
            tensor = replace(
                Tensor.of_floats(tensor.name, tensor.floats().T.copy()), origin=tensor.origin
            )
        tensors[tensor.name] = model.reordered(tensor, base.metadata)

    def scale_of(name: str, rank: int) -> float:
        alpha = _alpha(config, modules[name])
        return alpha / (math.sqrt(rank) if config.value("use_rslora", bool, False) else rank)

    return tensors, scale_of


def _read_config(file: Path) -> Metadata:
    if not (path := file.with_name(CONFIG)).is_file():
        raise RlxError(f"{file} is no LoRA adapter: it is no GGUF, and has no {CONFIG} beside it")
    config = Metadata(path, read_json_object(path))
    if config.get("target_parameters"):
        raise RlxError(
            f"the adapter {path.parent} changes experts or their router (target_parameters), "
            "which is not supported; merge it into its base model"
        )
    check_keys(path, config, KEYS, "; merge the adapter into its base model")
    return config


def replaced_tensors(file: Path, base: Checkpoint, model: type[HfModel]) -> dict[str, Tensor]:
    """Those that it holds whole: its `modules_to_save`, and tables that have gained tokens."""
    config, own = _read_config(file), base.read_tensors()
    is_tied, found = HEAD not in own, dict[str, Tensor]()
    original = own.get(EMBEDDING)
    stays_tied = config.value("ensure_weight_tying", bool, False)
    for name, stored in read_safetensors([file], rename=str).items():
        if IMAGE_PARTS.search(name) or not (whole := _whole_name(name, model)):
            continue
        tensor = model.reordered(model.with_gguf_values(replace(stored, name=whole)), base.metadata)
        if (old := own.get(EMBEDDING if is_tied and whole == HEAD else whole)) is None:
            raise RlxError(
                f"the adapter {file} does not fit {base.path}, which has no {whole:.200}"
            )
        if ".original_module." in name:  # which serves only as a head that it was tied to
            original = tensor if whole == EMBEDDING else original
            continue
        if ".base_layer." in name:  # PEFT saves it beside an adapted embedding or head
            if old.shape == tensor.shape and not _differ(tensor, old):
                continue
            stays_tied = True
        found[whole] = replace(tensor, origin=stored.origin)
    if is_tied and stays_tied and (head := found.pop(HEAD, None)):
        found.setdefault(EMBEDDING, replace(head, name=EMBEDDING))
    elif (
        is_tied and original and EMBEDDING in found and not stays_tied
    ):  # PEFT trains a copy, and so unties them.
        found.setdefault(HEAD, replace(original, name=HEAD))
    return found


def has_whole_tensors(file: Path, model: type[HfModel]) -> bool:
    return any(_whole_name(name, model) for name in read_safetensors([file], rename=str))


def _whole_name(name: str, model: type[HfModel]) -> str | None:
    """In GGUF, if this is one of the model's own tensors."""
    plain = WRAPPER.sub("", name)
    renamed = model.tensor_name(plain)
    return None if renamed == plain or ".lora_" in name else renamed


def _differ(copy: Tensor, own: Tensor) -> bool:
    share = QUANTIZED_ROUNDING if own.type.weights > 1 else FLOAT_ROUNDING
    for first, slab in copy.slabs():
        theirs, ours = (one.floats_of_rows(first, first + len(slab)) for one in (copy, own))
        allowed = share * np.linalg.norm(theirs, axis=1) + 1e-5
        if (np.linalg.norm(theirs - ours, axis=1) > allowed).any():
            return True
    return False


def _alpha(config: Metadata, module: str) -> float:
    import regex

    patterns = config.section("alpha_pattern")
    for pattern in patterns:
        try:
            if regex.fullmatch(rf"(.*\.)?({pattern})", module, timeout=MATCH_SECONDS):
                return patterns.value(pattern, float)
        except (regex.error, TimeoutError) as error:
            raise RlxError(f"{config.source} has an unusable alpha_pattern: {error}") from None
    return config.value("lora_alpha", float)
