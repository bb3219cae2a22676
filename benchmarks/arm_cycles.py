"""Estimates the speed of the ARM kernels without an ARM processor.

    python benchmarks/arm_cycles.py [SOURCE_FOLDER]

QEMU lists the instructions that one product runs, and llvm-mca's model of a core times that list.
The model has no caches and no branch predictor, so its figures are estimates of the core's share.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
TOOLS = "aarch64-linux-gnu-"
# For each core, the processor that QEMU emulates in its place. N1 has no i8mm.
CORES = {"neoverse-n1": "neoverse-n1", "neoverse-n2": "max", "neoverse-v2": "max"}
FORMATS = ("Q1_0", "PTQ1_0", "Q4_K", "Q8_0")
TOKENS = {"prefill": 128, "decode": 1}
BRANCH = re.compile(r"b|b\.\w+|bl|br|blr|ret|[ct]bn?z")


def output(*command: object, text: str = "") -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout


def build(source: Path, folder: Path) -> Path:
    settings = {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64", "BUILD_TYPE": "Release"}
    defines = (f"-DCMAKE_{name}={value}" for name, value in settings.items())
    output("cmake", "-S", source, "-B", folder, f"-DCMAKE_CXX_COMPILER={TOOLS}g++", *defines)
    output("cmake", "--build", folder, "--target", "kernels", "--parallel", 2)
    inputs = ROOT / "benchmarks/arm_cycles.cpp", folder / "libkernels.a"
    flags = "-std=c++20", "-O2", "-static", f"-I{source / 'rlx_run/native'}"
    output(f"{TOOLS}g++", *flags, *inputs, "-o", program := folder / "product")
    return program


def disassembly(program: Path) -> tuple[dict[int, str], int]:
    """Each instruction by its address, and the address of `mark`."""
    text = output(f"{TOOLS}objdump", "-d", "--no-show-raw-insn", program)
    lines = re.findall(r"^ +([0-9a-f]+):\t(.*?)(?:\s*//.*)?$", text, re.M)
    (mark,) = re.findall(r"^([0-9a-f]+) <mark>:", text, re.M)
    return {int(address, 16): line for address, line in lines}, int(mark, 16)


def trace(program: Path, cpu: str, name: str, tokens: int) -> tuple[list[int], int]:
    """The address of each instruction that is run, and the number of multiplications."""
    log = program.with_name("trace")
    flags = "-cpu", cpu, "-singlestep", "-d", "exec,nochain", "-D", log
    products = int(output("qemu-aarch64", *flags, program, name, tokens))
    return [int(at, 16) for at in re.findall(r"\[\w+/(\w+)/", log.read_text())], products


def cycles(instructions: list[str], core: str) -> int:
    """llvm-mca follows no jump, so each is given one target, and calls become plain jumps."""
    lines = ["here:"]
    for line in instructions:
        is_branch = BRANCH.fullmatch(line.split()[0])
        lines.append("b here" if is_branch else re.sub(r"\w+ <.*>", "here", line))
    flags = "-mtriple=aarch64", f"-mcpu={core}", "-mattr=+i8mm,+dotprod", "-iterations=1"
    views = "-all-views=false", "-summary-view"
    report = output("llvm-mca-19", *flags, *views, text="\n".join(lines))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", type=Path, default=ROOT, help="another checkout")
    parser.add_argument("--format", action="append", help="only these")
    parser.add_argument("--build", type=Path, help="a folder in which to keep the build")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        program = build(given.source, given.build or Path(folder))
        by_address, mark = disassembly(program)
        print("Estimated cycles for 1,024 multiplications, on", *CORES)
        for name in given.format or FORMATS:
            for kind, tokens in TOKENS.items():
                traces = {cpu: trace(program, cpu, name, tokens) for cpu in {*CORES.values()}}
                figures = []
                for core, cpu in CORES.items():
                    run, products = traces[cpu]
                    start = run.index(mark)
                    timed = [by_address[at] for at in run[start : run.index(mark, start + 1)]]
                    figures.append(f"{1024 * cycles(timed, core) / products:7.1f}")
                print(f"{name:8}{kind:8}", *figures, flush=True)


if __name__ == "__main__":
    main()
