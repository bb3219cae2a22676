"""The GPU's operations against float64 arithmetic and the reference backend, and its failures."""

import random
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from random_models import SMALL, random_matrix, write_model
from support import BONSAI, ROOT, run_process
from support.gpu import IDS, Device, assert_close, both, shared_device, wgpu  # noqa: F401
from support.matrices import rows_of, true_weights

from rlx_run import RlxError, load
from rlx_run.backends import choose
from rlx_run.backends.gpu.refusals import refuse_unknown
from rlx_run.backends.gpu.weights import FLOATS_IN
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model import ops
from rlx_run.model.rope import Rotation

RUN = ["run", "-w", BONSAI, "-p", "x", "-n", 2, "--json"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def floats(rng):
    return lambda *shape: Tensor.of_floats("w", rng.standard_normal(shape).astype(np.float32))


@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_every_format(device, rng, type_name):
    """Sizes fit no tile. A type without a decoder is rounded to 8 bits."""
    block = blocks.TYPES[type_name].weights
    weight = random_matrix(rng, "w", type_name, 70, 3 * block if block > 1 else 131)
    x, weights = rng.standard_normal((70, weight.shape[1])), true_weights(weight)
    tolerance = 1e-5 if type_name in FLOATS_IN else 0.01
    table, _ = both(device, [ops.Embed(weight)])
    assert_close(table.step([Span(Sequence(), range(70), 0, 70)]), weights, tolerance)
    if type_name in ("F32", "Q1_0", "Q4_K"):  # Products read every type through its one decoder.
        product, _ = both(device, ops.in_order(ops.Linear(rows_of(x), weight)))
        for count in (1, 3, 8, 9, 70):
            ours = product.step([Span(Sequence(), range(count), 0, count)])
            assert_close(ours, x[:count] @ weights.T.astype(np.float64), tolerance)


def test_every_operation(device, rng, floats):
    def rope(x, interleaved, pairs=12):
        turns = tuple(rng.uniform(0, 0.16, pairs))
        return ops.Rope(x, Rotation(turns, 1.2, interleaved, unrotated=24 - 2 * pairs))

    x, kv, wide = (ops.Embed(floats(75, width)) for width in (144, 48, 2048))
    huge = rows_of(1e4 * rng.standard_normal((75, 144)))  # whose squares are past F16
    for result in (
        ops.Norm(huge, floats(144), 1e-5),
        rope(ops.Norm(x, floats(24), 1e-6), False),
        rope(x, True),
        rope(ops.Heads(x, 24, (5, 0, 0, 3)), False, pairs=5),
        rope(x, True, pairs=5),
        ops.Gate(ops.Norm(kv, floats(24), 1e-6), ops.Heads(x, 1, (7,) * 48), "sigmoid"),
        ops.Hadamard(ops.Norm(wide, floats(2048), 1e-6), floats(2048), 1024, signs_last=False),
        ops.Hadamard(ops.Heads(x, 24, (4, 1)), floats(48), 16, signs_last=True),
        ops.Linear(ops.Norm(huge, floats(144), 1e-5), floats(37, 144), bias=floats(37)),
        ops.Linear(x, floats(37, 144), gate=floats(37, 144)),
        ops.Linear(x, floats(48, 144), residual=kv),
        ops.Attention(rope(x, True), kv, ops.Embed(floats(75, 48)), 24),
    ):
        start = 131_000 * isinstance(result, ops.Rope)
        ours, expected = (
            backend.step([Span(Sequence(), range(75), start, 75)])
            for backend in both(device, ops.in_order(result))
        )
        assert_close(ours, expected, 2e-3 if isinstance(result, ops.Attention) else 1e-5)


def attention_and_its_answers(rng, length, window=0):
    q, k, v = parts = rng.standard_normal((3, length, 8))
    weights = np.triu(np.tril(np.exp(q @ k.T / 8**0.5)), 1 - (window or length))
    program = ops.in_order(ops.Attention(*map(rows_of, parts), 8, window=window))
    return program, weights @ v / weights.sum(axis=1, keepdims=True)


def test_attention_split_over_positions(device, rng):
    """One sequence gives a part several tiles, and the other leaves most parts empty."""
    program, expected = attention_and_its_answers(rng, 2100)
    (gpu, _), long, short = both(device, program), Sequence(), Sequence()
    gpu.step([Span(long, range(2097), 0, 0), Span(short, range(4), 0, 0)])
    ours = gpu.step([Span(long, range(2097, 2100), 2097, 3), Span(short, [4], 4, 1)])
    np.testing.assert_allclose(ours, expected[[2097, 2098, 2099, 4]], atol=2e-3)


def test_the_pages_behind_a_window_are_used_again(device, rng):
    """The sequence passes through 29 pages, and a step with its window spans 10 at most."""
    program, expected = attention_and_its_answers(rng, 903, window=150)
    (gpu, _), sequence = both(device, program), Sequence()
    for start in range(0, 903, 100):
        tokens = range(start, min(start + 100, 903))
        ours = gpu.step([Span(sequence, tokens, start, 3)])
        np.testing.assert_allclose(ours, expected[tokens[-3:]], atol=2e-3)
        assert max(page.index for page in gpu.groups.windows.part(sequence).pages.values()) < 10
    assert not sequence.pages


@pytest.mark.parametrize("rescales", [False, True])
def test_experts(device, rng, floats, monkeypatch, rescales):
    """Scores tie, nearly every token takes expert 0, none takes 6, and the stacks are in pieces."""
    monkeypatch.setattr(device, "largest_buffer", 100_000)
    scores = rng.integers(-2, 2, (90, 7)) + np.array([3, 0, 0, 0, 0, 0, -9])
    x, stacks = ops.Embed(floats(90, 70)), (floats(7, 67, 70), floats(7, 67, 70), floats(7, 70, 67))
    experts = ops.Experts(ops.Norm(x, floats(70), 1e-6), rows_of(scores), x, *stacks, 2, rescales)
    backends = both(device, ops.in_order(experts))
    for count, wanted in [(1, 1), (8, 8), (90, 64)]:
        ours, expected = (one.step([Span(Sequence(), range(count), 0, wanted)]) for one in backends)
        assert_close(ours, expected[-wanted:], 1e-5)


def delta_net(floats, rng):
    """Its sizes fill no quad and no workgroup, and some of its steps are tiny."""
    qkv, alpha, beta = (ops.Embed(floats(256, width)) for width in (2 * 2 * 6 + 6 * 13, 6, 6))
    decays = Tensor.of_floats("a", -rng.uniform(0.01, 2, 6).astype(np.float32))
    biases = Tensor.of_floats("dt", np.linspace(-6, 1, 6, dtype=np.float32))
    net = ops.DeltaNet(qkv, alpha, beta, floats(qkv.width, 4), decays, biases, 2, 6, 1e-6)
    return ops.in_order(ops.Wanted(net))


@pytest.mark.parametrize("most_tokens", [7, 512])
def test_a_delta_net_takes_back_tokens(device, rng, floats, monkeypatch, most_tokens):
    """With few tokens in a pass, steps are cut among those that may be taken back."""
    monkeypatch.setattr("rlx_run.backends.gpu.backend.MOST_TOKENS", most_tokens)
    (gpu, reference), dice = both(device, delta_net(floats, rng)), random.Random(0)
    expected = reference.step([Span(Sequence(), IDS[:200], 0, 200)])
    places = {Sequence(): 0 for _ in range(3)}
    for _ in range(12):
        spans, rows = [], []
        for sequence, start in places.items():
            sure, right, wrong = (dice.choice(n) for n in ([0, 1, 5], [1, 2, 9], [0, 1, 6]))
            tokens = IDS[start : (end := start + sure + right)] + [255] * wrong
            spans.append(Span(sequence, tokens, start, len(tokens), right + wrong))
            rows += [*range(start, end), *[-1] * wrong]
            places[sequence] = end
        is_kept = np.array(rows) >= 0
        assert_close(gpu.step(spans)[is_kept], expected[rows][is_kept], 1e-4)
    assert_close(gpu.step([Span(sequence, IDS[:5], 0, 5)]), expected[:5], 1e-4)


def test_a_state_is_copied_with_its_journal(device, rng, floats, monkeypatch):
    gpu, reference = both(device, delta_net(floats, rng))
    expected = reference.step([Span(Sequence(), IDS[:12], 0, 3)])
    first, forked, loaded, states = Sequence(), Sequence(), Sequence(), gpu.groups.states
    gpu.step([Span(first, IDS[:10], 0, 0, 4)])
    gpu.groups.fork(first, forked, 0)
    gpu.step([Span(loaded, IDS[20:30], 0, 0, 4)])
    with monkeypatch.context() as patch:
        patch.setattr(device, "largest_buffer", 7168)  # The 27B's state may exceed a buffer too.
        content = states.store.read(states.part(first).entry)
    assert len(content) > 7168
    states.store.write(states.part(loaded).entry, content)
    for sequence in (first, forked, loaded):
        assert_close(gpu.step([Span(sequence, IDS[9:12], 9, 3)]), expected, 1e-4)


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
    monkeypatch.setattr("rlx_run.backends.gpu.speed_check.read_bandwidth", lambda *_: bandwidth)
    with caplog.at_level("INFO", "rlx_run"), load(BONSAI, device="auto") as runner:
        assert runner.backend.startswith(expected)
        assert len(runner.generate(IDS[:3], max_tokens=2, ignore_eos=True).token_ids) == 2
    assert ("the GPU is slower" in caplog.text) == (expected == "cpu")


@pytest.mark.parametrize(
    ("name", "recipe", "lacking"),
    [("gpt-oss", "Q1_0", "Attention with sinks"), ("qwen3moe", "IQ2_S", "Experts in IQ2_S")],
)
def test_an_operation_without_a_shader_is_refused_by_name(cli, tmp_path, name, recipe, lacking):
    path = write_model(tmp_path / "m.gguf", recipe, SMALL[name])
    request = ["run", "-w", path, "-p", "x", "-n", 1, "--json", "--device"]
    cli(*request, "gpu").refused(1, lacking)
    assert cli(*request, "auto").json["backend"].startswith("cpu")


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
        ops.Hadamard(x, ones, 4096, False): "Hadamard with block=4096",
        ops.History(x, 2): "History",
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


def test_too_little_memory(cli, device, monkeypatch):
    def refuse(*arguments, **settings):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    request = [*RUN, "--device", "gpu", "--quiet"]
    cli(*request, "--max-memory-gb", 0.01).refused(1, "needs", "memory")
    monkeypatch.setattr(type(device.raw), "create_buffer", refuse)
    cli(*request).refused(1, "too little memory", "--device cpu")


def test_a_lost_device():
    lost = Device()
    backend, _ = both(lost, [rows_of(np.ones((1, 32)))])
    lost.raw.destroy()
    with pytest.raises(RlxError, match="was lost"):
        backend.step([Span(Sequence(), [0], 0, 1)])
