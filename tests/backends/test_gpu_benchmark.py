"""benchmarks/gpu.py runs to its end, and a part that goes wrong loses only its own figures."""

import os
import subprocess
import sys
import time

import pytest
from gpu import Parts
from support import ROOT


def failing(how):
    yield {"first": 1}
    if how == "raises":
        raise MemoryError("the card is full")
    if how == "crashes":
        os._exit(1)
    time.sleep(60)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("raises", "MemoryError: the card is full"),
        ("crashes", "its process died"),
        ("hangs", "it ran out of time"),
    ],
)
def test_a_part_that_fails_keeps_its_earlier_figures(how, cause):
    parts = Parts(longest=10, deadline=time.monotonic() + 60)
    assert parts.run("A part", failing, how) == {"first": 1}
    parts.deadline = 0
    assert parts.run("The next", failing, how) == {}
    assert parts.failures == [f"A part: {cause}", "The next: no time was left for it"]


@pytest.mark.slow
def test_the_small_mode(tmp_path):
    pytest.importorskip("wgpu", reason="needs the gpu extra")
    pytest.importorskip("torch", reason="needs the peers extra")
    command = [sys.executable, ROOT / "benchmarks/gpu.py", "--small", "--models", tmp_path]
    ran = subprocess.run(
        [*command, "--torch-device", "cpu"], capture_output=True, text=True, check=False
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert (ran.stdout.count("agrees"), "| - |" in ran.stdout) == (8, False)
