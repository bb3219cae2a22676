"""Facts about vocabularies that both the file readers and the tokenizers need."""

from dataclasses import dataclass
from enum import IntEnum


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class PreTokenizer:
    """How byte-level BPE cuts text into words. Each pattern subdivides the pieces before it."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a word that is a token is never built from merges
    adds_bos: bool = False


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
DIGIT = r"\p{N}"


def _words_with(digits: str) -> str:
    return (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
        + digits
        + r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_LLAMA3 = PreTokenizer((_words_with(DIGIT + "{1,3}"),), whole_words_first=True, adds_bos=True)
_QWEN2 = PreTokenizer((_words_with(DIGIT),))

# By the value of `tokenizer.ggml.pre`. The first name of each is the one that `convert` writes.
PRE_TOKENIZERS = {
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "gpt-2": PreTokenizer((GPT2_WORDS,)),
    "smollm": PreTokenizer((DIGIT, GPT2_WORDS)),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
}
