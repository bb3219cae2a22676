"""Times `batch` labelling a CSV file, beside loops of llama-cpp-python, and how it scales.

Run it with nothing else running, on a GGUF of the real SmolLM2-1.7B-Instruct.
"""

import argparse
import csv
import os
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from compare import ROOT, Benchmark, print_header, print_row
from contenders import RLX_RUN

LABELS = ("billing", "delivery", "defect")
TEMPLATE = """\
You sort the messages that customers send to a shop. Give each message one of these labels:
billing, for anything about a charge, an invoice or a refund;
delivery, for a parcel that is late, lost or at the wrong address;
defect, for a product that is broken or does not work as it should.
Answer with the label alone.

Message: {text}"""
PRODUCTS = ("kettle", "lamp", "blue jacket", "router", "desk chair", "camera", "blender", "tent")
COMPLAINTS = (
    "I was charged twice for the {} in order {}.",
    "Please send an invoice for the {}, order {}.",
    "My {} still has not arrived, and the tracking for order {} shows nothing.",
    "The courier left the {} from order {} at the wrong house.",
    "The {} from order {} stopped working after two days.",
    "There is a crack in the {} that I got in order {}.",
)


def write_table(path: Path, rows: int) -> list[str]:
    draw = random.Random(0)
    texts = [
        draw.choice(COMPLAINTS).format(draw.choice(PRODUCTS), draw.randrange(10**5))
        for _ in range(rows)
    ]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    return texts


def run_batch(model: Path, threads: int, table: Path) -> tuple[float, int]:
    """Its seconds, with loading, and its peak memory in bytes."""
    files = ("-i", table, "-o", table.with_name("out.csv"), "--overwrite", "--no-settings", "-q")
    labels = (word for label in LABELS for word in ("--choice", label))
    words = (RLX_RUN, "batch", model, "-t", threads, *files, "--template", TEMPLATE, *labels)
    started = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, words))).pid, 0)
    if status:
        raise SystemExit("batch failed")
    return time.perf_counter() - started, usage.ru_maxrss * 1024


def peer_loop(model: Path, threads: int, texts: list[str], rows: int, scores: bool) -> float:
    """Seconds for so many rows, from those of `texts`. It reuses the prefix of the row before."""
    from llama_cpp import Llama, LlamaGrammar

    started, ends = time.perf_counter(), []
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
    peer = Llama(str(model), logits_all=scores, verbose=False, **settings)
    grammar = LlamaGrammar.from_string("root ::= " + " | ".join(f'"{x}"' for x in LABELS))
    for text in texts:
        messages = [{"role": "user", "content": TEMPLATE.format(text=text)}]
        asked = {"logprobs": True, "top_logprobs": len(LABELS)} if scores else {}
        peer.create_chat_completion(messages, grammar=grammar, temperature=0, **asked)
        ends.append(time.perf_counter())
    return ends[0] - started + (ends[-1] - ends[0]) / (len(texts) - 1) * (rows - 1)


def print_scaling(ours: Callable[[], tuple[float, int]], table: Path, rows: int) -> None:
    results = []
    for count in (10 * rows, rows):
        write_table(table, count)
        results.append(ours())
    for what, many, few in zip(("Seconds", "Peak bytes"), *results, strict=True):
        figures = (f"{many:,.0f}", f"{few:,.0f}", f"{many / few:.2f}")
        print_row(f"{what} for ten times the rows, against {rows}", *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", type=Path)
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--rows", type=int, default=200)
    add("--peer-rows", type=int, default=40, help="how many rows stand for all in the peer's loop")
    add("--scaling", action="store_true", help="also time ten times the rows")
    given = parser.parse_args()
    benchmark = Benchmark(ROOT / "build/models", given.threads, given.rounds, [])
    print_header("Measure", "This", "Against", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        table = Path(folder, "in.csv")
        ours = partial(run_batch, given.model, given.threads, table)
        if given.scaling:  # first, since a child inherits our peak memory
            print_scaling(ours, table, given.rows)
        texts = write_table(table, given.rows)[: given.peer_rows]
        for what, scores in (("labels alone", False), ("labels and log-probabilities", True)):
            loop = partial(peer_loop, given.model, given.threads, texts, given.rows, scores)
            benchmark.pair(f"Seconds: a loop for {what}, against `batch`", loop, lambda: ours()[0])


if __name__ == "__main__":
    main()
