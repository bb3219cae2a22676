"""The GPU backend against float64 arithmetic and the reference backend. llvmpipe will do."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest
from random_models import SMALL, Shape, random_matrix, write_adapter, write_model
from served import serving
from support import BONSAI, LLAMA2, LLAMA32, QWEN2, ROOT, run_process, top5_distance
from support.matrices import rows_of, true_weights

from rlx_run import RlxError, load
from rlx_run.backends import choose
from rlx_run.backends.reference import ReferenceBackend
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.model.rope import Rotation
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent
from rlx_run.runner.source import ModelSource

wgpu = pytest.importorskip("wgpu", reason="needs the gpu extra")

from rlx_run.backends.gpu.backend import GpuBackend  # noqa: E402
from rlx_run.backends.gpu.device import Device  # noqa: E402
from rlx_run.backends.gpu.lowering import refuse_unknown  # noqa: E402
from rlx_run.backends.gpu.weights import FLOATS_IN  # noqa: E402

RUN = ["run", "-w", BONSAI, "-p", "x", "-n", 2, "--json"]
IDS = np.random.default_rng(0).integers(0, 256, 700).tolist()


@pytest.fixture(scope="module", autouse=True)
def device():
    try:
        return Device()
    except RlxError as error:
        pytest.skip(f"needs a GPU, or Mesa's Vulkan drivers: {error}")


def both(device, program):
    """A GPU does not round activations, and nor does the reference when it is not packed."""
    gpu = GpuBackend(device, program, ModelOptions(), 64, silent)  # so that its pages must grow
    return gpu, ReferenceBackend(program, ModelOptions(packed=False), 2**20)


def assert_close(ours, expected, tolerance):
    assert ours.shape == expected.shape
    assert np.abs(ours - expected).max() <= tolerance * np.abs(expected).max()


@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_every_format(device, type_name):
    """Sizes fit no tile. A type without a decoder is rounded to 8 bits."""
    rng, block = np.random.default_rng(0), blocks.TYPES[type_name].weights
    weight = random_matrix(rng, "w", type_name, 70, 3 * block if block > 1 else 131)
    x, weights = rng.standard_normal((70, weight.shape[1])), true_weights(weight)
    tolerance = 1e-5 if type_name in FLOATS_IN else 0.01
    table, _ = both(device, [ops.Embed(weight)])
    assert_close(table.step([Span(Sequence(), range(70), 0, 70)]), weights, tolerance)
    product, _ = both(device, ops.in_order(ops.Linear(rows_of(x), weight)))
    for count in (1, 3, 8, 9, 70):
        ours = product.step([Span(Sequence(), range(count), 0, count)])
        assert_close(ours, x[:count] @ weights.T.astype(np.float64), tolerance)


def test_every_operation(device):
    rng = np.random.default_rng(0)

    def floats(*shape):
        return Tensor.of_floats("w", rng.standard_normal(shape).astype(np.float32))

    def rope(x, interleaved):
        return ops.Rope(x, Rotation(tuple(rng.uniform(0, 0.16, 12)), 1.2, interleaved))

    x, kv = ops.Embed(floats(75, 144)), ops.Embed(floats(75, 48))
    huge = rows_of(1e4 * rng.standard_normal((75, 144)))  # whose squares are past F16
    for result in (
        ops.Norm(huge, floats(144), 1e-5),
        rope(ops.Norm(x, floats(24), 1e-6), False),
        rope(x, True),
        ops.Linear(ops.Norm(huge, floats(144), 1e-5), floats(37, 144), bias=floats(37)),
        ops.Linear(x, floats(37, 144), gate=floats(37, 144)),
        ops.Linear(x, floats(48, 144), residual=kv),
        ops.Attention(rope(x, True), kv, ops.Embed(floats(75, 48)), 24),
    ):
        start = 0 if isinstance(result, ops.Attention) else 131_000 * isinstance(result, ops.Rope)
        ours, expected = (
            backend.step([Span(Sequence(), range(75), start, 75)])
            for backend in both(device, ops.in_order(result))
        )
        assert_close(ours, expected, 2e-3 if isinstance(result, ops.Attention) else 1e-5)


def test_attention_split_over_positions(device):
    """One sequence gives each part several tiles, and the other leaves most parts empty."""
    q, k, v = parts = np.random.default_rng(0).standard_normal((3, 2300, 32))
    gpu, _ = both(device, ops.in_order(ops.Attention(*map(rows_of, parts), 32)))
    long, short = Sequence(), Sequence()
    gpu.step([Span(long, range(2297), 0, 0), Span(short, range(4), 0, 0)])
    ours = gpu.step([Span(long, range(2297, 2300), 2297, 3), Span(short, [4], 4, 1)])
    weights = np.tril(np.exp(q @ k.T / 32**0.5))[[2297, 2298, 2299, 4]]
    np.testing.assert_allclose(ours, weights @ v / weights.sum(axis=1, keepdims=True), atol=2e-3)


def assert_ragged_steps_match(device, path):
    def logits(backend):
        one, two, three = Sequence(), Sequence(), Sequence()
        steps = [
            [Span(one, IDS[:530], 0, 0)],  # more than one submission takes
            [Span(one, IDS[:1], 530, 1), Span(two, IDS[5:75], 0, 70), Span(three, IDS[:33], 0, 0)],
            [Span(three, IDS[9:12], 31, 2), Span(one, IDS[7:8], 531, 1)],  # as after a wrong guess
        ]
        return np.concatenate([backend.step(spans) for spans in steps][1:])

    program = ModelSource(ModelOptions(weights=path)).program
    assert_close(*map(logits, both(device, program)), 5e-3)


@pytest.mark.parametrize("path", [LLAMA2, LLAMA32, BONSAI, QWEN2], ids=lambda path: path.stem)
def test_ragged_steps(device, path):
    assert_ragged_steps_match(device, path)


def test_matrices_larger_than_a_buffer(device, tmp_path, monkeypatch):
    monkeypatch.setattr(device, "largest_buffer", 270_000)
    path = write_model(tmp_path / "m.gguf", "F32", Shape(layers=1, hidden=512))
    assert_ragged_steps_match(device, path)


def test_pages_are_shared_and_kept_on_disk(tmp_path):
    def ask(runner, ids):
        result = runner.generate(ids, max_tokens=1, logprobs=5)
        return result.cached_tokens, [candidate.logprob for candidate in result.logprobs[0].top]

    _, expected = ask(load(LLAMA32, device="reference", packed=False), IDS[:90])
    with load(LLAMA32, device="gpu", cache_dir=tmp_path) as runner:
        ask(runner, [*IDS[:70], 1])
        assert ask(runner, IDS[:90]) == (64, pytest.approx(expected, abs=0.01))
    with load(LLAMA32, device="gpu", cache_dir=tmp_path) as runner:
        assert ask(runner, IDS[:90]) == (89, pytest.approx(expected, abs=0.01))
    assert ask(load(LLAMA32, cache_dir=tmp_path), IDS[:90])[0] == 0


def test_finished_prompts_take_no_more_memory():
    runner = load(LLAMA32, device="gpu", max_seq=128)
    for start in range(4):
        runner.generate(IDS[start : start + 100], max_tokens=1)
    assert runner.stats()["pages_kept"] == 128 // 32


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


def test_concurrent_requests_to_a_server():
    def ask(n):
        """Biases fix the reply, so that a near tie cannot send two runs different ways."""
        body = {"prompt": IDS[n : 10 + 9 * n], "max_tokens": 20, "logprobs": 0, "temperature": 0}
        reply = server.call("/v1/completions", body | {"logit_bias": {65 + n: 100}}).json
        return reply["choices"][0]["logprobs"]["token_logprobs"]

    with serving("-w", BONSAI, "--device", "gpu") as server, ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
        assert server.metrics()["shared_steps_total"] > 0
    with serving("-w", BONSAI, "--device", "reference", "--no-packed") as server:
        np.testing.assert_allclose(together, [ask(n) for n in range(16)], atol=0.02)


def test_auto_takes_only_hardware_and_gpu_says_when_it_is_software(cli, device):
    chosen, forced = (cli(*RUN, "--device", name) for name in ("auto", "gpu"))
    assert chosen.json["backend"].startswith("cpu") or not device.is_software
    assert forced.json["backend"].startswith("gpu")
    assert ("in software" in forced.err) == device.is_software
    report = cli("bench", "-w", BONSAI, "--device", "gpu", "-n", 2, "--prompt-tokens", 2, "--json")
    assert report.json["read_gb_s"] is None


@pytest.mark.parametrize(("bandwidth", "expected"), [(1.0, "gpu"), (1e18, "cpu")])
def test_auto_takes_the_faster_device(monkeypatch, caplog, device, bandwidth, expected):
    monkeypatch.setattr(device, "is_software", False)
    monkeypatch.setattr("rlx_run.backends.gpu.device.Device", lambda: device)
    monkeypatch.setattr("rlx_run.backends.gpu.speed_check.read_bandwidth", lambda *_: bandwidth)
    with caplog.at_level("INFO", "rlx_run"), load(BONSAI, device="auto") as runner:
        assert runner.backend.startswith(expected)
        assert len(runner.generate(IDS[:3], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert ("the GPU is slower" in caplog.text) == (expected == "cpu")


@pytest.mark.parametrize(
    "shape", [SMALL["gemma3"], Shape("llama", window=150)], ids=["gemma3", "mistral"]
)
def test_windows_and_adapters_match_the_reference(tmp_path, shape):
    path = write_model(tmp_path / "m.gguf", "F16", shape)
    lora = write_adapter(tmp_path / "a.gguf", shape, 6, "attn_|ffn_|token_embd|^output")
    gpu, reference = (load(path, device=name, lora=lora) for name in ("gpu", "reference"))
    assert np.abs(gpu.prefill(IDS[:530]) - reference.prefill(IDS[:530])).max() < 0.01
    assert np.abs(gpu.decode(7) - reference.decode(7)).max() < 0.01


@pytest.mark.parametrize(("name", "lacking"), [("qwen3moe", "Experts"), ("phi3", "unrotated")])
def test_an_operation_without_a_shader_is_refused_by_name(cli, tmp_path, name, lacking):
    path = write_model(tmp_path / "m.gguf", "Q1_0", SMALL[name])
    cli("run", "-w", path, "-p", "x", "--device", "gpu").refused(1, lacking)


def test_a_field_that_no_shader_follows_is_refused_by_name():
    @dataclass(frozen=True, eq=False)
    class Shifted(ops.Add):
        shift: float = 1.0

    x, ones = rows_of(np.ones((1, 32))), Tensor.of_floats("ones", np.ones(32, np.float32))
    for op, lacking in {
        ops.Norm(x, ones, 1e-6, bias=ones): "Norm with bias",
        ops.Embed(x.table, by="position"): "Embed with by=position",
        ops.Gate(x, x, "cdf"): "Gate with activation=cdf",
        ops.Linear(x, x.table, gate=x.table, activation="cdf"): "Linear with activation=cdf",
        ops.Attention(x, x, x, 32, "q8"): "Attention with kv_type=q8",
        ops.Attention(x, x, x, 32, is_causal=False): "Attention with is_causal=False",
        Shifted(x, x): "Shifted",
    }.items():
        with pytest.raises(RlxError, match=f"needs: {lacking}$"):
            refuse_unknown([x, op])


def test_a_missing_extra(cli, monkeypatch):
    monkeypatch.setattr(choose, "find_spec", lambda name: None)
    cli(*RUN, "--device", "gpu").refused(1, "[gpu]")
    fallen_back = cli(*RUN, "--device", "gpu,reference")
    assert (fallen_back.json["backend"], "[gpu]" in fallen_back.err) == ("reference", True)


@pytest.mark.skipif(sys.platform != "linux", reason="hides Vulkan's drivers")
def test_no_adapter():
    absent = dict.fromkeys(("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), str(ROOT / "absent.json"))
    ran = run_process(*RUN, "--device", "gpu", env=absent)
    assert (ran.returncode, ran.stderr.count(b"\n")) == (1, 1)
    assert b"no GPU was found" in ran.stderr


def test_too_little_memory(cli, monkeypatch):
    def refuse(*arguments, **settings):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    request = [*RUN, "--device", "gpu", "--quiet"]
    cli(*request, "--max-memory-gb", 0.01).refused(1, "needs", "memory")
    monkeypatch.setattr(type(Device().raw), "create_buffer", refuse)
    cli(*request).refused(1, "too little memory", "--device cpu")


def test_a_lost_device():
    lost = Device()
    backend, _ = both(lost, [rows_of(np.ones((1, 32)))])
    lost.raw.destroy()
    with pytest.raises(RlxError, match="was lost"):
        backend.step([Span(Sequence(), [0], 0, 1)])
