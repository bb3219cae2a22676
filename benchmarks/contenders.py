"""The programs that are timed. Each measurement is a fresh process."""

import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

PROMPT_TOKENS, DECODE_TOKENS = 512, 128
TRIAL_SIZES, TRIAL_ROUNDS = ("-p", 96, "-n", 16), 2  # for choosing among a peer's settings
RLX_RUN = Path(sys.executable).with_name("rlx-run")
LLAMA_CPP_PYTHON = (sys.executable, Path(__file__).with_name("llama_cpp_python.py"))
# Tried on a llama-bench that knows them: ik_llama.cpp's repacking, and its merged matrices.
OPTIONAL_SETTINGS = ("-rtr", "-mqkv", "-muge")
NO_FLASH = "without flash attention"

PHASES = ("prefill_tok_s", "decode_tok_s")
Figures = dict[str, Any]  # with each of the PHASES


@dataclass(frozen=True)
class Job:
    model: Path
    threads: int
    depth: int = 0  # tokens already in the context
    is_q8: bool = False  # keys and values, which the peers then run only with flash attention


@dataclass(frozen=True)
class Contender:
    name: str
    measure: Callable[[Job], Figures]


def output_of(*command: object, on_stderr: bool = False) -> str:
    words = list(map(str, command))
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", check=False
    )
    if done.returncode:
        raise ChildProcessError(f"{shlex.join(words)} failed:\n{done.stderr[-500:].strip()}")
    return done.stderr if on_stderr else done.stdout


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


def rlx_run(job: Job, *flags: object) -> Figures:
    sizes = ("--prompt-tokens", PROMPT_TOKENS, "--decode-tokens", DECODE_TOKENS)
    context = ("--depth", job.depth, *(("--kv-type", "q8") if job.is_q8 else ()))
    command = (RLX_RUN, "bench", "-w", job.model, "--threads", job.threads, "--repeats", 1)
    figures: Figures = json.loads(output_of(*command, "--json", *sizes, *context, *flags))
    return figures


def llama_cpp_python(job: Job, flash: bool = True) -> Figures:
    settings = (job.depth, PROMPT_TOKENS, DECODE_TOKENS, int(flash), int(job.is_q8))
    rates = output_of(*LLAMA_CPP_PYTHON, job.model, job.threads, *settings)
    return _figures(*map(float, rates.split()))


class LlamaBench:
    def __init__(self, program: Path) -> None:
        self._program = program
        self._usage = subprocess.run(
            [program, "--help"], capture_output=True, text=True, check=False
        ).stdout
        folders = (folder.name for folder in program.resolve().parents)
        self.name = next(name for name in folders if name not in ("bin", "build"))

    def at_its_best(self, job: Job) -> list[Contender]:
        """With the settings that win a short trial of prefill, and those that win at decode.
        The latter also run without flash attention, which a short trial cannot judge.
        There are none if it cannot run the model."""
        known = tuple(flag for flag in OPTIONAL_SETTINGS if f"{flag}," in self._usage)
        trials = []
        for flags in [known[:count] for count in range(len(known) + 1)] * TRIAL_ROUNDS:
            try:
                trials.append((flags, self._run(job, flags, "-fa", 1, *TRIAL_SIZES)))
            except ChildProcessError as error:
                print(error, file=sys.stderr)
        if not trials:
            return []
        prefill, decode = (max(trials, key=lambda trial: trial[1][phase])[0] for phase in PHASES)
        return [
            Contender(
                " ".join([self.name, *flags, *([] if flash else [NO_FLASH])]),
                partial(self._measure, flags, flash),
            )
            for flags, flash in sorted({(prefill, True), (decode, True), (decode, job.is_q8)})
        ]

    def _measure(self, flags: Sequence[str], flash: bool, job: Job) -> Figures:
        depth, cache = job.depth, ("-ctk", "q8_0", "-ctv", "q8_0") if job.is_q8 else ()
        if depth and "--n-depth" not in self._usage:
            # Its sibling takes steps of the same two sizes at the first depth and the last.
            sweep = self._program.with_name("llama-sweep-bench")
            sizes = ("-t", job.threads, "-c", depth + PROMPT_TOKENS, "-ub", PROMPT_TOKENS)
            report = ("--sweep-stride", depth // PROMPT_TOKENS, "--output-format", "jsonl")
            settings = ("-m", job.model, *flags, *cache, "-fa", "on" if flash else "off")
            lines = output_of(sweep, *settings, *sizes, *report, on_stderr=True).splitlines()
            deepest = json.loads([line for line in lines if '"speed_pp"' in line][-1])
            return _figures(deepest["speed_pp"], deepest["speed_tg"])
        tokens = ("-p", PROMPT_TOKENS, "-n", DECODE_TOKENS, *(("-d", depth) if depth else ()))
        return self._run(job, flags, "-fa", int(flash), *cache, *tokens)

    def _run(self, job: Job, flags: Sequence[str], *more: object) -> Figures:
        settings = [word for flag in flags for word in (flag, "1")]
        command = (self._program, "-m", job.model, "-t", job.threads, *settings, *more)
        report = json.loads(output_of(*command, "-r", 1, "-o", "json"))
        return _figures(*(test["avg_ts"] for test in report))


def _figures(prefill: float, decode: float) -> Figures:
    return dict(zip(PHASES, (prefill, decode), strict=True))
