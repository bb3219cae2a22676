"""What a command's arguments mean: a model, and for some commands a prompt after it."""

import os
from collections.abc import Collection
from contextlib import suppress

from rlx_run.errors import RlxError, UsageError
from rlx_run.files import expanded
from rlx_run.options.base import did_you_mean
from rlx_run.options.settings import ALIAS_NAME, Layer, Settings, Value
from rlx_run.options.types import OptionType

ARGUMENTS = {"weights": "[MODEL]", "prompt": "[PROMPT]", "text": "[TEXT]..."}
QUOTES = "put quotes around text that has spaces"


def usage(options: Collection[str]) -> str:
    return " ".join([*(ARGUMENTS[name] for name in _taken(options)), "[OPTIONS]"])


def values(
    words: list[str], options: Collection[str], flags: Layer, has_model: bool, settings: Settings
) -> Layer:
    """`has_model` says whether a flag, the environment or a setting names one."""
    taken = _taken(options)
    if "text" in taken:
        return _model_and_texts(words, flags, has_model, settings)
    if extra := words[len(taken) :]:
        hint = QUOTES if "prompt" in taken else "--help shows which flag takes it"
        raise UsageError(f"there is an extra argument, {extra[0]!r:.80}; {hint}")
    if words and "weights" not in flags:
        _refuse_misspelt_alias(words[0], settings)
    names = taken[: len(words)]
    if len(words) == 1 and "prompt" in taken and _is_prompt(words[0], flags, has_model, settings):
        names = ["prompt"]
    for name, word in zip(names, words, strict=True):
        if name in flags:
            what, hint = (
                ("prompt", QUOTES) if name == "prompt" else ("model", "a prompt goes after -p")
            )
            raise UsageError(
                f"the {what} is given twice, by --{name} and as the argument {word!r:.80}; {hint}"
            )
    return {
        name: Value(word, "the argument", "argument")
        for name, word in zip(names, words, strict=True)
    }


def with_choices(words: list[str], flag: str, kind: OptionType) -> list[str]:
    """Gives the flag its usual choice wherever none of them follows it."""
    following = [word.lower() for word in (*words[1:], "")]
    end = words.index("--") if "--" in words else len(words)
    return [
        f"{flag}={kind.alone}"
        if word == flag and at < end and following[at] not in kind.choices
        else word
        for at, word in enumerate(words)
    ]


def _model_and_texts(words: list[str], flags: Layer, has_model: bool, settings: Settings) -> Layer:
    from rlx_run.checkpoint.detect import HUB_NAME

    found = Layer()
    if words and "weights" not in flags:
        _refuse_misspelt_alias(first := words[0], settings)
        if HUB_NAME.fullmatch(first) or not _is_prompt(first, flags, has_model, settings):
            found["weights"], words = Value(first, "the argument", "argument"), words[1:]
    if file := next(filter(os.path.isfile, words), None):
        raise UsageError(f"{file} could be a file or a text; put --input or --text before it")
    if words and "text" in flags:
        raise UsageError("texts are given both by --text and as arguments; use one way")
    return found | ({"text": Value(words, "the arguments", "argument")} if words else {})


def _taken(options: Collection[str]) -> list[str]:
    return [name for name in ARGUMENTS if name in options]


def _refuse_misspelt_alias(word: str, settings: Settings) -> None:
    """Beside a default model, it would become the prompt."""
    is_known = settings.alias(word) or os.path.exists(word)  # noqa: PTH110 - never raises
    if (
        ALIAS_NAME.fullmatch(word)
        and not is_known
        and (hint := did_you_mean(word, settings.aliases))
    ):
        raise UsageError(f"{word} is not an alias{hint} If it is text, name the model first")


def _is_prompt(word: str, flags: Layer, has_model: bool, settings: Settings) -> bool:
    from rlx_run.checkpoint.detect import HUB_NAME

    if settings.alias(word) or _is_weights_file(word):
        return False
    if not has_model:  # a sentence is then refused for the lack of one, and not as a missing file
        return len(word.split()) > 1 and not os.path.exists(word)  # noqa: PTH110 - never raises
    if HUB_NAME.fullmatch(word) and "weights" not in flags:
        if flags.keys() & {"prompt", "prompt_ids"}:
            return False
        raise UsageError(f"{word} could be a model or a prompt; put -m or -p before it")
    return True


def _is_weights_file(word: str) -> bool:
    """A mistyped name counts too, so that it is an error and never becomes the prompt."""
    from rlx_run.checkpoint.detect import WEIGHT_SUFFIXES, format_of, weights_in

    if word.lower().endswith(WEIGHT_SUFFIXES) and len(word.split()) == 1:
        return True
    with suppress(RlxError, OSError, ValueError):
        path = expanded(word)
        return bool(word and (weights_in(path, None) if path.is_dir() else format_of(path)))
    return False
