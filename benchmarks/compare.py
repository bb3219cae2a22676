"""Times rlx-run beside its peers, in turns, and prints the tables of docs/performance.md.

Run it with nothing else running. A figure is a median, with half its range after the ±.
Ratios are taken within each round.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

import contenders
from contenders import LLAMA_CPP_PYTHON, PHASES, RLX_RUN, Contender, Figures, Job, LlamaBench
from random_models import PUBLISHED, write_model

ROOT = Path(__file__).parent.parent
US, ALWAYS = "rlx-run", "llama-cpp-python"
ALWAYS_NO_FLASH = f"{ALWAYS} {contenders.NO_FLASH}"
Q8_ROW = "Bonsai-1.7B Q1_0 at depth 4,096, 8-bit cache"
EXPERTS_ROW = "Qwen3-30B-A3B Q4_K_M, eight layers"
FLAGSHIP_ROW = "Bonsai 2 27B PTQ1_0, eight layers"  # which the peers run as Q2_0
# Each row's model, and the tokens already in its context.
ROWS = {
    "Bonsai-1.7B Q1_0": ("bonsai-1.7b-Q1_0", 0),
    "Bonsai-8B Q1_0": ("bonsai-8b-Q1_0", 0),
    "Bonsai-27B Q1_0": ("bonsai-27b-Q1_0", 0),
    "Bonsai-27B Q1_0, eight layers": ("bonsai-27b-8-layers-Q1_0", 0),
    FLAGSHIP_ROW: ("bonsai2-27b-8-layers-PTQ1_0", 0),
    "Ternary-Bonsai-2-4B Q2_0": ("bonsai2-4b-Q2_0", 0),
    "Ternary-Bonsai-1.7B Q2_0": ("bonsai-1.7b-Q2_0", 0),
    "Llama-3.2-1B Q4_K_M": ("llama32-1b-Q4_K_M", 0),
    "Llama-3.2-1B Q4_0": ("llama32-1b-Q4_0", 0),
    "Llama-3.2-1B Q8_0": ("llama32-1b-Q8_0", 0),
    "Llama-3.2-1B Q5_K_M": ("llama32-1b-Q5_K_M", 0),
    "Llama-3.2-1B Q3_K_M": ("llama32-1b-Q3_K_M", 0),
    "Llama-3.2-1B IQ4_XS": ("llama32-1b-IQ4_XS", 0),
    "Llama-3.2-1B IQ2_S": ("llama32-1b-IQ2_S", 0),
    "Llama-3.2-1B IQ3_S": ("llama32-1b-IQ3_S", 0),
    "gpt-oss-20b MXFP4, two layers": ("gpt-oss-20b-2-layers-MXFP4_MOE", 0),
    "Gemma 4 E2B Q4_K_M, ten layers": ("gemma4-e2b-10-layers-Q4_K_M", 0),
    "Qwen4 Q4_K_M, four layers of 64 experts": ("qwen4-4-layers-Q4_K_M", 0),
    "Qwen3-30B-A3B Q4_K_M, two layers": ("qwen3-30b-a3b-2-layers-Q4_K_M", 0),
    EXPERTS_ROW: ("qwen3-30b-a3b-8-layers-Q4_K_M", 0),
    "SmolLM2-135M Q8_0": ("smollm2-135m-Q8_0", 0),
    "SmolLM2-135M F16": ("smollm2-135m-F16", 0),
    "SmolLM2-135M BF16": ("smollm2-135m-BF16", 0),
    "Llama-3.2-1B Q4_K_M at depth 4,096": ("llama32-1b-Q4_K_M", 4096),
    Q8_ROW: ("bonsai-1.7b-Q1_0", 4096),
}
# After the first round, a peer that is this far behind the fastest in both phases sits out.
OUT_OF_REACH = 0.7


@dataclass
class Benchmark:
    models: Path
    threads: int
    rounds: int
    programs: list[LlamaBench]

    def model(self, name: str) -> Path:
        if not (path := self.models / f"{name}.gguf").exists():
            self.models.mkdir(parents=True, exist_ok=True)
            shape, recipe = name.rsplit("-", 1)
            write_model(path, recipe, replace(PUBLISHED[shape], ternary=True))
        return path

    def race(self, row: str) -> dict[str, list[Figures]]:
        name, depth = ROWS[row]
        job = Job(self.model(name), self.threads, depth, is_q8=row == Q8_ROW)
        theirs = replace(job, model=self.model(name.replace("PTQ1_0", "Q2_0")))
        runs: dict[str, list[Figures]] = {}
        running = [
            Contender(US, contenders.rlx_run),
            Contender(ALWAYS, contenders.llama_cpp_python),
        ]
        if not job.is_q8:
            without_flash = partial(contenders.llama_cpp_python, flash=False)
            running.append(Contender(ALWAYS_NO_FLASH, without_flash))
        for program in self.programs:
            running += program.at_its_best(theirs)
        for number in range(self.rounds):
            for contender in running[:: -1 if number % 2 else 1]:
                figures = contender.measure(job if contender.name == US else theirs)
                runs.setdefault(contender.name, []).append(figures)
                print(
                    f"{row}: {contender.name}",
                    *(f"{figures[p]:.1f}" for p in PHASES),
                    file=sys.stderr,
                )
            running = [c for c in running if c.name == US or _within_reach(c.name, runs)]
        return runs

    def throughput(self, rows: Iterable[str]) -> dict[str, list[float]]:
        """Returns each row's two ratios."""
        print_header(
            "Model",
            "Prefill",
            "Best peer",
            "Ratio",
            "Decode",
            "Best peer",
            "Ratio",
            "Of read bandwidth",
            "Peak memory",
        )
        ratios: dict[str, list[float]] = {}
        for row in rows:
            peers = self.race(row)
            ours, cells = peers.pop(US), [row]
            for phase in PHASES:
                rates = {name: [run[phase] for run in runs] for name, runs in peers.items()}
                best = max(rates, key=lambda name: (len(rates[name]), median(rates[name])))
                our_rates = [run[phase] for run in ours]
                ratio = _ratios(our_rates, rates[best])
                cells += [spread(our_rates), f"{spread(rates[best])} ({best})", spread(ratio)]
                ratios.setdefault(row, []).append(median(ratio))
            share = median(run["decode_gb_s"] / run["read_gb_s"] for run in ours)
            peak = max(run["peak_memory_bytes"] or 0 for run in ours)
            print_row(*cells, f"{share:.0%}", f"{peak / 1e6:,.0f} MB")
        return ratios

    def extras(self) -> None:
        print_header("Measure", "This", "Against", "Ratio")
        prompt, threads = "What is the capital of France?", ("--threads", self.threads)
        for row in ("Bonsai-1.7B Q1_0", "Llama-3.2-1B Q4_K_M"):
            model, timed = self.model(ROWS[row][0]), contenders.seconds_to_first_byte
            ours = (RLX_RUN, "run", "-w", model, *threads, "--raw", "-p", prompt, "-n", 1, "-q")
            self.pair(
                f"Seconds to the first token, {row}, against llama-cpp-python",
                partial(timed, *ours),
                partial(timed, *LLAMA_CPP_PYTHON, model, self.threads, prompt),
                repeats=3,
            )

        def decode(sequences: int) -> float:
            flags = ("--parallel", sequences, "--prompt-tokens", 1)
            return float(contenders.rlx_run(Job(model, self.threads), *flags)["decode_tok_s"])

        self.pair(
            f"Decode of 8 sequences, {row}, against 1", partial(decode, 8), partial(decode, 1)
        )

        def reply(*flags: object) -> float:
            command = (RLX_RUN, "run", "-w", "HuggingFaceTB/SmolLM2-135M-Instruct", *threads)
            result = json.loads(contenders.output_of(*command, "--json", "-n", 160, *flags))
            return float((len(result["token_ids"]) - 1) / result["timings"]["decode_s"])

        quote = ("-p", "Repeat this text exactly:", "--prompt-file", ROOT / "LICENSE")
        story = ("-p", "Write a short story about a lighthouse.", "--temperature", 1, "--seed", 1)
        for what, flags in (("quoting its prompt", quote), ("writing a story", story)):
            self.pair(
                f"Decode of the real SmolLM2 {what}, against `--no-speculate`",
                partial(reply, *flags),
                partial(reply, *flags, "--no-speculate"),
            )
        usage = [contenders.cpu_seconds(RLX_RUN, "--help") for _ in range(3 * self.rounds)]
        print_row("CPU seconds for `rlx-run --help`", spread(usage), "", "")

    def pair(
        self, what: str, this: Callable[[], float], other: Callable[[], float], repeats: int = 1
    ) -> None:
        these, others = zip(*((this(), other()) for _ in range(repeats * self.rounds)), strict=True)
        print_row(what, spread(these), spread(others), spread(_ratios(these, others)))


def _within_reach(name: str, runs: Mapping[str, list[Figures]]) -> bool:
    firsts = {peer: figures[0] for peer, figures in runs.items() if peer != US}
    return name in firsts and any(
        firsts[name][phase] >= OUT_OF_REACH * max(first[phase] for first in firsts.values())
        for phase in PHASES
    )


def _ratios(these: Iterable[float], others: Iterable[float]) -> list[float]:
    return [this / other for this, other in zip(these, others, strict=True)]


def spread(values: Iterable[float]) -> str:
    ordered = sorted(values)
    middle = median(ordered)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:,.{digits}f} ±{(ordered[-1] - ordered[0]) / 2 / middle:.0%}"


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--llama-bench", type=Path, action="append", default=[], help="a peer; repeatable")
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make them")
    add("--threads", type=int, default=2, help="for each program")
    add("--rounds", type=int, default=3, help="runs of each program")
    add("--only", default="", help="a pattern for the names of rows, or 'extras'")
    add("--chart", type=Path, help="an SVG file to draw the ratios in")
    given = parser.parse_args()
    try:
        rows = [row for row in ROWS if re.search(given.only, row, re.IGNORECASE)]
        programs = [LlamaBench(program) for program in given.llama_bench]
    except (re.error, OSError) as error:
        parser.error(f"--only: {error}" if isinstance(error, re.error) else str(error))
    if not rows and given.only != "extras":
        parser.error(f"{given.only!r} matches none of: {'; '.join(ROWS)}")
    if min(given.threads, given.rounds) < 1:
        parser.error("--threads and --rounds must be at least 1")
    if given.chart and not (rows and given.chart.parent.is_dir()):
        parser.error("--chart needs some rows, and a folder that exists")
    if len({ALWAYS, *(program.name for program in programs)}) <= len(programs):
        parser.error("peers are named by their folders, so these must differ")

    benchmark = Benchmark(given.models, given.threads, given.rounds, programs)
    ratios = benchmark.throughput(rows) if rows else {}
    if given.chart:
        from chart import draw

        draw(ratios, given.chart)
    if given.only in ("", "extras"):
        benchmark.extras()


if __name__ == "__main__":
    main()
