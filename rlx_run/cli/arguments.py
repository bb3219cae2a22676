"""What a command's arguments mean: a model, and for some commands a prompt after it."""

import os
from collections.abc import Collection
from contextlib import suppress

from rlx_run.errors import RlxError, UsageError, log
from rlx_run.files import expanded
from rlx_run.settings import Layer, Settings, Value

ARGUMENT = "the argument"
QUOTES = "put quotes around text that has spaces"


def usage(options: Collection[str]) -> str:
    return ("", "[MODEL] ", "[MODEL] [PROMPT] ")[_most(options)] + "[OPTIONS]"


def values(
    words: list[str], options: Collection[str], flags: Layer, has_model: bool, settings: Settings
) -> Layer:
    """`has_model` says whether a flag, the environment or a setting names one."""
    if len(words) > (most := _most(options)):
        hint = QUOTES if most != 1 else f"each other value follows its flag, and {QUOTES}"
        raise UsageError(f"there is an extra argument, {words[most]!r:.80}; {hint}")
    names = ["weights", "prompt"][: len(words)]
    if len(words) == 1 and most == 2 and _is_prompt(words[0], flags, has_model, settings):
        names = ["prompt"]
    for name, word in zip(names, words, strict=True):
        if name in flags:
            what = "model" if name == "weights" else name
            raise UsageError(
                f"the {what} is given twice, by --{name} and as the argument {word!r:.80}; {QUOTES}"
            )
    return {name: Value(word, ARGUMENT) for name, word in zip(names, words, strict=True)}


def _most(options: Collection[str]) -> int:
    return ("weights" in options) + ("prompt" in options)


def _is_prompt(word: str, flags: Layer, has_model: bool, settings: Settings) -> bool:
    from rlx_run.checkpoint.locate import HUB_NAME

    if settings.alias(word) or _is_weights_file(word):
        return False
    if not has_model:  # a sentence is then refused for the lack of one, and not as a missing file
        return len(word.split()) > 1 and not os.path.exists(word)  # noqa: PTH110 - never raises
    if HUB_NAME.fullmatch(word) and "weights" not in flags:
        if flags.keys() & {"prompt", "prompt_ids"}:
            return False
        log.warning("%s is taken as the prompt; to run it as the model, pass --model", word)
    return True


def _is_weights_file(word: str) -> bool:
    """A mistyped name counts too, so that it is an error and never becomes the prompt."""
    from rlx_run.checkpoint.detect import format_of, weights_in
    from rlx_run.checkpoint.locate import WEIGHT_SUFFIXES

    if word.lower().endswith(WEIGHT_SUFFIXES) and len(word.split()) == 1:
        return True
    with suppress(RlxError, OSError, ValueError):
        path = expanded(word)
        return bool(word and (weights_in(path, None) if path.is_dir() else format_of(path)))
    return False
