"""The measurements of gpu.py. Each runs in a process of its own, and yields its figures."""

import inspect
import statistics
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from random_models import Shape, write_model

from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.jobs.bench import bench_each
from rlx_run.machine import usable_cores
from rlx_run.options.commands import BenchOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import silent
from rlx_run.runner.source import ModelSource

Figures = dict[str, Any]
CHECKED_PROMPT, CHECKED_STEPS = 40, 5  # enough to take tiled products, of experts too
READ_LANES, READS_A_LANE, READ_PASSES = 256, 16, 16
# Neighbouring lanes read neighbouring words. The store never happens, but keeps the reads alive.
READ_SHADER = f"""
@group(0) @binding(0) var<storage, read> words: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> found: u32;

@compute @workgroup_size({READ_LANES})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) lane: u32) {{
    var seen = vec4u();
    for (var i = 0u; i < {READS_A_LANE}; i++) {{
        seen |= words[(group.x * {READS_A_LANE} + i) * {READ_LANES} + lane];
    }}
    if all(seen == vec4u()) {{ found = lane; }}
}}
"""


def bandwidth(size: int) -> Iterator[Figures]:
    """Of plain reads of random bytes, since a card may compress zeros."""
    from rlx_run.backends.gpu.device import Buffer, Device

    device = Device()
    yield {"name": device.name, "is_software": device.is_software}
    raw, each = device.raw, min(size, device.largest_buffer, 128 << 20)
    noise, found = np.frombuffer(np.random.default_rng(0).bytes(each), np.uint8), Buffer(device, 4)
    compute = {"module": raw.create_shader_module(code=READ_SHADER), "entry_point": "main"}
    pipeline, groups = raw.create_compute_pipeline(layout="auto", compute=compute), []
    for _ in range(size // each):
        bound = enumerate((Buffer.holding(device, noise), found))
        entries = [{"binding": at, "resource": {"buffer": buffer.raw}} for at, buffer in bound]
        layout = pipeline.get_bind_group_layout(0)
        groups.append(raw.create_bind_group(layout=layout, entries=entries))
    rates = []
    for _ in range(5):
        encoder = raw.create_command_encoder()
        reading = encoder.begin_compute_pass()
        reading.set_pipeline(pipeline)
        for group in groups * READ_PASSES:
            reading.set_bind_group(0, group)
            reading.dispatch_workgroups(each // (16 * READ_LANES * READS_A_LANE))
        reading.end()
        recording, started = encoder.finish(), time.perf_counter()
        raw.queue.submit([recording])
        found.read(0, 4)
        rates.append(READ_PASSES * len(groups) * each / (time.perf_counter() - started))
    yield {"read_gb_s": statistics.median(rates) / 1e9}


def make(path: Path, recipe: str, shape: Shape) -> Iterator[Figures]:
    path.parent.mkdir(parents=True, exist_ok=True)
    yield {"path": write_model(path, recipe, shape)}


def check(path: Path, cpu_rounds: bool) -> Iterator[Figures]:
    """How far the GPU's logits are from the CPU's, beside their own size. Unrelated ones give 1.4.

    It is the median token's, since rounding sends a few to other experts. Prefill and decoding
    have different shaders, and the worse of the two counts.
    """

    def logits(device: str) -> list[Floats]:
        packed = device == "gpu" or cpu_rounds
        options = ModelOptions(weights=str(path), device=(device,), packed=packed)
        backend, sequence = ModelSource(options).load(options), Sequence()
        figures["dispatches"] = getattr(backend, "dispatches", None)
        prompt = backend.step([Span(sequence, list(range(CHECKED_PROMPT)), 0, CHECKED_PROMPT)])
        places = range(CHECKED_PROMPT, CHECKED_PROMPT + CHECKED_STEPS)
        return [prompt, np.vstack([backend.step([Span(sequence, [at], at, 1)]) for at in places])]

    figures = Figures()
    distances = (
        np.median(np.linalg.norm(ours - expected, axis=1) / np.linalg.norm(expected, axis=1))
        for expected, ours in zip(logits("cpu"), logits("gpu"), strict=True)
    )
    yield figures | {"distance": float(max(distances))}


def on_gpu(path: Path, sizes: BenchOptions) -> Iterator[Figures]:
    options = ModelOptions(weights=str(path), device=("gpu",))
    yield from bench_each([options], sizes, silent)


def on_cores(path: Path, sizes: BenchOptions) -> Iterator[Figures]:
    """With 1, 2, 4 and so on, up to all of them."""
    cores = usable_cores()
    for threads in sorted({cores, *(1 << n for n in range(cores.bit_length()))}):
        options = ModelOptions(weights=str(path), threads=threads)
        yield {str(threads): bench_each([options], sizes, silent)[0]}


def peer_obstacle(device: str) -> Iterator[Figures]:
    """Says why Transformers cannot run there, or None."""
    if lacking := [name for name in ("torch", "transformers") if not find_spec(name)]:
        yield {"obstacle": f"this Python lacks {' and '.join(lacking)}"}
        return
    import torch

    lacks_cuda = device.startswith("cuda") and not torch.cuda.is_available()
    yield {"obstacle": "torch finds no CUDA device" if lacks_cuda else None}


def on_transformers(shape: Shape, sizes: BenchOptions, device: str) -> Iterator[Figures]:
    """In BF16. Each step brings its token to the host, and so waits for the device."""
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(**_transformers_settings(shape))
    make_model: Any = transformers.AutoModelForCausalLM.from_config
    with torch.device(device):
        model = make_model(config, dtype=torch.bfloat16).eval()
    is_renamed = "cache" in inspect.signature(model.forward).parameters
    cache_name = "cache" if is_renamed else "past_key_values"

    def step(tokens: list[int], cache: Any) -> tuple[int, Any]:
        with torch.inference_mode():
            ids = torch.tensor([tokens], device=device)
            output = model(ids, use_cache=True, logits_to_keep=1, **{cache_name: cache})
            return int(output.logits.argmax()), output[cache_name]

    def decode() -> None:
        token, cache = 0, None
        for _ in range(sizes.decode_tokens):
            token, cache = step([token], cache)

    def rate(count: int, phase: Callable[[], object]) -> float:
        return count / statistics.median(_seconds(phase) for _ in range(sizes.repeats))

    prompt = np.random.default_rng(0).integers(shape.vocab, size=sizes.prompt_tokens).tolist()
    step([0], step(prompt, None)[1])  # which warms it up
    yield {"prefill_tok_s": rate(sizes.prompt_tokens, lambda: step(prompt, None))}
    yield {"decode_tok_s": rate(sizes.decode_tokens, decode)}


def _seconds(phase: Callable[[], object]) -> float:
    started = time.perf_counter()
    phase()
    return time.perf_counter() - started


def _transformers_settings(shape: Shape) -> dict[str, Any]:
    particular: dict[str, dict[str, Any]] = {
        "qwen3moe": {
            "model_type": "qwen3_moe",
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.experts_used,
            "moe_intermediate_size": shape.expert_ffn,
        },
        "qwen35": {
            "model_type": "qwen3_5_text",
            "linear_num_key_heads": shape.key_heads,
            "linear_num_value_heads": shape.value_heads,
            "linear_key_head_dim": shape.key_dim,
            "linear_value_head_dim": shape.value_dim,
        },
    }
    return {
        "model_type": shape.arch,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.ffn,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "vocab_size": shape.vocab,
        "tie_word_embeddings": shape.tied,
    } | particular.get(shape.arch, {})
