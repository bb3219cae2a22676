"""Models that do not fit in memory."""

import json
import re
import subprocess
import sys

import pytest
from random_models import Shape, tensor_of, write_model
from support import BONSAI, outcome, rewrite

from rlx_run import RlxError, load
from rlx_run.backends import budget
from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.machine import usable_memory

PROMPT = list(range(100, 170))
# Beside Python and the working space, this holds 700 tokens of a test model, and few weights.
TIGHT = {"max_memory_gb": 0.1005 + 8 * 512 * 16e-9, "prefill_chunk": 8}


@pytest.mark.parametrize("type_name", blocks.TYPES)
def test_weights_left_in_their_file_give_the_same_bits(tmp_path, caplog, type_name):
    path = write_model(tmp_path / "m.gguf", type_name)
    options = {"max_tokens": 4, "logprobs": 3, "ignore_eos": True}
    expected = outcome(load(path).generate(PROMPT, **options))
    for chunk in (8, 64):
        caplog.clear()
        tight = load(path, max_memory_gb=0.1005 + chunk * 512 * 16e-9, prefill_chunk=chunk)
        assert "stay in their file" in caplog.text
        assert outcome(tight.generate(PROMPT, **options)) == expected


def test_a_nan_scale_in_the_file_is_still_an_error(tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q4_0")
    tensor = read_gguf(path).read_tensors()["blk.1.ffn_up.weight"]
    data = tensor.read(0, tensor.rows).copy()
    data[-1, :2] = 0xFF
    changed = {tensor.name: tensor_of(tensor.name, tensor.type, tensor.shape, data)}
    with pytest.raises(RlxError, match="NaN"):
        load(rewrite(path, tmp_path / "nan.gguf", tensors=changed), **TIGHT).prefill(PROMPT)


def test_what_cannot_fit_is_refused_with_its_need(cli, tmp_path, monkeypatch):
    request = ["run", "-w", BONSAI, "-p", "x", "-n", 1]
    refusal = cli(*request, "--max-memory-gb", 0.05)
    refusal.refused(1, "--max-memory-gb is 0.05")
    assert (
        cli(*request, "--max-memory-gb", re.search(r"needs ([\d.]+) GB", refusal.err)[1]).status
        == 0
    )

    tight = load(write_model(tmp_path / "m.gguf", "Q8_0"), **TIGHT)
    with pytest.raises(RlxError, match=r"2000 tokens need \d+ MB"):
        tight.generate([1] * 2000)
    assert tight.generate([1] * 900, ignore_eos=True).finish_reason == "length"
    monkeypatch.setattr(budget, "usable_memory", lambda: 5e7)
    cli(*request).refused(1, "0.05 GB is free")


def test_free_memory_counts_the_cgroup(tmp_path):
    files = {
        "proc/meminfo": "MemTotal: 9 kB\nMemAvailable:   5 kB\n",
        "proc/self/cgroup": "0::/a/b",
    }
    files |= {"sys/fs/cgroup/a/b/memory.max": "max\n", "sys/fs/cgroup/a/memory.max": "4000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_memory(tmp_path) == 4000
    (tmp_path / name).unlink()
    assert usable_memory(tmp_path) == 5 * 1024


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_anonymous_memory_stays_within_the_budget(tmp_path):
    shape = Shape("llama", 8, 2048, 4096, 16, 2, 128)
    path = write_model(tmp_path / "m.gguf", "Q8_0", shape)
    script = f"""
import rlx_run
runner = rlx_run.load({str(path)!r}, max_memory_gb=0.2)
runner.generate(list(range(40)), max_tokens=3)
print(open("/proc/self/status").read())
"""
    status = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert int(re.search(r"RssAnon:\s+(\d+)", status)[1]) * 1024 < 0.2e9 < path.stat().st_size


@pytest.mark.parametrize(
    ("listed", "folder", "names", "prefix"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current"), ""),
        (
            "5:cpu:/x\n4:memory:/a/b",
            "memory/a",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
        ),
    ],
)
def test_what_a_cgroup_already_uses_is_not_free(tmp_path, listed, folder, names, prefix):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(listed)
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    for name, number in zip(names, (9000, 5000), strict=True):
        (group / name).write_text(f"{number}\n")
    (group / "memory.stat").write_text(
        f"anon 1\n{prefix}active_file 300\n{prefix}inactive_file 700\n"
    )
    assert usable_memory(tmp_path) == 9000 - 5000 + 1000


def test_a_reply_that_the_memory_shortens_says_so(cli):
    request = ["-w", BONSAI, "--kv-cache-size", "64KiB", "--ignore-eos"]
    ran = cli("run", *request, "-p", "x", "--json")
    result = json.loads(ran.out)
    assert (ran.status, result["finish_reason"], result["out_of_memory"]) == (4, "length", True)
    assert "the memory is full, at 64 tokens" in ran.err
    batch = cli("batch", *request, "-i", "-", "-o", "-", stdin=b'{"prompt": "x"}')
    assert (batch.status, json.loads(batch.out)["out_of_memory"]) == (4, True)
    assert "the memory is full" in batch.err
    for other_limit in (["-n", 5], ["--max-seq", 64]):
        assert not cli("run", *request, "-p", "x", "--json", *other_limit).json["out_of_memory"]
