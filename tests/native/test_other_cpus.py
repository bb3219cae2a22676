"""The kernels give the same bits on ARM, which QEMU emulates, as on this x86 processor."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, TIERS

from rlx_run.checkpoint import blocks
from rlx_run.native import core

CROSS_COMPILER = "aarch64-linux-gnu-g++"
TOOLS = ("cmake", CROSS_COMPILER, "qemu-aarch64")
FOR_ARM = {
    "SYSTEM_NAME": "Linux",
    "SYSTEM_PROCESSOR": "aarch64",
    "CXX_COMPILER": CROSS_COMPILER,
    "EXE_LINKER_FLAGS": "-static",
}


def build_digest(folder, *defines, **settings):
    settings |= {"BUILD_TYPE": "Release", "COMPILE_WARNING_AS_ERROR": "ON"}
    defines += tuple(f"-DCMAKE_{name}={value}" for name, value in settings.items())
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *defines], check=True)
    subprocess.run(["cmake", "--build", folder, "--parallel", "2"], check=True)
    return folder / "digest"


def digests(*command):
    return [line.split() for line in subprocess.check_output(command, text=True).splitlines()]


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, TOOLS)),
    reason=f"needs an x86 machine with {', '.join(TOOLS)}",
)
def test_arm_gives_the_bits_of_x86(tmp_path):
    # A server without AVX-VNNI runs that tier's source in AVX-512's encoding.
    flags = Path("/proc/cpuinfo").read_text().split()
    as_avx512 = "avx512_vnni" in flags and "avx_vnni" not in flags
    x86 = digests(build_digest(tmp_path / "x86", f"-DVNNI_AS_AVX512={as_avx512}"))
    program = build_digest(tmp_path / "arm", **FOR_ARM)
    with_i8mm = digests("qemu-aarch64", "-cpu", "max", program)
    with_dot_product = digests("qemu-aarch64", "-cpu", "neoverse-n1", program)
    without = digests("qemu-aarch64", "-cpu", "cortex-a72", program)

    expected = {name: digest for tier, name, digest in x86 if tier == "portable"}
    assert len(set(expected.values())) == len(blocks.TYPES)
    assert {tier for tier, _, _ in x86} >= {core.exact_tier(tier) for tier in TIERS}
    for found, tiers in (
        (with_i8mm, {"neon-i8mm", "neon", "portable"}),
        (with_dot_product, {"neon", "portable"}),
        (without, {"portable"}),
    ):
        assert {tier for tier, _, _ in found} == tiers
    found = x86 + with_i8mm + with_dot_product + without
    assert [(tier, name) for tier, name, digest in found if digest != expected[name]] == []
