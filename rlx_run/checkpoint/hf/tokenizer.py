"""Hugging Face tokenizer files, said in GGUF's `tokenizer.*` keys."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import Metadata, string_table
from rlx_run.checkpoint.hf.allowed import check_keys, unsupported
from rlx_run.checkpoint.hf.config import HfModel
from rlx_run.checkpoint.hf.settings import SETTINGS_FILES, Settings
from rlx_run.checkpoint.vocabulary import (
    DIGIT,
    ENDING_KEY,
    FLAGS_KEY,
    GPT2_WORDS,
    JSON_KEY,
    MATCH_FLAGS,
    MAX_TOKENS,
    PRE_TOKENIZERS,
    PREFIX_SPACE_KEY,
    SUPPRESSED_KEY,
    TokenType,
    added_type,
    piece_type,
)
from rlx_run.errors import RlxError
from rlx_run.files import accessing, read_json_object, read_text
from rlx_run.native import core

# A SentencePiece model comes first: it has the true scores, which tokenizer.json only implies.
TOKENIZER_FILES = ("tokenizer.model", "tokenizer.json")
SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
END_IDS_KEY = "tokenizer.ggml.eos_token_ids"
SPEC_KEYS = "model added_tokens normalizer pre_tokenizer post_processor decoder padding truncation"
BPE_KEYS = "type=bpe vocab merges unk_token fuse_unk byte_fallback"
# The steps that a tokenizer.json may take, and what each may say.
BYTE_LEVEL_STEPS = {
    "normalizer": {"NFC": ""},
    "pre_tokenizer": {
        "Digits": "individual_digits=true",
        "Split": "pattern behavior=isolated|removed invert",
        "ByteLevel": "add_prefix_space use_regex trim_offsets",
    },
    "decoder": {"ByteLevel": "*"},
}
SENTENCE_PIECE_STEPS = {
    "normalizer": {"Prepend": f"prepend={SPACE}", "Replace": f"pattern content={SPACE}"},
    "pre_tokenizer": {
        "Metaspace": f"replacement={SPACE} str_rep prepend_scheme add_prefix_space",
        "Split": "pattern behavior",  # Gemma's, at spaces that are gone by then
    },
    "decoder": dict.fromkeys(("Replace", "ByteFallback", "Fuse", "Strip", "Metaspace"), "*"),
}
FRAMING_STEPS = {"post_processor": {"TemplateProcessing": "*", "ByteLevel": "*"}}
# An encoder's settings, each with the step of its tokenizer.json and the key there that it sets.
ENCODER_SETTINGS = (
    ("do_lower_case", "BertNormalizer", "lowercase"),
    ("strip_accents", "BertNormalizer", "strip_accents"),
    ("tokenize_chinese_chars", "BertNormalizer", "handle_chinese_chars"),
    ("add_prefix_space", "ByteLevel", "add_prefix_space"),
    ("add_prefix_space", "Metaspace", "prepend_scheme"),
)
ENCODER_KEYS = "do_lower_case strip_accents tokenize_chinese_chars do_basic_tokenize never_split"
GENERIC_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # which take tokenizer.json as it is


@dataclass
class Pieces:
    tokens: dict[int, tuple[str, TokenType]] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    merges: list[str] = field(default_factory=list)  # from which those scores come, if they do
    keys: dict[str, Any] = field(default_factory=dict)
    added: list[dict[str, Any]] = field(default_factory=list)  # as tokenizer.json lists them


class NotSentencePieceError(RlxError):
    """Not of the kind that we run. Llama 3's tokenizer.model, for one, is tiktoken's."""


def find_tokenizer(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).is_file()), None)


def read_hf_tokenizer(path: Path, config: Metadata, model: type[HfModel] = HfModel) -> Metadata:
    """`path` with the settings files beside it. `config` is the model's config.json, or empty."""
    with _well_formed(path):
        pieces, settings = _pieces(path), Settings(path.parent)
        for key in model.UNREAD_TOKENIZER_KEYS:
            settings.tokenizer.pop(key, None)
        return Metadata(path, _keys(pieces, settings, config, model))


def read_prompt_settings(folder: Path, tokens: core.StringTable) -> dict[str, Any]:
    """Of a folder that has settings for a vocabulary, but no vocabulary."""
    with _well_formed(folder / SETTINGS_FILES[0]):
        return _prompt_keys(tokens, Settings(folder), Metadata(folder))


def read_encoder_tokenizer(path: Path) -> Metadata:
    """Of a tokenizer.json, or its folder. A library reads it whole."""
    file = path / "tokenizer.json" if path.is_dir() else path
    text, settings = read_text(file), Settings(file.parent, ENCODER_KEYS)
    stated = {} if settings.is_class(*GENERIC_CLASSES) else settings.tokenizer
    with _well_formed(file):
        spec = json.loads(text)
        steps = [spec["model"], *_steps(spec.get("normalizer")), *_steps(spec.get("pre_tokenizer"))]
        # Dropout serves only for training.
        wanted: list[tuple[Any, str, Any]] = [(spec["model"], "dropout", None)]
        for name, kind, key in ENCODER_SETTINGS:
            if (value := stated.get(name)) is not None:
                if key == "prepend_scheme":
                    value = "always" if value else "never"
                wanted += [(step, key, value) for step in steps if step.get("type") == kind]
        for step, key, value in wanted:
            if step.get(key, value if key != "prepend_scheme" else "always") != value:
                step[key] = value
                text = json.dumps(spec)
    return Metadata(file, {JSON_KEY: text})


@contextmanager
def _well_formed(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        OverflowError,
        RecursionError,
    ) as error:
        raise RlxError(f"{path}, or a settings file beside it, is malformed: {error!r}") from None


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
    spec = read_json_object(beside)
    pieces.added = spec.get("added_tokens", [])
    if spec.get("post_processor"):  # a start token is the default here
        framing = _framing_keys(beside, spec)
        pieces.keys |= {key: framing[key] for key in framing if key == ENDING_KEY}
        if not framing["tokenizer.ggml.add_bos_token"]:
            pieces.keys["tokenizer.ggml.add_bos_token"] = False
    return pieces


def _keys(
    pieces: Pieces, settings: Settings, config: Metadata, model: type[HfModel]
) -> dict[str, Any]:
    # Some models lack a row for their padding token.
    rows, padding = config.value("vocab_size", int, MAX_TOKENS), (settings.token("pad"), "<pad>")
    added = {
        i: token
        for i, token in settings.added_tokens(pieces.added).items()
        if i < rows or not (model.LACKS_ROWS_OF_ADDED_TOKENS or token["content"] in padding)
    }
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
    flagged = {flag: [i for i, token in added.items() if token.get(flag)] for flag in MATCH_FLAGS}
    flagged["special"] = _found(table, settings.special_tokens())
    keys = {
        "tokenizer.ggml.tokens": table,
        "tokenizer.ggml.token_type": np.array([kind for _, kind in tokens], np.int32),
        **{FLAGS_KEY + flag: np.array(ids, np.uint32) for flag, ids in flagged.items() if ids},
        **_prompt_keys(table, settings, config),
        **pieces.keys,
    }
    if model.MERGES_BY_RANK and pieces.merges:
        keys |= {
            "tokenizer.ggml.model": "gemma4",
            "tokenizer.ggml.merges": string_table(pieces.merges),
        }
    elif keys["tokenizer.ggml.model"] == "llama":
        scores = [pieces.scores.get(text, -1e9) for text, _ in tokens]
        keys["tokenizer.ggml.scores"] = np.array(scores, np.float32)
        if settings.tokenizer.get("legacy") is False:
            keys["tokenizer.rlx.space_at_start_only"] = True
    elif settings.tokenizer.get("fix_mistral_regex"):
        keys["tokenizer.ggml.pre"] = "tekken"
    _follow_add_prefix_space(keys, settings)
    if (adds_bos := settings.tokenizer.get("add_bos_token")) is not None:
        keys["tokenizer.ggml.add_bos_token"] = adds_bos
    if settings.tokenizer.get("add_eos_token") and len(ends := keys[END_IDS_KEY]):
        keys.setdefault(ENDING_KEY, ends[:1])
    return keys


def _prompt_keys(tokens: core.StringTable, settings: Settings, config: Metadata) -> dict[str, Any]:
    """How a prompt is written, and how a reply is sampled and ended."""

    def ids_of(role: str) -> list[int]:
        ids = _found(tokens, [settings.token(role)])
        for listed in (settings.generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            ids += [] if listed in (None, -1) else np.array(listed, np.uint32).ravel().tolist()
        return ids

    stops = np.ravel(settings.generation.get("stop_strings") or []).tolist()
    if len(stop_ids := _found(tokens, stops)) < len(stops):
        raise unsupported(settings.folder / SETTINGS_FILES[1], "stop_strings", stops)
    ends = list(dict.fromkeys(ids_of("eos") + stop_ids))
    keys: dict[str, Any] = {END_IDS_KEY: np.array(ends, np.uint32)}
    keys |= {f"tokenizer.ggml.{r}_token_id": ids[0] for r in ("bos", "eos") if (ids := ids_of(r))}
    for role, name in (("pad", "padding"), ("unk", "unknown")):
        keys |= {
            f"tokenizer.ggml.{name}_token_id": i for i in _found(tokens, [settings.token(role)])
        }
    if suppressed := settings.generation.get("suppress_tokens"):
        keys[SUPPRESSED_KEY] = np.array(suppressed, np.int32)
    return keys | settings.sampling_keys() | settings.template_keys()


def _found(tokens: core.StringTable, spellings: list[Any]) -> list[int]:
    return [i for i in map(tokens.find, filter(None, spellings)) if i >= 0]


def _follow_add_prefix_space(keys: dict[str, Any], settings: Settings) -> None:
    if (stated := settings.tokenizer.get("add_prefix_space")) is None:
        return
    if keys["tokenizer.ggml.model"] == "llama":
        has_space = keys.get("tokenizer.ggml.add_space_prefix", True)
        if has_space != stated and (not stated or settings.is_class("Llama")):
            keys["tokenizer.ggml.add_space_prefix"] = stated
    elif settings.is_class(*GENERIC_CLASSES, "Llama"):
        return
    elif not stated:
        keys.pop(PREFIX_SPACE_KEY, None)
    elif settings.is_class("GPT2", "GPTNeoX"):
        keys[PREFIX_SPACE_KEY] = True
    else:  # Qwen's class puts a space before every word, or before none, by Transformers' version
        raise unsupported(settings.folder / SETTINGS_FILES[0], "add_prefix_space", stated)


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
        raise NotSentencePieceError(f"{path} normalizes text, which is not supported")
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
    is_sentencepiece = bool(model.get("byte_fallback"))
    check_keys(path, spec, SPEC_KEYS)
    check_keys(path, model, BPE_KEYS if is_sentencepiece else f"{BPE_KEYS} ignore_merges")
    _check_steps(path, spec, SENTENCE_PIECE_STEPS if is_sentencepiece else BYTE_LEVEL_STEPS)
    normalizers, cutters = _steps(spec.get("normalizer")), _steps(spec.get("pre_tokenizer"))
    pieces = Pieces({i: (text, TokenType.NORMAL) for text, i in model["vocab"].items()})
    merges = [rule if isinstance(rule, str) else " ".join(rule) for rule in model["merges"]]
    if is_sentencepiece:  # with its scores turned into an order of merges
        pieces.keys["tokenizer.ggml.model"], pieces.merges = "llama", merges
        for rank, rule in enumerate(merges):
            pieces.scores.setdefault(rule.replace(" ", ""), -rank)
        for text, i in model["vocab"].items():
            is_unknown = text == model.get("unk_token")
            pieces.tokens[i] = (text, TokenType.UNKNOWN if is_unknown else piece_type(text))
        for step in normalizers + cutters:
            if step.get("pattern") not in (None, {"String": " "}):
                raise unsupported(path, "pattern", step["pattern"])
        schemes = {step.get("prepend_scheme") for step in cutters}
        pieces.keys["tokenizer.rlx.space_at_start_only"] = "first" in schemes
        is_bare = "never" in schemes or [step["type"] for step in normalizers] == ["Replace"]
        is_bare |= any(step.get("add_prefix_space") is False for step in cutters)
        pieces.keys["tokenizer.ggml.add_space_prefix"] = not is_bare
    else:
        pieces.keys = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": _pre_tokenizer_name(path, cutters),
            "tokenizer.ggml.merges": string_table(merges),
            "tokenizer.rlx.ignore_merges": bool(model.get("ignore_merges")),
            "tokenizer.rlx.nfc": bool(normalizers),
        }
        if cutters[0].get("add_prefix_space"):
            pieces.keys[PREFIX_SPACE_KEY] = True
    pieces.added = spec.get("added_tokens", [])
    pieces.keys |= _framing_keys(path, spec)
    return pieces


def _check_steps(path: Path, spec: dict[str, Any], allowed: dict[str, dict[str, str]]) -> None:
    for stage, kinds in allowed.items():
        for step in _steps(spec.get(stage)):
            if step["type"] not in kinds:
                raise unsupported(path, stage, step["type"])
            check_keys(path, step, f"type {kinds[step['type']]}")


def _framing_keys(path: Path, spec: dict[str, Any]) -> dict[str, Any]:
    _check_steps(path, spec, FRAMING_STEPS)
    before, after = (_ids_beside_the_text(spec.get("post_processor"), side) for side in (1, -1))
    if len(before) > 1:
        raise RlxError(f"{path} puts several tokens before a text, which is not supported")
    keys: dict[str, Any] = {"tokenizer.ggml.add_bos_token": bool(before)}
    if before:
        keys["tokenizer.ggml.bos_token_id"] = before[0]
    if after:
        keys[ENDING_KEY] = np.array(after, np.uint32)
    return keys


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
        inner = next(steps for steps in stage.values() if isinstance(steps, list))
        return [step for one in inner for step in _steps(one)]
    return [stage] if stage else []


def _pre_tokenizer_name(path: Path, steps: list[dict[str, Any]]) -> str:
    patterns = []
    for step in steps:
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
            case {"type": "ByteLevel", "add_prefix_space": True} if patterns:
                raise unsupported(path, "add_prefix_space", True)  # before every word
            case {"type": "ByteLevel"}:
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
            case _:
                patterns.append(step["type"])
    for name, known in PRE_TOKENIZERS.items():
        if known.patterns == tuple(patterns):
            return name
    raise RlxError(f"{path} has a pre-tokenizer that is not supported: {patterns}")
