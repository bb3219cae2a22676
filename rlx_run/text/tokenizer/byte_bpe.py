"""Byte-level BPE, as in Llama 3, Qwen and SmolLM2."""

import unicodedata
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, islice

import regex

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.vocabulary import PRE_TOKENIZERS, PREFIX_SPACE_KEY, USUAL_PRE_TOKENIZER
from rlx_run.errors import Message, RlxError, UsageError
from rlx_run.native import core
from rlx_run.text.tokenizer.base import Tokenizer

# Vocabularies spell each byte as a visible letter: itself if it can be, or else one from 256 up.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_INVISIBLE = sorted(set(range(256)) - set(_VISIBLE))
LETTERS = {b: chr(b) for b in _VISIBLE} | {b: chr(256 + i) for i, b in enumerate(_INVISIBLE)}
_BYTES = {letter: bytes([byte]) for byte, letter in LETTERS.items()}
WORDS_AT_ONCE = 10_000  # which bounds the memory, and how long the GIL is held
# Older GGUFs do not name their pre-tokenizer. These tokens tell the families apart.
FAMILY_TOKENS = {
    "llama-bpe": ("<|begin_of_text|>", "<|end_of_text|>"),
    "smollm": ("<|im_start|>", "<repo_name>"),
}


class ByteBpeTokenizer(Tokenizer):
    def __init__(self, vocabulary: Metadata) -> None:
        name = _pre_tokenizer_name(vocabulary)
        if name not in PRE_TOKENIZERS:
            raise RlxError(
                f"{vocabulary.source} has the pre-tokenizer {name!r}; "
                f"those supported are {', '.join(PRE_TOKENIZERS)}"
            )
        self._pre = PRE_TOKENIZERS[name]
        super().__init__(vocabulary, self._pre.adds_bos)
        self._merges = vocabulary.value("tokenizer.ggml.merges", core.StringTable)
        self.adds_space = vocabulary.value(PREFIX_SPACE_KEY, bool, False)
        self._composes = vocabulary.value("tokenizer.rlx.nfc", bool, False)
        self._whole_words_first = vocabulary.value(
            "tokenizer.rlx.ignore_merges", bool, self._pre.whole_words_first
        )
        self._missing = {byte for byte, letter in LETTERS.items() if self.id_of(letter) is None}

    @cached_property
    def _splitters(self) -> list[regex.Pattern[str]]:
        return [regex.compile(f"({pattern})") for pattern in self._pre.patterns]

    def _spaced(self, text: str, at_start: bool) -> str:
        return text if text.startswith(" ") else super()._spaced(text, at_start)

    def _encode_plain(self, text: str) -> list[int]:
        text = unicodedata.normalize("NFC", text) if self._composes else text
        if not self._missing.isdisjoint(text.encode()):
            odd = next(x for x in text if not self._missing.isdisjoint(x.encode()))
            raise UsageError(f"this vocabulary has no token for the character U+{ord(odd):04X}")
        words: Iterator[str] = iter([text])
        for splitter in self._splitters:
            words = filter(None, chain.from_iterable(map(splitter.splititer, words)))
        ids = []
        while some := list(islice(words, WORDS_AT_ONCE)):
            spelled = [word.encode().decode("latin-1").translate(LETTERS) for word in some]
            ids += core.merge_pairs(spelled, self._tokens, self._merges, self._whole_words_first)
        if -1 in ids:
            raise self._damaged("one of its merges makes a token that it lacks")
        return ids

    def _byte_id(self, byte: int) -> int | None:
        return self.id_of(LETTERS[byte])

    def _plain_bytes(self, token_id: int) -> bytes:
        return b"".join([_BYTES.get(x) or x.encode() for x in self.spelling(token_id)])


def _pre_tokenizer_name(vocabulary: Metadata) -> str:
    if (stated := vocabulary.optional("tokenizer.ggml.pre", str)) not in (None, "default"):
        return stated
    tokens = vocabulary.value("tokenizer.ggml.tokens", core.StringTable)
    known = [name for name, own in FAMILY_TOKENS.items() if min(map(tokens.find, own)) >= 0]
    usual = vocabulary.optional(USUAL_PRE_TOKENIZER, str) or stated
    if (name := next(iter(known), usual)) is None:
        raise RlxError(
            Message(
                "{} does not name its pre-tokenizer (tokenizer.ggml.pre); pass {tokenizer} the "
                "model's tokenizer.json",
                vocabulary.source,
            )
        )
    return name
