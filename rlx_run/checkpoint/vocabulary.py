"""Facts about vocabularies that both the file readers and the tokenizers need."""

import re
from dataclasses import dataclass
from enum import IntEnum


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# The way that turns are marked, whether or not a file calls such a token special.
MARKER = re.compile(r"<([|\N{FULLWIDTH VERTICAL LINE}])[^<>\n]+\1>")
# Ids of added tokens with a flag of Hugging Face's are listed under this, plus the flag's name.
FLAGS_KEY = "tokenizer.rlx.added."
ENDING_KEY = f"{FLAGS_KEY}ending"  # the ids that follow a text, which only embedding models use
JSON_KEY = "tokenizer.rlx.json"  # an encoder's whole tokenizer.json
# An architecture may give these for what its files leave unsaid. They are never written.
USUAL_PRE_TOKENIZER = "rlx.usual.pre_tokenizer"
USUAL_ENDING = "rlx.usual.ending"  # the spelling of the token that follows a text to embed
# Each control token takes the white space after it, except those listed under this key.
ALL_STRIP_BUT = "rlx.usual.all_strip_but"
SUPPRESSED_KEY = "tokenizer.ggml.suppress_tokens"  # ids that are never drawn
MAX_TOKENS = 1 << 22
PREFIX_SPACE_KEY = "tokenizer.rlx.add_prefix_space"  # of byte-level BPE; llama.cpp has none
MATCH_FLAGS = ("lstrip", "rstrip", "single_word", "normalized")


def added_type(spelling: str, is_special: bool) -> TokenType:
    is_control = is_special or MARKER.fullmatch(spelling)
    return TokenType.CONTROL if is_control else TokenType.USER_DEFINED


def piece_type(spelling: str) -> TokenType:
    """Of an ordinary piece of a SentencePiece vocabulary."""
    return TokenType.BYTE if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling) else TokenType.NORMAL


@dataclass(frozen=True)
class PreTokenizer:
    """How byte-level BPE cuts text into words. Each pattern subdivides the pieces before it."""

    patterns: tuple[str, ...]
    whole_words_first: bool = False  # a word that is a token is never built from merges
    adds_bos: bool = False


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
DIGIT = r"\p{N}"


def _words_with(digits: str, letters: str = r"\p{L}+", others: str = r"[^\s\p{L}\p{N}]") -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{letters}|{digits}"
        rf"| ?{others}+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words_with(digits: str, ending: str = "") -> str:
    return (
        rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+{ending}"
        rf"|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*{ending}"
        rf"|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_TEKKEN_WORDS = _cased_words_with(DIGIT)
_GPT4O_WORDS = _cased_words_with(DIGIT + "{1,3}", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?")
_LLAMA3_WORDS = _words_with(DIGIT + "{1,3}")
_QWEN35_WORDS = _words_with(DIGIT, r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{M}\p{N}]")

# By the values of `tokenizer.ggml.pre`. The first name of each is the one that `convert` writes.
_NAMED = {
    "llama-bpe llama3 llama-v3 falcon3": PreTokenizer((_LLAMA3_WORDS,), True, adds_bos=True),
    "smaug-bpe dbrx": PreTokenizer((_LLAMA3_WORDS,)),
    "qwen2 deepseek-r1-qwen megrez stablelm2": PreTokenizer((_words_with(DIGIT),)),
    "qwen35": PreTokenizer((_QWEN35_WORDS,)),
    "tekken pixtral": PreTokenizer((_TEKKEN_WORDS,), True, adds_bos=True),
    "gpt-4o": PreTokenizer((_GPT4O_WORDS,)),
    "gpt-2 olmo mpt roberta-bpe modern-bert": PreTokenizer((GPT2_WORDS,)),
    "smollm starcoder refact": PreTokenizer((DIGIT, GPT2_WORDS)),
    "default": PreTokenizer((r"[\p{P}\$\+<=>\^~\|]+", GPT2_WORDS, r"\p{N}+", "[0-9][0-9][0-9]")),
}
PRE_TOKENIZERS = {name: pre for names, pre in _NAMED.items() for name in names.split()}
