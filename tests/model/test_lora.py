"""LoRA adapters, against PEFT, llama.cpp and weights that have them merged in."""

import itertools
import json

import numpy as np
import pytest
import safetensors.numpy
from random_models import HYBRID, SMALL, Shape, write_adapter, write_model
from support import LLAMA2, TIERS, edit_json, outcome, rewrite, top5_distance
from support.folders import VOCABULARY, write_folder, write_peft
from support.peers import assert_near, llama_cpp_top5, top5, transformers_logits

import rlx_run
from rlx_run import load
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

IDS = np.random.default_rng(0).integers(0, VOCABULARY, 70).tolist()
OPTIONS = {"max_tokens": 5, "ignore_eos": True, "logprobs": 3}
PROJECTIONS = r".*\.(?!experts)\w+\.\w+_proj(_\w+)?"
PEFT_CASES = {
    "mistral": (PROJECTIONS + "|lm_head|.*embed_tokens", {}),
    "gemma3": (PROJECTIONS + "|.*embed_tokens", {"use_rslora": True}),
    "phi3": (
        PROJECTIONS,
        {"rank_pattern": {"qkv_proj": 3}, "alpha_pattern": {"1.mlp.down_proj": 30}},
    ),
    "qwen35moe": (r".*\.(linear_attn|self_attn|shared_expert)\.(\w+_proj|in_proj_\w+)", {}),
}


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "m.gguf", "Q1_0")


@pytest.fixture
def adapter(tmp_path):
    return write_adapter(tmp_path / "a.gguf", Shape())


@pytest.mark.parametrize("name", PEFT_CASES)
def test_a_peft_folder_matches_peft(cli, answer_of, tmp_path, name):
    base, (targets, config) = write_folder(tmp_path / "base", name), PEFT_CASES[name]
    peft = write_peft(tmp_path / "peft", base, targets, **config)
    expected = answer_of(
        lambda: [round(x, 4) for x in transformers_logits(base, IDS, peft)[-1].tolist()]
    )
    assert cli("convert", "-w", base, "--output", tmp_path / "m.gguf").status == 0
    assert np.abs(load(base).prefill(IDS) - expected).max() > 0.2
    for weights, device in ((base, "cpu"), (base, "reference"), (tmp_path / "m.gguf", "cpu")):
        assert np.abs(load(weights, lora=peft, device=device).prefill(IDS) - expected).max() < 0.01


@pytest.mark.parametrize(
    ("name", "saved", "new_tokens"),
    [
        ("mistral", ["embed_tokens", "lm_head"], 3),
        ("gemma3", ["embed_tokens", "input_layernorm"], 0),  # whose head was tied
        ("gemma3", ["lm_head"], 0),
        ("mistral", ["q_proj"], 0),
    ],
)
def test_modules_that_are_saved_whole_match_peft(cli, answer_of, tmp_path, name, saved, new_tokens):
    base, rng = write_folder(tmp_path / "base", name), np.random.default_rng(2)
    peft = write_peft(tmp_path / "peft", base, r".*\.up_proj", modules_to_save=saved)
    own = safetensors.numpy.load_file(base / "model.safetensors")
    own.setdefault("lm_head.weight", own["model.embed_tokens.weight"])
    weights = safetensors.numpy.load_file(file := peft / "adapter_model.safetensors")
    for key in sorted(key for key in own if key.split(".")[-2] in saved):
        shape = (len(own[key]) + new_tokens, *own[key].shape[1:])
        weights[f"base_model.model.{key}"] = rng.normal(0, 0.13, shape).astype("f4")
        for copy, factor in (("modules_to_save", 1), ("original_module", 0)) if new_tokens else ():
            name = (
                f"base_model.model.{key.removesuffix('weight')}{copy}.weight"  # as PEFT adds them
            )
            weights[name] = factor * weights[f"base_model.model.{key}"]
    safetensors.numpy.save_file(weights, file)
    ids = [*IDS, VOCABULARY + new_tokens - 1]
    expected = answer_of(
        lambda: [round(x, 4) for x in transformers_logits(base, ids, peft, new_tokens)[-1].tolist()]
    )
    assert cli("convert", base, "--output", tmp_path / "m.gguf").status == 0
    for model in (base, tmp_path / "m.gguf"):
        assert np.abs(load(model, lora=peft).prefill(ids) - expected).max() < 0.01
    cli("run", base, "--lora", peft, "--lora", peft, "--prompt-ids", 1).refused(1, "an earlier one")


def test_an_adapter_on_smollm2_matches_peft(answer_of, smollm2, tmp_path):
    peft = write_peft(tmp_path, smollm2, PROJECTIONS, rank=16, size=0.04, lora_alpha=32)
    runner = load(smollm2, lora=peft)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = runner.chat(messages, max_tokens=1).prompt_token_ids
    lengths = range(len(prompt) - 7, len(prompt) + 1)
    expected = answer_of(
        lambda: [top5(row.numpy()) for row in transformers_logits(smollm2, prompt, peft)[-8:]]
    )
    assert_near([runner.prefill(prompt[:n]) for n in lengths], expected, 0.05)
    assert top5_distance(load(smollm2).prefill(prompt), runner.prefill(prompt)) > 0.5


@pytest.mark.parametrize(
    "shape", [Shape("llama"), SMALL["phi3"], HYBRID], ids=["llama", "phi3", "rotated"]
)
def test_a_gguf_adapter_matches_llama_cpp(answer_of, tmp_path, shape):
    path = write_model(tmp_path / "m.gguf", "F32", shape)
    embedding = "" if shape.hadamard_block else "|token_embd"  # llama.cpp crashes on a rotated one
    lora = write_adapter(tmp_path / "a.gguf", shape, only="attn_|ffn_|ssm_out|^output" + embedding)
    expected = answer_of(
        lambda: llama_cpp_top5(path, IDS, [70], lora_path=str(lora), lora_scale=0.5)
    )
    assert_near([load(path, lora=f"{lora}:0.5").prefill(IDS)], expected, 0.03)


def test_adapters_add_up_as_merged_weights_do(tmp_path):
    path = write_model(tmp_path / "m.gguf", "F32")
    strengths = {write_adapter(tmp_path / "a.gguf", Shape(), rank=4): -0.7}
    strengths[write_adapter(tmp_path / "b.gguf", Shape(), 9, "attn_v|ffn_gate", seed=4)] = 1.5
    merged = {
        name: tensor.floats().copy() for name, tensor in read_gguf(path).read_tensors().items()
    }
    for file, strength in strengths.items():
        parts = {name: tensor.floats() for name, tensor in read_gguf(file).read_tensors().items()}
        for name in (name for name in merged if f"{name}.lora_a" in parts):
            merged[name] += strength * 2 * parts[f"{name}.lora_b"] @ parts[f"{name}.lora_a"]
    tensors = {name: Tensor.of_floats(name, values) for name, values in merged.items()}
    expected = load(rewrite(path, tmp_path / "merged.gguf", {}, tensors)).prefill(IDS)
    builder = rlx_run.BonsaiRunner.builder().weights(path)
    for file, strength in strengths.items():
        builder.lora(file, strength)
    assert np.abs(builder.build().prefill(IDS) - expected).max() < 0.01
    assert np.array_equal(load(path, lora=(file, 0)).prefill(IDS), load(path).prefill(IDS))


def test_the_same_bits_everywhere(model, adapter, monkeypatch):
    expected = outcome(load(model, lora=adapter).generate(IDS, **OPTIONS))
    for tier, (threads, chunk) in itertools.product(TIERS, ((1, 1), (3, 7))):
        monkeypatch.setenv("RLX_ISA", tier)
        runner = load(model, lora=adapter, threads=threads, prefill_chunk=chunk)
        assert outcome(runner.generate(IDS, **OPTIONS)) == expected
    runner = load(model, lora=adapter, max_memory_gb=0.2, max_seq=10**6)
    assert [outcome(one) for one in runner.generate_many([IDS] * 3, **OPTIONS)] == [expected] * 3


def test_the_disk_cache_tells_adapters_and_strengths_apart(model, adapter, tmp_path):
    tensors = read_gguf(adapter).read_tensors()
    for name in [name for name in tensors if name.endswith("_b")]:  # alike in their first rows
        (values := tensors[name].floats().copy())[0] = 0
        tensors[name] = Tensor.of_floats(name, values)
    adapter = rewrite(adapter, tmp_path / "b.gguf", {}, tensors)
    cached = []
    for lora in ((), adapter, f"{adapter}:0.5", [adapter, adapter], f"{adapter}:1.0"):
        with load(model, lora=lora, cache_dir=tmp_path / "cache") as runner:
            cached.append(runner.generate(IDS, max_tokens=1).cached_tokens)
    assert cached == [0, 0, 0, 0, 69]


def test_a_job_resumes_only_with_its_own_adapter(cli, model, adapter, tmp_path):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n')
    job = ["batch", "-w", model, "-i", rows, "-o", tmp_path / "out.jsonl", "-n", 2]
    assert cli(*job, "--lora", adapter).status == 0
    other = write_adapter(tmp_path / "b.gguf", Shape(), seed=4)
    for flags in ([], ["--lora", f"{adapter}:0.9"], ["--lora", other]):
        cli(*job, *flags, "--resume").refused(1, "different model")
    assert cli(*job, "--lora", adapter.rename(tmp_path / "moved.gguf"), "--resume").status == 0
    cli(*job[:5], "-o", other, "--lora", other, "--overwrite").refused(1, "is the input")


def test_the_ways_to_name_one(cli, model, adapter, tmp_path):
    def named(*given):
        return [tuple(one) for one in ModelOptions(lora=given).lora]

    (odd := tmp_path / "step:100").touch()
    assert named("a:-.5", r"C:\b", "o/n:Q8_0", odd, ("c", 2)) == [
        ("a", -0.5), (r"C:\b", 1), ("o/n:Q8_0", 1), (str(odd), 1), ("c", 2),
    ]  # fmt: skip
    for bad in ("a:1,5", "a:1e9", "a:1.2.3", ""):
        cli("run", "-w", model, "-p", "x", "--lora", bad).refused(2, "--lora")
    (settings := tmp_path / "s.toml").write_text(
        "[models.x]\nweights = 'm.gguf'\nlora = 'a.gguf:0.5'"
    )
    assert cli("inspect", "x", "--settings", settings, "--json").json["adapters"] == [
        {"path": str(adapter), "strength": 0.5, "rank": 16, "matrices": 14}
    ]
    both = cli("inspect", model, "--lora", adapter, "--lora", f"{adapter}:2").out
    assert both.count("rank 16") == 2


@pytest.mark.parametrize(
    ("shape", "keys", "tensors", "cause"),
    [
        (Shape(ffn=256), {}, {}, "blk.0.ffn_up.weight: it is made for the shape [256, 256]"),
        (Shape(layers=3), {}, {}, "at blk.2.attn_q.weight"),
        (Shape("llama"), {}, {}, "made for a llama model"),
        (Shape(), {"adapter.type": "control_vector"}, {}, "no LoRA adapter"),
        (Shape(), {"adapter.alora.invocation_tokens": np.array([1], "u4")}, {}, "aLoRA"),
        (Shape(), {}, {"blk.1.attn_k.weight.lora_b": None}, "blk.1.attn_k.weight"),
        (Shape(), {}, {"blk.1.attn_k.weight.lora_b": np.ones((64, 3))}, "of one rank"),
        (Shape(), {}, {"blk.1.attn_k.weight.lora_b": np.full((64, 16), np.nan)}, "NaN"),
        (Shape(), {}, {"blk.1.attn_k.weight.lora_b": np.full((64, 16), 3e38)}, "lora_b"),
        (Shape(), {}, {"output_norm.weight": np.ones(256)}, "output_norm.weight"),
        (Shape(), {}, {"blk.0.ffn_up_exps.weight.lora_a": np.ones((2, 2, 256))}, "experts"),
    ],
)
def test_a_wrong_gguf_is_refused(cli, model, tmp_path, shape, keys, tensors, cause):
    changes = {
        k: None if v is None else Tensor.of_floats(k, v.astype("f4")) for k, v in tensors.items()
    }
    lora = rewrite(write_adapter(tmp_path / "a.gguf", shape), tmp_path / "b.gguf", keys, changes)
    cli("run", "-w", model, "-p", "x", "--lora", lora).refused(1, cause)


def test_a_wrong_folder_is_refused(cli, tmp_path):
    base = write_folder(tmp_path / "base", "mistral")
    peft, run = (
        write_peft(tmp_path / "peft", base, PROJECTIONS),
        ["run", "--prompt-ids", 1, "-n", 1],
    )
    config = json.loads((peft / "adapter_config.json").read_text())
    for change in (
        {"use_dora": True},
        {"peft_type": "IA3"},
        {"target_parameters": ["gate_up_proj"]},
        {"init_lora_weights": "pissa_niter_4"},
        {"alpha_pattern": {"(": 1}},
        {"lora_alpha": None},
    ):
        (peft / "adapter_config.json").write_text(json.dumps(config | change))
        cli(*run, "-w", base, "--lora", peft).refused(1, *change)
    edit_json(peft / "adapter_config.json", lora_alpha=1)
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        assert cli(*run, "-w", base, "--lora", peft / name).status == 0
    cli(*run, "-w", LLAMA2, "--lora", peft).refused(1, "does not fit", "blk.0.attn_k.weight")
    cli(*run, "-w", peft).refused(1, "--lora")
    cli(*run, "-w", base, "--lora", base).refused(1, "adapter_config.json")
    cli(*run, "-w", base, "--lora", LLAMA2).refused(1, "--weights")
    weights = safetensors.numpy.load_file(file := peft / "adapter_model.safetensors")
    safetensors.numpy.save_file(
        weights | {"base_model.model.score.weight": np.ones((2, 96), "f4")}, file
    )
    cli(*run, "-w", base, "--lora", peft).refused(1, "score.weight")


def test_a_copy_of_the_embedding_is_used_only_if_it_was_changed(cli, tmp_path):
    base = write_folder(tmp_path / "base", "mistral")
    file = write_peft(tmp_path / "peft", base, ".*embed_tokens") / "adapter_model.safetensors"
    table = safetensors.numpy.load_file(base / "model.safetensors")[
        "model.embed_tokens.weight"
    ].copy()
    weights = safetensors.numpy.load_file(file)
    weights["base_model.model.model.embed_tokens.base_layer.weight"] = table
    assert cli("convert", base, "--quantize", "Q4_0", "-o", tmp_path / "m.gguf").status == 0
    for is_changed in (False, True):
        safetensors.numpy.save_file(weights, file)
        for model in (base, tmp_path / "m.gguf"):
            source = ModelSource(ModelOptions(weights=model, lora=file))
            used = source.tensors["token_embd.weight"]
            assert np.array_equal(used.floats(), table) == (is_changed or model == base)
        table[7] = table[8]
