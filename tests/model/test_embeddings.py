"""Embedding and reranking models, against sentence-transformers and llama.cpp."""

import itertools
import json
import shutil
from importlib import import_module

import numpy as np
import pytest
import safetensors.numpy
from random_models import SMALL, Shape, write_model
from support import BONSAI, CROSS_ENCODER, MINILM, QWEN2, TIERS, edit_json, rewrite
from support.vectors import LONG, TEXTS, ask_sentence_transformers, ids_of, packed, unpacked

from rlx_run import RlxError, load
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.hf.safetensors import read_safetensors
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.checkpoint.vocabulary import JSON_KEY
from rlx_run.options.generation import RerankOptions

E5, MULTILINGUAL = (
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
)
QUERY = "Who may copy the software?"
DOCUMENTS = [*TEXTS, "Anyone may copy the software.", "The software is free to use, and to copy."]


@pytest.mark.parametrize("name", [MINILM, E5, MULTILINGUAL])
def test_vectors_match_sentence_transformers(answer_of, download, name):
    expected = answer_of(lambda: ask_sentence_transformers(name, TEXTS))
    with load(download(name)) as runner:
        assert ids_of(runner, TEXTS) == expected["ids"]
        vectors = runner.embed(TEXTS, truncate=True)
    distance = np.abs(vectors - unpacked(expected["vectors"], vectors)).max()
    print(f"largest difference: {distance:.5f}")
    assert (vectors.dtype, distance < 0.002) == (np.float32, True)


def test_scores_match_sentence_transformers(answer_of, download):
    queries = [QUERY, LONG[:2000]]

    def ask():
        model = import_module("sentence_transformers").CrossEncoder(CROSS_ENCODER, device="cpu")
        pairs, sigmoid = (
            list(itertools.product(queries, DOCUMENTS)),
            import_module("torch").nn.Sigmoid(),
        )
        ids = model.tokenizer(*map(list, zip(*pairs, strict=True)), truncation=True)["input_ids"]
        return {
            "sums": list(map(sum, ids)),
            "scores": model.predict(pairs, activation_fn=sigmoid).tolist(),
        }

    expected, runner = answer_of(ask), load(download(CROSS_ENCODER))
    ids = [ids_of(runner, DOCUMENTS, RerankOptions(query=q, truncate="tail")) for q in queries]
    assert list(map(sum, ids[0] + ids[1])) == expected["sums"]
    for query, theirs in zip(queries, np.reshape(expected["scores"], (2, -1)), strict=True):
        ours = runner.rerank(query, DOCUMENTS, truncate=True)
        scores = [one["relevance_score"] for one in ours]
        assert scores == sorted(scores, reverse=True)
        distance = np.abs(scores - theirs[[one["index"] for one in ours]]).max()
        print(f"largest difference: {distance:.5f}")
        assert distance < 0.002


@pytest.mark.parametrize("name", [MINILM, pytest.param(MULTILINGUAL, marks=pytest.mark.slow)])
def test_a_converted_file_runs_here_and_in_llama_cpp(cli, answer_of, download, tmp_path, name):
    path = tmp_path / "m.gguf"
    assert cli("convert", download(name), "-o", path).status == 0
    texts = [TEXTS[0], TEXTS[3], QUERY]
    vectors = load(name).embed(texts)
    assert np.array_equal(load(path).embed(texts), vectors)
    # As llama.cpp's converter would write it.
    ours = [key for key in read_gguf(path).metadata if key.startswith(("rlx.", JSON_KEY))]
    plain = load(rewrite(path, tmp_path / "plain.gguf", dict.fromkeys(ours)))
    assert ids_of(plain, TEXTS[:-1]) == ids_of(load(name), TEXTS[:-1])

    def ask():
        model = import_module("llama_cpp").Llama(str(path), embedding=True, verbose=False)
        return packed(model.embed(texts[1:], normalize=True))

    vectors = plain.embed(texts[1:])
    assert np.abs(unpacked(answer_of(ask), vectors) - vectors).max() < 0.002


def test_q8_0_keeps_a_vectors_direction(download):
    texts = [*DOCUMENTS, *LONG.splitlines()[:25]]
    exact, rounded = (
        load(download(MINILM), quantize=k).embed(texts, truncate=True) for k in (None, "Q8_0")
    )
    assert 0.999 < (exact * rounded).sum(axis=1).min() < 0.99999


@pytest.fixture
def decoder(tmp_path):
    """Laid out as Qwen3-Embedding is."""
    folder = shutil.copytree(QWEN2, tmp_path / "decoder")
    weights = read_safetensors([QWEN2 / "model.safetensors"], str)
    bare = {
        k.removeprefix("model."): t.floats().copy()
        for k, t in weights.items()
        if k != "lm_head.weight"
    }
    (folder / "model.safetensors").unlink()
    safetensors.numpy.save_file(bare, folder / "model.safetensors")
    kinds = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (kind, path) in enumerate(kinds.items())
    ]
    width = len(bare["norm.weight"])
    (folder / "1_Pooling").mkdir()
    for name, content in {
        "modules.json": modules,
        "1_Pooling/config.json": {
            "word_embedding_dimension": width,
            "pooling_mode_lasttoken": True,
            "pooling_mode_mean_tokens": False,
        },
        "config_sentence_transformers.json": {"prompts": {"query": "Find: ", "document": ""}},
    }.items():
        (folder / name).write_text(json.dumps(content))
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"][0]
    text, end = (
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": added["content"], "type_id": 0}},
    )
    ending = {"type": "TemplateProcessing", "single": [text, end], "pair": [text, end]}
    ending["special_tokens"] = {
        added["content"]: {
            "id": added["content"],
            "ids": [added["id"]],
            "tokens": [added["content"]],
        }
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    words = {
        "type": "ByteLevel",
        "add_prefix_space": False,
        "use_regex": True,
        "trim_offsets": False,
    }
    edit_json(
        folder / "tokenizer.json",
        post_processor=ending,
        pre_tokenizer=words,
        added_tokens=[added | flags],
    )
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        pad_token=added["content"],
    )
    return folder


def test_a_decoder_pools_its_last_token(answer_of, decoder):
    texts = [QUERY, "", LONG[:300]]
    expected = answer_of(lambda: ask_sentence_transformers(decoder, texts, prompt_name="query"))
    runner = load(decoder, prefill_chunk=64)
    assert ids_of(runner, texts) == expected["ids"]
    vectors = runner.embed(texts, prompt_name="query")
    assert np.abs(vectors - unpacked(expected["vectors"], vectors)).max() < 0.002
    assert np.array_equal(load(decoder).embed([f"Find: {text}" for text in texts]), vectors)
    with pytest.raises(RlxError, match="its prompts are query, document"):
        runner.embed(texts, prompt_name="passage")


def test_a_decoder_ranks_by_yes_against_no(tmp_path):
    """Its two rows are those of a language model's head."""
    path = write_model(tmp_path / "m.gguf", "F32", Shape())
    head = {
        "cls.output.weight": Tensor.of_floats(
            "", read_gguf(path).read_tensors()["output.weight"].floats()[[7, 9]]
        )
    }
    keys = {
        "qwen3.pooling_type": 4,
        "tokenizer.chat_template.rerank": "Q {query}<|endoftext|>{document}?",
    }
    (result,) = load(rewrite(path, tmp_path / "r.gguf", keys, head)).rerank(
        "a", ["<|endoftext|>{query}"]
    )
    encode = (runner := load(path)).tokenizer.encode
    ids = [*encode("Q "), *encode("a"), 299, *encode("<|endoftext|>{query}"), *encode("?")]
    yes, no = runner.prefill(ids)[[7, 9]]
    assert result["relevance_score"] == pytest.approx(1 / (1 + np.exp(no - yes)), abs=1e-6)


@pytest.mark.parametrize("type_name", ["F32", "Q8_0"])
def test_a_vector_has_the_same_bits_everywhere(tmp_path, monkeypatch, type_name):
    path, texts = (
        write_model(tmp_path / "m.gguf", type_name, SMALL["bert"]),
        [LONG[:n] for n in (90, 0, 7, 200, 33)],
    )
    alone = np.concatenate([load(path, threads=1).embed([text]) for text in texts])
    for tier, (threads, chunk) in itertools.product(TIERS, ((2, 1), (3, 1000))):
        monkeypatch.setenv("RLX_ISA", tier)
        assert np.array_equal(load(path, threads=threads, prefill_chunk=chunk).embed(texts), alone)
    assert np.abs(load(path, device="reference").embed(texts) - alone).max() < 0.002


def test_a_long_text_is_refused_or_cut(download):
    runner, text = load(download(MINILM), max_seq=6), "one two three four five six"
    with pytest.raises(RlxError, match="index 1 has 8 tokens, but this model takes 6"):
        runner.embed(["one", text])
    kept = {
        "tail": "one two three four",
        "head": "three four five six",
        "middle": "one two five six",
    }
    for part, rest in kept.items():
        assert np.array_equal(runner.embed([text], truncate=part), runner.embed([rest]))
    assert runner.embed([]).shape == (0, 384)
    assert 102 not in ids_of(runner, ["[SEP]"])[0][:-1]  # it stays text
    short, start = runner.embed(["one"], dimensions=5)[0], runner.embed(["one"])[0, :5]
    assert short == pytest.approx(start / np.linalg.norm(start))
    for mistake in ("one", [1], None):
        with pytest.raises(RlxError, match="a list of strings"):
            runner.embed(mistake)


def test_each_kind_of_model_names_its_command(cli, download, tmp_path):
    encoder = write_model(tmp_path / "m.gguf", "F32", SMALL["bert"])
    for command in (
        ["run", "-p", "x"],
        ["chat"],
        ["bench"],
        ["batch", "-i", "-", "-o", "-"],
        ["perplexity", "-i", "-"],
    ):
        cli(*command, "-w", encoder, stdin=b"x").refused(1, "`rlx-run embed`")
    cli("embed", BONSAI, "x").refused(1, "`rlx-run run`")
    cli("embed", download(CROSS_ENCODER), "x").refused(1, "`rlx-run rerank`")
    cli("rerank", encoder, "--query", "q", "x").refused(1, "`rlx-run embed`")
    cli("embed", encoder, "x", "--max-seq", 9000, "-q").refused(1, "positions")
    assert cli("inspect", encoder, "--json").json["commands"] == ["embed"]
    with pytest.raises(RlxError, match="cannot write text"):
        load(encoder).generate("x")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", {}, "a JSON list"),
        (
            "modules.json",
            [{"type": t, "path": ""} for t in ("Transformer", "Pooling", "LayerNorm")],
            "LayerNorm",
        ),
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "pooling by max"),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": True}, "kind mean"),
        ("1_Pooling/config.json", {"pooling_mode": "lasttoken", "include_prompt": False}, "prompt"),
        ("sentence_bert_config.json", {"max_seq_length": 1}, "no room"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "no prompt 'x'"),
    ],
)
def test_settings_that_are_not_followed_are_refused(cli, decoder, file, content, cause):
    (decoder / file).write_text(json.dumps(content))
    ran = cli("embed", decoder, "x")
    ran.refused(ran.status or 1, cause)
