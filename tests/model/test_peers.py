"""Real weights against Transformers, and published shapes against llama.cpp.

The peers' answers are in fixtures/peers.json. With the `peers` extra, this asks them again:

    pytest tests/model -m "" --remake-peers
"""

import decimal
import difflib
import heapq
import inspect
import itertools
import json
import random
from importlib import import_module

import numpy as np
import pytest
import safetensors.numpy
from released import content_digest
from support import ROOT, top5_distance
from support.peers import (
    assert_near,
    digest,
    llama_cpp_kl,
    llama_cpp_top5,
    top5,
    transformers_logits,
)

from rlx_run import load

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
LENGTHS = (5, 700)
IDS = np.random.default_rng(0).integers(0, 100_000, max(LENGTHS)).tolist()


def test_smollm2_answers(cli, smollm2):
    result = cli("run", "-w", smollm2, "-p", QUESTION, "--json").json
    assert ("Paris" in result["text"], result["finish_reason"]) == (True, "stop")


@pytest.mark.parametrize("long", [False, True])
def test_smollm2_matches_transformers(answer_of, smollm2, long):
    text = (ROOT / "LICENSE").read_text() * 7 if long else ""
    messages = [{"role": "user", "content": text + QUESTION}]
    result = load(smollm2).chat(messages, max_tokens=8, logprobs=50)

    def ask():
        tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(smollm2)
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        rows = transformers_logits(smollm2, prompt + result.token_ids)[len(prompt) - 1 : -1]
        return {"prompt": digest(str(prompt).encode()), "tops": [top5(row.numpy()) for row in rows]}

    expected = answer_of(ask)
    assert digest(str(result.prompt_token_ids).encode()) == expected["prompt"]
    assert (len(result.prompt_token_ids) > 1500) == long
    errors = [
        abs({candidate.id: candidate.logprob for candidate in entry.top}[i] - logprob)
        for entry, top in zip(result.logprobs, expected["tops"], strict=True)
        for i, logprob in top
    ]
    print(f"largest difference: {max(errors):.4f}")
    assert max(errors) < 0.05


@pytest.mark.parametrize(("type_name", "tolerance"), [("Q8_0", 0.5), ("F16", 0.03)])
def test_llama_cpp_runs_a_converted_smollm2(
    cli, answer_of, smollm2, tmp_path, type_name, tolerance
):
    path = tmp_path / "x.gguf"
    assert cli("convert", "-w", smollm2, "--quantize", type_name, "--output", path).status == 0
    result = cli("bonsai", "--weights", path, "--prompt", QUESTION, "--json").json
    prompt, ours = result["prompt_token_ids"], load(path)

    def ask():
        theirs = import_module("llama_cpp").Llama(str(path), verbose=False)
        reply = theirs.create_chat_completion(MESSAGES, temperature=0, max_tokens=20)
        return {
            "file": content_digest(path),
            "ids": theirs.tokenize(ours.tokenizer.decode(prompt, True).encode(), special=True),
            "text": reply["choices"][0]["message"]["content"],
            "tops": llama_cpp_top5(path, prompt, [len(prompt)]),
        }

    expected = answer_of(ask)
    assert content_digest(path) == expected["file"], "llama.cpp has not seen this file"
    assert ("Paris" in result["text"], "Paris" in expected["text"]) == (True, True)
    assert prompt == expected["ids"]
    assert_near([ours.prefill(prompt)], expected["tops"], tolerance)


@pytest.mark.parametrize("type_name", ["Q8_0", pytest.param("Q4_0", marks=pytest.mark.slow)])
def test_packing_costs_no_more_quality_than_in_llama_cpp(
    cli, answer_of, smollm2, tmp_path, type_name
):
    path = tmp_path / "x.gguf"
    assert cli("convert", "-w", smollm2, "--quantize", type_name, "--output", path).status == 0
    text = "\n\n".join(map(inspect.getdoc, (decimal, difflib.SequenceMatcher, random, heapq)))
    (tmp_path / "text.txt").write_text(text)
    ours = cli("perplexity", "-w", path, "--input", tmp_path / "text.txt", "--kl", "--json").json

    expected = answer_of(lambda: llama_cpp_kl(path, text, ours["window"]))
    print(f"mean KL: {ours['mean_kl']:.5f}; llama.cpp's: {expected:.5f}")
    assert ours["tokens"] > 1000
    assert ours["mean_kl"] < 1.25 * expected < 0.01


@pytest.mark.parametrize("rope_type", ["llama3", "yarn"])
def test_scaled_rope_from_a_llama_folder(answer_of, tmp_path, rope_type):
    rope = {"rope_type": rope_type, "rope_theta": 5e5, "factor": 8.0}
    rope |= {"original_max_position_embeddings": 128}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if rope_type == "llama3" else {}
    config = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}
    config |= {"model_type": "llama", "rope_parameters": rope, "max_position_embeddings": 1024}
    (tmp_path / "config.json").write_text(json.dumps(config))

    layer = {f"{name}_layernorm.weight": 128 for name in ("input", "post_attention")}
    layer |= {f"mlp.{name}_proj.weight": (96, 128) for name in ("gate", "up")}
    layer |= {"mlp.down_proj.weight": (128, 96)}
    for name, rows in zip("qkvo", (128, 64, 64, 128), strict=True):
        layer |= {f"self_attn.{name}_proj.weight": (rows, 128), f"self_attn.{name}_proj.bias": rows}
    shapes = {f"model.layers.{i}.{name}": shape for i in (0, 1) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (99, 128), "model.norm.weight": 128}
    shapes |= {"lm_head.weight": (99, 128)}
    rng, prompt = np.random.default_rng(0), [i % 99 for i in IDS]
    weights = {k: rng.normal(float("norm" in k), 0.13, v).astype("f4") for k, v in shapes.items()}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")

    expected = answer_of(
        lambda: [round(x, 5) for x in transformers_logits(tmp_path, prompt)[-1].tolist()]
    )
    assert np.abs(load(tmp_path).prefill(prompt) - expected).max() < 0.01


SHAPES = ("bonsai-1.7b", "bonsai-4b", "bonsai-8b", "llama32-1b", "llama32-3b")
RECIPES = ("Q2_0", "Q4_0", "Q1_0", "Q8_0", "Q4_K_M")
# Each architecture in its usual recipe, and one in F16, where rounding hides no fault.
QUICK = [("bonsai-1.7b", "Q1_0"), ("llama32-1b", "Q4_K_M"), ("llama32-1b", "F16")]


@pytest.mark.parametrize(
    ("shape", "recipe"),
    [
        pytest.param(*pair, marks=[] if pair in QUICK else pytest.mark.slow)
        for pair in itertools.product(SHAPES, [*RECIPES, "F16"])
    ],
)
def test_published_shapes_match_llama_cpp(answer_of, tmp_path, shaped_model, shape, recipe):
    path = shaped_model(tmp_path / "m.gguf", shape, recipe)
    expected = answer_of(lambda: llama_cpp_top5(path, IDS, LENGTHS))
    with load(path) as runner:
        rows = [runner.prefill(IDS[:n]) for n in LENGTHS]
    path.unlink()
    assert_near(rows, expected, 0.03 if recipe == "F16" else 0.5)


@pytest.mark.parametrize(
    ("shape", "recipe", "rotated"),
    [
        ("qwen35-0.8b", "F16", False),
        ("bonsai2-2b", "Q2_0", True),
        pytest.param("bonsai2-4b", "F16", True, marks=pytest.mark.slow),
        pytest.param("bonsai-27b", "Q1_0", False, marks=pytest.mark.slow),
        pytest.param("bonsai-27b", "Q2_0", True, marks=pytest.mark.slow),
    ],
)
def test_hybrid_shapes_match_llama_cpp(answer_of, tmp_path, shaped_model, shape, recipe, rotated):
    path = shaped_model(tmp_path / "m.gguf", shape, recipe, 4, hadamard=rotated, mtp=not rotated)
    expected = answer_of(lambda: llama_cpp_top5(path, IDS, LENGTHS))

    def logits():
        with load(path) as runner:
            rows = [runner.prefill(IDS[:n]) for n in LENGTHS]
        path.unlink()
        assert_near(rows, expected, 0.03 if recipe == "F16" else 0.5)
        return rows

    logits()
    if recipe == "Q2_0":  # llama.cpp cannot read the other two packings of the same weights
        packed = []
        for other in ("PQ2_0", "PTQ1_0"):
            shaped_model(path, shape, other, 4, hadamard=rotated)
            packed.append(logits())
        assert np.array_equal(*packed)


@pytest.mark.slow
def test_two_bit_groups_of_128_match_the_reference(tmp_path, shaped_model):
    path = shaped_model(tmp_path / "m.gguf", "bonsai-1.7b", "Q2_0_g128")
    with load(path) as cpu, load(path, device="reference") as reference:
        distances = [
            top5_distance(cpu.prefill(IDS[:n]), reference.prefill(IDS[:n])) for n in LENGTHS
        ]
    print(f"largest difference: {max(distances):.3f}")
    assert max(distances) < 0.2
