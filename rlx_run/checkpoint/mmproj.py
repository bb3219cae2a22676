"""Finds the mmproj file, which holds the image encoder of a GGUF model."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from rlx_run.checkpoint.detect import names_a_model
from rlx_run.errors import Message, RlxError
from rlx_run.files import accessing

TYPE = re.compile(r"[-_.](ud-)?(bf16|fp?16|fp?32|[a-z]{0,2}q\d\w*|mxfp4\w*)(?=[-.])", re.I)
# With several copies of one encoder, the first of these types is used.
PREFERRED = ("f16", "bf16", "f32", "q8_0")


def choose_mmproj(model: str, names: Iterable[str], is_own_folder: bool) -> str | None:
    """A file that is not named after the model is taken only if no other model could own it."""
    offered = [name for name in names if re.search(r"mmproj.*\.gguf$", name, re.I)]
    named = [name for name in offered if _stem(name) == _stem(model)]
    found = named or (offered if is_own_folder else [])
    if len(set(map(_stem, found))) > 1:
        raise RlxError(
            Message(
                "several encoders could be this model's; give {mmproj} one of {}", ", ".join(found)
            )
        )
    return min(found, key=_rank, default=None)


def mmproj_beside(model: Path) -> Path | None:
    with accessing(model.parent, "list"):
        names = [file.name for file in model.parent.iterdir() if file.suffix.lower() == ".gguf"]
    is_own = {_stem(name) for name in names if names_a_model(name)} <= {_stem(model.name)}
    # One that has another model's name is never this one's.
    names = [name for name in names if _stem(name) in (_stem(model.name), "", "model")]
    chosen = choose_mmproj(model.name, names, is_own)
    return model.with_name(chosen) if chosen else None


def _stem(name: str) -> str:
    """Without what tells the files of one model apart."""
    plain = TYPE.sub("", PurePosixPath(name).name.lower())
    return re.sub(r"mmproj|\bmtp\b|-\d{5}-of-\d{5}|\.gguf$|[-_.]", "", plain)


def _rank(name: str) -> tuple[int, str]:
    found = TYPE.search(name)
    kind = found[2].lower().replace("fp", "f") if found else ""
    return (PREFERRED.index(kind) if kind in PREFERRED else len(PREFERRED)), name
