"""Hugging Face tokenizer files, said in GGUF's `tokenizer.*` keys."""

from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint import hf_gemma3
from rlx_run.checkpoint.base import Metadata, string_table
from rlx_run.checkpoint.hf_settings import Settings
from rlx_run.checkpoint.vocabulary import (
    DIGIT,
    ENDING_KEY,
    FLAGS_KEY,
    GPT2_WORDS,
    JSON_KEY,
    MATCH_FLAGS,
    PRE_TOKENIZERS,
    TokenType,
    added_type,
    piece_type,
)
from rlx_run.errors import RlxError, log
from rlx_run.files import accessing, read_json_object, read_text

# A SentencePiece model comes first: it has the true scores, which tokenizer.json only implies.
TOKENIZER_FILES = ("tokenizer.model", "tokenizer.json")
MAX_TOKENS = 1 << 22
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


@dataclass
class Pieces:
    tokens: dict[int, tuple[str, TokenType]] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)
    added: list[dict[str, Any]] = field(default_factory=list)  # as tokenizer.json lists them


class NotSentencePieceError(RlxError):
    """Llama 3's tokenizer.model, for one, is tiktoken's."""


def find_tokenizer(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).is_file()), None)


def read_hf_tokenizer(path: Path, config: Metadata) -> Metadata:
    """`path` with the settings files beside it. `config` is the model's config.json, or empty."""
    try:
        return Metadata(path, _keys(_pieces(path), Settings(path.parent), config))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise RlxError(f"{path}, or a settings file beside it, is malformed: {error!r}") from None


def read_encoder_tokenizer(path: Path) -> Metadata:
    """Of a tokenizer.json, or its folder. A library reads it whole."""
    file = path / "tokenizer.json" if path.is_dir() else path
    return Metadata(file, {JSON_KEY: read_text(file)})


def _pieces(path: Path) -> Pieces:
    if path.suffix.lower() == ".json":
        return _from_json(path)
    beside = path.with_name("tokenizer.json")
    if not (path.name == TOKENIZER_FILES[0] and beside.is_file()):
        return _from_sentencepiece(path)
    try:
        pieces = _from_sentencepiece(path)
    except NotSentencePieceError:
        return _from_json(beside)
    pieces.added = read_json_object(beside).get("added_tokens", [])
    return pieces


def _keys(pieces: Pieces, settings: Settings, config: Metadata) -> dict[str, Any]:
    added, model_type = settings.added_tokens(pieces.added), config.get("model_type")
    if model_type in hf_gemma3.MODEL_TYPES:  # the small ones lack a row for the image token
        added = {i: token for i, token in added.items() if i < config.value("vocab_size", int)}
    for i, token in added.items():
        if pieces.tokens.get(i) != (text := token["content"], TokenType.UNKNOWN):
            if len(text) > 1 and not text.strip(SPACE):  # Gemma's indents, spelled as in GGUF
                text = " " * len(text)
            pieces.tokens[i] = (text, added_type(text, bool(token.get("special"))))
    # llama.cpp wants a token for every row of the embedding.
    count = max(max(pieces.tokens) + 1, config.value("vocab_size", int, 0))
    if count > MAX_TOKENS:
        raise ValueError(f"{count} tokens are more than the limit of {MAX_TOKENS}")
    tokens = [pieces.tokens.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(count)]
    table = string_table(text for text, _ in tokens)

    def found(spellings: list[Any]) -> list[int]:
        return [i for i in map(table.find, filter(None, spellings)) if i >= 0]

    def ids_of(role: str) -> list[int]:
        ids = found([settings.token(role)])
        for listed in (settings.generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            ids += [] if listed in (None, -1) else np.array(listed, np.uint32).ravel().tolist()
        return list(dict.fromkeys(ids))

    flagged = {flag: [i for i, token in added.items() if token.get(flag)] for flag in MATCH_FLAGS}
    flagged["special"] = found(settings.special_tokens())
    keys = {
        "tokenizer.ggml.tokens": table,
        "tokenizer.ggml.token_type": np.array([kind for _, kind in tokens], np.int32),
        "tokenizer.ggml.eos_token_ids": np.array(ids_of("eos"), np.uint32),
        **{f"tokenizer.ggml.{r}_token_id": ids[0] for r in ("bos", "eos") if (ids := ids_of(r))},
        **{FLAGS_KEY + flag: np.array(ids, np.uint32) for flag, ids in flagged.items() if ids},
        **pieces.keys,
    }
    for role, name in (("pad", "padding"), ("unk", "unknown")):
        keys |= {f"tokenizer.ggml.{name}_token_id": i for i in found([settings.token(role)])}
    if keys["tokenizer.ggml.model"] == "llama":
        scores = [pieces.scores.get(text, -1e9) for text, _ in tokens]
        keys["tokenizer.ggml.scores"] = np.array(scores, np.float32)
        if settings.tokenizer.get("add_prefix_space") is False:
            keys["tokenizer.ggml.add_space_prefix"] = False
        if settings.tokenizer.get("legacy") is False and model_type != "phi3":  # where it is unread
            keys["tokenizer.rlx.space_at_start_only"] = True
    elif settings.tokenizer.get("add_prefix_space"):
        log.warning("this tokenizer sets add_prefix_space, which is not followed; ids may differ")
    if (adds_bos := settings.tokenizer.get("add_bos_token")) is not None:
        keys["tokenizer.ggml.add_bos_token"] = adds_bos
    if settings.tokenizer.get("add_eos_token") and (ends := ids_of("eos")):
        keys.setdefault(ENDING_KEY, np.array(ends[:1], np.uint32))
    return keys | settings.sampling_keys() | settings.template_keys()


def _from_sentencepiece(path: Path) -> Pieces:
    from sentencepiece import SentencePieceProcessor

    with accessing(path):
        data = path.read_bytes()
    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(data)
    except RuntimeError:
        raise NotSentencePieceError(
            f"{path} is not a SentencePiece model, tokenizer.json or GGUF"
        ) from None
    with suppress(RuntimeError):  # only a Unigram model has a second best way to encode a text
        if model.NBestEncodeAsIds("a", 2):
            raise RlxError(f"{path} is a Unigram tokenizer; only BPE is supported")
    odd = "\N{LATIN SMALL LIGATURE FI}A"
    if (normalized := model.Normalize(odd)).removeprefix(SPACE) != odd:
        log.warning("%s normalizes text, which rlx-run does not; some ids may differ", path)
    tests = {
        TokenType.UNKNOWN: model.IsUnknown,
        TokenType.CONTROL: model.IsControl,
        TokenType.UNUSED: model.IsUnused,
        TokenType.BYTE: model.IsByte,
    }
    pieces = Pieces(keys={"tokenizer.ggml.model": "llama"})
    if not normalized.startswith(SPACE):
        pieces.keys["tokenizer.ggml.add_space_prefix"] = False
    for i in range(model.GetPieceSize()):
        kind = next((kind for kind, test in tests.items() if test(i)), TokenType.NORMAL)
        pieces.tokens[i] = (model.IdToPiece(i), kind)
        pieces.scores[model.IdToPiece(i)] = model.GetScore(i)
    return pieces


def _from_json(path: Path) -> Pieces:
    spec = read_json_object(path)
    if (model := spec.get("model")) is None:
        raise RlxError(f"{path} holds no vocabulary; use the tokenizer.json, or its folder")
    if model.get("type", "BPE") != "BPE":
        raise RlxError(f"{path} is a {model['type']} tokenizer; only BPE is supported")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise RlxError(f"{path} sets {key}, which is not supported")
    normalizers = [step["type"] for step in _steps(spec.get("normalizer"))]
    allowed = {"Prepend", "Replace"} if model.get("byte_fallback") else {"NFC"}
    if not allowed.issuperset(normalizers):
        raise RlxError(f"{path} normalizes text by {normalizers}, which is not supported")
    pieces = Pieces({i: (text, TokenType.NORMAL) for text, i in model["vocab"].items()})
    merges = [rule if isinstance(rule, str) else " ".join(rule) for rule in model["merges"]]
    if model.get("byte_fallback"):  # SentencePiece, with its scores turned into an order of merges
        pieces.keys["tokenizer.ggml.model"] = "llama"
        for rank, rule in enumerate(merges):
            pieces.scores.setdefault(rule.replace(" ", ""), -rank)
        for text, i in model["vocab"].items():
            is_unknown = text == model.get("unk_token")
            pieces.tokens[i] = (text, TokenType.UNKNOWN if is_unknown else piece_type(text))
        schemes = {step.get("prepend_scheme") for step in _steps(spec.get("pre_tokenizer"))}
        pieces.keys["tokenizer.rlx.space_at_start_only"] = "first" in schemes
        is_bare = "never" in schemes or normalizers == ["Replace"]
        pieces.keys["tokenizer.ggml.add_space_prefix"] = not is_bare
    else:
        pieces.keys = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": _pre_tokenizer_name(path, spec.get("pre_tokenizer")),
            "tokenizer.ggml.merges": string_table(merges),
            "tokenizer.rlx.ignore_merges": bool(model.get("ignore_merges")),
            "tokenizer.rlx.nfc": bool(normalizers),
        }
    pieces.added = spec.get("added_tokens", [])
    before = _ids_beside_the_text(spec.get("post_processor"), 1)
    if after := _ids_beside_the_text(spec.get("post_processor"), -1):
        pieces.keys[ENDING_KEY] = np.array(after, np.uint32)
    if len(before) > 1:
        raise RlxError(f"{path} puts several tokens before a text, which is not supported")
    pieces.keys["tokenizer.ggml.add_bos_token"] = bool(before)
    if before:
        pieces.keys["tokenizer.ggml.bos_token_id"] = before[0]
    return pieces


def _ids_beside_the_text(stage: dict[str, Any] | None, side: int) -> list[int]:
    """Before it for a `side` of 1, and after it for -1."""
    return [
        i
        for step in _steps(stage)
        if step["type"] == "TemplateProcessing"
        for item in list(takewhile(lambda item: "SpecialToken" in item, step["single"][::side]))[
            ::side
        ]
        for i in step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    ]


def _steps(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        return next(steps for steps in stage.values() if isinstance(steps, list))
    return [stage] if stage else []


def _pre_tokenizer_name(path: Path, stage: dict[str, Any] | None) -> str:
    patterns = []
    for step in _steps(stage):
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT)
            case {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": pattern}}:
                patterns.append(pattern)
            case {
                "type": "Split",
                "behavior": "Removed",
                "invert": True,
                "pattern": {"Regex": pattern},
            }:
                patterns.append(pattern)  # the same, since the known patterns leave no gaps
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
            case _:
                patterns.append(step["type"])
    for name, known in PRE_TOKENIZERS.items():
        if known.patterns == tuple(patterns):
            return name
    raise RlxError(f"{path} has a pre-tokenizer that is not supported: {patterns}")
