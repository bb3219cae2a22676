"""Times `--device gpu` beside Transformers in BF16, in turns, on models of the same shapes."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from compare import ROOT, ROWS, Benchmark, print_header, print_row
from contenders import DECODE_TOKENS, PROMPT_TOKENS
from random_models import PUBLISHED, Shape

from rlx_run.backends.gpu.backend import GpuBackend
from rlx_run.jobs.bench import Workload
from rlx_run.options.commands import BenchOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent


class Transformers:
    """As a `Workload`. Each step brings its token to the host, and so waits for the device."""

    def __init__(self, shape: Shape, sizes: BenchOptions, device: str) -> None:
        config = transformers.AutoConfig.for_model(
            shape.arch,
            num_hidden_layers=shape.layers,
            hidden_size=shape.hidden,
            intermediate_size=shape.ffn,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            head_dim=shape.head_dim,
            vocab_size=shape.vocab,
            tie_word_embeddings=shape.tied,
        )
        make: Any = transformers.AutoModelForCausalLM.from_config
        with torch.device(device):
            self._model = make(config, dtype=torch.bfloat16).eval()
        self._sizes, self._device = sizes, device

    def prefill(self) -> int:
        self._step(list(range(self._sizes.prompt_tokens)), None)
        return self._sizes.prompt_tokens

    def decode(self) -> int:
        token, cache = 0, None
        for _ in range(self._sizes.decode_tokens):
            token, cache = self._step([token], cache)
        return self._sizes.decode_tokens

    def _step(self, tokens: list[int], cache: Any) -> tuple[int, Any]:
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=self._device)
            output = self._model(ids, past_key_values=cache, logits_to_keep=1)
            return int(output.logits.argmax()), output.past_key_values


def rate(phase: Callable[[], int]) -> float:
    started = time.perf_counter()
    return phase() / (time.perf_counter() - started)


def race(benchmark: Benchmark, row: str, sizes: BenchOptions, torch_device: str) -> None:
    name, _ = ROWS[row]
    ours = Workload(
        ModelOptions(weights=str(benchmark.model(name)), device=("gpu",)), sizes, silent
    )
    theirs = Transformers(PUBLISHED[name.rsplit("-", 1)[0]], sizes, torch_device)
    backend = ours.backend
    assert isinstance(backend, GpuBackend)
    for phase in ("prefill", "decode"):
        this, other = (partial(rate, getattr(work, phase)) for work in (ours, theirs))
        this(), other()  # which warms both up
        benchmark.pair(f"{row}, {phase} on {backend.name}, tokens/s", this, other)
    before = backend.seconds_by_op()
    steps = ours.decode()
    print_row(f"{row}, dispatches a token", str(backend.dispatches), "", "")
    for part, seconds in backend.seconds_by_op().items():
        print_row(
            f"{row}, ms a token to {part}", f"{(seconds - before[part]) / steps * 1e3:.2f}", "", ""
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--torch-device", default="cuda", help="the same card, by PyTorch's name for it")
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make them")
    add("--prompt-tokens", type=int, default=PROMPT_TOKENS)
    add("--decode-tokens", type=int, default=DECODE_TOKENS)
    add("--rounds", type=int, default=3)
    given = parser.parse_args()
    benchmark = Benchmark(given.models, 0, given.rounds, [])
    sizes = BenchOptions(prompt_tokens=given.prompt_tokens, decode_tokens=given.decode_tokens)
    print_header("Measure", "This", "Transformers", "Ratio")
    for row in ("Llama-3.2-1B Q4_K_M", "Bonsai-1.7B Q1_0"):
        race(benchmark, row, sizes, given.torch_device)


if __name__ == "__main__":
    main()
