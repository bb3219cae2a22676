"""Times `embed` beside sentence-transformers and ONNX Runtime, on texts of mixed length."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import numpy as np
from compare import print_header, print_row
from contenders import RLX_RUN, seconds_to_first_byte

import rlx_run

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
BATCH_SIZES, TRIAL_TEXTS, MOST_TOKENS = (4, 8, 16, 32, 64), 400, 256
Embed = Callable[[list[str]], Any]


def mixed_texts(count: int) -> list[str]:
    """Passages of Python's language reference, from 3 to 150 words, most of them short."""
    rng, words = random.Random(0), " ".join(topics.values()).split()
    words = [word for word in words if any(map(str.isalpha, word))]
    starts = (rng.randrange(len(words) - 150) for _ in range(count))
    return [" ".join(words[at : at + round(3 * 50 ** rng.random())]) for at in starts]


def sentence_transformers(threads: int) -> Callable[..., Any]:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    encode: Callable[..., Any] = SentenceTransformer(MODEL, device="cpu").encode
    return encode


def onnx_runtime(threads: int) -> Callable[..., Any]:
    """Sorted by their tokens, so that batches need as little padding as they can."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    (settings := onnxruntime.SessionOptions()).intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), settings)
    (tokenizer := Tokenizer.from_file(hf_hub_download(ONNX_MODEL, "tokenizer.json"))).no_padding()
    tokenizer.enable_truncation(MOST_TOKENS)

    def encode(texts: list[str], batch_size: int) -> Any:
        ids = [one.ids for one in tokenizer.encode_batch(texts)]
        order, vectors = np.argsort([len(one) for one in ids]), np.zeros((len(ids), 384), "f4")
        for rows in np.split(order, range(batch_size, len(ids), batch_size)):
            padded = np.array([ids[i] + [0] * (len(ids[rows[-1]]) - len(ids[i])) for i in rows])
            mask = (padded > 0).astype(np.int64)
            inputs = {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask}
            vectors[rows] = np.einsum("btd,bt->bd", session.run(None, inputs)[0], mask.astype("f4"))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return encode


def seconds(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # the last one's threads spin for a while
    started = time.perf_counter()
    embed(texts)
    return time.perf_counter() - started


def main(count: int, threads: int, rounds: int) -> None:
    texts, peers, ours = mixed_texts(count), dict[str, Embed](), dict[str, Embed]()
    for make in (sentence_transformers, onnx_runtime):
        encode = make(threads)
        ways = {size: partial(encode, batch_size=size) for size in BATCH_SIZES}
        best = min(ways, key=lambda size: seconds(ways[size], texts[:TRIAL_TEXTS]))
        peers[f"{make.__name__}, batches of {best}"] = ways[best]
    for kind in (None, "Q8_0"):
        runner = rlx_run.load(MODEL, threads=threads, quantize=kind)
        ours[f"rlx-run in {kind or 'F32'}"] = partial(runner.embed, truncate=True)
    runs = [
        {name: seconds(one, texts) for name, one in (peers | ours).items()} for _ in range(rounds)
    ]
    exact = next(iter(ours.values()))(texts)
    print_header("Program", "Texts a second", "Over the faster peer", "Least cosine to our F32")
    for name, embed in (peers | ours).items():
        ratio = median(min(run[peer] for peer in peers) / run[name] for run in runs)
        rate, cosine = (
            count / median(run[name] for run in runs),
            (embed(texts) * exact).sum(1).min(),
        )
        print_row(name, f"{rate:.0f}", f"{ratio:.2f}", f"{cosine:.4f}")
    starts = [seconds_to_first_byte(RLX_RUN, "embed", MODEL, "Hello") for _ in range(15)]
    print(f"\nOne text, from the start of the process: {median(starts):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    main(given.texts, given.threads, given.rounds)
