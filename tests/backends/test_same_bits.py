"""One file and one request give one result, however the work is cut up."""

import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from random_models import write_model
from support import BONSAI, QWEN2, TIERS, outcome

from rlx_run import load
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint import blocks
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

# Four pages of KV. The models have 8 to 16 tiles of rows, and up to two blocks of 256 columns.
PROMPT = np.random.default_rng(0).integers(0, 300, 101).tolist()
SEEDED = ["--temperature", 0.9, "--top-p", 0.95, "--repeat-penalty", 1.1, "--seed", 7]


@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_threads_chunks_and_tiers(cli, tmp_path, monkeypatch, type_name):
    path = write_model(tmp_path / "m.gguf", type_name)
    request = ["run", "-w", path, "--prompt-ids", ",".join(map(str, PROMPT)), "-n", 8]
    request += ["--ignore-eos", "--json", "--logprobs", 5]
    for sampling in ([], SEEDED) if type_name in ("F16", "Q1_0", "Q4_K") else ([],):
        results = {}
        for tier, threads, chunk in itertools.product(TIERS, (1, 2, 3), (1, 7, 512)):
            if tier == "portable" and (threads, chunk) not in ((1, 1), (2, 7), (3, 512)):
                continue  # it is slow, and threads and chunks are cut up by code that tiers share
            monkeypatch.setenv("RLX_ISA", tier)
            result = cli(*request, *sampling, "--threads", threads, "--prefill-chunk", chunk).json
            assert result["backend"] == f"cpu-{tier}"
            results[tier, threads, chunk] = outcome(result)
        oracle = results["portable", 1, 1]
        assert len(oracle["logprobs"]) == 8
        assert [case for case, result in results.items() if result != oracle] == []


@pytest.mark.parametrize("type_name", ["Q1_0", "Q4_K", "F16"])
def test_a_ragged_batch_equals_its_sequences_alone(tmp_path, type_name):
    options = ModelOptions(weights=write_model(tmp_path / "m.gguf", type_name))
    backend = ModelSource(options).load(options)
    # Each sequence's tokens, how many of them go in the batch, and the logits wanted.
    cases = [(PROMPT[:70], 1, 1), (PROMPT[5:45], 40, 3), (PROMPT[9:99], 33, 0), (PROMPT[:4], 2, 2)]
    spans, alone = [], []
    for tokens, new, wanted in cases:
        alone.append(backend.step([Span(Sequence(), tokens, 0, wanted)]))
        memory, start = Sequence(), len(tokens) - new
        backend.step([Span(memory, tokens[:start], 0, 0)])
        spans.append(Span(memory, tokens[start:], start, wanted))
    assert np.array_equal(backend.step(spans), np.concatenate(alone))


def test_threads_that_share_a_runner_get_their_solo_results():
    runner = load(BONSAI, prefill_chunk=16)

    def ask(n):
        options = {"temperature": 1, "seed": n, "logprobs": 3, "ignore_eos": True}
        return outcome(runner.generate(PROMPT[: 10 + 7 * n], max_tokens=40 + n, **options))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(12))) == [ask(n) for n in range(12)]


@pytest.mark.skipif(sys.platform != "linux" or "avx2" not in TIERS, reason="needs x86 Linux")
@pytest.mark.parametrize("mode", [0x400, 0x800, 0xC00], ids=["down", "up", "to zero"])
def test_the_callers_rounding_mode_changes_nothing(mode):
    script = f"""
import ctypes, rlx_run
def ask(weights, **settings):
    runner = rlx_run.load(weights, **settings)
    options = dict(temperature=0.7, top_p=0.9, repeat_penalty=1.1, seed=1, logprobs=3, max_tokens=9)
    results = [runner.generate({PROMPT}, choice=c, **options) for c in (None, ["ab", "c"])]
    return [(r.logprobs, r.choice_probabilities) for r in results], runner.prefill([1]).tobytes()
def ask_both():
    return ask({str(BONSAI)!r}), ask({str(QWEN2)!r}, quantize="Q8_0")
before, libm = ask_both(), ctypes.CDLL("libm.so.6")
assert libm.fesetround({mode}) == 0
assert (ask_both(), libm.fegetround()) == (before, {mode})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
