"""Which file of a folder holds the weights, and what a file is by its first bytes."""

import re
from pathlib import Path

from rlx_run.checkpoint import llama2c
from rlx_run.checkpoint.gguf.reader import MAGIC, PART_NAME
from rlx_run.checkpoint.hf.safetensors import INDEX, is_safetensors
from rlx_run.checkpoint.mapped import first_bytes, not_weights
from rlx_run.errors import RlxError
from rlx_run.files import accessing

WEIGHT_SUFFIXES = (".gguf", ".safetensors", ".bin", ".pt", ".pth")
HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::(.+))?", re.ASCII)
SINGLE_FILE = "model.safetensors"
SUFFIXES = {"safetensors": ".safetensors", "gguf": ".gguf", "llama2c": ".bin"}
COMPANIONS = re.compile(
    r"""mmproj                                 # a vision encoder
    | dspark | dflash | eagle3 | (^|/)mtp[-/]  # drafters
    | ^(?!.*(q\d|f16)).*imatrix                # a quantizer's statistics, whose name has no type
    | (^|/)(tok(enizer|\d+)\.bin$ | training_args | \._)""",
    re.IGNORECASE | re.VERBOSE,
)


def format_of(file: Path) -> str:
    start = first_bytes(file)
    if start.startswith(MAGIC):
        return "gguf"
    if is_safetensors(start) or file.name == INDEX:
        return "safetensors"
    if start.startswith(llama2c.MAGIC) or llama2c.Header.parse(start):
        return "llama2c"
    raise not_weights(file)


def weights_in(folder: Path, only: str | None) -> Path:
    if only in (None, "safetensors"):
        for name in (SINGLE_FILE, INDEX):  # in the order of Transformers
            if (folder / name).is_file():
                return folder / name
    with accessing(folder):
        files = sorted(file for file in folder.iterdir() if names_a_model(file.name))
    for kind in [only] if only else SUFFIXES:
        found = [file for file in files if file.suffix.lower() == SUFFIXES[kind]]
        if len(found) == 1:
            return found[0]
        if found:
            format_of(found[0])  # shards of a pickle are better refused as that
            names = ", ".join(file.name for file in found)
            raise RlxError(f"{folder} holds several {kind} files and no index; name one of {names}")
    raise RlxError(f"{folder} holds no {only or 'GGUF, safetensors or llama2.c'} weights")


def names_a_model(name: str) -> bool:
    """Not a file that is published beside one, or a later part of a split GGUF."""
    part = PART_NAME.fullmatch(name)
    return not COMPANIONS.search(name) and not (part and int(part["number"]) > 1)
