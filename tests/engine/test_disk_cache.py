"""The prompt cache on disk: whatever happens to it, the answer is the cold one."""

import os
import random
import subprocess
import sys
import threading
from dataclasses import replace

import pytest
from support import BONSAI, COMMAND, LLAMA2, needs_modes, outcome

from rlx_run import RlxError, load
from rlx_run.engine.cache import folder as cache_folder
from rlx_run.model import layers, ops

PROMPT = random.Random(0).choices(range(256), k=150)
OPTIONS = {"max_tokens": 5, "logprobs": 2, "ignore_eos": True}


@pytest.fixture
def ask(tmp_path):
    """Checks the answer of a new runner, as in a new process, and returns its cached tokens."""

    def ask(prompt=PROMPT, model=BONSAI, size=None, **settings):
        result = load(model, cache_dir=tmp_path / "c", cache_size=size, **settings).generate(
            prompt, **OPTIONS
        )
        assert outcome(result) == outcome(load(model, **settings).generate(prompt, **OPTIONS))
        return result.cached_tokens

    return ask


def pages(tmp_path):
    """From the root of the prompt on."""
    return sorted(tmp_path.rglob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)


def test_a_later_run_reuses_whole_pages_and_whole_prompts(ask, monkeypatch):
    assert [
        ask(),
        ask(threads=1, prefill_chunk=7),
        ask([*PROMPT[:77], 256]),
        ask([*PROMPT[:9], 256]),
    ] == [0, 149, 64, 0]
    monkeypatch.setenv("RLX_ISA", "portable")
    assert ask() == 149


def test_whatever_changes_the_bits_is_a_miss(ask, monkeypatch):
    assert [ask(model=LLAMA2, **s) for s in ({}, {"packed": False}, {"quantize": "Q8_0"})] == [
        0,
        0,
        0,
    ]
    assert ask(model=LLAMA2, device="reference") == 0
    monkeypatch.setattr("rlx_run.runner.base.ARITHMETIC_VERSION", 0)
    assert ask(model=LLAMA2) == 0


def test_another_model_at_the_same_path_with_the_same_size_and_time(ask, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(data := BONSAI.read_bytes())
    before = path.stat()
    assert [ask(model=path), ask(model=path)] == [0, 149]
    with path.open("r+b") as file:
        file.seek(len(data) // 2)
        file.write(bytes(2))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert ask(model=path) == 0


@pytest.mark.parametrize("damage", [0, 5, 3000, -1, "cut", "empty", "swapped"])
def test_a_damaged_page_is_a_miss_and_is_mended(ask, tmp_path, damage):
    ask()
    data = bytearray((page := pages(tmp_path)[2]).read_bytes())
    if isinstance(damage, int):
        data[damage] ^= 1
    else:
        data = {"cut": data[:-1], "empty": b"", "swapped": pages(tmp_path)[1].read_bytes()}[damage]
    page.write_bytes(data)
    assert [ask(), ask()] == [64, 149]


def test_it_stays_within_its_size_and_keeps_the_start_of_a_prompt(ask, tmp_path):
    (foreign := tmp_path / "c/notes/mine.kv").parent.mkdir(parents=True)
    foreign.write_text("mine")
    assert [ask(size="100kB"), ask(size="100kB")] == [0, 96]
    assert [ask([1] * 32, size="100kB"), ask(size="100kB")] == [0, 32]
    assert sum(page.stat().st_size for page in pages(tmp_path)) <= 100_000
    assert foreign.exists()


def test_a_full_disk_is_a_warning(ask, monkeypatch, caplog, tmp_path):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(cache_folder.CacheFolder, "_sum", full)
        assert ask() == 0
    assert "No space left" in caplog.text
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [ask(), ask()] == [0, 149]


def test_a_writer_that_is_killed_leaves_a_usable_cache(ask, tmp_path):
    script = f"""
import itertools, os, zlib, rlx_run
calls, crc32 = itertools.count(), zlib.crc32
zlib.crc32 = lambda *given: crc32(*given) if next(calls) < 6 else os.kill(os.getpid(), 9)
rlx_run.load({str(BONSAI)!r}, cache_dir={str(tmp_path / "c")!r}).generate({PROMPT}, max_tokens=1)
"""
    assert abs(subprocess.run([sys.executable, "-c", script], check=False).returncode) == 9
    assert ask() == 64


def test_processes_share_it(tmp_path):
    request = [
        *COMMAND,
        "run",
        "-w",
        BONSAI,
        "--prompt-ids",
        ",".join(map(str, PROMPT)),
        "-n",
        "9",
        "-q",
    ]
    request += ["--cache-dir", tmp_path, "--cache-size", "120kB", "--threads", "1"]
    processes = [
        subprocess.Popen(request, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        for _ in range(4)
    ]
    expected = load(BONSAI).generate(PROMPT, max_tokens=9).text + "\n"
    assert {process.communicate()[0].decode() for process in processes} == {expected}


@needs_modes
def test_it_is_private(ask, tmp_path):
    ask()
    assert not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))
    (tmp_path / "c/rlx-prompts").chmod(0o777)
    with pytest.raises(RlxError, match="others can write"):
        ask()


def test_the_cache_command(cli, ask, tmp_path):
    ask()
    (foreign := tmp_path / "c/mine.kv").write_text("mine")
    request = ["cache", "--cache-dir", tmp_path / "c"]
    (listed,) = cli(*request, "--json").json["models"]
    assert (listed["model"], listed["pages"]) == (BONSAI.name, 6)
    assert BONSAI.name in cli(*request).out
    assert cli(*request, "--clear", "--json").json["bytes"] == 0
    assert pages(tmp_path) == [foreign]
    cli("cache").refused(2, "--cache-dir")
    cli("run", "-w", BONSAI, "-p", "x", "--cache-dir", foreign).refused(1, "cache folder")
    cli("run", "-w", BONSAI, "-p", "x", "--kv-cache-size", "lots").refused(2, "500MB")


def test_the_same_operations_wired_otherwise_are_a_miss(ask, monkeypatch):
    def without_its_residual(x, weight, *rest, residual=None, **more):
        wired = ops.Linear(x, weight, *rest, residual=residual, **more)
        return replace(wired, residual=x) if weight.name == "blk.0.attn_output.weight" else wired

    assert [ask(model=LLAMA2), ask(model=LLAMA2)] == [0, 149]
    monkeypatch.setattr(layers, "Linear", without_its_residual)
    assert ask(model=LLAMA2) == 0


def test_a_slow_disk_holds_up_no_other_request(ask, tmp_path, monkeypatch):
    disk_is_back, write = threading.Event(), cache_folder.CacheFolder.write
    monkeypatch.setattr(
        cache_folder.CacheFolder, "write", lambda *given: disk_is_back.wait(60) and write(*given)
    )
    with load(BONSAI, cache_dir=tmp_path / "c") as runner:
        other = runner.stream([1], max_tokens=999, ignore_eos=True).tokens()
        runner.generate(PROMPT, **OPTIONS)
        assert (len([next(other) for _ in range(99)]), pages(tmp_path)) == (99, [])
        disk_is_back.set()
    assert ask() == 149


def test_a_batch_saves_every_page_and_does_not_scan_for_each(tmp_path, monkeypatch):
    scans, stored_files = [], cache_folder.stored_files
    monkeypatch.setattr(
        cache_folder, "stored_files", lambda root: scans.append(1) or stored_files(root)
    )
    prompts = [[n % 256, n // 256, *PROMPT[:70]] for n in range(300)]
    for least_cached in (0, 71):
        with load(BONSAI, cache_dir=tmp_path / "c") as runner:
            results = runner.generate_many(prompts, max_tokens=1)
            assert min(result.cached_tokens for result in results) == least_cached
    assert (len(pages(tmp_path)), len(scans)) == (900, 2)
