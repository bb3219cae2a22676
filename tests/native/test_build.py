"""The build refuses whatever would change the bits, and leaves out only the tiers that it may."""

import json
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from support import ROOT, TIERS

STATIC = "-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY"
FOR_ARM = ["-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", STATIC]
FOR_WINDOWS = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", STATIC]
FOR_WINDOWS += [f"-DCMAKE_AR={shutil.which('llvm-lib-19')}", "-DCMAKE_RC_COMPILER=llvm-rc-19"]
FUSES, REORDERS = "fuse products and sums", "not keep the order of sums"

pytestmark = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64") or not shutil.which("cmake"),
    reason="needs CMake on x86 Linux",
)


def configure(folder, compiler, flags, *defines):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    return subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder, "-DCMAKE_BUILD_TYPE=Release", *defines],
        env=os.environ | {"CXX": compiler, "CXXFLAGS": flags, "CMAKE_CXX_COMPILER_LAUNCHER": ""},
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    ("compiler", "flags", "defines", "fault"),
    [
        ("g++", "-ffp-contract=fast", [], FUSES),
        ("g++", "-ffp-contract=fast -flto", [], FUSES),
        ("g++", "-ffast-math", [], REORDERS),
        ("g++", "", ["-DCMAKE_CXX_FLAGS_RELEASE=-Ofast"], REORDERS),
        ("g++", "-freciprocal-math", [], "not keep divisions"),
        ("g++", "-fno-signed-zeros", [], "not keep the sign of zero"),
        ("g++", "-ffinite-math-only", [], "not keep values that are not finite"),
        ("g++", "-mfpmath=387", [], "extra precision"),
        ("clang++-19", "-ffp-contract=on", [], FUSES),
        ("clang++-19", "-fassociative-math -fno-signed-zeros", [], REORDERS),
        ("aarch64-linux-gnu-g++", "-ffp-contract=fast", FOR_ARM, FUSES),
        ("clang-cl-19", "/clang:-ffp-contract=fast", FOR_WINDOWS, FUSES),
        ("clang-cl-19", "/fp:fast", FOR_WINDOWS, REORDERS),
    ],
)
def test_flags_that_change_the_bits_stop_the_build(tmp_path, compiler, flags, defines, fault):
    ran = configure(tmp_path, compiler, flags, *defines)
    assert ran.returncode != 0
    assert fault in " ".join(ran.stderr.split())


def test_a_compiler_that_fuses_whatever_it_is_told_stops_the_build(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    (compiler := tmp_path / "c++").write_text('#!/bin/sh\nexec g++ "$@" -ffp-contract=fast')
    compiler.chmod(0o700)
    ran = configure(tmp_path / "build", str(compiler), "")
    assert (ran.returncode != 0, FUSES in ran.stderr) == (True, True)


@pytest.mark.parametrize("wants_all", [False, True])
def test_the_tiers_that_are_compiled(tmp_path, wants_all):
    defines = [f"-DRLX_ALL_TIERS={wants_all}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"]
    ran = configure(tmp_path, "g++", "-march=x86-64-v2 -fno-math-errno", *defines)
    assert ran.returncode == 0, ran.stderr
    files = [
        Path(one["file"]) for one in json.loads((tmp_path / "compile_commands.json").read_text())
    ]
    built = {file.stem for file in files if file.parent.name == "tiers"}
    if wants_all:
        assert built >= {"portable", "avx2", "avx512", "avx512_bw", "avx512_vbmi"}
    else:
        assert {re.sub("_.*", "", name) for name in built} == set(TIERS)
