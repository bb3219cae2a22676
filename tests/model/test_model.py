"""The forward pass, against Transformers' logits for the fixtures and against the reference."""

import numpy as np
import pytest
from random_models import Shape, write_model
from support import BONSAI, FIXTURES, LLAMA2, LLAMA32, QWEN2, QWEN35, rewrite

from rlx_run import load
from rlx_run.checkpoint import blocks

EXPECTED = np.load(FIXTURES / "expected_logits.npz")
MODELS = {"llama2": LLAMA2, "llama32": LLAMA32, "bonsai": BONSAI, "qwen2": QWEN2, "qwen35": QWEN35}
# The logits have a deviation of about 1.5. F16 keys and values cost a part in 2,000 of that at
# each use, and int8 activations a part in 250.
FLOAT_TOLERANCE, INT8_TOLERANCE = 0.01, 0.25


def worst_error(runner, name):
    pairs = zip(EXPECTED["lengths"], EXPECTED[name], strict=True)
    return max(np.abs(runner.prefill(EXPECTED["prompt"][:n]) - want).max() for n, want in pairs)


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", MODELS)
def test_logits_match_transformers(name, device, packed):
    rounded = packed and name in ("llama32", "bonsai")
    runner = load(MODELS[name], device=device, packed=packed)
    assert worst_error(runner, name) < (INT8_TOLERANCE if rounded else FLOAT_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "keys", "tensors"),
    [
        ("bonsai", {"qwen3.rope.scaling.type": "linear"}, {}),
        ("bonsai", {"qwen3.rope.scaling.attn_factor": 1.2}, {}),
        ("llama32", {}, {"rope_freqs.weight": None}),
        ("llama2", {"llama.rope.scale_linear": 2.0}, {}),
    ],
)
def test_a_wrong_rope_would_be_seen(tmp_path, name, keys, tensors):
    path = rewrite(MODELS[name], tmp_path / "m.gguf", keys, tensors)
    assert worst_error(load(path), name) > 2 * INT8_TOLERANCE


@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_every_format_agrees_with_the_reference(tmp_path, type_name):
    path, prompt = write_model(tmp_path / "m.gguf", type_name), EXPECTED["prompt"][:70]
    reference = load(path, device="reference").prefill(prompt)
    tolerance = FLOAT_TOLERANCE if blocks.TYPES[type_name].weights == 1 else INT8_TOLERANCE
    assert np.abs(load(path).prefill(prompt) - reference).max() < tolerance


@pytest.mark.parametrize(
    "shape",
    [
        {"hidden": 40, "ffn": 172, "heads": 5, "kv_heads": 5, "head_dim": 8},
        {"hidden": 72, "ffn": 33, "heads": 6, "kv_heads": 2, "head_dim": 48},
        {"hidden": 64, "ffn": 64, "heads": 28, "kv_heads": 1, "head_dim": 20},
    ],
)
@pytest.mark.parametrize("arch", ["llama", "qwen3"])
def test_sizes_that_fill_no_tile(tmp_path, arch, shape):
    path = write_model(tmp_path / "m.gguf", "F32", Shape(arch, **shape))
    cpu, reference = load(path), load(path, device="reference")
    prompt = EXPECTED["prompt"][:67]
    assert np.abs(cpu.prefill(prompt) - reference.prefill(prompt)).max() < FLOAT_TOLERANCE
    assert np.abs(cpu.decode(7) - reference.decode(7)).max() < FLOAT_TOLERANCE
