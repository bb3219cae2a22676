"""Whole models on the GPU, with their caches, against the reference backend."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from random_models import HYBRID, PUBLISHED, SMALL, Shape, write_adapter, write_model
from served import serving
from support import BONSAI, LLAMA32, QWEN2, top5_distance
from support.gpu import IDS, assert_close, both, shared_device  # noqa: F401

from rlx_run import load
from rlx_run.backends.span import Sequence, Span
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

NARROW = {"hidden": 128, "ffn": 128, "heads": 2, "kv_heads": 1, "expert_ffn": 128}
BONSAI2 = replace(HYBRID, **NARROW, layers=4, head_dim=64, key_dim=16, draft_block="Q4_0")
MISTRAL = Shape("llama", **NARROW, window=40)
GEMMA = replace(SMALL["gemma3"], **NARROW)


@pytest.fixture(scope="module")
def bonsai2(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("gpu") / "m.gguf", "PTQ1_0", BONSAI2)


def reference(path, **options):
    return load(path, device="reference", packed=False, **options)


def top_logprobs(result):
    return np.array([[one.logprob for one in token.top] for token in result.logprobs])


def distance_through_the_command(cli, path, prompt, count):
    """The largest difference in the top five log-probabilities, which must be the same tokens'."""
    request = ["run", "-w", path, "--prompt-ids", ",".join(map(str, prompt)), "-n", count]
    request += ["--temperature", 0, "--ignore-eos", "--logprobs", 5, "--json", "--device"]
    ours, expected = cli(*request, "gpu").json, cli(*request, "reference", "--no-packed").json
    assert ours["backend"].startswith("gpu")
    assert ours["token_ids"] == expected["token_ids"]
    tops = [[[one["logprob"] for one in t["top"]] for t in r["logprobs"]] for r in (ours, expected)]
    return np.abs(np.subtract(*tops)).max()


def assert_ragged_steps_match(device, path):
    def logits(backend):
        one, two, three = Sequence(), Sequence(), Sequence()
        steps = [
            [Span(one, IDS[:60], 0, 0)],
            [
                Span(one, IDS[:1], 60, 1),
                Span(two, IDS[5:75], 0, 70),
                Span(three, IDS[:33], 0, 0, 4),
            ],
            [Span(three, IDS[9:12], 31, 2), Span(one, IDS[7:8], 61, 1)],  # after a wrong guess
        ]
        return np.concatenate([backend.step(spans) for spans in steps][1:])

    program = ModelSource(ModelOptions(weights=path, speculate=False)).program
    assert_close(*map(logits, both(device, program)), 5e-3)


@pytest.mark.parametrize("path", [LLAMA32, BONSAI, QWEN2], ids=lambda path: path.stem)
def test_ragged_steps(device, path):
    assert_ragged_steps_match(device, path)


def test_ragged_steps_of_bonsai_2(device, bonsai2):
    assert_ragged_steps_match(device, bonsai2)


def test_matrices_larger_than_a_buffer(device, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "largest_buffer", 70_000)
    shape = Shape(layers=1, **NARROW | {"ffn": 192})
    assert_ragged_steps_match(device, write_model(tmp_path / "m.gguf", "F32", shape))


def test_bonsai_2_runs_through_the_command_without_its_draft_block(cli, bonsai2):
    assert distance_through_the_command(cli, bonsai2, IDS[:12], 3) < 0.01
    assert (
        "without its draft block"
        in cli("run", "-w", bonsai2, "-p", "x", "-n", 1, "--device", "gpu").err
    )


def test_shared_experts_run_through_the_command(cli, tmp_path):
    """Its one layer is recurrent and not rotated, as most of Bonsai 27B's are."""
    shape = replace(BONSAI2, arch="qwen35moe", layers=1, hadamard_block=0, draft_block="")
    path = write_model(tmp_path / "m.gguf", "Q1_0", replace(shape, experts=5, experts_used=2))
    assert distance_through_the_command(cli, path, IDS[:5], 3) < 0.01


def test_rejected_drafts_leave_no_trace_in_a_state(bonsai2):
    options = {"max_tokens": 40, "temperature": 1, "seed": 1, "logit_bias": {5: 14, 6: 12}}
    ours = load(bonsai2, device="gpu").generate(IDS[:9], logprobs=2, **options)
    expected = reference(bonsai2, speculate=False).generate(IDS[:9], logprobs=2, **options)
    assert 0 < ours.timings.accepted_tokens < ours.timings.drafted_tokens
    assert ours.token_ids == expected.token_ids
    np.testing.assert_allclose(top_logprobs(ours), top_logprobs(expected), atol=0.01)


def test_choices_fork_a_state(bonsai2):
    ours, expected = (
        runner.generate(IDS[:9], choice=["xyz", "xzy", "zyx"]).choice_probabilities
        for runner in (load(bonsai2, device="gpu"), reference(bonsai2))
    )
    np.testing.assert_allclose(*(np.log(list(one.values())) for one in (ours, expected)), atol=0.01)


@pytest.mark.parametrize(("kind", "shared"), [("pages", 70), ("states", 69), ("windows", 70)])
def test_prefixes_are_shared_and_kept_on_disk(tmp_path, bonsai2, kind, shared):
    def ask(runner, ids):
        result = runner.generate(ids, max_tokens=1, logprobs=5)
        return result.cached_tokens, top_logprobs(result)

    path = {"pages": LLAMA32, "states": bonsai2}.get(kind)
    path, folder = path or write_model(tmp_path / "m.gguf", "F16", GEMMA), tmp_path / "cache"
    _, expected = ask(reference(path), IDS[:90])
    with load(path, device="gpu", cache_dir=folder) as runner:
        ask(runner, IDS[:70])
        assert ask(runner, IDS[:90]) == (shared, pytest.approx(expected, abs=0.01))
    with load(path, device="gpu", cache_dir=folder) as runner:
        assert ask(runner, IDS[:90]) == (89, pytest.approx(expected, abs=0.01))
    assert ask(load(path, cache_dir=folder), IDS[:90])[0] == 0


def test_finished_prompts_take_no_more_memory():
    runner = load(LLAMA32, device="gpu", max_seq=64)
    for start in range(3):
        runner.generate(IDS[start : start + 50], max_tokens=1)
    assert runner.stats()["pages_kept"] == 64 // 32


def test_windows_of_some_layers_match_the_reference(tmp_path):
    path = write_model(tmp_path / "m.gguf", "F16", GEMMA)
    gpu, expected = load(path, device="gpu", prefill_chunk=50), reference(path)
    assert np.abs(gpu.prefill(IDS[:160]) - expected.prefill(IDS[:160])).max() < 0.01
    assert np.abs(gpu.decode(7) - expected.decode(7)).max() < 0.01


def test_adapters_match_the_reference(tmp_path):
    path = write_model(tmp_path / "m.gguf", "F16", shape := replace(MISTRAL, layers=1))
    lora = write_adapter(tmp_path / "a.gguf", shape, 6, "attn_|ffn_|token_embd|^output")
    gpu, expected = (load(path, device=name, lora=lora) for name in ("gpu", "reference"))
    assert np.abs(gpu.prefill(IDS[:50]) - expected.prefill(IDS[:50])).max() < 0.01


def test_concurrent_requests_to_a_server():
    def request(n):
        """Biases fix the reply, so that a near tie cannot send two runs different ways."""
        return {"max_tokens": 6, "logprobs": 0, "temperature": 0, "logit_bias": {65 + n: 100}}

    def ask(n):
        reply = server.call("/v1/completions", request(n) | {"prompt": prompts[n]}).json
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    prompts, alone = [IDS[n : 4 + 4 * n] for n in range(10)], reference(BONSAI)
    with serving("-w", BONSAI, "--device", "gpu") as server, ThreadPoolExecutor(10) as pool:
        together = list(pool.map(ask, range(10)))
        assert server.metrics()["shared_steps_total"] > 0
    results = (alone.generate(prompt, **request(n)) for n, prompt in enumerate(prompts))
    expected = [[token.logprob for token in result.logprobs] for result in results]
    np.testing.assert_allclose(together, expected, atol=0.02)


@pytest.mark.slow
def test_smollm2_gives_the_answer_of_the_cpu(smollm2):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    cpu, gpu = (
        load(smollm2, device=name).chat(question, max_tokens=12, logprobs=5)
        for name in ("cpu", "gpu")
    )
    assert (gpu.text, "Paris" in gpu.text) == (cpu.text, True)
    errors = [
        abs(one.logprob - other.logprob)
        for ours, expected in zip(gpu.logprobs, cpu.logprobs, strict=True)
        for one, other in zip(ours.top, expected.top, strict=True)
    ]
    print(f"largest difference: {max(errors):.4f}")
    assert max(errors) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "recipe"), [("bonsai-8b", "Q1_0"), ("llama32-1b", "Q4_K_M")])
def test_published_shapes(tmp_path, shaped_model, shape, recipe):
    path, prompt = shaped_model(tmp_path / "m.gguf", shape, recipe), [100_000, *IDS[:11]]
    with load(path, device="gpu") as gpu, load(path, device="reference") as reference:
        distances = [top5_distance(gpu.prefill(prompt), reference.prefill(prompt))]
        distances.append(top5_distance(gpu.decode(120_000), reference.decode(120_000)))
    print(f"largest difference: {max(distances):.4f}")
    assert max(distances) < 0.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "layers", "recipe"),
    [
        ("bonsai-27b", 4, "Q1_0"),
        ("bonsai2-27b", 4, "PTQ1_0"),
        ("qwen3-30b-a3b-2-layers", 2, "Q4_K_M"),
    ],
)
def test_published_layers_through_the_command(cli, tmp_path, name, layers, recipe):
    """The vocabulary is cut, since the reference would need 10 GB more for its two tables."""
    shape = replace(PUBLISHED[name], layers=layers, vocab=8192)
    path = write_model(tmp_path / "m.gguf", recipe, shape)
    distance = distance_through_the_command(cli, path, IDS[:40], 3)
    print(f"largest difference: {distance:.5f}")
    assert distance < 0.01
