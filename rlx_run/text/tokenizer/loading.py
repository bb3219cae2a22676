"""Picks the tokenizer that a vocabulary asks for."""

from rlx_run.checkpoint.base import Metadata
from rlx_run.checkpoint.vocabulary import JSON_KEY
from rlx_run.errors import Message, RlxError
from rlx_run.text.tokenizer.base import Tokenizer

ENCODER_KINDS = ("bert", "t5")  # WordPiece and Unigram


class IdsOnly(Tokenizer):
    """For weights that come without a vocabulary: takes ids, and writes them as numbers."""

    def token_bytes(self, token_id: int) -> bytes:
        return self._plain_bytes(token_id)

    def _encode_plain(self, text: str) -> list[int]:
        source = self._vocabulary.source
        raise RlxError(
            Message("{} has no tokenizer; name one with {tokenizer}, or use {prompt_ids}", source)
        )

    def _plain_bytes(self, token_id: int) -> bytes:
        return b"<%d>" % token_id


def load_tokenizer(vocabulary: Metadata) -> Tokenizer:
    if JSON_KEY in vocabulary or vocabulary.optional("tokenizer.ggml.model", str) in ENCODER_KINDS:
        from rlx_run.text.tokenizer.encoders import EncoderTokenizer

        return EncoderTokenizer(vocabulary)
    if "tokenizer.ggml.tokens" not in vocabulary:
        return IdsOnly(vocabulary, adds_bos=False)
    match vocabulary.value("tokenizer.ggml.model", str):
        case "gpt2":
            from rlx_run.text.tokenizer.byte_bpe import ByteBpeTokenizer

            return ByteBpeTokenizer(vocabulary)
        case "llama":
            from rlx_run.text.tokenizer.sentence_piece import SentencePieceTokenizer

            return SentencePieceTokenizer(vocabulary)
        case "gemma4":
            from rlx_run.text.tokenizer.ranked_pieces import RankedPiecesTokenizer

            return RankedPiecesTokenizer(vocabulary)
        case other:
            raise RlxError(
                f"{vocabulary.source} has a tokenizer of the kind {other!r}; "
                "those supported are gpt2 (byte-level BPE), llama (SentencePiece), gemma4, "
                "bert (WordPiece) and t5 (Unigram)"
            )
