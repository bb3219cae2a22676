"""One model gives one result in every format, and a damaged file gives a refusal."""

import random
import struct
import time
import tracemalloc

import gguf
import numpy as np
import pytest
from random_models import Shape, write_model
from support import BONSAI, LLAMA2, QWEN2, SHARED, needs_shared, outcome, rewrite
from support.writers import PIECES, Tiny, floats, in_int8, jq4, jq8

from rlx_run import Llama2Runner, RlxError, load
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor

PROMPT = list(range(200, 260))


def logits(weights, **options):
    return load(weights, **options).prefill(PROMPT)


@pytest.mark.parametrize("tied", [True, False])
def test_float_formats_give_the_same_bits(tmp_path, tied):
    model = Tiny(tied)
    expected = logits(model.gguf(tmp_path / "m.gguf"))
    assert np.array_equal(logits(model.safetensors(tmp_path / "hf")), expected)
    for version in (0, 1):
        assert np.array_equal(logits(model.llama2c(tmp_path / f"{version}.bin", version)), expected)


@pytest.mark.parametrize(("ffn", "group"), [(128, 64), (96, 64), (172, 64), (128, 16)])
@pytest.mark.parametrize("tied", [True, False])
def test_llama2c_int8_groups_may_straddle_rows(tmp_path, tied, ffn, group):
    model = Tiny(tied, ffn=ffn)
    path = model.llama2c(tmp_path / "m.bin", 2, group)
    for name, values in model.weights.items():
        if values.ndim == 2:
            codes, scales = in_int8(values, group)
            model.weights[name] = (codes * scales).reshape(values.shape)
    # All that is left is the rounding of scales to F16.
    expected = logits(model.gguf(tmp_path / "m.gguf"))
    assert np.abs(logits(path, packed=False) - expected).max() < 0.01
    assert np.linalg.norm(logits(path) - expected) < 0.05 * np.linalg.norm(expected)


@pytest.mark.parametrize(("store", "type_name"), [(jq4, "Q4_0"), (jq8, "Q8_0")])
def test_jq4_is_the_gguf_type_with_its_scales_apart(cli, tmp_path, store, type_name):
    model, kind = Tiny(), gguf.GGMLQuantizationType[type_name]
    folder = model.safetensors(tmp_path / "hf", store)
    assert cli("inspect", "-w", folder, "--json").json["tensor_types"][type_name]["tensors"] == 14
    for name, values in model.weights.items():
        if values.ndim == 2 and name.startswith("blk"):
            model.weights[name] = gguf.quants.dequantize(gguf.quants.quantize(values, kind), kind)
    expected = logits(model.gguf(tmp_path / "m.gguf"))
    assert np.abs(logits(folder, packed=False) - expected).max() < 0.005
    assert np.abs(logits(folder) - expected).max() < 0.1
    lone = Tiny().safetensors(tmp_path / "lone", lambda values: {"weight": store(values)["weight"]})
    cli("run", "-w", lone, "--prompt-ids", 1).refused(1, ".qb")


@pytest.mark.parametrize("ffn", [128, 96])
def test_row_scales_make_weights_ternary(cli, tmp_path, ffn):
    def scales_of(values):
        return np.abs(values).mean(axis=1).astype("f2").astype("f4")

    def latent(values):
        scales = scales_of(values)
        return {"weight": floats(values / scales[:, None]), "scales": floats(scales)}

    def ternary(values):
        scales = scales_of(values)[:, None]
        return {"weight": floats(scales * np.rint(np.clip(values / scales, -1, 1)))}

    model = Tiny(ffn=ffn)
    folder = model.safetensors(tmp_path / "a", latent, architectures=["QLlamaForCausalLM"])
    expected = logits(model.safetensors(tmp_path / "b", ternary))
    assert np.array_equal(logits(folder, packed=False), expected)
    assert np.abs(logits(folder) - expected).max() < 0.1
    unknown = model.safetensors(tmp_path / "c", latent)
    cli("bonsai", "-w", unknown, "--prompt-ids", 1).refused(1, ".scales")


def test_a_split_gguf_opens_by_any_part_or_its_folder(cli, tmp_path):
    expected = logits(Tiny().gguf(tmp_path / "whole.gguf"))
    (folder := tmp_path / "split").mkdir()
    Tiny().gguf(folder / "m.gguf", split_max_tensors=8, small_first_shard=True)
    parts = sorted(folder.iterdir())
    for name in (folder, *parts):
        assert np.array_equal(logits(name), expected)
    assert cli("convert", "-w", folder, "-o", tmp_path / "joined.gguf").status == 0
    assert np.array_equal(logits(tmp_path / "joined.gguf"), expected)
    parts[2].write_bytes(parts[1].read_bytes())
    cli("run", "-w", parts[0], "-p", "a").refused(1, parts[2], "not part 3 of 4")
    parts[2].unlink()
    cli("run", "-w", parts[0], "-p", "a").refused(1, parts[2], "missing")


def test_version_2_and_a_blob_without_an_extension(tmp_path):
    data = BONSAI.read_bytes()
    (blob := tmp_path / "sha256-4f2a").write_bytes(b"GGUF" + struct.pack("<I", 2) + data[8:])
    assert np.array_equal(logits(blob), logits(BONSAI))


@pytest.mark.parametrize("type_name", ["F32", "BF16", "Q5_0"])
def test_sizes_that_fit_no_tile(tmp_path, type_name):
    hidden, ffn = (96, 160) if type_name == "Q5_0" else (42, 107)
    shape = Shape(
        "llama",
        hidden=hidden,
        ffn=ffn,
        heads=16 if hidden == 96 else 7,
        kv_heads=1,
        head_dim=6,
        vocab=263,
    )
    path = write_model(tmp_path / "m.gguf", type_name, shape)
    assert np.abs(logits(path) - logits(path, device="reference")).max() < 0.05


def test_llama2c_prompts_as_llama2c_does(cli, tmp_path):
    path = Tiny().llama2c(tmp_path / "stories.bin", 0)
    request = ["llama2", "-w", path, "-p", "ab c", "--show-prompt"]
    ids = [1, *map(PIECES.index, (" ab", " ", "c"))]
    assert cli(*request, "--json").json["prompt_token_ids"] == ids
    assert cli(*request, "--system", "S").out == "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nab c [/INST]\n"
    assert Llama2Runner.builder().weights(tmp_path).build().tokenizer.end_ids == {1, 2}

    moved = (tmp_path / "tokenizer.bin").rename(tmp_path / "pieces")
    cli(*request).refused(1, "--tokenizer")
    assert cli(*request, "--tokenizer", moved, "--json").json["prompt_token_ids"] == ids
    assert load(path, tokenizer=moved).tokenizer.end_ids == {1, 2}
    assert cli("convert", "-w", path, "--tokenizer", moved, "-o", tmp_path / "m.gguf").status == 0
    request = ["-p", "ab", "--system", "S", "-n", 5, "--json", "--logprobs", 2]
    assert outcome(cli("run", "-w", tmp_path / "m.gguf", *request).json) == outcome(
        cli("run", "-w", path, "--tokenizer", moved, *request).json
    )
    path.write_bytes(path.read_bytes()[:-9])
    cli("run", "-w", path, "-p", "a").refused(1, path, "truncated")


@needs_shared
def test_llama2cs_own_tokenizer(cli, tmp_path):
    path = Tiny().llama2c(tmp_path / "m.bin", 0)
    request = ["tokenize", "-w", path, "-p", "Hello world", "--json"]
    result = cli(*request, "--tokenizer", SHARED / "vocab/llama2c-tokenizer.bin").json
    assert result["token_ids"] == [15043, 3186]


@pytest.mark.parametrize("type_name", ["Q1_0", "Q2_0"])
def test_weights_that_were_low_bit_convert_without_loss(cli, tmp_path, type_name):
    original = write_model(tmp_path / "m.gguf", "Q1_0")
    dense, packed = tmp_path / "dense.gguf", tmp_path / "packed.gguf"
    assert cli("convert", "-w", original, "--quantize", "F16", "-o", dense).status == 0
    assert "warning" not in cli("convert", "-w", dense, "--quantize", type_name, "-o", packed).err
    before, after = (read_gguf(path).read_tensors() for path in (original, packed))
    assert after["output.weight"].type.name == type_name
    assert all(np.array_equal(before[name].floats(), after[name].floats()) for name in before)
    floats = write_model(tmp_path / "floats.gguf", "F16")
    cli("run", "-w", floats, "-p", "x", "--quantize", type_name).refused(1, "nonsense")


def test_low_bit_rounding():
    values = np.zeros((1, 128), np.float32)
    values[0, :6] = [4, -4, 2, -2, 1.9, -2.1]
    ternary = Tensor.of_floats("w", values).as_type(blocks.Q2_0).floats()
    assert ternary[0, :7].tolist() == [4, -4, 4, -4, 0, -4, 0]
    binary = Tensor.of_floats("w", values).as_type(blocks.Q1_0).floats()
    assert (binary[0, :7] * 8).tolist() == [1, -1, 1, -1, 1, -1, 1]


def test_convert_refuses_what_the_type_cannot_hold(cli, tmp_path):
    huge = Tensor.of_floats("w", np.full((256, 96), 1e5, np.float32))
    path = rewrite(LLAMA2, tmp_path / "m.gguf", tensors={"blk.1.ffn_up.weight": huge})
    cli("convert", "-w", path, "--quantize", "F16", "-o", tmp_path / "out").refused(1, "too large")
    assert list(tmp_path.iterdir()) == [path]


def damaged(data, rng, header_size):
    """Cut short, or with bytes, a word or a digit changed, most often in its header."""
    data, at = (
        bytearray(data),
        rng.randrange(min(len(data), rng.choice([64, header_size, header_size, 2**30]))),
    )
    match rng.randrange(5):
        case 0:
            del data[at:]
        case 1:
            data[at : at + 4] = struct.pack(
                "<i", rng.choice([0, -1, 1, 2**31 - 1, -(2**31), 2**20])
            )
        case 2:
            data[at] = rng.choice(b'0123456789-e[]{}"')
        case _:
            data[at] = rng.randrange(256)
    return data


def copy(source, target):
    target.write_bytes(source.read_bytes())
    return target


def split(folder):
    Tiny().gguf(folder / "m.gguf", split_max_tensors=12)
    return folder


def hugging_face(folder):
    for file in QWEN2.iterdir():
        copy(file, folder / file.name)
    return folder


# How to make each model, and the file of it to damage, with the size of its header.
VICTIMS = {
    "gguf": (lambda f: Tiny().gguf(f / "m"), "m", 8000),
    "gguf-bpe": (lambda f: copy(BONSAI, f / "m"), "m", 9000),
    "split": (split, "m-00002-of-00002.gguf", 600),
    "llama2c-0": (lambda f: Tiny().llama2c(f / "m", 0), "m", 28),
    "llama2c-2": (lambda f: Tiny(False).llama2c(f / "m", 2), "m", 41),
    "tokenizer.bin": (lambda f: Tiny().llama2c(f / "m", 1), "tokenizer.bin", 4000),
    "jq4": (lambda f: Tiny().safetensors(f, jq4), "model.safetensors", 3500),
    **{name: (hugging_face, name, 2500) for name in (file.name for file in QWEN2.iterdir())},
}


@pytest.mark.parametrize("victim", sorted(VICTIMS))
def test_a_damaged_file_runs_or_is_refused(tmp_path, tmp_path_factory, victim):
    make, name, header_size = VICTIMS[victim]
    weights, file, rng = make(tmp_path), tmp_path / name, random.Random(victim)
    prompt = {"jq4": [1, 2]}.get(victim, "ab c")
    if weights == tmp_path and (tmp_path / "tokenizer_config.json").exists():
        prompt = [{"role": "user", "content": prompt}]
    original, refused, earlier = file.read_bytes(), 0, tmp_path_factory.mktemp("earlier")
    tracemalloc.start()
    try:
        for trial in range(100):
            file.rename(earlier / str(trial))  # The last trial may still have it mapped.
            file.write_bytes(damaged(original, rng, header_size))
            started = time.process_time()
            try:
                load(weights, threads=1).generate(prompt, max_tokens=2)
            except RlxError:
                refused += 1
            assert time.process_time() - started < 30
        assert tracemalloc.get_traced_memory()[1] < 1e9
    finally:
        tracemalloc.stop()
    assert refused > 10
