"""Tokenizers, against llama.cpp's published cases and the libraries that made the vocabularies."""

import json
from collections import Counter

import numpy as np
import pytest
from support import (
    BONSAI,
    LLAMA2,
    LLAMA32,
    QWEN2,
    ROOT,
    SHARED,
    edit_json,
    link_or_copy,
    needs_shared,
    rewrite,
)
from support.folders import write_folder
from support.texts import random_texts, tokenizer_of

from rlx_run import RlxError
from rlx_run.checkpoint.base import string_table
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.vocabulary import PRE_TOKENIZERS, TokenType


def published_cases(name):
    stem = SHARED / "vocab" / f"ggml-vocab-{name}.gguf"
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = stem.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) > 40
    return zip(texts[:-1], ([int(i) for i in line.split()] for line in lines), strict=True)


@needs_shared
@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("llama-spm", "ggml-vocab-llama-spm.gguf"),
        ("llama-spm", "llama2-tokenizer.model"),
        ("llama-spm", "llama2c-tokenizer.bin"),
        ("llama-bpe", "llama32-1b"),
        ("qwen2", "bonsai-1.7b"),
    ],
)
def test_published_cases(tmp_path, shaped_model, name, source):
    path = SHARED / "vocab" / source
    if not path.exists():
        path = shaped_model(tmp_path / "m.gguf", source, "Q1_0", layers=0)
    tokenizer = tokenizer_of(LLAMA2, path)
    for text, ids in published_cases(name):
        assert tokenizer.encode(text) == ids, text
        assert tokenizer.decode(ids) == text


@needs_shared
def test_phi3s_markers_take_the_white_space_after_them(tmp_path):
    """Phi-3's vocabulary is Llama 2's, followed by these markers."""
    names = ["endoftext", "assistant", *"1234", "system", "end", *"56", "user"]
    markers = [f"<|{name}|>" for name in names]
    llama2 = SHARED / "vocab/ggml-vocab-llama-spm.gguf"
    tokens, scores, types = (f"tokenizer.ggml.{key}" for key in ("tokens", "scores", "token_type"))
    old = read_gguf(llama2).metadata
    keys = {
        "general.architecture": "phi3",
        tokens: string_table([*map(bytes.decode, old[tokens]), *markers]),
        scores: np.pad(old[scores], (0, len(markers))),
        types: np.pad(old[types], (0, len(markers)), constant_values=TokenType.CONTROL),
    }
    tokenizer = tokenizer_of(rewrite(llama2, tmp_path / "m.gguf", keys))
    for text, ids in published_cases("llama-spm"):
        assert tokenizer.encode(text) == ids, text
    # As llama.cpp gives them with Phi-3's own file.
    assert tokenizer.encode("<|user|>\nHello<|end|>\n<|assistant|>\n", special=True) == [
        32010, 15043, 32007, 32001,
    ]  # fmt: skip


def test_a_tokenizer_like_gemmas_equals_its_sentencepiece_model(tmp_path):
    """Runs of spaces and HTML tags are added tokens, and the image's token is past the last row."""
    import sentencepiece

    added = ["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<s>", "</s>"]
    with (write_folder(tmp_path, "gemma3") / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter((ROOT / "LICENSE").read_text().splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            byte_fallback=True,
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            normalization_rule_name="identity",
            user_defined_symbols=added,
            minloglevel=2,
            pad_id=0,
            eos_id=1,
            bos_id=2,
            unk_id=3,
            eos_piece="<eos>",
            bos_piece="<bos>",
        )
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    listed = {
        original.piece_to_id(text): {"content": text, "special": "turn" in text} for text in added
    }
    listed[400] = {"content": "<image_soft_token>", "special": True}
    settings = {"added_tokens_decoder": listed, "bos_token": "<bos>", "eos_token": "<eos>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    edit_json(tmp_path / "config.json", vocab_size=400, eos_token_id=1)
    tokenizer = tokenizer_of(tmp_path)
    assert (len(tokenizer), tokenizer.with_bos([])) == (400, [2])
    assert tokenizer.end_ids == {1, original.piece_to_id("<end_of_turn>")}
    for text in ["if a:\n\n\n       <s>the</s>  Software", *random_texts(300)]:
        assert tokenizer.encode(text) == original.encode(text), text
        assert tokenizer.decode(original.encode(text)) == text


@needs_shared
def test_the_command_reads_a_vocabulary_only_file(cli):
    path = SHARED / "vocab" / "ggml-vocab-llama-spm.gguf"
    result = cli("tokenize", "-w", path, "-p", "Hello world", "--json").json
    assert result == {"token_ids": [15043, 3186], "pieces": [" Hello", " world"]}


@needs_shared
def test_sentencepiece_from_metadata_equals_the_original_model():
    import sentencepiece

    original = sentencepiece.SentencePieceProcessor(str(SHARED / "vocab/llama2-tokenizer.model"))
    tokenizer = tokenizer_of(SHARED / "vocab/ggml-vocab-llama-spm.gguf")
    for text in random_texts(500):
        assert tokenizer.encode(text) == original.encode(text), text


@needs_shared
def test_sentencepiece_from_tokenizer_json(tmp_path):
    transformers = pytest.importorskip("transformers", reason="needs the text-peers extra")
    link_or_copy(SHARED / "vocab/llama2-tokenizer.model", tmp_path / "tokenizer.model")
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "json")
    ours = tokenizer_of(LLAMA2, tmp_path / "json/tokenizer.json")
    for text, _ in published_cases("llama-spm"):
        text = text.lstrip(" ")  # Transformers adds no space before a space; SentencePiece does
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False), text


@needs_shared
@pytest.mark.parametrize("file", ["tokenizer.model", "tokenizer.json"])
def test_a_tokenizer_that_is_not_legacy_spaces_only_the_start(tmp_path, file):
    """As Mistral's and TinyLlama's are."""
    transformers = pytest.importorskip("transformers", reason="needs the text-peers extra")
    link_or_copy(SHARED / "vocab/llama2-tokenizer.model", tmp_path / "tokenizer.model")
    (tmp_path / "tokenizer_config.json").write_text('{"legacy": false}')
    theirs = transformers.LlamaTokenizer.from_pretrained(tmp_path)
    theirs.save_pretrained(tmp_path / "json")
    ours = tokenizer_of(LLAMA2, tmp_path / ("json" if file.endswith("json") else "") / file)
    for text in (
        "Hi",
        " Hi",
        "<s>[INST] Hi [/INST]Yes</s> and</s>so",
        "<|user|>\nHi</s>\n<|assistant|>",
    ):
        assert ours.encode(text, special=True) == theirs.encode(text, add_special_tokens=False), (
            text
        )


@pytest.mark.parametrize("name", ["tekken", "gpt-4o", "qwen35", "qwen2", "llama-bpe"])
def test_a_pre_tokenizer_cuts_as_the_tokenizers_library_does(smollm2, tmp_path, name):
    transformers = pytest.importorskip("transformers", reason="needs the text-peers extra")
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    if name == "gpt-4o":  # as Phi-4's files say it
        split |= {"behavior": "Removed", "invert": True}
    split["pattern"] = {"Regex": PRE_TOKENIZERS[name].patterns[0]}
    to_bytes = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "trim_offsets": False,
        "use_regex": False,
    }
    (path := tmp_path / "tokenizer.json").write_bytes((smollm2 / path.name).read_bytes())
    edit_json(path, pre_tokenizer={"type": "Sequence", "pretokenizers": [split, to_bytes]})
    theirs, ours = (
        transformers.PreTrainedTokenizerFast(tokenizer_file=str(path)),
        tokenizer_of(LLAMA2, path),
    )
    for text in [*random_texts(500), "camelCaseURL a/b.\n/c"]:
        assert ours.encode(text) == theirs.encode(text), text


def test_deepseeks_turn_tokens_cannot_be_spelled_by_a_message(folder):
    turn = "<\N{FULLWIDTH VERTICAL LINE}User\N{FULLWIDTH VERTICAL LINE}>"
    edit_json(
        folder / "tokenizer_config.json",
        added_tokens_decoder={"256": {"content": turn, "special": False}},
    )
    tokenizer = tokenizer_of(folder)
    assert (tokenizer.encode(turn, special=True), tokenizer.encode(turn)) == (
        [256],
        [*turn.encode()],
    )


def test_smollm2_equals_transformers(smollm2):
    transformers = pytest.importorskip("transformers", reason="needs the text-peers extra")
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(smollm2 / "tokenizer.json"))
    ours = tokenizer_of(smollm2)
    for text in random_texts(3000):
        assert ours.encode(text) == theirs.encode(text), text
    with pytest.raises(RlxError, match=r"no token for the character U\+0004"):
        ours.encode("a\x04b")  # which Transformers would drop


@pytest.mark.parametrize("model", [LLAMA2, LLAMA32, BONSAI, QWEN2])
def test_round_trips(model):
    tokenizer = tokenizer_of(model)
    for text in [*random_texts(200), "  x", "\0", "a" * 1000]:
        assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("letter", ["a", " "])
@pytest.mark.parametrize("model", [LLAMA2, BONSAI])
def test_a_megabyte_of_one_letter(model, letter):
    tokenizer = tokenizer_of(model)
    tokens = Counter(tokenizer.encode("x" + letter * 1_000_000 + "!"))
    assert tokens[tokenizer.encode("x" + letter)[-1]] >= 1_000_000


def test_control_tokens_are_read_only_when_asked_for():
    tokenizer = tokenizer_of(BONSAI)
    end, think = tokenizer.id_of("<|im_end|>"), tokenizer.id_of("<think>")
    assert tokenizer.encode("<think><|im_end|>", special=True) == [think, end]
    assert tokenizer.encode("<think><|im_end|>") == [think, *b"<|im_end|>"]


def test_all_end_tokens_count_though_the_file_declares_one():
    tokenizer = tokenizer_of(LLAMA32)
    assert {tokenizer.spelling(i) for i in tokenizer.end_ids} == {"<|eot_id|>", "<|end_of_text|>"}


@pytest.mark.parametrize(
    ("text", "why"), [("a\udcffb", "UTF-8"), ("a" * 8_000_001, "limit")], ids=["surrogate", "long"]
)
@pytest.mark.parametrize("model", [LLAMA2, BONSAI])
def test_bad_text(model, text, why):
    with pytest.raises(RlxError, match=why):
        tokenizer_of(model).encode(text)
