"""The encoders that run, by their names in an mmproj file, and how a model's own is read."""

import re
from functools import partial
from pathlib import Path

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import Checkpoint, Metadata
from rlx_run.checkpoint.detect import weights_in
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.hf.safetensors import read_safetensors, with_other_shards
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError
from rlx_run.files import read_json_object
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.vision.base import ImageEncoder
from rlx_run.model.vision.gemma4 import Gemma4
from rlx_run.model.vision.idefics3 import Idefics3
from rlx_run.model.vision.qwen import Qwen

ENCODERS: dict[str, type[ImageEncoder]] = {
    "idefics3": Idefics3,
    "qwen3vl_merger": Qwen,
    "gemma4v": Gemma4,
}


def may_have_encoder(config: LlamaBaseConfig) -> bool:
    return any(config.arch in kind.ARCHITECTURES for kind in ENCODERS.values())


def read_mmproj(path: Path, config: LlamaBaseConfig, quantizes: bool) -> ImageEncoder:
    checkpoint = read_gguf(path)
    keys = checkpoint.metadata
    name = keys.optional("clip.vision.projector_type", str) or keys.optional(
        "clip.projector_type", str
    )
    if name is None:
        raise RlxError(f"{path} is no mmproj file, which holds an image encoder")
    if (kind := ENCODERS.get(name)) is None:
        raise RlxError(f"{path} has an encoder of the kind {name!r:.40}, which is not supported")
    if config.arch not in kind.ARCHITECTURES:
        raise RlxError(
            f"{path} is for a {kind.ARCHITECTURES[0]} model, and this one is {config.arch}"
        )
    return kind(keys, _typed(checkpoint.read_tensors(), quantizes), config)


def read_folders_encoder(
    checkpoint: Checkpoint, config: LlamaBaseConfig, quantizes: bool
) -> ImageEncoder | None:
    """None if the folder has no such part."""
    path = checkpoint.path
    file = weights_in(path, "safetensors") if path.is_dir() else path
    settings = _json_in(checkpoint.metadata.source)
    for kind in (one for one in ENCODERS.values() if config.arch in one.ARCHITECTURES):
        stored = read_safetensors(with_other_shards(file), partial(_renamed, kind), ("",))
        tensors = {name: one for name, one in stored.items() if name.startswith(("v.", "mm."))}
        if "v.patch_embd.weight" in tensors:
            processor = _json_in(file.with_name("processor_config.json")).section("image_processor")
            processor = processor or _json_in(file.with_name("preprocessor_config.json"))
            own = kind.keys_of_folder(settings, processor).items()
            keys = Metadata(
                settings.source, {f"clip.vision.{k}": v for k, v in own if v is not None}
            )
            return kind(keys, _typed(kind.tensors_of_folder(tensors, keys), quantizes), config)
    return None


def _json_in(path: Path) -> Metadata:
    return Metadata(path, read_json_object(path) if path.is_file() else {})


def _renamed(kind: type[ImageEncoder], name: str) -> str:
    for pattern, ours in kind.HF_NAMES.items():
        if found := re.match(pattern + r"(?=\.|$)", name):
            return found.expand(ours) + name[found.end() :]
    return f"text.{name}"


def _typed(tensors: dict[str, Tensor], quantizes: bool) -> dict[str, Tensor]:
    """An encoder is too sensitive for fewer than 8 bits, whatever the language model gets."""

    def is_rounded(one: Tensor) -> bool:
        is_matrix = one.name.startswith("v.blk.") and len(one.shape) == 2 and one.type.weights == 1
        return quantizes and is_matrix and one.shape[1] % blocks.Q8_0.weights == 0

    return {k: one.as_type(blocks.Q8_0) if is_rounded(one) else one for k, one in tensors.items()}
