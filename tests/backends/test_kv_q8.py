"""`--kv-type q8`: near to F16, in about half the memory, and with the same bits everywhere."""

import itertools
import random

import numpy as np
import pytest
from random_models import Shape, write_model
from support import BONSAI, LLAMA2, QWEN35, ROOT, TIERS, outcome

from rlx_run import load
from rlx_run.backends.cpu.backend import CpuBackend
from rlx_run.backends.cpu.pages import Page
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent

TEXT = random.Random(0).choices(range(256), k=150)
OPTIONS = {"max_tokens": 30, "logprobs": 2, "ignore_eos": True}


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("head_dim", [32, 96, 256])
def test_attention_is_near_the_exact_one_whatever_a_page_held(monkeypatch, tier, head_dim):
    monkeypatch.setenv("RLX_ISA", tier)
    q, k, v = parts = np.random.default_rng(0).standard_normal((3, 70, head_dim), np.float32)
    k[:, 3] += 8  # an outlier channel, as real keys have
    rows = (ops.Embed(Tensor.of_floats("x", part)) for part in parts)
    program = ops.in_order(ops.Attention(*rows, head_dim, "q8"))
    backend = CpuBackend(program, ModelOptions(threads=2), 99, silent)
    size = backend.groups.pages.store.size
    assert size == backend.groups.pages.entry_bytes
    stale = [Page(np.full(size, 0xFF, np.uint8), size) for _ in range(3)]  # NaN
    found = backend.step([Span(Sequence(stale), range(70), 0, 70)])
    weights = np.tril(np.exp(q.astype(np.float64) @ k.T / head_dim**0.5))
    exact = weights @ v / weights.sum(axis=1, keepdims=True)
    # Each of three roundings is off by about a part in 150.
    assert np.linalg.norm(found - exact) < 0.015 * np.linalg.norm(exact)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_logits_are_near_those_of_f16(device):
    plain, rounded = (load(QWEN35, device=device, kv_type=t).prefill(TEXT) for t in ("f16", "q8"))
    assert 0 < np.abs(plain - rounded).max() < 0.1


def test_tiers_threads_chunks_drafts_and_caches_change_no_bit(tmp_path, monkeypatch):
    path, results = write_model(tmp_path / "m.gguf", "F16", Shape(head_dim=64)), []
    load(path, cache_dir=tmp_path).generate(TEXT, max_tokens=1)  # in F16, which must not be a hit
    for tier, (threads, chunk) in itertools.product(TIERS, [(1, 1), (2, 7), (3, 512)]):
        monkeypatch.setenv("RLX_ISA", tier)
        cache = {"cache_dir": tmp_path} if threads == 2 else {}
        with load(path, kv_type="q8", threads=threads, prefill_chunk=chunk, **cache) as runner:
            runner.generate(TEXT[: 20 * threads], max_tokens=1)
            results.append(
                runner.generate(TEXT, speculate=threads > 1, repeat_penalty=0.5, **OPTIONS)
            )
    assert [outcome(result) for result in results] == [outcome(results[0])] * len(results)
    assert [result.cached_tokens for result in results[:3]] == [20, 40, 60]
    assert len(TIERS) == 1 or results[4].cached_tokens == 149


def test_the_real_model_loses_little(cli, smollm2):
    request = ["perplexity", "-w", smollm2, "--input", ROOT / "LICENSE", "--json"]
    plain, rounded = cli(*request).json, cli(*request, "--kv-type", "q8", "--kl").json
    assert abs(rounded["mean_nll"] - plain["mean_nll"]) < 0.01
    assert 0 < rounded["mean_kl"] < 0.001


def test_the_command_line(cli, tmp_path):
    memory = cli("inspect", "-w", BONSAI, "--kv-type", "q8", "--json").json["memory"]
    assert memory["kv_bytes_per_token"] == 2 * 2 * (64 + 2 * 2 + 64 + 4)
    cli("run", "-w", LLAMA2, "-p", "x", "--kv-type", "q8").refused(1, "head size", "48")
    cli("run", "-w", BONSAI, "-p", "x", "--kv-type", "q4").refused(2, "f16", "q8")
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "x"}\n')
    job = ["batch", "-w", BONSAI, "-i", rows, "-o", tmp_path / "out.jsonl", "-n", 1]
    assert cli(*job).status == 0
    cli(*job, "--resume", "--kv-type", "q8").refused(1, "--kv-type")
