"""Files that must open, files that must be refused, and `convert`."""

import json
import struct
import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors
from random_models import tensor_of, write_model
from support import (
    BONSAI,
    LLAMA2,
    LLAMA32,
    QWEN2,
    edit_json,
    outcome,
    rewrite,
)

from rlx_run import LlamaBaseConfig, load
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor

PROMPT = list(range(40, 90))
HEADER = b"GGUF" + struct.pack("<IQQ", 3, 0, 1)


def logits(weights, **options):
    return load(weights, **options).prefill(PROMPT)


def vector(*values):
    return Tensor.of_floats("v", np.array(values, np.float32))


def test_the_header_is_read_as_the_gguf_package_reads_it():
    ours, theirs = read_gguf(LLAMA2), gguf.GGUFReader(LLAMA2)
    for key, value in ours.metadata.items():
        expected = theirs.fields[key].contents()
        if key == "tokenizer.ggml.tokens":
            value = [token.decode() for token in value]
        assert np.array_equal(value, expected), key
    for tensor in theirs.tensors:
        assert np.array_equal(ours.read_tensors()[tensor.name].floats(), tensor.data)


@pytest.mark.parametrize(("type_name", "type_id"), [("Q2_0", 42), ("Q2_0_g128", 42)])
def test_two_bit_groups_are_told_apart_by_their_extents(tmp_path, type_name, type_id):
    original = write_model(tmp_path / "a.gguf", type_name)
    tensors = read_gguf(original).read_tensors()
    relabelled = {
        name: replace(tensor, type=replace(tensor.type, gguf_id=type_id))
        for name, tensor in tensors.items()
        if tensor.type.name == type_name
    }
    path = rewrite(original, tmp_path / "Q2_0_g64.gguf", tensors=relabelled)
    assert read_gguf(path).read_tensors()["output.weight"].type.name == type_name
    assert np.array_equal(logits(path), logits(original))


def test_a_type_without_a_kernel_is_refused(cli, tmp_path):
    name, kind = "blk.0.ffn_up.weight", blocks.type_with_id(gguf.GGMLQuantizationType.Q8_K)
    odd = {name: tensor_of(name, kind, (512, 256), np.zeros((512, kind.size), np.uint8))}
    path = rewrite(write_model(tmp_path / "m.gguf", "F16"), tmp_path / "a.gguf", tensors=odd)
    cli("run", path, "-p", "x").refused(1, "Q8_K")


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"PK\x03\x04" + bytes(99), "pickle"),
        (b"just some text here", "no GGUF, safetensors or"),
        (b"GGUF" + struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "damaged"),
        (HEADER + struct.pack("<Q", 2**48), "truncated"),
        (HEADER + struct.pack("<QcIIQ", 1, b"k", 9, 4, 2**60), "truncated"),
        (HEADER + struct.pack("<QcIIQ", 1, b"k", 9, 8, 2**60), "truncated"),
        (HEADER + struct.pack("<Q17sII", 17, b"general.alignment", 4, 0), "alignment"),
        (BONSAI.read_bytes()[:3000], "truncated"),
        (BONSAI.read_bytes()[:40000], "truncated"),
        (BONSAI.read_bytes()[:-40], "truncated"),
    ],
    ids=range(14),
)
def test_files_that_are_no_model(cli, tmp_path, content, why):
    (path := tmp_path / "m.gguf").write_bytes(content)
    cli("run", "-w", path, "-p", "x").refused(1, path, why)


@pytest.mark.parametrize(
    ("keys", "tensors", "why"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture mamba"),
        ({"general.architecture": "clip"}, {}, "mmproj"),
        ({"general.type": "adapter"}, {}, "LoRA"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard"),
        ({"split.count": 2}, {}, "split"),
        ({"qwen3.expert_count": 8}, {}, "experts"),
        ({"qwen3.rope.scaling.type": "longrope"}, {}, "longrope"),
        ({"qwen3.rope.dimension_count": 32}, {}, "rope.dimension_count"),
        ({"qwen3.rope.freq_base": 0.0}, {}, "RoPE"),
        ({"qwen3.block_count": None}, {}, "block_count"),
        ({"qwen3.block_count": "two"}, {}, "whole number"),
        ({"qwen3.block_count": 2**31 - 1}, {}, "lacks the tensor blk.2"),
        ({"qwen3.block_count": 1}, {}, "does not use"),
        ({"qwen3.attention.head_count": 0}, {}, "num_heads"),
        ({"qwen3.feed_forward_length": 512}, {}, "config implies [512, 128]"),
        ({"tokenizer.ggml.pre": "viking"}, {}, "viking"),
        ({"tokenizer.ggml.model": "bert"}, {}, "bert"),
        ({"tokenizer.ggml.model": "t5"}, {}, "only for encoders"),
        ({"tokenizer.ggml.eos_token_id": 99999}, {}, "99999"),
        ({}, {"blk.0.attn_q.scales": vector(1, 2)}, "attn_q.scales"),
        ({}, {"blk.1.attn_k_norm.weight": None}, "attn_k_norm"),
        ({}, {"output_norm.weight": vector(*[np.nan] * 128)}, "NaN"),
        ({}, {"output_norm.weight": vector(*[3e38] * 128)}, "NaN"),
    ],
)
def test_models_that_would_babble(cli, tmp_path, keys, tensors, why):
    path = rewrite(BONSAI, tmp_path / "m.gguf", keys, tensors)
    cli("run", "-w", path, "-p", "x").refused(1, why)


@pytest.mark.parametrize("mode", [[], ["--no-packed"], ["--device", "reference"]])
@pytest.mark.parametrize("model", [BONSAI, LLAMA2])
def test_a_nan_scale_or_weight_is_named(cli, tmp_path, model, mode):
    tensor = read_gguf(model).read_tensors()["blk.1.ffn_down.weight"]
    data = tensor.read(0, tensor.rows).copy()
    data[-1, :2] = 0xFF
    damaged = tensor_of(tensor.name, tensor.type, tensor.shape, data)
    path = rewrite(model, tmp_path / "m.gguf", tensors={tensor.name: damaged})
    cli("run", "-w", path, "-p", "x", *mode).refused(1, tensor.name, "NaN")


def shard(folder, stem):
    """Splits the weights in two, as the safetensors library reads them."""
    single = folder / "model.safetensors"
    tensors, index = sorted(safetensors.deserialize(single.read_bytes())), {}
    for number in (1, 2):
        name, header, data = f"{stem}-0000{number}-of-00002.safetensors", {}, b""
        for key, tensor in tensors[number - 1 :: 2]:
            offsets = [len(data), len(data := data + tensor.pop("data"))]
            header[key], index[key] = tensor | {"data_offsets": offsets}, name
        text = json.dumps(header).encode()
        (folder / name).write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    single.unlink()
    return folder / name


@pytest.mark.parametrize("stem", ["model", "model.safetensors"])  # the second is Qwen3.5's
def test_a_file_a_folder_and_shards_are_one_model(cli, folder, stem):
    expected = logits(QWEN2)
    assert np.array_equal(logits(folder / "model.safetensors"), expected)
    last = shard(folder, stem)
    for weights in (folder, last, folder / "model.safetensors.index.json"):
        assert np.array_equal(logits(weights), expected)
    last.unlink()
    cli("run", "-w", folder, "-p", "x").refused(1, last.name, "missing")


def test_both_spellings_of_the_rope_config(folder):
    older = {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": 10000}
    edit_json(folder / "config.json", rope_parameters=None, **older)
    assert np.array_equal(logits(folder), logits(QWEN2))


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"quantization_config": {"bits": 4}}, "GPTQ"),
        ({"tie_word_embeddings": False}, "lm_head"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "dynamic"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "beta_fast": 9}}, "beta_fast"),
    ],
)
def test_configs_that_are_refused(cli, folder, changes, why):
    edit_json(folder / "config.json", **changes)
    cli("run", "-w", folder, "-p", "x").refused(1, why)


def test_overrides(cli, folder, tmp_path):
    request = ["run", "-p", "the time", "-n", 5, "--json", "--logprobs", 1]
    expected = outcome(cli(*request, "-w", folder).json)
    (apart := tmp_path / "apart").mkdir()
    weights = (folder / "model.safetensors").rename(apart / "weights")
    cli(*request, "-w", weights).refused(1, "--config")
    request += ["-w", weights, "--config", folder / "config.json"]
    cli(*request).refused(1, "--tokenizer")
    cli(*request, "--tokenizer", LLAMA2).refused(1, "do not belong together")
    request += ["--tokenizer", folder / "tokenizer.json"]
    cli(*request, "--format", "gguf").refused(1, "not a GGUF")
    assert outcome(cli(*request, "--format", "SafeTensors").json) == expected


def test_a_config_object_overrides_the_files():
    config = LlamaBaseConfig.from_gguf_path(LLAMA32)
    assert np.array_equal(logits(LLAMA32, config=config), logits(LLAMA32))
    other = replace(config, rope=replace(config.rope, base=100.0))
    assert not np.allclose(logits(LLAMA32, config=other), logits(LLAMA32), atol=0.5)


def test_weights_without_a_vocabulary_take_ids(cli, tmp_path):
    keys = {key: None for key in read_gguf(BONSAI).metadata if key.startswith("tokenizer.")}
    path = rewrite(BONSAI, tmp_path / "m.gguf", keys)
    result = cli("run", "-w", path, "--prompt-ids", "1,2", "-n", 3, "--json").json
    assert result["text"] == "".join(f"<{i}>" for i in load(BONSAI).generate_packed([1, 2], 3))


@pytest.mark.parametrize("type_name", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_convert_equals_quantizing_in_memory(cli, tmp_path, type_name):
    path = tmp_path / "out.gguf"
    assert cli("convert", "-w", QWEN2, "--quantize", type_name.lower(), "-o", path).status == 0
    types = {t.name: t.tensor_type.name for t in gguf.GGUFReader(path).tensors}
    assert (types["blk.0.ffn_up.weight"], types["blk.0.attn_q.bias"]) == (type_name, "F32")
    request = ["run", "-p", "the time", "-n", 9, "--json", "--logprobs", 2]
    in_memory = cli(*request, "-w", QWEN2, "--quantize", type_name).json
    assert outcome(cli(*request, "-w", path).json) == outcome(in_memory)
    assert np.corrcoef(logits(path), logits(QWEN2))[0, 1] > 0.8


def test_convert_harms_no_file(cli, tmp_path, monkeypatch):
    (path := tmp_path / "out.gguf").write_bytes(b"precious")
    cli("convert", "-w", LLAMA2, "-o", path).refused(1, "--overwrite")
    cli("convert", "-w", LLAMA2, "-o", tmp_path / "no" / "out.gguf").refused(1, "cannot write")

    def full_disk(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full_disk)
        cli("convert", "-w", LLAMA2, "-o", path, "--overwrite").refused(1, "No space")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"precious"]
    assert cli("convert", "-w", LLAMA2, "-o", path, "--overwrite").status == 0
    assert np.array_equal(logits(path), logits(LLAMA2))


@pytest.mark.skipif(sys.platform != "linux", reason="needs files without names")
def test_a_convert_that_is_killed_leaves_nothing(tmp_path):
    script = f"""
import os, rlx_run.cli.main
os.fsync = lambda _: os.kill(os.getpid(), 9)
rlx_run.cli.main.run(["convert", "-w", {str(LLAMA2)!r}, "-o", {str(tmp_path / "out.gguf")!r}])
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -9
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "key", ["attention.scale", "logit_scale", "rope.scaling.yarn_beta_fast", "attention.clamp_kqv"]
)
def test_a_setting_that_would_be_ignored_is_refused(cli, tmp_path, key):
    path = rewrite(BONSAI, tmp_path / "m.gguf", {f"qwen3.{key}": 0.5})
    cli("run", "-w", path, "-p", "hi").refused(1, key, "not supported")


def test_a_bare_tokenizer_keeps_the_models_template(cli, folder, tmp_path):
    bare = tmp_path / "tokenizer.json"
    bare.write_bytes((folder / bare.name).read_bytes())
    request = ["run", "-w", folder, "-p", "hi", "--show-prompt"]
    assert "<|im_start|>user" in cli(*request, "--tokenizer", bare).out


@pytest.mark.parametrize("is_own", [False, True])
def test_a_head_beside_a_config_that_says_tied(folder, caplog, is_own):
    data = (file := folder / "model.safetensors").read_bytes()
    size = int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8 : 8 + size]), data[8 + size :]
    embedding = header["model.embed_tokens.weight"]
    head = np.frombuffer(body[slice(*embedding["data_offsets"])], np.uint16) ^ np.uint16(
        is_own << 15
    )
    header["lm_head.weight"] = embedding | {"data_offsets": [len(body), len(body) + head.nbytes]}
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + body + head.tobytes())
    assert np.array_equal(logits(folder), logits(QWEN2) * (-1 if is_own else 1))
    assert (load(folder).config.tied_embeddings, "lm_head" in caplog.text) == (not is_own, is_own)


def test_harmless_oddities_in_a_config(folder):
    odd = {"quantization_config": None, "hidden_act": "swish", "bos_token_id": -1}
    edit_json(folder / "config.json", **odd)
    assert np.array_equal(logits(folder), logits(QWEN2))


def test_a_recommended_repetition_penalty(cli, folder, tmp_path):
    (folder / "generation_config.json").write_text(
        '{"repetition_penalty": 1.3, "temperature": 0.6}'
    )
    assert cli("convert", "-w", folder, "-o", tmp_path / "m.gguf").status == 0
    other_tokenizer = load(tmp_path / "m.gguf", tokenizer=QWEN2)
    for runner in (load(folder), load(tmp_path / "m.gguf"), other_tokenizer):
        assert runner.with_recommended({}) == {"repeat_penalty": 1.3, "temperature": 0.6}


def test_yarn_offers_its_longer_context(cli, folder):
    rope = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", rope_parameters=rope, max_position_embeddings=64)
    request = ["run", "-w", folder, "-p", "x" * 100, "-n", 1]
    cli(*request).refused(1, "raise --max-seq, up to 256")
    ran = cli(*request, "--max-seq", 256)
    assert (ran.status, "warning" in ran.err) == (0, False)


@pytest.mark.parametrize("weights", ["gguf", "folder"])
def test_a_damaged_name_does_not_flood_the_error(cli, folder, weights):
    name = "x \x1b" * 200_000
    if weights == "gguf":
        path = rewrite(BONSAI, folder / "m.gguf")
        start = (data := path.read_bytes()).index(b"token_embd.weight") - 8
        path.write_bytes(
            data[:start] + struct.pack("<Q", len(name)) + name.encode() + data[start + 25 :]
        )
    else:
        text = json.dumps({name: {"dtype": "odd", "shape": [], "data_offsets": []}}).encode()
        (path := folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    ran = cli("run", "-w", path, "-p", "x")
    ran.refused(1, path.name, "damaged" if weights == "gguf" else "has type odd")
    assert len(ran.err) < 2100
