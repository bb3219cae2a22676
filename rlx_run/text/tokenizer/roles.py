"""Decides what each token is, whichever file described it: control, end of turn, how it matches.

Files disagree, and often call a turn's marker ordinary text, which a user could then spell.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property

import numpy as np

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.vocabulary import (
    ALL_STRIP_BUT,
    FLAGS_KEY,
    MARKER,
    MATCH_FLAGS,
    TokenType,
    added_type,
)
from rlx_run.native import core

# Files often declare only one of their end tokens.
END_SPELLINGS = (
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<end_of_turn>", "</s>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<turn|>",
    "<|tool_response>", "<|return|>", "<|call|>",
)  # fmt: skip
TURN_SPELLINGS = (
    "<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>",
    "<start_of_turn>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "<|turn>",
    "<|tool>", "<tool|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", "<|channel>",
    "<channel|>",
)  # fmt: skip
# Some vocabularies have these as ordinary text: Qwen's has "</s>", and Gemma's uses it in HTML.
ALSO_TEXT = ("</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]")
CONTROL_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file may name an everyday token, such as a newline, as its end or its padding. That stays text.
TAG = re.compile(r"<.+>|\[.+\]")
WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")  # Unicode's, for `single_word`
SPACES = "".join(filter(str.isspace, map(chr, [*range(9, 14), *range(32, 0x3001)])))


class TokenRoles:
    def __init__(
        self,
        vocabulary: Metadata,
        tokens: core.StringTable,
        types: np.ndarray,
        bos_id: int | None,
        end_ids: Collection[int],
    ) -> None:
        """`types` and `end_ids` are as the file states them."""
        self._tokens, self.types = tokens, types
        self._composes = vocabulary.value("tokenizer.rlx.nfc", bool, False)
        self._flagged = {
            flag: set(vocabulary.value(FLAGS_KEY + flag, np.ndarray, np.array([])).tolist())
            for flag in (*MATCH_FLAGS, "special")
        }
        template = vocabulary.value("tokenizer.chat_template", str, "")
        unused = self._ids_of(spelling for spelling in ALSO_TEXT if spelling not in template)
        text = {i for i in unused if types[i] == TokenType.NORMAL}
        if self._ids_of(["<end_of_turn>", "<turn|>"]):  # Gemma's HTML tags are added tokens
            text |= self._ids_of(["</s>"])
        ends = {*end_ids, *self._ids_of(END_SPELLINGS) - text}
        if self._ids_of(["<turn|>"]):
            ends |= self._ids_of(["<eos>"])
        if self._ids_of(["<|return|>"]):  # In Harmony, one reply has several messages.
            ends -= self._ids_of(["<|end|>"])
        self.end_ids = frozenset(ends)

        markers = (match[0] for match in MARKER.finditer(template))
        declared = {bos_id, *end_ids, *self._flagged["special"]}
        controls = self._ids_of([*END_SPELLINGS, *TURN_SPELLINGS, *markers]) - text
        controls |= set(filter(self._is_tag, self._in_range(declared)))
        for spelling, i in self._with_types(TokenType.USER_DEFINED).items():
            types[i] = added_type(spelling, is_special=False)
        types[[i for i in controls if types[i] != TokenType.UNKNOWN]] = TokenType.CONTROL
        plain = vocabulary.optional(ALL_STRIP_BUT, tuple)
        is_sentence_piece = vocabulary.get("tokenizer.ggml.model") == "llama"
        if plain and is_sentence_piece and not self._flagged["special"]:
            self._flagged["rstrip"] = set(self.control_ids.values()) - self._ids_of(plain)

    @cached_property
    def control_ids(self) -> dict[str, int]:
        return self._with_types(*CONTROL_TYPES)

    def split(self, text: str, special: bool) -> list[str | int]:
        """As in Hugging Face's tokenizers, `normalized` tokens are found after the others."""
        first, later = self._user_defined
        parts = list(self._cut(text, first | self.control_ids if special else first))
        if not later:
            return parts
        return [
            piece
            for part in parts
            for piece in ([part] if isinstance(part, int) else self._cut(self._normal(part), later))
        ]

    @cached_property
    def _user_defined(self) -> tuple[dict[str, int], dict[str, int]]:
        first, later = {}, {}
        for spelling, i in self._with_types(TokenType.USER_DEFINED).items():
            if i in self._flagged["normalized"]:
                later[self._normal(spelling)] = i
            else:
                first[spelling] = i
        return first, later

    def _cut(self, text: str, added: dict[str, int]) -> Iterator[str | int]:
        present = sorted(spelled_in(text, added), key=len, reverse=True)
        done, flagged = 0, self._flagged
        for match in re.finditer("|".join(map(re.escape, present)), text) if present else ():
            (start, end), token_id = match.span(), added[match[0]]
            around = text[max(start - 1, 0) : start] + text[end : end + 1]
            if token_id in flagged["single_word"] and any(map(_is_of_a_word, around)):
                continue
            before = text[done:start]
            if before := before.rstrip(SPACES) if token_id in flagged["lstrip"] else before:
                yield before
            yield token_id
            done = max(done, end)
            while token_id in flagged["rstrip"] and done < len(text) and text[done] in SPACES:
                done += 1
        if done < len(text):
            yield text[done:]

    def _normal(self, text: str) -> str:
        return unicodedata.normalize("NFC", text) if self._composes else text

    def _ids_of(self, spellings: Iterable[str]) -> set[int]:
        return {i for i in map(self._tokens.find, spellings) if i >= 0}

    def _in_range(self, ids: Iterable[int | None]) -> Iterator[int]:
        return (i for i in ids if type(i) is int and 0 <= i < len(self._tokens))

    def _is_tag(self, token_id: int) -> bool:
        return bool(TAG.fullmatch(self._spelling(token_id)))

    def _spelling(self, token_id: int) -> str:
        return self._tokens[token_id].decode(errors="replace")

    def _with_types(self, *kinds: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(np.any([self.types == kind.value for kind in kinds], axis=0)).tolist()
        return {spelling: i for i in ids if (spelling := self._spelling(i))}


def _is_of_a_word(character: str) -> bool:
    return unicodedata.category(character).startswith(WORD_CATEGORIES)


def spelled_in(text: str, spellings: Collection[str]) -> list[str]:
    """Hundreds of them begin alike, so one search rules most of them out."""
    starts = {start for start in {spelling[:3] for spelling in spellings} if start in text}
    return [spelling for spelling in spellings if spelling[:3] in starts and spelling in text]
