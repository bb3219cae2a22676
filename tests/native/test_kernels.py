"""The native kernels, against float64 arithmetic and the `gguf` package's dequantizer."""

import math
import sys

import numpy as np
import pytest
from random_models import SCALES, random_matrix, tensor_of, without_threes, write_odd_scales
from support import TIERS
from support.matrices import rows_of, true_weights

from rlx_run import RlxError
from rlx_run.backends.cpu.backend import CpuBackend
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.machine import usable_cores
from rlx_run.model import ops
from rlx_run.model.rope import Rotation
from rlx_run.native import core, softmax_weights
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent


@pytest.fixture(params=TIERS)
def tier(request, monkeypatch):
    monkeypatch.setenv("RLX_ISA", request.param)


def run(result, count, start=0):
    """Tokens 0 to count - 1, through the operations that `result` needs."""
    backend = CpuBackend(ops.in_order(result), ModelOptions(threads=2), 2**20, silent)
    return backend.step([Span(Sequence(), range(count), start, count)])


@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_rows_read_back_exactly(tier, type_name):
    table = random_matrix(np.random.default_rng(0), "w", type_name, 70, 512)
    assert np.array_equal(run(ops.Embed(table), 70), true_weights(table))
    assert np.array_equal(table.floats(), true_weights(table))


@pytest.mark.parametrize("tokens", [1, 2, 3, 8, 17, 41, 60])
@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_matmul(tier, type_name, tokens):
    rng = np.random.default_rng(0)
    weight = random_matrix(rng, "w", type_name, 70, 768)
    # Whole numbers, with 127 in every group, survive quantization unchanged.
    x = rng.integers(-127, 128, (tokens, 768))
    x[:, ::32] = 127
    x = x * np.repeat(2.0 ** rng.integers(-3, 3, (tokens, 3)), 256, axis=1)
    weights = true_weights(weight).astype(np.float64)
    error = np.abs(run(ops.Linear(rows_of(x), weight), tokens) - x @ weights.T)
    assert (error < 2e-6 * (np.abs(x) @ np.abs(weights).T)).all()


@pytest.mark.parametrize("tokens", [1, 5, 13, 30])
@pytest.mark.parametrize("rows", [1, 8, 16, 17, 33])
def test_a_matrix_of_few_rows_gives_the_bits_of_a_taller_one(tier, rows, tokens):
    rng = np.random.default_rng(0)
    tall = random_matrix(rng, "w", "F16", 70, 96)
    short, x = tall.part("short", range(rows)), rows_of(rng.standard_normal((tokens, 96)))
    expected = run(ops.Linear(x, tall), tokens)[:, :rows]
    assert np.array_equal(run(ops.Linear(x, short), tokens), expected)
    assert np.array_equal(run(ops.Embed(short), rows), true_weights(tall)[:rows])


@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
@pytest.mark.parametrize("type_name", SCALES)
def test_extreme_codes_do_not_saturate(tier, type_name, byte):
    kind = blocks.TYPES[type_name]
    data = np.full((256 // kind.weights, kind.size), byte, np.uint8)
    for at in SCALES[type_name][0]:
        data[:, at : at + 2] = np.array([1], "<f2").view(np.uint8)
    if not SCALES[type_name][0]:
        write_odd_scales(data, type_name, np.ones(len(data)))
    weight = tensor_of("w", kind, (1, 256), data.reshape(1, -1))
    x = np.repeat([[127.0], [-127.0]] * 13, 256, axis=1)
    expected = x @ true_weights(weight).astype(np.float64).T
    np.testing.assert_allclose(run(ops.Linear(rows_of(x), weight), 26), expected, rtol=1e-6)


@pytest.mark.parametrize("tokens", [12, 45])
@pytest.mark.parametrize(
    ("type_name", "stray"),
    [("Q2_0", False), ("Q2_0", True), ("Q2_0_g128", True), ("PTQ1_0", False)],
)
def test_many_ternary_rows_give_the_bits_of_one_token_at_a_time(tier, type_name, stray, tokens):
    """They may be looked up in tables, which have no entry for a two-bit code of 3."""
    rng = np.random.default_rng(0)
    weight, gate = (random_matrix(rng, "w", type_name, 500, 384) for _ in range(2))
    if type_name != "PTQ1_0":
        weight, gate = without_threes(weight), without_threes(gate)
        weight.read(0, 500)[499, -1] |= 0xC0 * stray
    x = rng.standard_normal((tokens, 384))
    x[0], x[1] = 9, -9
    alone = [run(ops.Linear(rows_of([row]), weight, gate=gate), 1)[0] for row in x]
    assert np.array_equal(run(ops.Linear(rows_of(x), weight, gate=gate), tokens), alone)


def test_activations_round_to_even_and_tiny_ones_vanish(tier):
    identity = Tensor.of_floats("w", 127 * np.eye(32, dtype=np.float32)).as_type(blocks.Q8_0)
    x = np.zeros((2, 32))
    x[0, :5], x[1] = [127, 0.5, 1.5, 2.5, -2.5], 1e-38
    result = run(ops.Linear(rows_of(x), identity), 2) / 127
    assert result[0, :5].tolist() == [127, 0, 2, 2, -2]
    assert not result[1].any()


def test_every_half_is_read_and_stored_as_numpy_does(tier):
    halves = np.arange(65536, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)].reshape(-1, 1024)
    table = tensor_of("w", blocks.F16, halves.shape, halves.view(np.uint8))
    assert np.array_equal(run(ops.Embed(table), len(halves)), halves)

    # At position 0, attention returns the value as it was stored.
    ordered = np.sort(halves.ravel()).astype(np.float32)
    ties = (ordered[:-1] + ordered[1:]) / 2
    values = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [7e4, -1e9, 0]])
    x = rows_of([values])
    stored = run(ops.Attention(rows_of([values * 0]), x, x, 64), 1)[0]
    assert np.array_equal(stored, values.clip(-65504, 65504).astype(np.float32).astype(np.float16))


def test_attention_skips_what_a_page_held_before(tier):
    x = rows_of(np.random.default_rng(0).standard_normal((45, 64)))
    backend = CpuBackend(
        ops.in_order(ops.Attention(x, x, x, 32)), ModelOptions(threads=2), 2**20, silent
    )
    stale = [core.Page(np.full(1 << 16, 0xFF, np.uint8)) for _ in range(2)]  # NaN in F16
    fresh = backend.step([Span(Sequence(), range(45), 0, 45)])
    assert np.array_equal(backend.step([Span(Sequence(stale), range(45), 0, 45)]), fresh)


def test_rope_at_a_far_position(tier):
    turns = (0.1591549, 0.01, 3e-7, 0.4999)
    result = run(ops.Rope(rows_of([[1, 0] * 4] * 9), Rotation(turns, 1.5, True)), 9, start=131000)
    expected = 1.5 * np.exp(2j * np.pi * np.outer(np.arange(131000, 131009), turns))
    np.testing.assert_allclose(result.view(np.complex64), expected, atol=2e-7)


@pytest.mark.parametrize("bad", [1e30, -1e38])
def test_overflow_is_an_error_and_not_zeros(tier, bad):
    weight = Tensor.of_floats("w", np.ones(32, np.float32))
    with pytest.raises(RlxError, match="NaN or infinity"):
        run(ops.Norm(rows_of([[bad] * 32]), weight, 1e-5), 1)


def test_exp_and_log(tier):
    x = np.linspace(-100, 0, 100_001, dtype=np.float32)
    weights, total = softmax_weights(x)
    expected = np.where(x < -87, 0, np.exp(x.astype(np.float64)))
    np.testing.assert_allclose(weights, expected, rtol=2e-7)
    assert total == pytest.approx(expected.sum(), rel=1e-5)
    for value in (1.0, 1.0001, 1.999, 2.0, 151669.0, 1e-30):
        assert core.log(value) == pytest.approx(math.log(value), abs=1e-14, rel=1e-14)


@pytest.mark.parametrize("k", [0, 1, 5, 64, 999, 5000])
def test_top_k_orders_by_value_then_place(k):
    values = np.random.default_rng(0).integers(0, 50, 1000).astype(np.float32)
    assert core.top_k(values, k) == sorted(range(1000), key=lambda i: (-values[i], i))[:k]


@pytest.mark.parametrize(
    "files",
    [
        {"sys/fs/cgroup/cpu.max": "100000 100000"},
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/a/b\n",
            "sys/fs/cgroup/cpu/a/cpu.cfs_quota_us": "90",
            "sys/fs/cgroup/cpu/a/cpu.cfs_period_us": "100",
        },
        {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/cpu.max": "50000 100000\n"},
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": "90", "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100"},
    ],
)
def test_a_cgroup_quota_limits_the_threads(tmp_path, monkeypatch, files):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert usable_cores(tmp_path) == 64
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == 1


@pytest.mark.parametrize(
    ("siblings", "capacities", "intel_fast", "expected"),
    [
        (["0,4", "1,5", "2,6", "3,7"] * 2, None, None, 4),
        (["0-1", "0-1", "2-3", "2-3", "4-5", "4-5", "6", "7"], None, "0-5", 3),
        (list("01234567"), [300] * 3 + [870] * 4 + [1024], None, 5),
        (["0-1", "0-1"], None, None, 2),
    ],
)
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's description of the cores")
def test_the_default_is_the_fast_physical_cores(
    tmp_path, monkeypatch, siblings, capacities, intel_fast, expected
):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(len(siblings)))
    files = {f"system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)}
    files |= {f"system/cpu/cpu{n}/cpu_capacity": c for n, c in enumerate(capacities or ())}
    for name, text in (files | ({"cpu_core/cpus": intel_fast} if intel_fast else {})).items():
        (file := tmp_path / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"{text}\n")
    assert usable_cores(tmp_path) == expected
