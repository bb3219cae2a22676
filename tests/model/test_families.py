"""Each family beyond the plain Llama, against Transformers and llama.cpp."""

import itertools
import json
import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
from random_models import SMALL, Shape, write_model
from support import TIERS, edit_json, outcome, rewrite
from support.folders import CONFIGS, VOCABULARY, write_folder
from support.peers import assert_near, llama_cpp_top5, transformers_logits

from rlx_run import load
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint.blocks import F32
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError

IDS = np.random.default_rng(0).integers(0, 100_000, 700).tolist()
SHORT, LONG = 5, 150  # the second is past every window, and past the original context of LongRoPE
MIXTRAL = Shape("llama", ffn=256, experts=4, experts_used=2)
FAMILIES = ("qwen3moe", "qwen35moe", "qwen4exp", "gemma3", "gemma4", "gpt-oss", "phi3", "granite")
SHAPES = {name: SMALL[name] for name in (*FAMILIES, "smollm3", "mistral3")}
SHAPES["gemma4 with experts"] = replace(
    SMALL["gemma4"], shared_layers=0, layer_input=0, experts=5, experts_used=2
)
SHAPES["mixtral"] = MIXTRAL
IN_THE_FILE = {"max_memory_gb": 0.2, "max_seq": 10**6}  # which leaves no room for weights


def ids_below(size, count=LONG):
    return [i % size for i in IDS[:count]]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_folder_matches_transformers(cli, answer_of, tmp_path, name):
    folder, prompt = write_folder(tmp_path / "model", name), ids_below(VOCABULARY)
    short, long = answer_of(
        lambda: [
            [round(x, 4) for x in transformers_logits(folder, prompt[:n])[-1].tolist()]
            for n in (SHORT, LONG)
        ]
    )
    assert cli("convert", "-w", folder, "--output", tmp_path / "m.gguf").status == 0
    for device in ("cpu", "reference"):
        assert np.abs(load(folder, device=device).prefill(prompt[:SHORT]) - short).max() < 0.01
        (runner := load(folder, device=device, prefill_chunk=37, max_seq=LONG)).prefill(prompt[:-1])
        distance = np.abs(runner.decode(prompt[-1]) - long).max()
        print(f"largest difference: {distance:.4f}")
        assert distance < 0.01
    assert np.array_equal(
        *(load(one, max_seq=LONG).prefill(prompt) for one in (tmp_path / "m.gguf", folder))
    )


@pytest.mark.parametrize("name", [*SHAPES, "gemma3 with 62 layers"])
def test_a_gguf_matches_llama_cpp(answer_of, tmp_path, name):
    shape = SHAPES.get(name) or replace(SMALL["gemma3"], layers=62, hidden=64, ffn=64, heads=4)
    path, prompt = write_model(tmp_path / "m.gguf", "F32", shape), ids_below(300)
    expected = answer_of(lambda: llama_cpp_top5(path, prompt, (SHORT, LONG)))
    runner = load(path)
    assert_near([runner.prefill(prompt[:n]) for n in (SHORT, LONG)], expected, 0.03)


@pytest.mark.slow
def test_the_shape_of_qwen3_30b_a3b_matches_llama_cpp(answer_of, tmp_path, shaped_model):
    path, lengths = shaped_model(tmp_path / "m.gguf", "qwen3-30b-a3b", "Q4_K_M"), (5, 700)
    expected = answer_of(lambda: llama_cpp_top5(path, IDS, lengths))
    with load(path) as runner:
        rows = [runner.prefill(IDS[:n]) for n in lengths]
    with load(path, max_memory_gb=path.stat().st_size / 2e9) as runner:
        assert np.array_equal(runner.prefill(IDS[:5]), rows[0])
        left = " ".join(tensor.name for tensor in runner._driver.engine.backend.budget.left_in_file)
        assert set(re.findall(r"[a-z]+(?=.weight)", left)) == {"exps", "embd"}  # the least read
    path.unlink()
    assert_near(rows, expected, 0.5)


@pytest.mark.parametrize(
    ("name", "type_name", "kv_type"),
    [
        ("qwen3moe", "Q1_0", "f16"),
        ("qwen3moe", "Q4_K_M", "f16"),
        ("mixtral", "Q2_0", "f16"),
        ("qwen35moe", "Q8_0", "f16"),
        ("gemma3", "Q4_0", "f16"),
        ("gemma3", "F16", "q8"),
        ("phi3", "Q4_K", "f16"),
        ("granite", "Q4_K", "f16"),
        ("qwen4exp", "IQ2_S", "f16"),
        ("qwen4exp", "Q4_0", "q8"),
        ("gemma4", "IQ3_S", "q8"),
        ("gemma4 with experts", "NVFP4", "f16"),
        ("gpt-oss", "MXFP4_MOE", "f16"),
        ("gpt-oss", "Q8_0", "q8"),
        ("mistral3", "IQ1_M", "f16"),
    ],
)
def test_the_same_bits_everywhere(tmp_path, monkeypatch, caplog, name, type_name, kv_type):
    path = write_model(tmp_path / "m.gguf", type_name, SHAPES[name])
    prompts = [ids_below(300, count) for count in (131, 7, 70)]
    options = {"max_tokens": 6, "ignore_eos": True, "logprobs": 3}

    def results(**settings):
        runner = load(path, kv_type=kv_type, **settings)
        return [outcome(runner.generate(prompt, **options)) for prompt in prompts]

    oracle = results(threads=1, prefill_chunk=1)
    for tier, (threads, chunk) in itertools.product(TIERS, ((2, 7), (3, 512))):
        monkeypatch.setenv("RLX_ISA", tier)
        assert results(threads=threads, prefill_chunk=chunk) == oracle
    monkeypatch.delenv("RLX_ISA")
    streams = [(runner := load(path, kv_type=kv_type)).stream(prompts[0], **options)]
    streams += [runner.stream(prompt, **options) for prompt in prompts[1:]]
    assert [outcome(stream.result()) for stream in streams] == oracle
    assert results(**IN_THE_FILE) == oracle
    assert "stay in their file" in caplog.text


def test_equal_scores_choose_the_first_experts(tmp_path):
    path = write_model(tmp_path / "m.gguf", "F32", replace(MIXTRAL, layers=1))
    tensors, prompt = read_gguf(path).read_tensors(), ids_below(300, 20)

    def without_routing(count):
        kept = {
            name: Tensor.of_floats(name, t.floats()[:count])
            for name, t in tensors.items()
            if "_exps" in name
        }
        kept["blk.0.ffn_gate_inp.weight"] = Tensor.of_floats("", np.zeros((count, 256), "f4"))
        return rewrite(path, tmp_path / f"{count}.gguf", {"llama.expert_count": count}, kept)

    for device in ("cpu", "reference"):
        four, two = (load(without_routing(n), device=device).prefill(prompt) for n in (4, 2))
        assert np.array_equal(four, two)


def test_only_chosen_experts_are_read_from_the_file(tmp_path):
    """The last expert is damaged, and comes last among equal scores."""
    path = write_model(tmp_path / "m.gguf", "F32", replace(MIXTRAL, layers=1))
    changes = {"blk.0.ffn_gate_inp.weight": Tensor.of_floats("", np.zeros((4, 256), "f4"))}
    whole = rewrite(path, tmp_path / "whole.gguf", {}, changes)
    (down := read_gguf(path).read_tensors()["blk.0.ffn_down_exps.weight"].floats().copy())[3] = (
        np.nan
    )
    changes["blk.0.ffn_down_exps.weight"] = Tensor.of_floats("", down)
    runner = load(rewrite(path, tmp_path / "damaged.gguf", {}, changes), **IN_THE_FILE)
    assert np.array_equal(runner.prefill([1, 2]), load(whole).prefill([1, 2]))


@pytest.mark.parametrize(
    ("name", "keys", "cause"),
    [
        ("qwen3moe", {"expert_used_count": 7}, "experts are out of range"),
        ("qwen3moe", {"expert_used_count": None}, "expert_used_count"),
        ("qwen3moe", {"expert_count": 5}, "[5, 256, 256]"),
        ("qwen3moe", {"expert_count": None}, "ffn_up.weight"),
        ("qwen3moe", {"expert_weights_scale": 2.5}, "expert_weights_scale"),
        ("qwen3moe", {"expert_gating_func": 2}, "expert_gating_func"),
        ("qwen3moe", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("qwen35moe", {"expert_shared_feed_forward_length": None}, "_shexp"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"final_logit_softcapping": -1.0}, "logit_cap is -1"),
        ("gemma3", {"rope.freq_base_swa": 0.0}, "sliding_rope_base"),
        ("gemma3", {"attention.sliding_window": None}, "attention.sliding_window"),
        ("gemma3", {"attention.sliding_window_pattern": np.array([True])}, "which of its layers"),
        ("gemma3", {"rope.freq_base": None}, "rope.freq_base"),
        ("gemma3", {"attention.layer_norm_rms_epsilon": None}, "layer_norm_rms_epsilon"),
        ("gemma3", {"block_count": 2**31 - 1}, "lacks the tensors"),
        ("gemma3", {"expert_count": 4}, "experts"),
        ("gemma4", {"attention.shared_kv_layers": 3}, "no earlier layer"),
        ("gemma4", {"attention.value_length_swa": 8}, "should be equal"),
        ("qwen4exp", {"attention.compress_ratios": 8}, "compress_ratios"),
        ("qwen4exp", {"attention.indexer.top_k": 7}, "no whole blocks"),
        ("qwen4exp", {"ple.ngram_size": 4}, "hash its n-grams"),
        ("qwen4exp", {"ple.head_offsets": np.arange(4) * 999}, "per_layer_token_embd"),
        ("qwen4exp", {"ple.head_vocab_sizes": np.zeros(4, int)}, "n-grams are out of range"),
        ("phi3", {"rope.dimension_count": 33}, "33 of a head's 32"),
        ("phi3", {"rope.scaling.type": "longrope"}, "rope_factors_long"),
        ("phi3", {"feed_forward_length": 256}, "ffn_up.weight"),
    ],
)
def test_a_damaged_header_is_refused(cli, tmp_path, name, keys, cause):
    path = write_model(tmp_path / "m.gguf", "Q1_0", SHAPES[name])
    path = rewrite(path, tmp_path / "x.gguf", {f"{name}.{key}": v for key, v in keys.items()})
    cli("run", "-w", path, "-p", "x").refused(1, cause)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gemma3", {"hidden_activation": "gelu"}, "hidden_activation"),
        ("gemma3", {"is_causal": False}, "not causal"),
        ("gemma3", {"query_pre_attn_scalar": 0}, "query_pre_attn_scalar"),
        ("gemma3", {"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        (
            "phi3 with longrope",
            {"rope_scaling": {"type": "su", "long_factor": ["1"]}},
            "long_factor",
        ),
        ("phi3 with longrope", {"partial_rotary_factor": 1.0}, "rope_factors_short"),
        ("mixtral", {"num_local_experts": 3}, "ffn_gate_exps"),
    ],
)
def test_a_damaged_config_is_refused(cli, tmp_path, name, change, cause):
    edit_json(write_folder(tmp_path, name) / "config.json", **change)
    cli("run", "-w", tmp_path, "--prompt-ids", 1).refused(1, cause)


def test_longrope_stays_within_its_original_context_unless_asked(cli, tmp_path):
    ids = ",".join(["1"] * 65)
    cli("run", write_folder(tmp_path, "phi3 with longrope"), "--prompt-ids", ids).refused(
        1, "holds 64", "up to 512"
    )


def test_an_early_gguf_has_a_tensor_for_each_expert(tmp_path):
    path, changes = write_model(tmp_path / "m.gguf", "F32", MIXTRAL), {}
    for name, tensor in read_gguf(path).read_tensors().items():
        for index, matrix in enumerate(tensor.floats() if "_exps" in name else ()):
            changes |= {
                name: None,
                name.replace("_exps", f".{index}"): Tensor.of_floats("", matrix),
            }
    early = rewrite(path, tmp_path / "early.gguf", {}, changes)
    assert np.array_equal(load(early, **IN_THE_FILE).prefill([1, 2]), load(path).prefill([1, 2]))


def test_a_missing_expert_is_refused(cli, tmp_path):
    weights = safetensors.numpy.load_file(
        file := write_folder(tmp_path, "mixtral") / "model.safetensors"
    )
    del weights["model.layers.1.block_sparse_moe.experts.1.w3.weight"]
    safetensors.numpy.save_file(weights, file)
    cli("run", "-w", tmp_path, "--prompt-ids", 1).refused(1, "blk.1.ffn_up_exps", "missing")


@pytest.mark.parametrize("name", SHAPES)
def test_every_command_runs_one(cli, tmp_path, template, name):
    model = ["-w", write_model(tmp_path / "m.gguf", "Q8_0", SHAPES[name])]
    report = cli("inspect", *model, "--json").json
    assert (report["problem"], "run" in report["commands"]) == (None, True)
    assert (report["config"]["experts"] or {}).get("count", 0) == SHAPES[name].experts
    expected = cli("run", *model, "-p", "Hello", "-n", 4, "--json").json
    row = cli("batch", *model, "-i", "-", "-o", "-", "-n", 4, stdin=b'{"prompt": "Hello"}').out
    assert json.loads(row)["token_ids"] == expected["token_ids"]
    plain = ["--chat-template", template("{{ messages[0].content }}"), "--temperature", 0]
    assert cli("chat", *model, *plain, "-n", 4, stdin=b"Hello\n").status == 0
    sizes = ["--depth", 90, "--parallel", 2, "--prompt-tokens", 80, "--decode-tokens", 70]
    assert cli("bench", *model, *sizes, "--repeats", 2, "--json").json["decode_tok_s"] > 0


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4", "gpt-oss"])
def test_both_caches_keep_the_bits(tmp_path, name):
    path, prompt = write_model(tmp_path / "m.gguf", "Q8_0", SHAPES[name]), ids_below(300, 200)
    options = {"max_tokens": 6, "ignore_eos": True, "logprobs": 3}
    expected = outcome(load(path).generate(prompt, **options))
    with load(path, cache_dir=tmp_path) as runner:
        runner.generate(prompt[:130], max_tokens=1)
        from_memory = runner.generate(prompt, **options)
    for result in (from_memory, load(path, cache_dir=tmp_path).generate(prompt, **options)):
        assert (outcome(result), result.cached_tokens >= 128) == (expected, True)


def test_sparse_attention_in_q8_is_near_the_reference(tmp_path):
    path, prompt = write_model(tmp_path / "m.gguf", "F32", SHAPES["qwen4exp"]), ids_below(300)
    cpu, reference = (
        load(path, device=d, kv_type="q8").prefill(prompt) for d in ("cpu", "reference")
    )
    dense = load(rewrite(path, tmp_path / "x.gguf", {"qwen4exp.attention.indexer.top_k": 400}))
    assert 10 * np.abs(cpu - reference).max() < np.abs(dense.prefill(prompt) - reference).max()


@pytest.mark.parametrize("name", ["qwen4exp", "gemma4"])
def test_a_large_table_stays_in_its_file(cli, tmp_path, name):
    folder = write_folder(tmp_path / "m", name)
    for options in ({}, {"quantize": "Q8_0"}):
        left = load(folder, **options)._driver.engine.backend.budget.left_in_file
        assert [tensor.name for tensor in left] == ["per_layer_token_embd.weight"]
    shapes = [SHAPES[name], replace(SHAPES[name], ngram_rows=5000)]
    paths = [write_model(tmp_path / f"{n}.gguf", "Q8_0", one) for n, one in enumerate(shapes)]
    small, large = (cli("inspect", path, "--json").json["memory"] for path in paths)
    assert small == large


def test_prefill_skips_the_layers_that_share_their_keys(tmp_path):
    """A damaged matrix there, left in the file, is never read for tokens without logits."""
    path = write_model(tmp_path / "m.gguf", "F32", SHAPES["gemma4"])
    damaged = {
        "blk.2.attn_q.weight": Tensor(
            "", F32, (256, 256), lambda a, b: np.full((b - a, 1024), 255, np.uint8)
        )
    }
    backend = load(
        rewrite(path, tmp_path / "x.gguf", {}, damaged), **IN_THE_FILE
    )._driver.engine.backend
    sequence = Sequence()
    assert len(backend.step([Span(sequence, [1, 2, 3], 0, 0)])) == 0
    with pytest.raises(RlxError, match=r"finite|NaN"):
        backend.step([Span(sequence, [4], 3, 1)])


def test_gpt_oss_in_mxfp4_equals_its_weights_in_floats(tmp_path):
    """The weights are decoded here as the Open Compute Project's standard says."""
    plain, packed = (write_folder(tmp_path / name, "gpt-oss") for name in ("plain", "packed"))
    rng, weights = (
        np.random.default_rng(0),
        safetensors.numpy.load_file(plain / "model.safetensors"),
    )
    stored, levels = dict(weights), np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], "f4")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        count, columns, rows = stored.pop(name).shape
        codes = rng.integers(0, 16, (count, rows, columns // 32, 32), np.uint8)
        stored[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = scales = rng.integers(121, 124, codes.shape[:3], np.uint8)
        values = np.append(levels, -levels)[codes] * 2 ** (scales[..., None] - np.float32(127))
        weights[name] = values.reshape(count, rows, columns).swapaxes(1, 2).copy()
    for folder, own in ((plain, weights), (packed, stored)):
        safetensors.numpy.save_file(own, folder / "model.safetensors")
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    expected = load(plain).prefill(prompt := ids_below(VOCABULARY, 9))
    assert np.array_equal(load(packed, packed=False).prefill(prompt), expected)
    assert 0 < np.abs(load(packed).prefill(prompt) - expected).max() < 0.1


def test_a_scale_beside_a_matrix_multiplies_it(tmp_path):
    path, scales, merged = write_model(tmp_path / "m.gguf", "NVFP4", MIXTRAL), {}, {}
    for name, tensor in read_gguf(path).read_tensors().items():
        if re.search("attn_v|gate_exps|embd", name):
            factors = np.linspace(0.4, 2, tensor.rows // tensor.height, dtype="f4")
            for ending in ("scale", "input_scale"):
                scales[name.replace("weight", ending)] = Tensor.of_floats("", factors)
            merged[name] = Tensor.of_floats(
                "", tensor.floats() * factors.reshape(-1, *[1] * (len(tensor.shape) - 1))
            )
    scaled, prompt = rewrite(path, tmp_path / "scaled.gguf", {}, scales), ids_below(300, 9)
    expected = load(rewrite(path, tmp_path / "merged.gguf", {}, merged), packed=False).prefill(
        prompt
    )
    assert np.array_equal(load(scaled, packed=False).prefill(prompt), expected)
    assert (
        5 * np.abs(load(scaled).prefill(prompt) - expected).max()
        < np.abs(load(path).prefill(prompt) - expected).max()
    )
