"""Gemma 4's BPE. Its tokens are spelled as SentencePiece's are, but merged by a list of rules."""

import re

from rlx_run.checkpoint.base import Metadata
from rlx_run.native import core
from rlx_run.text.tokenizer.sentence_piece import SPACE, SentencePieceTokenizer


class RankedPiecesTokenizer(SentencePieceTokenizer):
    def __init__(self, vocabulary: Metadata) -> None:
        super().__init__(vocabulary)
        self.adds_space, self.adds_bos = (
            False,
            True,
        )  # Early files say that it needs no start token.
        self._merges = vocabulary.value("tokenizer.ggml.merges", core.StringTable)

    def _encode_plain(self, text: str) -> list[int]:
        """No rule joins a line break with anything else, so each line is merged alone."""
        text, ids = text.replace(" ", SPACE), []
        unknown = {character for character in set(text) if self.id_of(character) is None}
        cuts = f"[{re.escape(''.join(unknown))}]|\n+" if unknown else "\n+"
        for part in filter(None, re.split(f"({cuts})", text)):
            if part in unknown:
                ids += [self._tokens.find(f"<0x{byte:02X}>") for byte in part.encode()]
            else:
                ids += core.merge_pairs([part], self._tokens, self._merges, False)
        if -1 in ids:
            raise self._damaged("it lacks a token for a byte, or for the result of a merge")
        return ids
