"""Paths and helpers that tests share."""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.gguf.writer import write_gguf
from rlx_run.native import core

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"
LLAMA2, LLAMA32, BONSAI = (FIXTURES / f"tiny-{n}.gguf" for n in ("llama2", "llama32", "bonsai"))
QWEN2, QWEN35 = FIXTURES / "tiny-qwen2", FIXTURES / "tiny-qwen35"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
MINILM, CROSS_ENCODER = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
TIERS = core.usable_tiers()
COMMAND = [sys.executable, "-m", "rlx_run"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")


def not_on_windows(reason):
    return pytest.mark.skipif(sys.platform == "win32", reason=reason)


IS_WINE = sys.platform == "win32" and hasattr(ctypes.WinDLL("ntdll"), "wine_get_version")


def not_under_wine(reason):
    return pytest.mark.skipif(IS_WINE, reason=reason)


def _can_link():
    """Windows lets only some users, and Wine says that it has made a link when it has not."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        (link := Path(folder, "link")).symlink_to("absent")
        return link.is_symlink()
    return False


CAN_LINK = _can_link()
needs_links = pytest.mark.skipif(not CAN_LINK, reason="needs symbolic links")
needs_modes = not_on_windows("needs POSIX permissions")
needs_bash = not_on_windows("needs a POSIX shell")
overwrites_a_mapped_file = not_on_windows("Windows lets nobody write to a model that is in use")


def link_or_copy(source, target):
    if CAN_LINK:
        Path(target).symlink_to(source)
    else:
        shutil.copy(source, target)


def rewrite(source, path, keys=None, tensors=None):
    """A copy of a GGUF with keys and tensors added, changed, or (given None) removed."""
    checkpoint = read_gguf(source)
    metadata = {k: v for k, v in (checkpoint.metadata | (keys or {})).items() if v is not None}
    merged = checkpoint.read_tensors() | (tensors or {})
    write_gguf(path, metadata, [replace(t, name=name) for name, t in merged.items() if t])
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run_process(*arguments, env=None, **settings):
    if "input" not in settings:
        settings.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=120,
        check=False,
        **settings,
    )


def environment_with_the_command(folder):
    """In it, a shell finds `rlx-run`, and this `python` and `pytest`."""
    for name, words in {
        "rlx-run": COMMAND,
        "python": COMMAND[:1],
        "pytest": [*COMMAND[:2], "pytest"],
    }.items():
        (program := folder / name).write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"')
        program.chmod(0o700)
    return os.environ | {"PATH": f"{folder}:{os.environ['PATH']}"}


def outcome(result):
    """What must be the same on every run."""
    fields = result if isinstance(result, dict) else result.to_dict()
    return {k: v for k, v in fields.items() if k not in ("timings", "backend", "cached_tokens")}


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def top5_distance(logits, expected):
    top = np.argsort(expected)[-5:]
    return np.abs(log_softmax(logits) - log_softmax(expected))[top].max()
