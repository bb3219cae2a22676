"""Compares 8-bit keys and values with F16 ones: their speed, and what they do to real models."""

import argparse
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import numpy as np
from compare import ROOT, Benchmark, print_header, print_row
from llama_cpp import GGML_TYPE_F16, GGML_TYPE_Q8_0, Llama
from numpy.typing import NDArray

import rlx_run
from rlx_run.backends.base import Backend
from rlx_run.backends.span import Sequence, Span
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent
from rlx_run.runner.source import ModelSource

KV_TYPES = {"f16": GGML_TYPE_F16, "q8": GGML_TYPE_Q8_0}
DEPTH, CHUNK, DECODED, SCORED = 4096, 256, 128, 2000
TEXT = topics["specialnames"]  # English prose that comes with Python: a part of its reference


def backend_for(model: Path, kv_type: str, threads: int) -> Backend:
    options = ModelOptions(weights=str(model), kv_type=kv_type, threads=threads)
    return ModelSource(options, silent).load(options, silent)


def speed(model: Path, threads: int) -> None:
    """The two take each step in turn, so that both meet the same noise."""
    sides = [(backend_for(model, kv_type, threads), Sequence()) for kv_type in KV_TYPES]

    def seconds(start: int, count: int) -> list[float]:
        times = [time.perf_counter()]
        for backend, sequence in sides:
            backend.step([Span(sequence, list(range(start, start + count)), start, 1)])
            times.append(time.perf_counter())
        return list(np.diff(times))

    f16, q8 = np.sum([seconds(start, CHUNK) for start in range(0, DEPTH, CHUNK)], axis=0)
    decoding = [seconds(DEPTH + step, 1) for step in range(DECODED)]
    print_header("Speed of q8 over F16", "Ratio")
    print_row(f"Reading {DEPTH:,} tokens", f"{f16 / q8:.2f}")
    print_row("Decoding after them", f"{median(f16 / q8 for f16, q8 in decoding):.2f}")


def quality(model: Path, threads: int) -> None:
    with rlx_run.load(model) as runner:
        ids = runner.tokenizer.encode(TEXT)[:SCORED]

    def ours(kv_type: str) -> NDArray[np.float32]:
        return backend_for(model, kv_type, threads).step([Span(Sequence(), ids, 0, len(ids))])

    def peer(kv_type: str) -> NDArray[np.float32]:
        types = {"type_k": KV_TYPES[kv_type], "type_v": KV_TYPES[kv_type], "flash_attn": True}
        llama = Llama(str(model), n_ctx=SCORED, logits_all=True, verbose=False, **types)
        llama.eval(ids)
        return np.array(llama.scores[: len(ids)])

    cells = []
    for logits in (ours, peer):
        plain, rounded = (log_softmax(logits(kv_type)) for kv_type in KV_TYPES)
        losses = [-side[range(len(ids) - 1), ids[1:]].mean() for side in (plain, rounded)]
        divergence = (np.exp(plain) * (plain - rounded)).sum(axis=1).mean()
        cells += [f"{losses[1] / losses[0] - 1:+.3%}", f"{divergence:.5f}"]
    print_row(f"{model.stem}, {len(ids):,} tokens", *cells)


def log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float64]:
    shifted = (logits - logits.max(axis=1, keepdims=True)).astype(np.float64)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("real", type=Path, nargs="*", help="GGUF files to score; without any, it measures speed")
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make Bonsai")
    add("--threads", type=int, default=2)
    given = parser.parse_args()
    if given.real:
        print_header("Model", "Change in loss", "Mean KL", "llama.cpp's change", "Its KL")
        for model in given.real:
            quality(model, given.threads)
    else:
        benchmark = Benchmark(given.models, given.threads, 1, [])
        speed(benchmark.model("bonsai-1.7b-Q1_0"), given.threads)


if __name__ == "__main__":
    main()
