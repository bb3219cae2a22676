"""What all tokenizers share: encoding around added tokens, the start token, and decoding."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from rlx_run.checkpoint.base import Metadata, string_table
from rlx_run.checkpoint.vocabulary import SUPPRESSED_KEY, TokenType
from rlx_run.errors import RlxError
from rlx_run.native import core
from rlx_run.text.tokenizer.roles import CONTROL_TYPES, TokenRoles

MAX_TEXT_LENGTH = 8_000_000  # characters: sixty for each token of a 131,072-token context
REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))

if TYPE_CHECKING:
    from rlx_run.model.vision.base import ImageEncoder


class Tokenizer(ABC):
    # Whether encoding puts a space before the text, which decoding then drops.
    adds_space = False
    # Gives the model's encoder, or says why there is none. Its source sets this.
    image_encoder: Callable[[], "ImageEncoder"]

    def __init__(
        self, vocabulary: Metadata, adds_bos: bool, bos: int | None = None, eos: int | None = None
    ) -> None:
        """The arguments after the first are defaults, for keys that the vocabulary lacks."""
        self._vocabulary = vocabulary
        self._tokens = vocabulary.value("tokenizer.ggml.tokens", core.StringTable, string_table([]))
        self.chat_template = vocabulary.optional("tokenizer.chat_template", str)
        self.tool_template = vocabulary.optional("tokenizer.chat_template.tool_use", str)
        # A built-in one, for a conversation. Unlike the model's own, it leaves a lone prompt be.
        self.implied_template = vocabulary.optional("tokenizer.rlx.implied_template", str)
        self._space_at_start_only = vocabulary.value(
            "tokenizer.rlx.space_at_start_only", bool, False
        )
        self.adds_bos = vocabulary.value("tokenizer.ggml.add_bos_token", bool, adds_bos)
        self.bos_id, self.eos_id = self._declared("bos", bos), self._declared("eos", eos)
        listed = vocabulary.value("tokenizer.ggml.eos_token_ids", np.ndarray, np.array([]))
        ends = {self.eos_id, self._declared("eot"), self._declared("eom"), *listed.tolist()}
        self._roles = TokenRoles(
            vocabulary,
            self._tokens,
            self._per_token("tokenizer.ggml.token_type", TokenType.NORMAL.value),
            self.bos_id,
            {self._checked(i, "end") for i in ends if i is not None},
        )
        self._types, self.end_ids = self._roles.types, self._roles.end_ids

    def __len__(self) -> int:
        return len(self._tokens)

    def encode(self, text: str, special: bool = False) -> list[int]:
        """The ids of the text alone. Spellings of control tokens stay text unless `special`."""
        return self.encode_parts(self.split(text, special))

    def encode_within(self, text: str) -> list[int]:
        """As part of a longer text, and so with no space put before it."""
        parts = self.split(text, special=False)
        return [i for p in parts for i in ([p] if isinstance(p, int) else self._encode_plain(p))]

    def encode_exactly(self, text: str) -> list[int]:
        """As `encode_within`, but byte by byte if those ids would read as another text."""
        ids, data = self.encode_within(text), text.encode()
        if b"".join(map(self.token_bytes, ids)) == data:
            return ids
        found = [self._byte_id(byte) for byte in data]
        if None in found:
            raise RlxError(f"this vocabulary cannot spell {text!r:.40}")
        return found  # type: ignore[return-value]

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The text of a whole sequence. Control tokens are left out unless `special`."""
        data = b"".join(self.token_bytes(i) for i in ids if special or not self.is_control(i))
        return data.removeprefix(b" " if self.adds_space else b"").decode(errors="replace")

    def split(self, text: str, special: bool) -> list[str | int]:
        """Plain text, and between it the ids of added tokens, which are never cut up."""
        if len(text) > MAX_TEXT_LENGTH:
            raise RlxError(
                f"the text has {len(text):,} characters; the limit is {MAX_TEXT_LENGTH:,}"
            )
        check_unicode(text)
        return self._roles.split(text, special)

    def encode_parts(self, parts: Iterable[str | int]) -> list[int]:
        ids: list[int] = []
        for part in parts:
            ids += (
                [part] if isinstance(part, int) else self._encode_plain(self._spaced(part, not ids))
            )
        return ids

    def with_bos(self, ids: list[int]) -> list[int]:
        """Starts with the start token, once, if this model wants one."""
        wanted = self.adds_bos and ids[:1] != [self.bos_id]
        return [self.bos_id, *ids] if wanted and self.bos_id is not None else ids

    def token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text. It may be part of a character."""
        if (
            not 0 <= token_id < len(self)
            or (kind := self._types.item(token_id)) == TokenType.UNUSED
        ):
            return b""  # embeddings often have spare rows
        if kind in (*CONTROL_TYPES, TokenType.USER_DEFINED):
            return self._tokens[token_id]
        return self._plain_bytes(token_id)

    def piece(self, token_id: int) -> str:
        """The same for display, with any part of a character as an escape."""
        return self.token_bytes(token_id).decode(errors="backslashreplace")

    def is_control(self, token_id: int) -> bool:
        return 0 <= token_id < len(self) and self._types.item(token_id) in CONTROL_TYPES

    def spelling(self, token_id: int | None) -> str:
        """A token as the vocabulary writes it."""
        return "" if token_id is None else self._tokens[token_id].decode(errors="replace")

    def id_of(self, spelling: str) -> int | None:
        found = self._tokens.find(spelling)
        return found if found >= 0 else None

    @property
    def control_ids(self) -> dict[str, int]:
        return self._roles.control_ids

    @property
    def suppressed_ids(self) -> list[int]:
        """Those that its model's makers say never to draw."""
        listed = self._vocabulary.value(SUPPRESSED_KEY, np.ndarray, np.array([])).tolist()
        return [self._checked(i, "suppressed") for i in listed]

    @property
    def reasoning_tags(self) -> tuple[str, str]:
        """What its model opens and closes its reasoning with."""
        own = (tags for tags in REASONING_TAGS if self.id_of(tags[1]) is not None)
        return next(own, REASONING_TAGS[0])

    def first_difference(self, other: "Tokenizer") -> int | None:
        """An ordinary token that the other spells differently, or lacks."""
        spellings = zip_longest(self._tokens, other._tokens)
        for token_id in (at for at, (ours, theirs) in enumerate(spellings) if ours != theirs):
            owners = (one for one in (self, other) if token_id < len(one))
            if any(one._types.item(token_id) == TokenType.NORMAL for one in owners):
                return token_id
        return None

    def named_tokens(self) -> dict[str, str]:
        """The variables that Transformers gives a chat template."""
        found = {"bos_token": self.spelling(self.bos_id), "eos_token": self.spelling(self.eos_id)}
        for name, role in (("pad_token", "padding"), ("unk_token", "unknown")):
            token_id = self._vocabulary.optional(f"tokenizer.ggml.{role}_token_id", int)
            if token_id is not None and 0 <= token_id < len(self):
                found[name] = self.spelling(token_id)
        return found

    def _spaced(self, text: str, at_start: bool) -> str:
        if self._space_at_start_only and (not at_start or text.startswith(" ")):
            return text
        return " " + text if self.adds_space else text

    @abstractmethod
    def _encode_plain(self, text: str) -> list[int]: ...

    @abstractmethod
    def _plain_bytes(self, token_id: int) -> bytes: ...

    def _byte_id(self, byte: int) -> int | None:
        return self.id_of(f"<0x{byte:02X}>")

    def _per_token(self, key: str, default: float) -> np.ndarray:
        values = self._vocabulary.value(key, np.ndarray, np.full(len(self), default))
        if len(values) != len(self):
            raise self._damaged(f"it has {len(self)} tokens, but {len(values)} of {key}")
        return values.copy()

    def _declared(self, role: str, default: int | None = None) -> int | None:
        found = self._vocabulary.optional(f"tokenizer.ggml.{role}_token_id", int)
        token_id = (
            default if found in (None, -1, 2**32 - 1) else found
        )  # converters write "none" so
        return None if token_id is None else self._checked(token_id, role)

    def _checked(self, token_id: int, role: str) -> int:
        if type(token_id) is not int or token_id < 0 or token_id >= len(self) > 0:
            raise self._damaged(
                f"its {role} token, {token_id}, is not among its {len(self)} tokens"
            )
        return token_id

    def _damaged(self, why: str) -> RlxError:
        return RlxError(f"the vocabulary of {self._vocabulary.source} is damaged: {why}")


def check_unicode(text: str) -> None:
    if lone := re.search("[\ud800-\udfff]", text):
        raise RlxError(f"the text is not valid UTF-8, at character {lone.start()}")
