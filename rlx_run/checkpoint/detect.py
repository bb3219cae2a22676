"""Which file of a folder holds the weights, and what a file is by its first bytes."""

import re
from pathlib import Path

from rlx_run.checkpoint import llama2c
from rlx_run.checkpoint.gguf.reader import MAGIC, PART_NAME
from rlx_run.checkpoint.hf.safetensors import INDEX
from rlx_run.errors import RlxError
from rlx_run.files import accessing

SINGLE_FILE = "model.safetensors"
SUFFIXES = {"safetensors": ".safetensors", "gguf": ".gguf", "llama2c": ".bin"}
# What people have in place of weights.
IMPOSTORS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights; run `git lfs pull`",
    rb"(?i)\s*<(!doctype|html)": "an HTML page, not the weights; download the raw file",
    rb"PK\x03\x04|\x80[\x02-\x05]": "a zip or pickle file; use the GGUF or safetensors weights",
    rb"lmgg|fmgg|tjgg": "in the old GGML format; use a GGUF",
}
COMPANIONS = re.compile(
    r"""mmproj                                 # a vision encoder
    | dspark | dflash | eagle3 | (^|/)mtp[-/]  # drafters
    | ^(?!.*(q\d|f16)).*imatrix                # a quantizer's statistics, whose name has no type
    | (^|/)(tok(enizer|\d+)\.bin$ | training_args | \._)""",
    re.IGNORECASE | re.VERBOSE,
)


def first_bytes(file: Path) -> bytes:
    with accessing(file):
        if file.exists() and not file.is_file():
            raise RlxError(f"{file} is not a regular file, and so cannot be mapped")
        with file.open("rb") as stream:
            return stream.read(64)


def format_of(file: Path) -> str:
    start = first_bytes(file)
    if start.startswith(MAGIC):
        return "gguf"
    if start[4:9] == b"\0\0\0\0{" or file.name == INDEX:
        return "safetensors"
    if start.startswith(llama2c.MAGIC) or llama2c.Header.parse(start):
        return "llama2c"
    for pattern, what in IMPOSTORS.items():
        if re.match(pattern, start):
            raise RlxError(f"{file} is {what}")
    what = "empty or truncated" if len(start) < 9 else "no GGUF, safetensors or llama2.c file"
    raise RlxError(f"{file} is {what}")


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
