"""Mixed good and bad requests at a server with few pages, and what it shows afterwards."""

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from served import Served, serving, wait_for

MODEL = Path(__file__).parent.parent / "fixtures/tiny-bonsai.gguf"
FLAGS = ("-w", MODEL, "--kv-cache-size", "512KiB")  # 16 pages
CLIENTS = 16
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


def soak(requests: int) -> dict[str, Any]:
    with serving(*FLAGS) as server, ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = [pool.submit(one_request, server, number) for number in range(requests)]
        slowest, resident = 0.0, []
        while not outcomes[-1].done():
            started = time.perf_counter()
            server.call("/health")
            slowest = max(slowest, time.perf_counter() - started)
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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=2000)
    print(json.dumps(soak(parser.parse_args().requests), indent=2))
