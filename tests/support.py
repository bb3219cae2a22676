"""Paths, and models of any shape and format with seeded random weights."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.gguf_reader import read_gguf
from rlx_run.checkpoint.gguf_writer import write_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.native import core

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "fixtures"
SHARED = ROOT.parent / "shared"
LLAMA2, LLAMA32, BONSAI = (FIXTURES / f"tiny-{n}.gguf" for n in ("llama2", "llama32", "bonsai"))
QWEN2 = FIXTURES / "tiny-qwen2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TIERS = core.usable_tiers()
COMMAND = [sys.executable, "-m", "rlx_run"]

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared")
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX processes")

# The offset and factor of each F16 scale, and the RMS of the weights that random codes then give.
SCALES = {
    "Q1_0": ({0: 1}, 1),
    "Q2_0": ({0: 1}, 1.2),
    "Q2_0_g128": ({0: 1}, 1.2),
    "Q4_0": ({0: 1}, 4.6),
    "Q8_0": ({0: 1}, 74),
    "Q4_K": ({0: 1, 2: 7.5}, 260),
    "Q6_K": ({208: 1}, 1370),
}


def tensor_of(name, kind, shape, data):
    return Tensor(name, kind, shape, lambda start, stop: data[start:stop])


def random_matrix(rng, name, type_name, rows, columns, gain=1.0):
    kind, rms = blocks.TYPES[type_name], gain / columns**0.5
    if kind.weights == 1:
        values = (rng.standard_normal((rows, columns)) * rms).astype(np.float32)
        if kind == blocks.BF16:
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        data = (values.astype(np.float16) if kind == blocks.F16 else values).view(np.uint8)
    else:
        data = rng.integers(0, 256, (rows * columns // kind.weights, kind.size), np.uint8)
        factors, unit = SCALES[type_name]
        scale = rms / unit * rng.uniform(0.5, 1.5, len(data)) * rng.choice([-1, 1], len(data))
        for at, factor in factors.items():
            data[:, at : at + 2] = (scale * factor).astype("<f2")[:, None].view(np.uint8)
    return tensor_of(name, kind, (rows, columns), data.reshape(rows, -1))


def write_model(
    path, type_name, arch="qwen3", hidden=256, ffn=512, heads=8, kv_heads=2, head_dim=32, layers=2
):
    """With the vocabulary of the Bonsai fixture, whose size fills no whole number of tiles."""
    rng = np.random.default_rng(1)
    metadata = {k: v for k, v in read_gguf(BONSAI).metadata.items() if k.startswith("tokenizer.")}
    sizes = {
        "block_count": layers,
        "context_length": 1024,
        "embedding_length": hidden,
        "feed_forward_length": ffn,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    metadata |= {"general.architecture": arch} | {f"{arch}.{k}": v for k, v in sizes.items()}
    vocab, q, kv = len(metadata["tokenizer.ggml.tokens"]), heads * head_dim, kv_heads * head_dim
    shapes = {"token_embd": (vocab, hidden), "output": (vocab, hidden), "output_norm": hidden}
    layer = {"attn_norm": hidden, "attn_q": (q, hidden), "attn_k": (kv, hidden)}
    layer |= {"attn_v": (kv, hidden), "attn_output": (hidden, q), "ffn_norm": hidden}
    layer |= {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    if arch == "qwen3":
        layer |= {"attn_q_norm": head_dim, "attn_k_norm": head_dim}
    shapes |= {f"blk.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    tensors = [
        Tensor.of_floats(f"{name}.weight", rng.uniform(0.6, 1.4, shape).astype(np.float32))
        if isinstance(shape, int)
        else random_matrix(rng, f"{name}.weight", type_name, *shape, gain=1.5)
        for name, shape in shapes.items()
    ]
    write_gguf(path, metadata, tensors)
    return path


def rewrite(source, path, keys=None, tensors=None):
    """A copy of a GGUF with keys and tensors added, changed, or (given None) removed."""
    checkpoint = read_gguf(source)
    metadata = {k: v for k, v in (checkpoint.metadata | (keys or {})).items() if v is not None}
    merged = checkpoint.read_tensors() | (tensors or {})
    write_gguf(path, metadata, [replace(t, name=name) for name, t in merged.items() if t])
    return path


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def run_process(*arguments, env=None, **settings):
    if "input" not in settings:
        settings.setdefault("stdin", subprocess.DEVNULL)
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        capture_output=True,
        env=os.environ | (env or {}),
        timeout=120,
        check=False,
        **settings,
    )


def outcome(result):
    """What must be the same on every run."""
    fields = result if isinstance(result, dict) else result.to_dict()
    return {k: v for k, v in fields.items() if k not in ("timings", "backend", "cached_tokens")}


def log_softmax(logits):
    shifted = np.asarray(logits, np.float64) - np.max(logits, axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def top5_distance(logits, expected):
    top = np.argsort(expected)[-5:]
    return np.abs(log_softmax(logits) - log_softmax(expected))[top].max()
