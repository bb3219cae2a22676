"""SentencePiece BPE with byte fallback, as in Llama 2."""

import struct
from functools import cached_property

from sentencepiece import SentencePieceProcessor

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.vocabulary import TokenType
from rlx_run.errors import RlxError
from rlx_run.text.tokenizer.base import Tokenizer

SPACE = "▁"


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, vocabulary: Metadata) -> None:
        super().__init__(vocabulary, adds_bos=True, bos=1, eos=2)
        self.adds_space = vocabulary.value("tokenizer.ggml.add_space_prefix", bool, True)
        self._bytes = {self._byte_id(byte): bytes([byte]) for byte in range(256)}

    def _encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._processor.EncodeAsIds(text)
        if len(self) in ids:
            raise RlxError("the text has a character that this vocabulary has no token for")
        return ids

    def _plain_bytes(self, token_id: int) -> bytes:
        return self._bytes.get(token_id) or self.spelling(token_id).replace(SPACE, " ").encode()

    @cached_property
    def _processor(self) -> SentencePieceProcessor:
        """The library takes only its own protobuf, so the vocabulary is written as one."""
        scores = self._per_token("tokenizer.ggml.scores", 0.0).tolist()
        has_bytes = None not in self._bytes
        pieces = []
        for i, (text, kind) in enumerate(zip(self._tokens, self._types.tolist(), strict=True)):
            if has_bytes and i in self._bytes:
                pieces.append(_piece(text, 0, TokenType.BYTE))
            elif kind == TokenType.NORMAL and text and self.id_of(self.spelling(i)) == i:
                pieces.append(_piece(text, scores[i], TokenType.NORMAL))
            else:  # `split` finds these; here they only hold their places
                pieces.append(_piece(b"<place %d>" % i, 0, TokenType.CONTROL))
        pieces.append(_piece(b"<no token>", 0, TokenType.UNKNOWN))
        trainer = _field(3, 2) + _field(35, has_bytes)  # model type BPE; byte fallback
        normalizer = _field(1, b"identity") + _field(3, 0) + _field(4, 0)  # add or drop no spaces
        try:
            return SentencePieceProcessor(
                model_proto=b"".join([*pieces, _field(2, trainer), _field(3, normalizer)])
            )
        except RuntimeError as error:
            raise self._damaged(str(error)) from None


def _piece(text: bytes, score: float, kind: TokenType) -> bytes:
    return _field(1, _field(1, text) + struct.pack("<BfBB", 2 << 3 | 5, score, 3 << 3, kind))


def _field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
