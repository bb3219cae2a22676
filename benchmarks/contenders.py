"""The programs that are timed. Each measurement is a fresh process."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

PROMPT_TOKENS, DECODE_TOKENS = 512, 128
RLX_RUN = Path(sys.executable).with_name("rlx-run")
LLAMA_CPP_PYTHON = (sys.executable, Path(__file__).with_name("llama_cpp_python.py"))
# Tried on a llama-bench that knows them: ik_llama.cpp's repacking, with its fused Q, K and V.
OPTIONAL_SETTINGS = ("-rtr", "-mqkv")

Figures = dict[str, Any]  # with "prefill_tok_s" and "decode_tok_s"


@dataclass(frozen=True)
class Contender:
    name: str
    measure: Callable[[Path, int, int], Figures]  # of a model, with threads, at a depth


def output_of(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), stdin=subprocess.DEVNULL, capture_output=True, check=True
    ).stdout.decode(errors="replace")


def seconds_to_first_byte(*command: object) -> float:
    started = time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        process.stdout.read(1)
        seconds = time.perf_counter() - started
        process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return seconds


def cpu_seconds(*command: object) -> float:
    before = os.times()
    output_of(*command)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])  # the children's user and system time


def rlx_run(model: Path, threads: int, depth: int, *flags: object) -> Figures:
    sizes = ("--prompt-tokens", PROMPT_TOKENS, "--decode-tokens", DECODE_TOKENS, "--depth", depth)
    command = (RLX_RUN, "bench", "-w", model, "--threads", threads, "--repeats", 1, "--json")
    figures: Figures = json.loads(output_of(*command, *sizes, *flags))
    return figures


def llama_cpp_python(model: Path, threads: int, depth: int) -> Figures:
    rates = output_of(*LLAMA_CPP_PYTHON, model, threads, depth, PROMPT_TOKENS, DECODE_TOKENS)
    return _figures(*map(float, rates.split()))


def llama_benches(program: Path) -> list[Contender]:
    """The program with each set of settings that may be its best."""
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False).stdout
    known = [flag for flag in OPTIONAL_SETTINGS if f"{flag}," in usage]
    name = next(
        folder.name for folder in program.resolve().parents if folder.name not in ("bin", "build")
    )
    return [
        Contender(
            " ".join([name, *flags]), partial(_llama_bench, program, flags, "--n-depth" in usage)
        )
        for flags in (known[:count] for count in range(len(known) + 1))
    ]


def _llama_bench(
    program: Path, flags: Sequence[str], has_depth: bool, model: Path, threads: int, depth: int
) -> Figures:
    common = ("-m", model, "-t", threads)
    if depth and not has_depth:  # its sibling takes steps of the same two sizes at every depth
        sweep = (program.with_name("llama-sweep-bench"), "-c", depth + PROMPT_TOKENS)
        lines = output_of(*sweep, *common, *flags, "-ub", PROMPT_TOKENS, "--output-format", "jsonl")
        deepest = json.loads([line for line in lines.splitlines() if '"speed_pp"' in line][-1])
        return _figures(deepest["speed_pp"], deepest["speed_tg"])
    settings = [word for flag in ("-fa", *flags) for word in (flag, "1")]
    sizes = ("-p", PROMPT_TOKENS, "-n", DECODE_TOKENS, *(("-d", depth) if depth else ()))
    report = output_of(program, *common, *settings, *sizes, "-r", 1, "-o", "json")
    return _figures(*(test["avg_ts"] for test in json.loads(report)))


def _figures(prefill: float, decode: float) -> Figures:
    return {"prefill_tok_s": prefill, "decode_tok_s": decode}
