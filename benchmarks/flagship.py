"""Times Bonsai 2 27B: steps of a few tokens, its draft block, and a prompt whose end changes.

Run it with nothing else running. Random weights accept no drafts. So the real block runs, and its
guesses are then replaced by ones that are right three times in four.
"""

import argparse
import random
import time
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from compare import ROOT, Benchmark, print_header, print_row, spread

import rlx_run
from rlx_run.backends.span import MOST_TENTATIVE, Sequence, Span
from rlx_run.engine.sampling import Sampler
from rlx_run.jobs.bench import peak_memory
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

STEP_SIZES = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
ACCEPTANCE = 0.75
# Sampled text does not repeat itself, so that no draft comes from the text.
SAMPLED: dict[str, Any] = {"temperature": 1, "seed": 1, "ignore_eos": True}


def step_rates(model: Path, threads: int, rounds: int) -> dict[int, list[float]]:
    """Tokens a second, when a step checks a draft and so needs the logits of every token."""
    options = ModelOptions(weights=str(model), threads=threads)
    backend, sequence = ModelSource(options).load(options), Sequence()
    backend.step([Span(sequence, list(range(64)), 0, 0)])
    rates, start = {size: list[float]() for size in STEP_SIZES}, 64
    for _ in range(rounds):
        for size in STEP_SIZES:
            span = Span(sequence, list(range(size)), start, size, min(size - 1, MOST_TENTATIVE))
            started = time.perf_counter()
            backend.step([span])
            rates[size].append(size / (time.perf_counter() - started))
            start = span.end - span.tentative
    return rates


def steps(benchmark: Benchmark) -> None:
    print_header("Tokens in a step", *map(str, STEP_SIZES))
    for recipe in ("PTQ1_0", "Q2_0", "Q1_0"):
        model = benchmark.model(f"bonsai2-27b-8-layers-{recipe}")
        rates = step_rates(model, benchmark.threads, 5 * benchmark.rounds)
        print_row(recipe, *(f"{median(rates[size]):.0f}" for size in STEP_SIZES))


def drafts(benchmark: Benchmark, tokens: int) -> None:
    runner = rlx_run.load(benchmark.model("bonsai2-27b-PTQ1_0"), threads=benchmark.threads)
    prompt, rng, propose = list(range(1000, 1016)), random.Random(0), Sampler.propose
    truth = list(prompt)

    def simulated(self: Sampler, logits: Any, ahead: int) -> tuple[int, float]:
        propose(self, logits, ahead)  # for the time that it takes
        return truth[self._position + ahead] + (rng.random() > ACCEPTANCE), ACCEPTANCE

    def rate(speculate: bool) -> float:
        reply = runner.generate(prompt, max_tokens=tokens, speculate=speculate, **SAMPLED)
        if not speculate:
            truth[len(prompt) :] = reply.token_ids
        elif reply.token_ids != truth[len(prompt) :]:
            raise SystemExit("the drafts changed the reply")
        return (tokens - 1) / reply.timings.decode_s

    print_header("All 64 layers", "No drafts", "Simulated acceptance", "Ratio", "Peak memory")
    with mock.patch.object(Sampler, "propose", simulated):
        plain, drafted = zip(
            *((rate(False), rate(True)) for _ in range(benchmark.rounds)), strict=True
        )
    ratios = [fast / slow for slow, fast in zip(plain, drafted, strict=True)]
    memory = f"{(peak_memory() or 0) / 1e9:.2f} GB"
    print_row("Tokens a second", spread(plain), spread(drafted), spread(ratios), memory)


def changed_ending(benchmark: Benchmark) -> None:
    runner = rlx_run.load(benchmark.model("bonsai2-27b-8-layers-PTQ1_0"), threads=benchmark.threads)
    rng, counts = random.Random(0), []
    prompt = rng.choices(range(100_000), k=2000)
    for _ in range(4):
        counts.append(len(prompt) - runner.generate(prompt, max_tokens=1).cached_tokens)
        prompt = prompt[:-100] + rng.choices(range(100_000), k=100)
    print("\nTokens read, of a prompt whose last 100 change each time:", *counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make them")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--tokens", type=int, default=48, help="in each reply that is timed with drafts")
    add("--only", choices=("steps", "drafts", "ending"))
    given = parser.parse_args()
    benchmark = Benchmark(given.models, given.threads, given.rounds, [])
    if given.only in (None, "drafts"):  # first, so that the peak memory is its own
        drafts(benchmark, given.tokens)
    if given.only in (None, "steps"):
        steps(benchmark)
    if given.only in (None, "ending"):
        changed_ending(benchmark)


if __name__ == "__main__":
    main()
