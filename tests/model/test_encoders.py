"""MPNet, nomic-bert, ModernBERT and EmbeddingGemma, against sentence-transformers and llama.cpp."""

import itertools
import random
import string
from importlib import import_module

import numpy as np
import pytest
from random_models import SMALL, write_model
from support import TIERS, edit_json, rewrite
from support.encoder_folders import CONFIGS, write_encoder
from support.vectors import TEXTS, ask_sentence_transformers, ids_of, packed, unpacked

from rlx_run import load

# The longest is past every window, and past MPNet's last bucket of distances.
LETTERS = [" ".join(random.Random(n).choices(string.ascii_lowercase, k=n)) for n in (1, 20, 150)]
ARCHITECTURES = ("mpnet", "nomic-bert", "modern-bert", "gemma-embedding")


@pytest.mark.parametrize("name", [name for name in CONFIGS if "reranker" not in name])
def test_a_tiny_folder_matches_sentence_transformers(cli, answer_of, tmp_path, name):
    folder = write_encoder(tmp_path / "m", name)
    expected = answer_of(lambda: ask_sentence_transformers(folder, LETTERS))
    for device in ("reference", "cpu"):
        vectors = load(folder, device=device).embed(LETTERS)
        assert np.abs(vectors - unpacked(expected["vectors"], vectors)).max() < 0.001
    assert cli("convert", folder, "-o", tmp_path / "m.gguf").status == 0
    assert np.array_equal(load(tmp_path / "m.gguf").embed(LETTERS), vectors)


def test_a_modernbert_reranker_matches_sentence_transformers(answer_of, tmp_path):
    folder = write_encoder(tmp_path, "modernbert reranker")

    def ask():
        model = import_module("sentence_transformers").CrossEncoder(str(folder), device="cpu")
        return model.predict([("q r s", one) for one in LETTERS]).tolist()

    ranked = sorted(load(folder).rerank("q r s", LETTERS), key=lambda one: one["index"])
    assert [one["relevance_score"] for one in ranked] == pytest.approx(answer_of(ask), abs=0.001)


@pytest.mark.parametrize(
    "name", ["sentence-transformers/all-mpnet-base-v2", "answerdotai/ModernBERT-base"]
)
def test_real_weights_match_sentence_transformers(answer_of, download, name):
    texts = [*TEXTS[:-1], TEXTS[-1][:1500]]
    expected = answer_of(lambda: ask_sentence_transformers(name, texts, normalize_embeddings=True))
    with load(download(name)) as runner:
        assert ids_of(runner, texts) == expected["ids"]
        vectors = runner.embed(texts, truncate=True)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    distance = np.abs(vectors - unpacked(expected["vectors"], vectors)).max()
    print(f"largest difference: {distance:.5f}")
    assert distance < 0.002


@pytest.mark.parametrize("arch", ARCHITECTURES[1:])
def test_a_gguf_matches_llama_cpp(answer_of, tmp_path, arch):
    path = write_model(tmp_path / "m.gguf", "F32", SMALL[arch])
    path = rewrite(path, tmp_path / "x.gguf", {"tokenizer.ggml.token_type_count": 2})

    def ask():
        model = import_module("llama_cpp").Llama(str(path), embedding=True, verbose=False)
        return packed([model.embed(text, normalize=True) for text in LETTERS])

    vectors = load(path).embed(LETTERS)
    assert np.abs(unpacked(answer_of(ask), vectors) - vectors).max() < 0.002


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_same_bits_everywhere(tmp_path, monkeypatch, arch):
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL[arch])
    runner = load(path, threads=1)
    alone = np.vstack([runner.embed([text]) for text in LETTERS])
    for tier, threads in itertools.product(TIERS, (2, 3)):
        monkeypatch.setenv("RLX_ISA", tier)
        assert np.array_equal(load(path, threads=threads).embed(LETTERS), alone)


def test_an_embeddinggemma_without_its_dense_layers_is_refused(cli, tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL["gemma-embedding"])
    path = rewrite(
        path, tmp_path / "x.gguf", {}, dict.fromkeys(("dense_2.weight", "dense_3.weight"))
    )
    cli("embed", path, "a").refused(1, "dense layers", "convert")


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"activation_function": "torch.nn.ReLU"}, "ReLU"), ({"use_residual": True}, "use_residual")],
)
def test_a_dense_module_of_another_kind_is_refused(cli, tmp_path, change, cause):
    edit_json(write_encoder(tmp_path, "mpnet") / "2_Dense/config.json", **change)
    cli("embed", tmp_path, "a").refused(1, cause)
