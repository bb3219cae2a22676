"""What a LoRA adapter of rank 16 costs. Short runs with and without it take turns."""

import argparse
import time
from pathlib import Path
from statistics import median

from random_models import PUBLISHED, write_adapter, write_model

from rlx_run.jobs.bench import Workload
from rlx_run.options.commands import BenchOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent

MODELS = ("llama32-1b-Q4_K_M", "smollm2-135m-BF16", "bonsai-1.7b-Q1_0", "bonsai-8b-Q1_0")
TARGETS = {"Q and V": "attn_[qv]", "every matrix": "attn_|ffn_"}
SIZES = BenchOptions(prompt_tokens=64, decode_tokens=12)


def seconds(work: Workload, phase: str) -> float:
    started = time.perf_counter()
    getattr(work, phase)()
    return time.perf_counter() - started


def row(folder: Path, name: str, threads: int, rounds: int) -> str:
    shape, recipe = name.rsplit("-", 1)
    if not (path := folder / f"{name}.gguf").exists():
        write_model(path, recipe, PUBLISHED[shape])
    cells, plain = [name], Workload(ModelOptions(weights=str(path), threads=threads), SIZES, silent)
    for pattern in TARGETS.values():
        lora = write_adapter(folder / "adapter.gguf", PUBLISHED[shape], only=pattern)
        options = ModelOptions.from_keywords({"weights": path, "threads": threads, "lora": lora})
        adapted = Workload(options, SIZES, silent)
        for phase in ("prefill", "decode"):
            ratio = median(seconds(adapted, phase) / seconds(plain, phase) for _ in range(rounds))
            cells.append(f"{ratio - 1:.0%}")
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, required=True, help="a folder for random models")
    parser.add_argument("--only", nargs="+", default=MODELS, metavar="SHAPE-TYPE")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    given = parser.parse_args()
    given.models.mkdir(parents=True, exist_ok=True)
    print("| Model |", *(f"{name}: prefill | decode |" for name in TARGETS))
    for model in given.only:
        print(row(given.models, model, given.threads, given.rounds))
