"""A server under strain: mixed good and bad requests in few pages, and short requests beside a
long prompt and a full disk cache."""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from random_models import Shape, write_model
from served import Served, serving, wait_for

import rlx_run

MODEL = Path(__file__).parent.parent / "fixtures/tiny-bonsai.gguf"
FLAGS = ("-w", MODEL, "--kv-cache-size", "512KiB")  # 16 pages
CLIENTS = 16
SMALL_PAGES = Shape(layers=4, hidden=1024, ffn=4096, kv_heads=1, head_dim=64)
BAD_BODIES = [b"{", b"[]", b"\xff\xfe", b"[" * 9999, {"messages": [{}]}, {"messages": [], "n": 0}]


def one_request(server: Served, number: int) -> str:
    """Its kind, and whether it ended as that kind should."""
    rng, path = random.Random(number), "/v1/chat/completions"
    kind = rng.choices(["whole", "streamed", "hang-up", "bad", "oversized"], [4, 3, 1, 1, 1])[0]
    text = "The same start. " * rng.randrange(5) + "".join(rng.choices("abc", k=rng.randrange(60)))
    tokens = rng.randint(1, 150)
    body: Any = {
        "messages": [{"role": "user", "content": "x" * 9999 if kind == "oversized" else text}]
    }
    body |= {"max_tokens": tokens, "ignore_eos": True, "stream": kind in ("streamed", "hang-up")}
    if kind == "hang-up":
        with server.open(path, body) as response:
            response.read(rng.randrange(900))
        return kind
    answer = server.call(path, rng.choice(BAD_BODIES) if kind == "bad" else body)
    if kind == "whole":
        is_right = answer.status == 200 and answer.json["usage"]["completion_tokens"] == tokens
    elif kind == "streamed":
        is_right = '"finish_reason": "length"' in answer.text and answer.text.endswith("[DONE]\n\n")
    else:
        is_right = answer.status == 400
    return kind if is_right else f"failed: {kind}, with status {answer.status}"


def seconds_for(server: Served, path: str, body: Any = None) -> float:
    started = time.perf_counter()
    if (answer := server.call(path, body)).status != 200:
        raise RuntimeError(answer.text)
    return time.perf_counter() - started


def soak(requests: int) -> dict[str, Any]:
    with serving(*FLAGS) as server, ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = [pool.submit(one_request, server, number) for number in range(requests)]
        slowest, resident = 0.0, []
        while not outcomes[-1].done():
            slowest = max(slowest, seconds_for(server, "/health"))
            resident.append(server.metrics().get("process_resident_memory_bytes", 0) / 1e6)
            time.sleep(0.05)
        kinds = Counter(outcome.result() for outcome in outcomes)
        wait_for(lambda: server.metrics()["requests_running"] == 0)
        metrics = server.metrics()
        return {
            "outcomes": dict(kinds),
            "preemptions": metrics["preemptions_total"],
            "server_errors": sum(count for name, count in metrics.items() if 'status="5' in name),
            "pages_still_in_use": metrics["kv_pages_in_use"],
            "resident_mb_at_a_quarter_and_at_the_end": [resident[len(resident) // 4], resident[-1]],
            "slowest_health_s": slowest,
            "log": server.log.read_text().splitlines()[1:],
        }


def beside_a_long_prompt(weights: str | None, tokens: int, pages: int) -> dict[str, Any]:
    """Each request asks for one token, so its time is that of its first."""

    def first_token(length: int, seed: int) -> float:
        prompt = random.Random(seed).choices(range(256), k=length)
        return seconds_for(server, "/v1/completions", {"prompt": prompt, "max_tokens": 1})

    def until_the_long_one_ends(job: Callable[[int], float], pause: float) -> list[float]:
        times: list[float] = []
        while not times or not long.done():
            time.sleep(pause)
            times.append(job(len(times) + 1))
        return times

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        model = weights or write_model(Path(folder) / "m.gguf", "Q8_0", SMALL_PAGES)
        with rlx_run.load(model, cache_dir=folder, cache_size="50GB") as runner:
            for number in range(pages):
                runner.generate([number % 256, number // 256], max_tokens=1)
        stored = len(list(Path(folder).rglob("*.kv")))
        with serving("-w", model, "--cache-dir", folder, "--cache-size", "50GB") as server:
            long = pool.submit(first_token, tokens, 0)
            health = pool.submit(
                until_the_long_one_ends, lambda _: seconds_for(server, "/health"), 0.02
            )
            short = until_the_long_one_ends(lambda seed: first_token(20, seed), 0.2)
            return {
                "pages_on_disk": stored,
                "long_first_token_s": long.result(),
                "short_requests": len(short),
                "slowest_short_first_token_s": max(short),
                "slowest_health_s": max(health.result()),
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--weights", help="for the long prompt; by default, a small random model")
    parser.add_argument("--prompt-tokens", type=int, default=7000)
    parser.add_argument("--pages", type=int, default=10_000)
    given = parser.parse_args()
    mixed = soak(given.requests)
    long = beside_a_long_prompt(given.weights, given.prompt_tokens, given.pages)
    print(json.dumps({"mixed": mixed, "beside_a_long_prompt": long}, indent=2))
