"""A GGUF that holds only a model's draft block, which `--draft-weights` may name."""

import numpy as np

from rlx_run.checkpoint.base import Addition, Checkpoint, string_table
from rlx_run.checkpoint.detect import format_of
from rlx_run.checkpoint.locate import locate
from rlx_run.checkpoint.rules import open_gguf
from rlx_run.errors import RlxError
from rlx_run.model.architectures import ARCHITECTURES
from rlx_run.model.hadamard import PREFIX
from rlx_run.progress import Progress

ROTATED = f"{PREFIX}weight_names"
BASIS = [PREFIX + key for key in ("block_size", "sign_widths", "sign_values")]


def read_draft_file(name: str, main: Checkpoint, layer: int, progress: Progress) -> Addition | None:
    """None if it is a whole model. Its own copies of the embedding and the head are not needed."""
    path = locate(name, progress)
    if not path.is_file() or format_of(path) != "gguf":
        return None
    file = open_gguf(path, ARCHITECTURES)
    arch, metadata, block = file.architecture, file.metadata, f"blk.{layer}."
    is_whole = any(name.startswith("blk.0.") for name in file.shapes())
    if is_whole or not metadata.value(f"{arch}.nextn_predict_layers", int, 0):
        return None
    tensors = {name: one for name, one in file.read_tensors().items() if name.startswith(block)}
    if arch != main.architecture or not tensors or not ARCHITECTURES[arch].takes_draft_block:
        raise RlxError(f"{path} is the draft block of another model")
    if not (rotated := [n for n in map(bytes.decode, metadata.get(ROTATED, ())) if n in tensors]):
        return Addition(tensors, {})
    if not all(np.array_equal(metadata.get(key, 0), main.metadata.get(key, 0)) for key in BASIS):
        raise RlxError(f"{path} is in another rotated basis than its model")
    own = map(bytes.decode, main.metadata[ROTATED])
    return Addition(tensors, {ROTATED: string_table([*own, *rotated])})
