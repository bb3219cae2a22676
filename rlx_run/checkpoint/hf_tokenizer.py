"""Hugging Face tokenizer files, said in GGUF's `tokenizer.*` keys."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint.base import Metadata, string_table
from rlx_run.checkpoint.vocabulary import DIGIT, GPT2_WORDS, PRE_TOKENIZERS, TokenType, piece_type
from rlx_run.errors import RlxError
from rlx_run.files import accessing, read_json_object, read_text

# A SentencePiece model comes first: it has the true scores, which tokenizer.json only implies.
TOKENIZER_FILES = ("tokenizer.model", "tokenizer.json")
SETTINGS_FILES = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")
MAX_TOKENS = 1 << 22
# DeepSeek does not mark its turns' tokens as special, and a message must not be able to spell them.
MARKER = re.compile(r"<([|\N{FULLWIDTH VERTICAL LINE}]).+\1>")
SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}


@dataclass
class Pieces:
    tokens: dict[int, tuple[str, TokenType]] = field(default_factory=dict)
    scores: dict[str, float] = field(default_factory=dict)
    keys: dict[str, Any] = field(default_factory=dict)

    def add(self, token_id: int, added: dict[str, Any]) -> None:
        if self.tokens.get(token_id) != (added["content"], TokenType.UNKNOWN):
            is_control = added.get("special") or MARKER.fullmatch(added["content"])
            kind = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
            self.tokens[token_id] = (added["content"], kind)


def find_tokenizer(folder: Path) -> Path | None:
    return next((folder / name for name in TOKENIZER_FILES if (folder / name).is_file()), None)


def read_hf_tokenizer(path: Path, config: Metadata) -> Metadata:
    """`path` with the settings files beside it. `config` is the model's config.json, or empty."""
    try:
        pieces = _from_json(path) if path.suffix.lower() == ".json" else _from_sentencepiece(path)
        return Metadata(path, _keys(pieces, path.parent, config))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise RlxError(f"{path}, or a settings file beside it, is malformed: {error!r}") from None


def _keys(pieces: Pieces, folder: Path, config: Metadata) -> dict[str, Any]:
    settings, generation = (
        read_json_object(folder / name) if (folder / name).is_file() else {}
        for name in SETTINGS_FILES[:2]
    )
    for token_id, added in settings.get("added_tokens_decoder", {}).items():
        pieces.add(int(token_id), added)
    # llama.cpp wants a token for every row of the embedding.
    count = max(max(pieces.tokens) + 1, config.value("vocab_size", int, 0))
    if count > MAX_TOKENS:
        raise ValueError(f"{count} tokens are more than the limit of {MAX_TOKENS}")
    tokens = [pieces.tokens.get(i) or (f"[PAD{i}]", TokenType.UNUSED) for i in range(count)]
    table = string_table(text for text, _ in tokens)

    def ids_of(role: str) -> list[int]:
        named = settings.get(f"{role}_token")
        named = named["content"] if isinstance(named, dict) else named
        ids = [table.find(named)] if named and table.find(named) >= 0 else []
        for listed in (generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            ids += [] if listed is None else np.array(listed, np.uint32).ravel().tolist()
        return list(dict.fromkeys(ids))

    keys = {
        "tokenizer.ggml.tokens": table,
        "tokenizer.ggml.token_type": np.array([kind for _, kind in tokens], np.int32),
        "tokenizer.ggml.eos_token_ids": np.array(ids_of("eos"), np.uint32),
        **{f"tokenizer.ggml.{r}_token_id": ids[0] for r in ("bos", "eos") if (ids := ids_of(r))},
        **pieces.keys,
    }
    if keys["tokenizer.ggml.model"] == "llama":
        scores = [pieces.scores.get(text, -1e9) for text, _ in tokens]
        keys["tokenizer.ggml.scores"] = np.array(scores, np.float32)
        if settings.get("add_prefix_space") is False:
            keys["tokenizer.ggml.add_space_prefix"] = False
        if settings.get("legacy") is False:
            keys["tokenizer.rlx.space_at_start_only"] = True
    for name, key in SAMPLING_KEYS.items():
        if type(generation.get(name)) in (int, float) and 0 <= generation[name] < 2**31:
            keys[f"general.sampling.{key}"] = (np.int32 if key == "top_k" else float)(
                generation[name]
            )
    if settings.get("add_bos_token") is not None:
        keys["tokenizer.ggml.add_bos_token"] = settings["add_bos_token"]
    if template := _chat_template(folder / SETTINGS_FILES[2], settings.get("chat_template")):
        keys["tokenizer.chat_template"] = template
    return keys


def _chat_template(file: Path, listed: Any) -> Any:
    if file.is_file():
        return read_text(file)
    if isinstance(listed, list):
        return {entry["name"]: entry["template"] for entry in listed}.get("default")
    return listed


def _from_sentencepiece(path: Path) -> Pieces:
    from sentencepiece import SentencePieceProcessor

    with accessing(path):
        data = path.read_bytes()
    model = SentencePieceProcessor()
    try:
        model.LoadFromSerializedProto(data)
    except RuntimeError:
        raise RlxError(f"{path} is not a SentencePiece model, tokenizer.json or GGUF") from None
    tests = {
        TokenType.UNKNOWN: model.IsUnknown,
        TokenType.CONTROL: model.IsControl,
        TokenType.UNUSED: model.IsUnused,
        TokenType.BYTE: model.IsByte,
    }
    pieces = Pieces(keys={"tokenizer.ggml.model": "llama"})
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
        pieces.keys["tokenizer.ggml.add_space_prefix"] = "never" not in schemes
    else:
        normalizers = [step["type"] for step in _steps(spec.get("normalizer"))]
        if normalizers not in ([], ["NFC"]):
            raise RlxError(f"{path} normalizes text by {normalizers}, which is not supported")
        pieces.keys = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": _pre_tokenizer_name(path, spec.get("pre_tokenizer")),
            "tokenizer.ggml.merges": string_table(merges),
            "tokenizer.rlx.ignore_merges": bool(model.get("ignore_merges")),
            "tokenizer.rlx.nfc": bool(normalizers),
        }
    for added in spec.get("added_tokens", []):
        pieces.add(added["id"], added)
    pieces.keys["tokenizer.ggml.add_bos_token"] = any(
        step["type"] == "TemplateProcessing" and "SpecialToken" in step["single"][0]
        for step in _steps(spec.get("post_processor"))
    )
    return pieces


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
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_WORDS] if step.get("use_regex", True) else []
            case _:
                patterns.append(step["type"])
    for name, known in PRE_TOKENIZERS.items():
        if known.patterns == tuple(patterns):
            return name
    raise RlxError(f"{path} has a pre-tokenizer that is not supported: {patterns}")
