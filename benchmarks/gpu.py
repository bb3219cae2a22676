"""Checks a GPU against the CPU, times it beside Transformers, and shows how the CPU scales.

It makes its own random models, needs no network, and ends within five minutes. Each part runs in
a process of its own, so one that fails, crashes or hangs loses only its own figures.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import gpu_parts
from compare import EXPERTS_ROW, FLAGSHIP_ROW, ROOT, ROWS, print_header, print_row
from gpu_parts import Figures
from random_models import PUBLISHED, SMALL, Shape

from rlx_run.options.commands import BenchOptions

SCALING_ROW = "Bonsai-1.7B Q1_0"
MODEL_ROWS = (FLAGSHIP_ROW, SCALING_ROW, "Llama-3.2-1B Q4_K_M", EXPERTS_ROW)
# By whether the CPU rounds activations to 8 bits, which alone moves these models' logits by up to
# 0.2. Without that it needs weights in F32, so the close check takes a small model instead.
MOST_DISTANCE = {True: 0.5, False: 0.005}
# Of the time limit: the most that one part may take, and what is kept for the CPU's scaling.
PART_SHARE, SCALING_SHARE = 0.25, 0.15
Part = Callable[..., Iterator[Figures]]


class Model(NamedTuple):
    title: str
    path: Path
    recipe: str
    shape: Shape

    @classmethod
    def of(cls, row: str, folder: Path, is_small: bool) -> "Model":
        name, recipe = ROWS[row][0].rsplit("-", 1)
        shape = PUBLISHED[name]
        if is_small:
            shape, name = SMALL[shape.arch], f"small-{shape.arch}"
            row = f"A small {shape.arch} in {recipe}"
        return cls(row, folder / f"{name}-{recipe}.gguf", recipe, shape)

    def make(self, parts: "Parts") -> bool:
        if not self.path.exists():
            parts.run(
                f"{self.title}, making it", gpu_parts.make, self.path, self.recipe, self.shape
            )
        return self.path.exists()


@dataclass
class Parts:
    """Runs each in a new process, until its own time or the deadline is up."""

    longest: float
    deadline: float
    failures: list[str] = field(default_factory=list)

    def run(self, title: str, part: Part, *arguments: Any) -> Figures:
        """Returns all the figures that it yielded, even if it then failed."""
        figures, end = Figures(), min(time.monotonic() + self.longest, self.deadline)
        if time.monotonic() >= end:
            self.failures.append(f"{title}: no time was left for it")
            return figures
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(target=_report, args=(theirs, part, arguments), daemon=True)
        process.start()
        theirs.close()
        message: Figures | str | None = {}
        try:
            while isinstance(message, dict):
                figures |= message
                has_come = ours.poll(max(0, end - time.monotonic()))
                message = ours.recv() if has_come else "it ran out of time"
        except EOFError:
            message = "its process died"
        process.kill()
        process.join(timeout=2)  # for the card's memory, which the next part needs
        if message:
            self.failures.append(f"{title}: {message}")
        return figures


def _report(pipe: Connection, part: Part, arguments: tuple[Any, ...]) -> None:
    """Sends each of the figures, and then None or an error."""
    try:
        for figures in part(*arguments):
            pipe.send(figures)
        pipe.send(None)
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {' '.join(str(error).split()):.300}")


def shown(value: float | None, form: str = ",.1f", over: float | None = 1) -> str:
    return "-" if value is None or not over else format(value / over, form)


def describe_card(parts: Parts, size: int) -> Figures:
    card = parts.run("The card's bandwidth", gpu_parts.bandwidth, size)
    print(f"GPU: {card.get('name', 'none')}, which reads {shown(card.get('read_gb_s'))} GB/s.")
    if card.get("is_software"):
        print("It is a GPU in software, so these speeds say nothing about a real card.")
    return card


def check(parts: Parts, model: Model, cpu_rounds: bool) -> Figures:
    title, found = model.title, Figures()
    if model.make(parts):
        found = parts.run(f"{title}, checking it", gpu_parts.check, model.path, cpu_rounds)
    if not found:
        return {"verdict": "-"}
    if not (agrees := found["distance"] < MOST_DISTANCE[cpu_rounds]):
        parts.failures.append(f"{title}: the GPU's logits are not the CPU's")
    return found | {"verdict": f"{found['distance']:.2g}, {'agrees' if agrees else 'WRONG'}"}


def time_gpu(
    parts: Parts, models: list[Model], small: list[Model], sizes: BenchOptions, card: Figures
) -> list[Figures]:
    checks = ("Distance from the CPU", "Of a small one, in F32")
    speeds = ("Prefill, tokens/s", "Decode, tokens/s", "Of read bandwidth")
    print_header("Model", *checks, *speeds, "Dispatches", "Host, ms a token")
    reports = []
    for model, twin in zip(models, small, strict=True):
        close, ours = check(parts, twin, cpu_rounds=False), check(parts, model, cpu_rounds=True)
        if model.path.exists():
            ours |= parts.run(f"{model.title}, timing it", gpu_parts.on_gpu, model.path, sizes)
        host = None
        if seconds := ours.get("profile", {}).get("decode"):
            host = 1e3 * (sum(seconds.values()) - seconds["wait"])
        print_row(
            model.title,
            ours["verdict"],
            close["verdict"],
            shown(ours.get("prefill_tok_s")),
            shown(ours.get("decode_tok_s")),
            shown(ours.get("decode_gb_s"), ".1%", over=card.get("read_gb_s")),
            shown(ours.get("dispatches"), ".0f"),
            shown(host, ".2f", over=sizes.decode_tokens),
        )
        reports.append(ours)
    return reports


def time_transformers(
    parts: Parts, models: list[Model], reports: list[Figures], sizes: BenchOptions, device: str
) -> None:
    found = parts.run("Looking for Transformers", gpu_parts.peer_obstacle, device)
    if obstacle := found.get("obstacle", "looking for it failed"):
        print(f"\nTransformers is left out, since {obstacle}.")
        return
    columns = [f"{name}{end}" for name in ("Prefill", "Decode") for end in ("", " ratio")]
    print_header(f"Transformers in BF16 on {device}, tokens/s", *columns)
    for (title, _, _, shape), ours in zip(models, reports, strict=True):
        theirs = parts.run(
            f"{title}, in Transformers", gpu_parts.on_transformers, shape, sizes, device
        )
        cells = []
        for phase in ("prefill_tok_s", "decode_tok_s"):
            cells += [shown(theirs.get(phase)), shown(ours.get(phase), ".2f", theirs.get(phase))]
        print_row(title, *cells)


def time_cores(parts: Parts, model: Model, sizes: BenchOptions) -> None:
    if not model.make(parts):
        return
    reports = parts.run("The CPU's scaling", gpu_parts.on_cores, model.path, sizes)
    columns = ("Prefill, tokens/s", "Speed-up", "Decode, tokens/s", "Speed-up")
    print_header(f"CPU threads, {model.title}", *columns, "Read, GB/s", "Of read bandwidth")
    for threads, report in reports.items():
        cells = []
        for phase in ("prefill_tok_s", "decode_tok_s"):
            cells += [shown(report[phase]), shown(report[phase], ".2f", reports["1"][phase])]
        read = report["read_gb_s"]
        print_row(threads, *cells, shown(read), shown(report["decode_gb_s"], ".0%", read))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--small", action="store_true", help="tiny models, which a GPU in software can run")
    add("--torch-device", default="cuda", help="the same card, by PyTorch's name for it")
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make them")
    add("--seconds", type=float, default=290, help="the time limit")
    given = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    started, limit = time.monotonic(), given.seconds
    parts = Parts(PART_SHARE * limit, started + (1 - SCALING_SHARE) * limit)
    models = [Model.of(row, given.models, given.small) for row in MODEL_ROWS]
    small = [Model.of(row, given.models, is_small=True) for row in MODEL_ROWS]
    prompt, steps = (16, 4) if given.small else (512, 64)
    sizes = BenchOptions(prompt_tokens=prompt, decode_tokens=steps, repeats=3, profile=True)

    card = describe_card(parts, 4 << 20 if given.small else 1 << 30)
    if "name" in card:
        reports = time_gpu(parts, models, small, sizes, card)
        time_transformers(parts, models, reports, sizes, given.torch_device)
    parts.deadline = started + limit
    shorter = replace(sizes, prompt_tokens=prompt // 4, decode_tokens=steps // 4, repeats=2)
    time_cores(parts, models[MODEL_ROWS.index(SCALING_ROW)], shorter)

    print(f"\nThat took {time.monotonic() - started:.0f} s.")
    for failure in parts.failures:
        print(f"Failed: {failure}")
    return 1 if parts.failures else 0


if __name__ == "__main__":
    sys.exit(main())
