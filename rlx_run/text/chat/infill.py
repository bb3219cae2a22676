"""The prompt that has a model fill in the middle: what belongs between a prefix and a suffix."""

from collections.abc import Sequence
from typing import NamedTuple

from rlx_run.errors import Message, UsageError
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.tokenizer.base import Tokenizer


class Markers(NamedTuple):
    """The tokens before the prefix, the suffix and the middle, and before a file's name."""

    prefix: str
    suffix: str
    middle: str | None  # Without one, the suffix comes first, and the model continues the prefix.
    file: str = ""


FAMILIES = (
    Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>"),  # Qwen, Granite
    Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<file_sep>"),  # StarCoder
    Markers("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    Markers(*(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end"))),  # DeepSeek
    Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)


class RelatedFile(NamedTuple):
    name: str
    text: str


def markers_of(tokenizer: Tokenizer) -> Markers | None:
    def has_all(markers: Markers) -> bool:
        return all(tokenizer.id_of(one) is not None for one in markers[:3] if one)

    return next(filter(has_all, FAMILIES), None)


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, files: Sequence[RelatedFile] = ()
) -> Prompt:
    """The user's text stays text, even where it spells a marker."""
    if (markers := markers_of(tokenizer)) is None:
        raise UsageError(
            Message("this model has no tokens to fill in the middle, as {suffix} needs")
        )

    def marked(marker: str | None, text: str = "") -> list[int]:
        found = tokenizer.id_of(marker) if marker else None
        return ([] if found is None else [found]) + tokenizer.encode_within(text)

    ids = [i for name, text in files for i in marked(markers.file, f"{name}\n{text}\n")]
    ids += marked(markers.file, "\n") if files else []
    before = marked(markers.prefix) + (tokenizer.encode(prefix) if prefix else [])
    after = marked(markers.suffix, suffix)
    ids += before + after + marked(markers.middle) if markers.middle else after + before
    return Prompt(tokenizer, tokenizer.decode(ids, special=True), ids)
