"""The tokenizers of encoders, such as WordPiece and Unigram, by Hugging Face's library."""

import base64
import json
from typing import Any

import numpy as np
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, processors

from rlx_run.checkpoint.base import Metadata, string_table
from rlx_run.checkpoint.vocabulary import JSON_KEY, TokenType
from rlx_run.errors import RlxError, log
from rlx_run.native import core
from rlx_run.text.tokenizer.base import Tokenizer

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
PREFIX = "tokenizer.ggml."


class EncoderTokenizer(Tokenizer):
    def __init__(self, vocabulary: Metadata) -> None:
        try:
            whole = vocabulary.optional(JSON_KEY, str)
            self._library = tokenizers.Tokenizer.from_str(whole) if whole else _built(vocabulary)
            self._library.no_padding()
            self._library.no_truncation()
            self._library.encode_special_tokens = True  # their spellings stay text
            self._size: int = self._library.get_vocab_size()
            self._frames = self._library.encode("a"), self._library.encode("a", "a")
        except RlxError:
            raise
        except Exception as error:  # the library raises nothing more specific
            raise RlxError(f"the tokenizer of {vocabulary.source} is damaged: {error}") from None
        super().__init__(Metadata(vocabulary.source), adds_bos=False)

    def __len__(self) -> int:
        return self._size

    def frame(self, count: int) -> tuple[list[list[int]], bool]:
        """The ids before, between and after one or two texts, and whether the second has its own
        segment."""
        example, parts, previous = self._frames[count - 1], [list[int]()], None
        for token_id, text in zip(example.ids, example.sequence_ids, strict=True):
            if text is None:
                parts[-1].append(token_id)
            elif text != previous:
                parts.append([])
            previous = text
        return parts, any(example.type_ids)

    def as_gguf(self, rows: int) -> dict[str, Any]:
        """The keys from which llama.cpp makes the same tokenizer. It wants a token for each row."""
        spec = json.loads(self._library.to_str())
        model, tokens = spec["model"], [self.spelling(i) for i in range(len(self))]
        spare = range(len(tokens), rows)
        special = {token["id"] for token in spec["added_tokens"] if token["special"]}
        if model["type"] == "WordPiece":
            tokens = [
                text if i in special else text[2:] if text.startswith("##") else SPACE + text
                for i, text in enumerate(tokens)
            ]
            keys = {"model": "bert", "unknown_token_id": model["vocab"][model["unk_token"]]}
        elif model["type"] == "Unigram" and (
            table := (spec["normalizer"] or {}).get("precompiled_charsmap")
        ):
            keys = {"model": "t5", "unknown_token_id": model["unk_id"], "add_space_prefix": True}
            keys["scores"] = np.full(rows, -1e4, np.float32)
            keys["scores"][: len(model["vocab"])] = [score for _, score in model["vocab"]]
            keys["precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), np.uint8)
            keys |= {"remove_extra_whitespaces": True, "add_bos_token": True, "add_eos_token": True}
        else:
            log.warning("only rlx-run can read this model's tokenizer from a GGUF")
            return {}
        (first, *_), (*_, last) = self.frame(1)[0]
        types = [TokenType.CONTROL if i in special else TokenType.NORMAL for i in range(len(self))]
        tokens += (f"[PAD{i}]" for i in spare)
        types += [TokenType.UNUSED] * len(spare)
        keys |= {"tokens": string_table(tokens), "token_type": np.array(types, np.int32)}
        keys |= {
            "bos_token_id": first,
            "seperator_token_id": last,
            "eos_token_id": last,
            "token_type_count": 2,
        }
        return {PREFIX + key: value for key, value in keys.items()}

    def spelling(self, token_id: int | None) -> str:
        return "" if token_id is None else self._library.id_to_token(token_id) or ""

    def _encode_plain(self, text: str) -> list[int]:
        ids: list[int] = self._library.encode(text, add_special_tokens=False).ids
        return ids

    def _plain_bytes(self, token_id: int) -> bytes:
        return self.spelling(token_id).encode()


def _built(vocabulary: Metadata) -> tokenizers.Tokenizer:
    """From llama.cpp's keys."""

    def token_id(*roles: str, usual: int) -> int:
        stated = (vocabulary.optional(f"{PREFIX}{role}_token_id", int) for role in roles)
        return next((found for found in stated if found is not None), usual)

    tokens = [text.decode() for text in vocabulary.value(f"{PREFIX}tokens", core.StringTable)]
    types = vocabulary.value(f"{PREFIX}token_type", np.ndarray, np.ones(len(tokens))).tolist()
    if vocabulary[f"{PREFIX}model"] == "bert":
        tokens = [
            text[1:] if text.startswith(SPACE) else text if _is_marker(text, kind) else f"##{text}"
            for text, kind in zip(tokens, types, strict=True)
        ]
        unknown, ids = tokens[token_id("unknown", usual=100)], {t: i for i, t in enumerate(tokens)}
        built = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=unknown))
        # A file says only by its tokens whether its model tells capitals apart.
        is_uncased = vocabulary.value(f"{PREFIX}normalizer.lowercase", bool, "A" not in ids)
        strips = vocabulary.optional(f"{PREFIX}normalizer.strip_accents", bool)
        built.normalizer = normalizers.BertNormalizer(lowercase=is_uncased, strip_accents=strips)
        built.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        first, last = token_id("cls", "bos", usual=101), token_id("seperator", usual=102)
        built.post_processor = processors.BertProcessing(
            (tokens[last], last), (tokens[first], first)
        )
        return built
    scores = vocabulary.value(f"{PREFIX}scores", np.ndarray).tolist()
    pieces = list(zip(tokens, scores, strict=True))
    built = tokenizers.Tokenizer(models.Unigram(pieces, token_id("unknown", usual=3)))
    if (table := vocabulary.optional(f"{PREFIX}precompiled_charsmap", np.ndarray)) is not None:
        built.normalizer = normalizers.Precompiled(table.tobytes())
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    first, last = token_id("bos", usual=0), token_id("eos", usual=2)
    built.post_processor = processors.RobertaProcessing(
        (tokens[last], last), (tokens[first], first)
    )
    return built


def _is_marker(text: str, kind: int) -> bool:
    return kind != TokenType.NORMAL or (len(text) > 2 and text[0] + text[-1] == "[]")
