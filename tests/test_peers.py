"""Real weights against Transformers, and published shapes against llama.cpp."""

import decimal
import difflib
import heapq
import inspect
import itertools
import random

import numpy as np
import pytest
from support import ROOT, log_softmax, top5_distance

from rlx_run import load
from rlx_run.jobs.perplexity import all_logits, windows
from rlx_run.options import ModelOptions
from rlx_run.runner.source import ModelSource

QUESTION = "What is the capital of France?"
MESSAGES = [{"role": "user", "content": QUESTION}]
LENGTHS = (5, 700)


def peer(name):
    return pytest.importorskip(name, reason="needs the peers extra")


def llama_cpp_logits(path, prompt, lengths):
    llama_cpp = peer("llama_cpp")
    model = llama_cpp.Llama(str(path), n_ctx=1024, flash_attn=True, n_threads=2, verbose=False)
    for length in lengths:
        model.eval(prompt[model.n_tokens : length])
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        yield np.ctypeslib.as_array(logits, (model.n_vocab(),)).copy()
    model.close()


def test_smollm2_answers(cli, smollm2):
    result = cli("run", "-w", smollm2, "-p", QUESTION, "--json").json
    assert ("Paris" in result["text"], result["finish_reason"]) == (True, "stop")


@pytest.mark.parametrize("long", [False, True])
def test_smollm2_matches_transformers(smollm2, long):
    transformers, torch = peer("transformers"), peer("torch")
    text = (ROOT / "LICENSE").read_text() * 7 if long else ""
    messages = [{"role": "user", "content": text + QUESTION}]
    result = load(smollm2).chat(messages, max_tokens=8, logprobs=5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert result.prompt_token_ids == prompt
    assert (len(prompt) > 1500) == long

    model = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
    errors = [
        abs(candidate.logprob - float(expected[candidate.id]))
        for entry, expected in zip(result.logprobs, logits.log_softmax(-1), strict=True)
        for candidate in entry.top
    ]
    print(f"largest difference: {max(errors):.4f}")
    assert max(errors) < 0.05


def test_llama_cpp_runs_a_converted_smollm2(cli, smollm2, tmp_path):
    path = tmp_path / "x.gguf"
    assert cli("convert", "-w", smollm2, "--quantize", "Q8_0", "--output", path).status == 0
    result = cli("bonsai", "--weights", path, "--prompt", QUESTION, "--json").json
    assert "Paris" in result["text"]

    prompt, ours = result["prompt_token_ids"], load(path)
    theirs = peer("llama_cpp").Llama(str(path), verbose=False)
    assert theirs.tokenize(ours.tokenizer.decode(prompt, True).encode(), special=True) == prompt
    reply = theirs.create_chat_completion(MESSAGES, temperature=0, max_tokens=20)
    assert "Paris" in reply["choices"][0]["message"]["content"]
    (expected,) = llama_cpp_logits(path, prompt, [len(prompt)])
    assert top5_distance(ours.prefill(prompt), expected) < 0.5


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_packing_costs_no_more_quality_than_in_llama_cpp(cli, smollm2, tmp_path, type_name):
    llama_cpp, path = peer("llama_cpp"), tmp_path / "x.gguf"
    assert cli("convert", "-w", smollm2, "--quantize", type_name, "--output", path).status == 0
    text = "\n\n".join(map(inspect.getdoc, (decimal, difflib.SequenceMatcher, random, heapq)))
    (tmp_path / "text.txt").write_text(text)
    ours = cli("perplexity", "-w", path, "--input", tmp_path / "text.txt", "--kl", "--json").json

    options = ModelOptions(weights=path, packed=False)
    source = ModelSource(options)
    unpacked = source.load(options)
    theirs = llama_cpp.Llama(str(path), logits_all=True, flash_attn=True, verbose=False)
    divergences = []
    for *ids, _ in windows([], source.tokenizer.encode(text), ours["window"]):
        theirs.reset()
        theirs.eval(ids)
        exact = log_softmax(list(all_logits(unpacked, ids, 256)))
        divergences += [*(np.exp(exact) * (exact - log_softmax(theirs.scores[: len(ids)]))).sum(1)]
    print(f"mean KL: {ours['mean_kl']:.5f}; llama.cpp's: {np.mean(divergences):.5f}")
    assert len(divergences) == ours["tokens"] > 1000
    assert ours["mean_kl"] < 1.25 * np.mean(divergences) < 0.01


@pytest.mark.parametrize("rope_type", ["llama3", "yarn"])
def test_scaled_rope_from_a_llama_folder(tmp_path, rope_type):
    transformers, torch = peer("transformers"), peer("torch")
    rope = {"rope_type": rope_type, "rope_theta": 5e5, "factor": 8.0}
    rope |= {"original_max_position_embeddings": 128}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if rope_type == "llama3" else {}
    sizes = {"hidden_size": 128, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_bias": True}
    config = transformers.LlamaConfig(
        **sizes, **heads, rope_parameters=rope, max_position_embeddings=1024
    )
    torch.manual_seed(0)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (1, 700))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.13)
        expected = model(prompt).logits[0, -1].numpy()
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert np.abs(load(tmp_path).prefill(prompt[0].tolist()) - expected).max() < 0.01


SHAPES = ("bonsai-1.7b", "bonsai-4b", "bonsai-8b", "llama32-1b", "llama32-3b")
RECIPES = ("Q2_0", "Q4_0", "Q1_0", "Q8_0", "Q4_K_M")


def pytest_generate_tests(metafunc):
    """Each shape and each recipe once, unless every pair is asked for."""
    if "recipe" in metafunc.fixturenames:
        pair_up = itertools.product if metafunc.config.getoption("every_shape") else zip
        metafunc.parametrize(("shape", "recipe"), list(pair_up(SHAPES, RECIPES)))


def test_published_shapes_match_llama_cpp(tmp_path, shaped_model, shape, recipe):
    peer("llama_cpp")
    path = shaped_model(tmp_path / "m.gguf", shape, recipe)
    prompt = np.random.default_rng(0).integers(0, 100_000, max(LENGTHS)).tolist()
    with load(path) as runner:
        pairs = zip(LENGTHS, llama_cpp_logits(path, prompt, LENGTHS), strict=True)
        distances = [top5_distance(runner.prefill(prompt[:n]), theirs) for n, theirs in pairs]
    path.unlink()
    print(f"largest difference: {max(distances):.3f}")
    assert max(distances) < 0.5


def test_two_bit_groups_of_128_match_the_reference(tmp_path, shaped_model):
    path = shaped_model(tmp_path / "m.gguf", "bonsai-1.7b", "Q2_0_g128")
    prompt = np.random.default_rng(0).integers(0, 100_000, max(LENGTHS)).tolist()
    with load(path) as cpu, load(path, device="reference") as reference:
        distances = [
            top5_distance(cpu.prefill(prompt[:n]), reference.prefill(prompt[:n])) for n in LENGTHS
        ]
    print(f"largest difference: {max(distances):.3f}")
    assert max(distances) < 0.2
