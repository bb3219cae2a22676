"""Models of any shape and format, with seeded random weights. Speed does not depend on values."""

import math
import random
import re
import string
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from layouts import ENCODERS, family_keys, tensor_shapes
from layouts import Shape as Shape

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import string_table
from rlx_run.checkpoint.gguf.writer import write_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.checkpoint.vocabulary import TokenType
from rlx_run.text.tokenizer.byte_bpe import LETTERS

HYBRID = Shape("qwen35", layers=5, key_heads=2, key_dim=64, value_dim=64, hadamard_block=128)
# A small model of each architecture, with whatever is particular to it.
SMALL = {arch: Shape(arch) for arch in ("llama", "qwen2", "qwen3")} | {
    "qwen3moe": Shape("qwen3moe", experts=6, experts_used=3),
    "qwen35": HYBRID,
    "qwen35moe": replace(HYBRID, arch="qwen35moe", hadamard_block=0, experts=5, experts_used=2),
    "gemma3": Shape("gemma3", layers=3, tied=True, window=40),
    "phi3": Shape("phi3"),
    "granite": Shape("granite", tied=True),
    "qwen4exp": replace(
        HYBRID, arch="qwen4exp", hadamard_block=0, head_dim=64, experts=5, experts_used=2
    ),
    "gemma4": Shape(
        "gemma4", 4, head_dim=64, tied=True, window=40, shared_layers=2, layer_input=256
    ),
    "gpt-oss": Shape("gpt-oss", window=40, experts=5, experts_used=2),
    "smollm3": Shape("smollm3", layers=4),
    "mistral3": Shape("mistral3"),
    **{
        arch: Shape(arch, kv_heads=8, context=512, tied=True)
        for arch in ("bert", "mpnet", "nomic-bert")
    },
    "modern-bert": Shape("modern-bert", 4, kv_heads=8, context=512, tied=True, window=16),
    "gemma-embedding": Shape("gemma-embedding", 6, context=512, tied=True, window=16),
}

PUBLISHED = {
    "bonsai-1.7b": Shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151669, tied=True),
    "bonsai-8b": Shape("qwen3", 36, 4096, 12288, 32, 8, 128, 151669),
    "bonsai-27b": Shape("qwen35", 64, 5120, 17408, 24, 4, 256, 248320, value_heads=48),
    "bonsai-27b-8-layers": Shape("qwen35", 8, 5120, 17408, 24, 4, 256, 248320, value_heads=48),
    **{
        name: Shape(
            "qwen35",
            layers,
            5120,
            17408,
            24,
            4,
            256,
            248320,
            value_heads=48,
            hadamard_block=1024,
            draft_block=block,
        )
        for name, layers, block in (("bonsai2-27b", 64, "Q4_0"), ("bonsai2-27b-8-layers", 8, ""))
    },
    "bonsai2-4b": Shape(
        "qwen35", 32, 2560, 9216, 16, 4, 256, 248320, tied=True, value_heads=32, hadamard_block=512
    ),
    "llama32-1b": Shape("llama", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    **{
        f"qwen3-30b-a3b-{n}-layers": Shape(
            "qwen3moe",
            n,
            2048,
            6144,
            32,
            4,
            128,
            151936,
            experts=128,
            experts_used=8,
            expert_ffn=768,
        )
        for n in (2, 8)
    },
    "gpt-oss-20b-2-layers": Shape(
        "gpt-oss",
        2,
        2880,
        2880,
        64,
        8,
        64,
        201088,
        experts=32,
        experts_used=4,
        expert_ffn=2880,
        window=128,
    ),
    "gemma4-e2b-10-layers": Shape(
        "gemma4",
        10,
        1536,
        6144,
        8,
        1,
        512,
        262144,
        tied=True,
        window=512,
        period=5,
        shared_layers=5,
        layer_input=256,
    ),
    # With an eighth of Flash-Next's experts, and a small table.
    "qwen4-4-layers": Shape(
        "qwen4exp",
        4,
        2560,
        640,
        24,
        2,
        256,
        248320,
        value_heads=48,
        experts=64,
        experts_used=10,
        expert_ffn=640,
        mixer_rank=320,
        index_heads=4,
        index_tokens=2048,
        ngram_rows=100_000,
    ),
    "smollm2-135m": Shape("llama", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
}

# The offset and factor of each F16 scale, and the RMS of the weights that random codes then give.
SCALES: dict[str, tuple[dict[int, float], float]] = {
    "Q1_0": ({0: 1}, 1),
    "Q2_0": ({0: 1}, 1.2),
    "Q2_0_g128": ({0: 1}, 1.2),
    "PTQ1_0": ({26: 1}, 0.8),
    "Q4_0": ({0: 1}, 4.6),
    "Q4_1": ({0: 1, 2: -7.5}, 4.6),
    "Q5_0": ({0: 1}, 9.2),
    "Q5_1": ({0: 1, 2: -15.5}, 9.2),
    "Q8_0": ({0: 1}, 74),
    "Q2_K": ({80: 1, 82: 1.5}, 14),
    "Q3_K": ({108: 1}, 43),
    "Q4_K": ({0: 1, 2: 7.5}, 260),
    "Q5_K": ({0: 1, 2: 15.5}, 520),
    "Q6_K": ({208: 1}, 1370),
    "IQ4_NL": ({0: 1}, 68),
    "IQ4_XS": ({0: 1}, 1250),
    "TQ1_0": ({52: 1}, 0.8),
    "TQ2_0": ({64: 1}, 1.2),
    "IQ1_S": ({0: 1}, 7.2),
    "IQ2_XXS": ({0: 1}, 55),
    "IQ2_XS": ({0: 1}, 55),
    "IQ2_S": ({0: 1}, 55),
    "IQ3_XXS": ({0: 1}, 150),
    "IQ3_S": ({0: 1}, 140),
    # These keep their scales in other ways.
    "IQ1_M": ({}, 7.2),
    "MXFP4": ({}, 5.9),
    "NVFP4": ({}, 2.9),
}


def tensor_of(name: str, kind: blocks.BlockType, shape: tuple[int, ...], data: Any) -> Tensor:
    return Tensor(name, kind, shape, lambda start, stop: data[start:stop])


def random_matrix(
    rng: np.random.Generator, name: str, type_name: str, rows: int, columns: int, gain: float = 1
) -> Tensor:
    kind, rms = blocks.TYPES[type_name], gain / columns**0.5
    if kind.weights == 1:
        values: np.ndarray = (rng.standard_normal((rows, columns)) * rms).astype(np.float32)
        if kind == blocks.BF16:
            values = (values.view(np.uint32) >> 16).astype(np.uint16)
        data = (values.astype(np.float16) if kind == blocks.F16 else values).view(np.uint8)
    else:
        data = rng.integers(0, 256, (rows * columns // kind.weights, kind.size), np.uint8)
        factors, unit = SCALES[type_name]
        scale = rms / unit * rng.uniform(0.5, 1.5, len(data)) * rng.choice([-1, 1], len(data))
        for at, factor in factors.items():
            data[:, at : at + 2] = (scale * factor).astype("<f2")[:, None].view(np.uint8)
        if not factors:
            write_odd_scales(data, type_name, scale)
    return tensor_of(name, kind, (rows, columns), data.reshape(rows, -1))


def write_odd_scales(data: np.ndarray, type_name: str, scale: np.ndarray) -> None:
    if type_name == "MXFP4":
        data[:, 0] = np.frexp(scale)[1] + 127
    elif type_name == "NVFP4":  # about this size, as a float with three bits of fraction
        data[:, :4] = data[:, :4] % 8 + 8 * np.maximum(np.frexp(scale)[1] + 6, 0)[:, None]
    else:
        nibbles = scale.astype("<f2").view("<u2")[:, None] >> np.arange(0, 16, 4) & 15
        data[:, 49::2] = data[:, 49::2] & 15 | nibbles << 4


def without_threes(matrix: Tensor) -> Tensor:
    data = matrix.read(0, matrix.rows).copy()
    codes = data.reshape(-1, matrix.type.size)[:, 2:]
    codes ^= (codes & codes >> 1 & 0x55) << 1
    return tensor_of(matrix.name, matrix.type, matrix.shape, data)


def random_vocabulary(size: int) -> dict[str, Any]:
    """Byte-level BPE with one merge for each token. Published ones have up to twice as many."""
    rng, tokens, merges = random.Random(0), list(LETTERS.values()), dict[str, str]()
    while len(tokens) < size - 1:
        left, right = rng.choice(tokens), rng.choice(tokens[:256])
        if left + right not in merges:
            tokens.append(left + right)
            merges[left + right] = f"{left} {right}"
    types = [TokenType.NORMAL] * len(tokens) + [TokenType.CONTROL]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": string_table([*tokens, "<|endoftext|>"]),
        "tokenizer.ggml.token_type": np.array(types, np.int32),
        "tokenizer.ggml.merges": string_table(merges.values()),
        "tokenizer.ggml.eos_token_id": len(tokens),
    }


def matrix_type(recipe: str, name: str, shape: Shape) -> str:
    """A type's name gives every matrix that type, but for the mixes that llama.cpp makes."""
    base = recipe if recipe in blocks.TYPES else recipe.removesuffix("_M")
    is_head = name == ("token_embd" if shape.tied else "output")
    if is_head and (recipe != base or recipe in ("Q4_0", "IQ4_XS")):
        return "Q6_K"
    if recipe == "MXFP4_MOE" and "_gate_inp" not in name:
        return "MXFP4" if name.endswith("_exps") else "Q8_0"
    if not name.startswith("blk."):
        return base
    _, number, part = name.split(".", 2)
    layer, eighth = int(number), shape.layers // 8
    favoured = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    match recipe, part:
        case _, "ssm_conv1d" | "ple_conv1d" | "ffn_gate_inp" | "ffn_gate_inp_shexp":
            return "F32"
        case _ if layer == shape.layers:
            return shape.draft_block
        case _, "ssm_alpha" | "ssm_beta" if shape.hadamard_block:
            return "F32"
        case "Q4_K_M" | "Q5_K_M", "attn_v" | "ffn_down" | "ffn_down_exps" if favoured:
            return "Q6_K"
        case "Q3_K_M", "attn_v" | "ffn_down" if layer < (2 if part == "attn_v" else eighth // 2):
            return "Q5_K"
        case "Q3_K_M", "attn_v" | "ffn_down" | "attn_output":
            return "Q4_K"
        case "IQ4_XS", _ if part == "attn_v" or (part == "ffn_down" and layer < eighth):
            return "Q5_K"
    return base


def encoder_vocabulary(size: int) -> dict[str, Any]:
    """WordPiece, with a token for each letter and digit."""
    letters = string.ascii_lowercase + string.digits
    tokens = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *letters,
        *(f"\N{LOWER ONE EIGHTH BLOCK}{x}" for x in letters),
    ]
    tokens += [f"[unused{number}]" for number in range(size - len(tokens))]
    keys = {"model": "bert", "tokens": string_table(tokens), "unknown_token_id": 1}
    keys |= {"bos_token_id": 2, "seperator_token_id": 3}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def hadamard_keys(block: int, tied: bool, tensors: Iterable[Tensor]) -> dict[str, Any]:
    """As in Bonsai 2, where all but a delta net's small matrices are rotated."""
    small = ("ssm_alpha.weight", "ssm_beta.weight", "ssm_conv1d.weight")
    rotated = {t.name: t.shape[1] for t in tensors if t.rows > 1 and not t.name.endswith(small)}
    widths = sorted(set(rotated.values()))
    keys = {
        "version": 1 + tied,
        "tied_output": tied,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": np.array(widths, np.int32),
        "sign_values": np.random.default_rng(2).choice([-1, 1], sum(widths)).astype(np.int32),
        "weight_names": string_table(name for name in rotated if name != "token_embd.weight"),
        "inverse_weight_names": string_table(["token_embd.weight"]),
        "gdn_v_grouped": True,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def random_vector(rng: np.random.Generator, name: str, size: int) -> Tensor:
    values = rng.uniform(0.6, 1.4, size).astype(np.float32)
    if name.endswith(".ssm_a"):  # heads remember from a few tokens to hundreds
        return Tensor.of_floats(name, np.float32(-0.1) * (values - np.float32(0.59)))
    return Tensor.of_floats(
        name if name.endswith((".bias", ".scale")) else f"{name}.weight", values
    )


def write_model(path: Path, recipe: str, shape: Shape = SMALL["qwen3"]) -> Path:
    sizes = {
        "block_count": shape.layers + bool(shape.draft_block),
        "context_length": shape.context,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
    } | family_keys(shape)
    vocabulary = encoder_vocabulary if shape.arch in ENCODERS else random_vocabulary
    metadata = {"general.architecture": shape.arch} | vocabulary(shape.vocab)
    metadata |= {f"{shape.arch}.{key}": value for key, value in sizes.items()}
    rng = np.random.default_rng(1)

    def random_tensor(name: str, size: tuple[int, ...]) -> Tensor:
        if len(size) == 1 or name.endswith(".bias"):
            vector = random_vector(rng, name, math.prod(size))
            # Gemma 4 does not scale its scores, and has small weights here instead.
            gain = 0.15 if shape.arch == "gemma4" and name.endswith("q_norm") else 1
            return Tensor.of_floats(vector.name, vector.floats().reshape(size) * np.float32(gain))
        kind, rows = matrix_type(recipe, name, shape), math.prod(size[:-1])
        if size[-1] % blocks.TYPES[kind].weights:  # as llama.cpp's quantizer falls back
            kind = "F32" if size[-1] % 32 else "Q5_0"
        return replace(random_matrix(rng, f"{name}.weight", kind, rows, size[-1], 1.5), shape=size)

    tensors = [random_tensor(name, size) for name, size in tensor_shapes(shape).items()]
    if shape.ternary:
        tensors = [without_threes(t) if t.type.name.startswith("Q2_0") else t for t in tensors]
    if shape.hadamard_block:
        own = (one for one in tensors if not one.name.startswith(f"blk.{shape.layers}."))
        metadata |= hadamard_keys(shape.hadamard_block, shape.tied, own)
    write_gguf(path, metadata, tensors)
    return path


def write_adapter(
    path: Path, shape: Shape, rank: int = 16, only: str = r"attn_|ffn_|ssm_out", seed: int = 3
) -> Path:
    """A GGUF LoRA for each matrix whose name matches `only`."""
    rng, tensors = np.random.default_rng(seed), []
    for name, size in tensor_shapes(shape).items():
        if len(size) == 2 and re.search(only, name):
            is_lookup = name == "token_embd"
            a, b = (
                ((size[0], rank), (size[1], rank))
                if is_lookup
                else ((rank, size[1]), (size[0], rank))
            )
            tensors.append(random_matrix(rng, f"{name}.weight.lora_a", "F32", *a))
            tensors.append(random_matrix(rng, f"{name}.weight.lora_b", "F32", *b, 0.2))
    keys = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0 * rank}
    write_gguf(path, {"general.architecture": shape.arch} | keys, tensors)
    return path
