"""The thread pool, and the operations that share it, under ThreadSanitizer with 16 threads."""

import shutil
import subprocess
import sys

import pytest
from support import ROOT

NATIVE = ROOT / "rlx_run/native"
OPERATIONS = ["tiers/portable", *({path.stem for path in NATIVE.glob("*.cpp")} - {"module"})]
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)


def run_sanitized(folder, main, sources):
    files = [ROOT / f"tests/native/{main}.cpp", *(NATIVE / f"{name}.cpp" for name in sources)]
    flags = ["-std=c++20", "-O1", "-g1", "-fsanitize=thread", "-DDIGEST_THREADS=16", f"-I{NATIVE}"]
    subprocess.run(["g++", *flags, *files, "-o", folder / main], check=True)
    # The sanitizer's fixed addresses clash with the widest randomization of recent kernels.
    can_pin = shutil.which("setarch") and subprocess.run(["setarch", "-R", "true"]).returncode == 0
    ran = subprocess.run(
        [*["setarch", "-R"] * bool(can_pin), folder / main], capture_output=True, text=True
    )
    assert (ran.returncode, ran.stderr) == (0, "")
    return ran.stdout


def test_each_task_runs_once_with_no_race(tmp_path):
    assert run_sanitized(tmp_path, "pool_stress", ["pool"]) == "every task ran once\n"


@pytest.mark.slow
def test_a_layer_in_every_format_has_no_race(tmp_path):
    assert "portable Q1_0" in run_sanitized(tmp_path, "digest", OPERATIONS)
