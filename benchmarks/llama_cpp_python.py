"""Runs llama-cpp-python in a process of its own, importing no more than a user's script would.

llama_cpp_python.py MODEL THREADS DEPTH PREFILL DECODE FLASH Q8   prints the two rates
llama_cpp_python.py MODEL THREADS PROMPT                          prints the first token
llama_cpp_python.py MODEL THREADS FILE ROWSxTOKENS                times a loop of prompts
"""

import sys
import time

from llama_cpp import GGML_TYPE_F16, GGML_TYPE_Q8_0, Llama, llama_synchronize


def load(path: str, threads: str, context: int, flash: bool = True, is_q8: bool = False) -> Llama:
    count, cache = int(threads), GGML_TYPE_Q8_0 if is_q8 else GGML_TYPE_F16
    settings = {"n_threads": count, "n_threads_batch": count, "type_k": cache, "type_v": cache}
    return Llama(path, n_ctx=context, flash_attn=flash, verbose=False, **settings)


def rate(model: Llama, depth: int, steps: list[list[int]]) -> float:
    model.n_tokens = depth  # which drops what follows from its cache
    started = time.perf_counter()
    for tokens in steps:
        model.eval(tokens)
        llama_synchronize(model.ctx)
    return float(model.n_tokens - depth) / (time.perf_counter() - started)


def loop(path: str, threads: str, file: str, sizes: str) -> None:
    """Prints the seconds to the end of the first row, and for each after it."""
    import itertools
    import json

    rows, tokens = map(int, sizes.split("x"))
    ends, started = [], time.perf_counter()
    model = load(path, threads, 512)
    with open(file) as lines:  # noqa: PTH123
        for line in itertools.islice(lines, rows):  # it reuses the prefix of the row before
            list(itertools.islice(model.generate(json.loads(line)["prompt_ids"], temp=0), tokens))
            ends.append(time.perf_counter())
    print(ends[0] - started, (ends[-1] - ends[0]) / (rows - 1))


def main(path: str, threads: str, *job: str) -> None:
    if len(job) == 2:
        loop(path, threads, *job)
        return
    if len(job) == 1:
        model = load(path, threads, 512)
        print(next(model.generate(model.tokenize(job[0].encode()), temp=0)), flush=True)
        return
    depth, prompt_tokens, decode_tokens, flash, is_q8 = map(int, job)
    tokens = list(range(1000, 1000 + depth + prompt_tokens))
    model = load(path, threads, len(tokens), bool(flash), bool(is_q8))
    model.eval(tokens[: max(depth, 8)])  # which also warms up
    prefill = rate(model, depth, [tokens[depth:]])
    print(prefill, rate(model, depth, [[token] for token in tokens[:decode_tokens]]))


if __name__ == "__main__":
    main(*sys.argv[1:])
