"""Times whole jobs: the server beside a peer's, a batch, the disk cache, and constrained output.

Run it with nothing else running.
"""

import argparse
import json
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from compare import ROOT, Benchmark, print_header, print_row
from contenders import LLAMA_CPP_PYTHON, RLX_RUN, output_of, seconds_to_first_byte
from schemas import varied_schema
from served import Served, running, serving

import rlx_run

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 64
ROWS, SHARED_TOKENS, OWN_TOKENS, NEW_TOKENS = 200, 300, 30, 32


def random_ids(count: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(1000, 100_000), k=count)


def seconds(job: Callable[[], object]) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


@dataclass
class Workloads:
    benchmark: Benchmark
    folder: Path
    llama_server: Path | None
    peer_rows: int

    @property
    def model(self) -> Path:
        return self.benchmark.model("llama32-1b-Q4_K_M")

    @property
    def flags(self) -> tuple[object, ...]:
        return ("-w", self.model, "--threads", self.benchmark.threads)

    def server(self) -> None:
        def rate(server: Served, clients: int) -> float:
            """The one-token prompt makes every step one of decoding."""
            body: dict[str, object] = {"max_tokens": REPLY_TOKENS, "temperature": 1}
            # Only ASCII, since the peer fails on broken UTF-8; and varied, so that guesses miss.
            body |= {"logit_bias": dict.fromkeys(range(90), 100)}
            bodies = [body | {"prompt": [1000 + n], "seed": n} for n in range(clients)]
            with ThreadPoolExecutor(clients) as pool:
                started = time.perf_counter()
                answers = list(pool.map(partial(server.call, "/v1/completions"), bodies))
            tokens = sum(answer.json["usage"]["completion_tokens"] for answer in answers)
            return float(tokens / (time.perf_counter() - started))

        def command_line() -> float:
            request = f"--prompt-ids 1000 -n {REPLY_TOKENS} --ignore-eos --temp 1 --seed 0".split()
            result = json.loads(output_of(RLX_RUN, "run", *self.flags, *request, "--json"))
            return float((REPLY_TOKENS - 1) / result["timings"]["decode_s"])

        pair = self.benchmark.pair
        with ExitStack() as stack:
            ours = stack.enter_context(serving(*self.flags))
            pair(
                "Server, tokens/s: 8 clients, against 1",
                partial(rate, ours, 8),
                partial(rate, ours, 1),
            )
            pair(
                "Server, tokens/s: 1 client, against the CLI", partial(rate, ours, 1), command_line
            )
            if self.llama_server:
                settings = ("-t", self.benchmark.threads, "-np", 8, "-c", 4096, "-rtr")
                theirs = stack.enter_context(
                    running(self.llama_server, "-m", self.model, *settings)
                )
                what = "Server, tokens/s: 8 clients, against the peer's"
                pair(what, partial(rate, ours, 8), partial(rate, theirs, 8))

    def batch(self) -> None:
        prompts = [
            random_ids(SHARED_TOKENS, "shared") + random_ids(OWN_TOKENS, n) for n in range(ROWS)
        ]
        source = self.folder / "prompts.jsonl"
        source.write_text("".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in prompts))
        files = ("--input", source, "--output", self.folder / "answers.jsonl", "--overwrite")
        ours = partial(
            output_of, RLX_RUN, "batch", *self.flags, *files, "-n", NEW_TOKENS, "--ignore-eos"
        )

        def loop() -> float:
            """Each row after the first costs the same, so some of them can stand for all."""
            job = (self.model, self.benchmark.threads, source, f"{self.peer_rows}x{NEW_TOKENS}")
            first, each = map(float, output_of(*LLAMA_CPP_PYTHON, *job).split())
            return first + each * (ROWS - 1)

        what = f"Seconds for {ROWS} prompts: a llama-cpp-python loop, against `batch`"
        self.benchmark.pair(what, loop, partial(seconds, ours))

    def cache(self) -> None:
        def first_token(ids: list[int], *flags: object) -> float:
            request = ("--prompt-ids", ",".join(map(str, ids)), "-n", 2, "--quiet", *flags)
            return seconds_to_first_byte(RLX_RUN, "run", *self.flags, *request)

        def cached() -> float:
            ids = random_ids(2000, "shared") + random_ids(1, time.time())
            return first_token(ids, "--cache-dir", self.folder)

        cached()
        what = "Seconds to the first token: 2,000 tokens cached on disk, against a prompt of one"
        self.benchmark.pair(what, cached, partial(first_token, [1000]), repeats=3)

    def schemas(self) -> None:
        runner = rlx_run.load(SMOLLM2, threads=self.benchmark.threads)
        question = [{"role": "user", "content": "Describe a city, as JSON."}]
        ask = partial(runner.chat, question, temperature=1, speculate=False)
        whole, bound, free = 0, 0.0, 0.0
        for seed in range(50):
            result = ask(seed=seed, schema=varied_schema(seed))
            plain = ask(seed=seed, max_tokens=len(result.token_ids), ignore_eos=True)
            whole += result.finish_reason == "stop"
            bound, free = bound + result.timings.decode_s, free + plain.timings.decode_s
        what = f"Seconds of SmolLM2's decode: 50 schemas ({whole} completed), against none"
        print_row(what, f"{bound:.1f}", f"{free:.1f}", f"{bound / free:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, ["server", "batch", "cache", "schemas"]
    add("--only", choices=names, action="append")
    add("--llama-server", type=Path, help="ik_llama.cpp's server, to time beside ours")
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make them")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, default=3)
    add("--peer-rows", type=int, default=ROWS, help="how many of the batch's rows the peer runs")
    given = parser.parse_args()
    benchmark = Benchmark(given.models, given.threads, given.rounds, [])
    print_header("Measure", "This", "Against", "Ratio")
    with tempfile.TemporaryDirectory() as folder:
        workloads = Workloads(benchmark, Path(folder), given.llama_server, given.peer_rows)
        for name in given.only or names:
            getattr(workloads, name)()


if __name__ == "__main__":
    main()
