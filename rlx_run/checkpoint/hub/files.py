"""Which files of a repository a name stands for."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.detect import SINGLE_FILE, names_a_model
from rlx_run.checkpoint.gguf.reader import PART_NAME
from rlx_run.checkpoint.hf import peft, pooling
from rlx_run.checkpoint.hf.safetensors import INDEX
from rlx_run.checkpoint.hf.settings import OLDER_FILES, SETTINGS_FILES
from rlx_run.checkpoint.hf.tokenizer import TOKENIZER_FILES
from rlx_run.errors import Message, RlxError
from rlx_run.files import read_json_object

# Among several GGUFs, with no :TYPE given, the first of these that the repository has.
DEFAULT_TYPES = ("Q4_K_M", "Q4_0", "Q8_0", "Q1_0", "Q2_0", "PQ2_0", "PTQ1_0", "Q4", "BF16", "F16")
SIDE_FILES = (*TOKENIZER_FILES, *SETTINGS_FILES, *pooling.FILES, pooling.USUAL_POOLING_FILE)


class NoChoiceError(RlxError):
    """No file of a listing answers the request."""


def choose_files(
    repo: str,
    listing: Iterable[str],
    selector: str | None,
    local: Callable[[str], Path] | None = None,
    has: Callable[[str], object] = lambda name: False,
) -> list[str]:
    """The files that are needed, the weights first.

    `local` gives the path of a small file, and `has` tells whether a file is downloaded.
    """
    names = sorted(listing)
    older = () if TOKENIZER_FILES[1] in names else OLDER_FILES
    side = [name for name in (*SIDE_FILES, *older) if name in names]
    side += filter(pooling.LATER_FILES.fullmatch, names)
    if selector is None or selector.endswith(".safetensors"):
        weights = _safetensors(repo, names, local)
        if weights and selector in (None, *weights):
            return weights + [name for name in names if name == "config.json"] + side
    if peft.WEIGHTS in names and peft.CONFIG in names and selector in (None, peft.WEIGHTS):
        return [peft.WEIGHTS, peft.CONFIG, *side]
    if selector in names and selector.endswith(".bin"):  # llama2.c, unless it proves a pickle
        folder = re.escape(selector.removesuffix(PurePosixPath(selector).name))
        return [selector, *(n for n in names if re.fullmatch(rf"{folder}tok(enizer|\d+)\.bin", n))]
    if ggufs := [name for name in names if name.lower().endswith(".gguf")]:
        if (chosen := selector) not in ggufs:
            chosen = _with_draft_block(_choose_gguf(repo, ggufs, selector), ggufs, has)
        if part := PART_NAME.fullmatch(chosen):
            return [f"{part['stem']}-{n + 1:05}{part['rest']}" for n in range(int(part["count"]))]
        return [chosen]
    if selector and (SINGLE_FILE in names or INDEX in names):
        raise NoChoiceError(
            Message("{} has no GGUF for :{}; leave that out, and use {quantize}", repo, selector)
        )
    if any(name.endswith(".safetensors") for name in names):
        raise NoChoiceError(f"{repo} has no {SINGLE_FILE} or {INDEX}, and no GGUF")
    raise NoChoiceError(f"{repo} has no GGUF or safetensors weights")


def _safetensors(repo: str, names: list[str], local: Callable[[str], Path] | None) -> list[str]:
    """Those that Transformers reads. Any others are copies, such as Mistral's consolidated one."""
    if SINGLE_FILE in names or INDEX not in names:
        return [name for name in names if name == SINGLE_FILE]
    if not (local and (index := local(INDEX)).is_file()):  # then their usual names must do
        shards = [n for n in names if re.fullmatch(r"model[^/]*-of-\d+\.safetensors", n)]
        return shards and [*shards, INDEX]
    listed = Metadata(index, read_json_object(index)).section("weight_map")
    shards = sorted({PurePosixPath(listed.value(tensor, str)).name for tensor in listed})
    if missing := set(shards).difference(names):
        raise NoChoiceError(f"{repo} lacks the shard {min(missing):.200}, which {INDEX} lists")
    return shards and [*shards, INDEX]


def _choose_gguf(repo: str, names: list[str], selector: str | None) -> str:
    offered = list(filter(names_a_model, names))
    if not offered:
        raise NoChoiceError(f"{repo} has no GGUF that holds a model, only {', '.join(names)}")
    present = set(map(_base_name, offered))
    ggufs = [name for name in offered if _whole_of(name) not in present]
    if "mtp" not in (selector or "").lower():  # such a file adds a draft block, or is only that
        ggufs = [name for name in ggufs if not re.search(r"\bmtp\b", name, re.I)] or ggufs
    for wanted in [selector] if selector else DEFAULT_TYPES:
        if matches := _of_type(ggufs, wanted):
            if len(matches) == 1:
                return matches[0]
            offered = matches
            break
    if len(ggufs) == 1 and not selector:
        return ggufs[0]
    raise NoChoiceError(
        f"choose one file of {repo}, by adding :TYPE or :FILE from: {', '.join(offered)}"
    )


def _with_draft_block(plain: str, names: list[str], has: Callable[[str], object]) -> str:
    """Its copy that has a draft block too, which gives the same replies sooner.

    It is not worth a second download, so a plain file that is there already stays the choice.
    """
    pattern = re.escape(plain[: -len(".gguf")]) + r"[-.]mtp(-[a-z]+\d\w*)?\.gguf"
    copy = next((name for name in names if re.fullmatch(pattern, name, re.I)), plain)
    return plain if copy == plain or (has(plain) and not has(copy)) else copy


def _of_type(names: list[str], wanted: str) -> list[str]:
    """A type usually ends a name. Unsloth's UD-Q4_K_M serves for Q4_K_M if there is no other."""
    word = r"(?<![a-z\d])" + ("FP?16" if wanted.upper() == "F16" else re.escape(wanted))
    ending = r"(-00001-of-\d+)?(\.gguf)?$"
    for pattern in (f"(?<!UD-){word}{ending}", word + ending, f"{word}[-./]"):
        if matches := [name for name in names if re.search(pattern, name, re.I)]:
            break
    return matches


def _base_name(name: str) -> str:
    return PurePosixPath(name).name.lower()


def _whole_of(name: str) -> str | None:
    """Parts beside the whole file are a copy of it."""
    part = PART_NAME.fullmatch(_base_name(name))
    return f"{part['stem']}.gguf" if part else None
