"""Hints for near misses, most of which are habits from Ollama, llama.cpp and `llm`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from typer.core import TyperOption

from rlx_run.errors import RlxError, UsageError, flag_name, log, options_named, spelled
from rlx_run.options.settings import Layer

COMMANDS = {
    "ls": "list", "models": "list", "rm": "remove", "delete": "remove", "show": "inspect",
    "download": "pull", "prompt": "run", "generate": "run", "server": "serve", "help": "--help",
    "version": "--version", "evaluate": "eval",
    "alias": "pull MODEL --alias NAME",
}  # fmt: skip
FLAGS = {
    "--max-seq": ("--ctx-size", "--num-ctx", "--context"),
    "--max-tokens": ("--n-predict", "--predict", "--num-predict", "--max-new-tokens"),
    "--system": ("-sys", "--system-prompt"),
    "--prompt-file": ("--file",),
    "--weights": ("-hf", "--hf-repo"),
    "--draft-weights": ("-md", "--model-draft"),
    "--device": ("-ngl", "--gpu-layers", "--n-gpu-layers"),
    "--kv-type": ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"),
    "--schema": ("--json-schema",),
    "--grammar": ("--grammar-file",),
    "--special": ("-sp",),
    "--choice": ("--choices", "--labels"),
    "--alias": ("--name", "--as"),
}
# An option, a value of it that is valid or not, and what was probably meant.
NEAR_MISSES = (
    ("stop", r"(?s).*\\[nrt].*", "has a backslash, not a line break; in bash, write $'\\n'"),
    ("system", r"\d+", "looks like a seed, whose flag is --seed"),
    ("threads", r"\d*\.\d+", "looks like a temperature, whose flag is --temp"),
    ("format", r"(?i)json", "is a format of weights; for a reply in JSON, use --schema"),
)


def refuse_foreign_flags(words: Sequence[str], flags: Sequence[TyperOption]) -> None:
    """Before parsing, which would read `-sys TEXT` as `-s ys TEXT`."""
    ours = {name: flag for flag in flags for name in (*flag.opts, *flag.secondary_opts)}
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            return
        if word not in ours and re.fullmatch(r"-[qy]+\w", word):  # switches, and then a flag
            word = f"-{word[-1]}"
        if word in ours:
            if not ours[word].is_flag:
                next(remaining, None)
            continue
        name = word.partition("=")[0]
        meant = [flag for flag, theirs in FLAGS.items() if name in theirs]
        for flag in (*meant, f"-{name}", name.replace("_", "-").lower()):
            if flag in ours and flag.startswith("--") and name not in ours:
                raise UsageError(f"there is no flag {name}; use {flag}")


def check_near_misses(keywords: Mapping[str, Any]) -> None:
    match keywords.get("choice"):
        case str(label) | [str(label)] if re.fullmatch(r"[^,|]+([,|][^,|]+)+", label):
            raise UsageError(
                f"--choice {label:.80} is one label; give each its own: --choice a --choice b"
            )
    for name, pattern, hint in NEAR_MISSES:
        match keywords.get(name):
            case str(value) | [str(value)] if len(value) < 200 and re.fullmatch(pattern, value):
                log.warning("%s %s %s", flag_name(name), value, hint)


def with_sources(error: RlxError, values: Layer) -> str:
    """An error may name a flag that the user did not type."""
    message, named = spelled(error), options_named(error)
    for name, given in values.items():
        if name in named and given.origin == "setting":
            message += f" ({name} comes from {given.source}, which --no-settings ignores)"
        elif name in named and given.origin == "environment":
            message += f" ({name} comes from {given.source})"
    return message
