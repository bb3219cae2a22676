"""Times the first token after a picture, beside Transformers and llama-cpp-python.

    python benchmarks/images.py [--gguf MODEL.gguf MMPROJ.gguf]...

The GGUF files are SmolVLM-256M's, from llama.cpp's converter. Each engine is loaded and warm, gets
a new picture each time, and sees it as four tiles and a whole, which is 320 tokens.
"""

import argparse
import base64
import io
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from compare import print_header, print_row, spread
from PIL import Image

import rlx_run

MODEL, QUESTION = "HuggingFaceTB/SmolVLM-256M-Instruct", "What is in this picture?"
SIDE = 1024
Ask = Callable[[bytes], int]  # takes a PNG file, and returns the length of the prompt


def new_picture(seed: int) -> bytes:
    coarse = np.random.default_rng(seed).integers(0, 256, (16, 16, 3), np.uint8)
    Image.fromarray(coarse).resize((SIDE, SIDE)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def ours(model: str, threads: int, **options: Any) -> Ask:
    runner = rlx_run.load(model, threads=threads, **options)
    return lambda png: len(
        runner.chat(QUESTION, images=[png], max_tokens=1, image_tokens=320).prompt_token_ids
    )


def transformers(threads: int) -> Ask:
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(threads)
    processor = AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    text = processor.apply_chat_template([turn], add_generation_prompt=True)

    def ask(png: bytes) -> int:
        picture, size = Image.open(io.BytesIO(png)), {"longest_edge": SIDE}
        inputs = processor(text=text, images=[picture], size=size, return_tensors="pt")
        with torch.inference_mode():
            model(**inputs, logits_to_keep=1)
        return int(inputs["input_ids"].shape[1])

    return ask


def llama_cpp_python(model: Path, mmproj: Path, threads: int) -> Ask:
    from llama_cpp import Llama
    from llama_cpp.llama_chat_format import MTMDChatHandler

    handler = MTMDChatHandler(str(mmproj), verbose=False, use_gpu=False)
    settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}  # its fastest
    llama = Llama(str(model), chat_handler=handler, n_ctx=2048, verbose=False, **settings)

    def ask(png: bytes) -> int:
        url = {"url": f"data:image/png;base64,{base64.b64encode(png).decode()}"}
        parts = [{"type": "image_url", "image_url": url}, {"type": "text", "text": QUESTION}]
        reply = llama.create_chat_completion([{"role": "user", "content": parts}], max_tokens=1)
        return int(reply["usage"]["prompt_tokens"])

    return ask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gguf", nargs=2, type=Path, action="append", default=[])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    own = {
        "rlx-run": ours(MODEL, given.threads),
        "rlx-run, Q8_0": ours(MODEL, given.threads, quantize="Q8_0"),
    }
    peers = {"Transformers, F32": transformers(given.threads)}
    for model, mmproj in given.gguf:
        peers[f"llama-cpp-python, {mmproj.stem}"] = llama_cpp_python(model, mmproj, given.threads)

    tokens = {name: ask(new_picture(0)) for name, ask in (own | peers).items()}
    times: dict[str, list[float]] = {name: [] for name in tokens}
    for seed in range(1, given.rounds + 1):
        for name, ask in (own | peers).items():
            png = new_picture(seed)
            time.sleep(0.3)  # The last one's threads spin for a while.
            started = time.perf_counter()
            ask(png)
            times[name].append(time.perf_counter() - started)
    best = times[min(peers, key=lambda name: median(times[name]))]
    print_header("Engine", "Prompt tokens", "Seconds", "Times as fast as the fastest peer")
    for name, seconds in times.items():
        ratios = spread(theirs / its for theirs, its in zip(best, seconds, strict=True))
        print_row(name, str(tokens[name]), f"{median(seconds):.2f}", ratios)


if __name__ == "__main__":
    main()
