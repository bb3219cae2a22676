"""A model whose matrices are rotated, as its header says, computes what it did before."""

import numpy as np
import pytest
from random_models import HYBRID, hadamard_keys, write_model
from support import FIXTURES, QWEN35, rewrite

from rlx_run import load
from rlx_run.checkpoint.base import string_table
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor

EXPECTED = np.load(FIXTURES / "expected_logits.npz")
KEY, BLOCK = "prism.hadamard.", 32


def sylvester(size):
    return np.kron([[1, 1], [1, -1]], sylvester(size // 2)) / 2**0.5 if size > 1 else np.eye(1)


def rotated(tensor, keys):
    """W H' diag(s), which undoes what is done to its input. Rows of an embedding turn alike."""
    weights, widths = tensor.floats(), keys[KEY + "sign_widths"].tolist()
    if "ssm_out" in tensor.name and keys[KEY + "gdn_v_grouped"]:
        weights = weights.reshape(-1, 3, 2, 16).swapaxes(1, 2).reshape(weights.shape)
    if keys[KEY + "sign_mode"] == "explicit":
        first = sum(widths[: widths.index(weights.shape[1])])
        weights = weights * keys[KEY + "sign_values"][first : first + weights.shape[1]]
    turned = weights.reshape(-1, BLOCK) @ sylvester(BLOCK)
    return Tensor.of_floats(tensor.name, turned.reshape(weights.shape).astype(np.float32))


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("version", "changes", "unrotated"),
    [
        (2, {}, ()),
        (1, {}, ()),
        (2, {"sign_mode": "identity", "sign_values": None, "gdn_v_grouped": False}, ()),
        (1, {"inverse_weight_names": None}, ("token_embd", "ffn_gate", "attn_k", "0.ssm_out")),
    ],
)
def test_logits_match_transformers(cli, tmp_path, device, version, changes, unrotated):
    plain = tmp_path / "m.gguf"
    assert cli("convert", "-w", QWEN35, "--output", plain).status == 0
    tensors = read_gguf(plain).read_tensors()
    if version == 1:
        head = tensors["token_embd.weight"].floats()
        tensors["output.weight"] = Tensor.of_floats("output.weight", head)
    chosen = [t for name, t in tensors.items() if not any(part in name for part in unrotated)]
    keys = hadamard_keys(BLOCK, version == 2, chosen) | {KEY + k: v for k, v in changes.items()}
    names = [n for k in ("", "inverse_") for n in keys[f"{KEY}{k}weight_names"] or ()]
    tensors |= {name: rotated(tensors[name], keys) for name in map(bytes.decode, names)}

    runner = load(rewrite(plain, tmp_path / "rotated.gguf", keys, tensors), device=device)
    for length, expected in zip(EXPECTED["lengths"], EXPECTED["qwen35"], strict=True):
        assert np.abs(runner.prefill(EXPECTED["prompt"][:length]) - expected).max() < 0.01


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("rotated") / "m.gguf", "Q2_0", HYBRID)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, None) for key in ("version", "block_size", "transform", "axis", "sign_mode")),
        *((key, None) for key in ("sign_widths", "sign_values", "weight_names")),
        ("version", 3),
        ("version", 2),
        ("tied_output", True),
        ("gdn_v_grouped", "yes"),
        ("block_size", 96),
        ("block_size", 512),
        ("transform", "fourier"),
        ("axis", "output"),
        ("sign_mode", "seeded"),
        ("sign_mode", "identity"),
        ("sign_widths", np.array([128, 640], np.int32)),
        ("sign_widths", np.array([256, 256, 256], np.int32)),
        ("sign_widths", np.array([256, 512], np.float32)),
        ("sign_values", np.ones(767, np.int32)),
        ("sign_values", np.zeros(768, np.int32)),
        ("weight_names", string_table(["blk.9.ffn_up.weight"])),
        ("weight_names", string_table(["blk.0.ssm_conv1d.weight"])),
        ("inverse_weight_names", string_table(["output.weight"])),
        ("permutation", 1),
    ],
)
def test_a_damaged_or_unknown_key_is_refused(cli, model, tmp_path, key, value):
    path = rewrite(model, tmp_path / "m.gguf", {KEY + key: value})
    cli("bonsai", "-w", path, "-p", "x").refused(1, KEY)


def test_other_signs_are_another_model_to_a_job(cli, model, tmp_path):
    signs = read_gguf(model).metadata[KEY + "sign_values"]
    other = rewrite(model, tmp_path / "m.gguf", {KEY + "sign_values": -signs})
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "x"}\n')
    job = ["batch", "-i", rows, "-o", tmp_path / "out.jsonl", "-n", 1]
    assert cli(*job, "-w", model).status == 0
    assert cli(*job, "-w", model, "--resume").status == 0
    cli(*job, "-w", other, "--resume").refused(1, "model")
