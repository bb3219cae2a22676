"""Models of any shape and format, with seeded random weights. Speed does not depend on values."""

import math
import random
import re
import string
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.base import string_table
from rlx_run.checkpoint.gguf.writer import write_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.checkpoint.vocabulary import TokenType
from rlx_run.text.tokenizer.byte_bpe import LETTERS


@dataclass(frozen=True)
class Shape:
    arch: str = "qwen3"
    layers: int = 2
    hidden: int = 256
    ffn: int = 512
    heads: int = 8
    kv_heads: int = 2
    head_dim: int = 32
    vocab: int = 300
    context: int = 8192
    tied: bool = False
    # Of qwen35's delta nets, which are all but every fourth layer.
    value_heads: int = 4
    key_heads: int = 16
    key_dim: int = 128
    value_dim: int = 128
    hadamard_block: int = 0
    ternary: bool = False  # whether two-bit codes avoid 3, as in published files
    experts: int = 0
    experts_used: int = 0
    expert_ffn: int = 256
    window: int = 0
    draft_block: str = ""  # the type of its matrices, if qwen35 has one


HYBRID = Shape("qwen35", layers=5, key_heads=2, key_dim=64, value_dim=64, hadamard_block=128)
# A small model of each architecture, with whatever is particular to it.
SMALL = {arch: Shape(arch) for arch in ("llama", "qwen2", "qwen3")} | {
    "qwen3moe": Shape("qwen3moe", experts=6, experts_used=3),
    "qwen35": HYBRID,
    "qwen35moe": replace(HYBRID, arch="qwen35moe", hadamard_block=0, experts=5, experts_used=2),
    "gemma3": Shape("gemma3", layers=3, tied=True, window=40),
    "phi3": Shape("phi3"),
    "granite": Shape("granite", tied=True),
    "bert": Shape("bert", kv_heads=8, context=512, tied=True),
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
    return tensor_of(name, kind, (rows, columns), data.reshape(rows, -1))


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
    base = recipe.removesuffix("_M")
    is_head = name == ("token_embd" if shape.tied else "output")
    if is_head and (recipe != base or recipe in ("Q4_0", "IQ4_XS")):
        return "Q6_K"
    if not name.startswith("blk."):
        return base
    _, number, part = name.split(".", 2)
    layer, eighth = int(number), shape.layers // 8
    favoured = not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2
    match recipe, part:
        case _, "ssm_conv1d" | "ffn_gate_inp" | "ffn_gate_inp_shexp":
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


def encoder_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, ffn = shape.hidden, shape.ffn
    layer: dict[str, tuple[int, ...]] = {
        f"attn_{n}": (hidden, hidden) for n in ("q", "k", "v", "output")
    }
    layer |= {"ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    layer |= {"attn_output_norm": (hidden,), "layer_output_norm": (hidden,)}
    shapes = {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    shapes["token_embd_norm"] = (hidden,)
    tables = {"token_embd": shape.vocab, "position_embd": shape.context, "token_types": 2}
    biases = {f"{name}.bias": size[:1] for name, size in shapes.items()}
    return shapes | biases | {name: (rows, hidden) for name, rows in tables.items()}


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


def tensor_shapes(shape: Shape) -> Mapping[str, tuple[int, ...]]:
    if shape.arch == "bert":
        return encoder_shapes(shape)
    hidden, ffn = shape.hidden, shape.ffn
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer: dict[str, tuple[int, ...]]
    layer = {"attn_norm": (hidden,), "attn_q": (q, hidden), "attn_k": (kv, hidden)}
    layer |= {"attn_v": (kv, hidden), "attn_output": (hidden, q), "ffn_norm": (hidden,)}
    layer |= {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    if shape.arch.startswith(("qwen3", "gemma3")):
        layer |= {"attn_q_norm": (shape.head_dim,), "attn_k_norm": (shape.head_dim,)}
    if shape.arch == "gemma3":
        layer |= {"post_attention_norm": (hidden,), "post_ffw_norm": (hidden,)}
    if shape.arch == "phi3":
        layer = {
            k: v for k, v in layer.items() if k not in ("attn_q", "attn_k", "attn_v", "ffn_gate")
        }
        layer |= {"attn_qkv": (q + 2 * kv, hidden), "ffn_up": (2 * ffn, hidden)}
    if shape.experts:
        layer = {k: v for k, v in layer.items() if k not in ("ffn_gate", "ffn_up", "ffn_down")}
        layer |= expert_shapes(shape)
    if shape.arch == "qwen2":
        layer |= {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}
    outer = {"token_embd": (shape.vocab, hidden), "output_norm": (hidden,)}
    outer |= {} if shape.tied else {"output": (shape.vocab, hidden)}
    layers = [layer] * shape.layers
    if shape.arch.startswith("qwen35"):
        layer |= {"attn_q": (2 * q, hidden), "post_attention_norm": layer.pop("ffn_norm")}
        recurrent = {k: v for k, v in layer.items() if k == "attn_norm" or k[:4] != "attn"}
        recurrent |= delta_net_shapes(shape)
        layers = [recurrent if (i + 1) % 4 else layer for i in range(shape.layers)]
    if shape.draft_block:
        norms = {f"nextn.{name}": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
        layers.append(layer | norms | {"nextn.eh_proj": (hidden, 2 * hidden)})
    return outer | {f"blk.{i}.{k}": v for i, own in enumerate(layers) for k, v in own.items()}


def expert_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, size = shape.hidden, shape.expert_ffn
    one = {"ffn_gate": (size, hidden), "ffn_up": (size, hidden), "ffn_down": (hidden, size)}
    shapes: dict[str, tuple[int, ...]] = {"ffn_gate_inp": (shape.experts, hidden)}
    shapes |= {f"{name}_exps": (shape.experts, *matrix) for name, matrix in one.items()}
    if shape.arch == "qwen35moe":
        shapes |= {f"{name}_shexp": matrix for name, matrix in one.items()}
        shapes["ffn_gate_inp_shexp"] = (1, hidden)
    return shapes


def family_keys(shape: Shape) -> dict[str, Any]:
    keys = delta_net_keys(shape) if shape.arch.startswith("qwen35") else {}
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
        keys["expert_feed_forward_length"] = shape.expert_ffn
    if shape.arch == "qwen35moe":
        keys["expert_shared_feed_forward_length"] = shape.expert_ffn
    if shape.draft_block:
        keys["nextn_predict_layers"] = 1
    if shape.window:
        keys["attention.sliding_window"] = shape.window
    if shape.arch == "gemma3":
        keys |= {"attention.sliding_window_pattern": 2, "final_logit_softcapping": 9.0}
        keys["rope.freq_base"] = 1e6
    if shape.arch == "phi3":
        keys["rope.dimension_count"] = shape.head_dim * 3 // 4
    if shape.arch == "granite":
        keys |= {"embedding_scale": 12.0, "attention.scale": 0.11}
        keys |= {"residual_scale": 0.263, "logit_scale": 4.0}
    if shape.arch == "bert":
        keys |= {"attention.layer_norm_epsilon": 1e-12, "pooling_type": 1}
    return keys


def delta_net_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, heads, values = shape.hidden, shape.value_heads, shape.value_heads * shape.value_dim
    channels = 2 * shape.key_heads * shape.key_dim + values
    return {
        "attn_qkv": (channels, hidden),
        "attn_gate": (values, hidden),
        "ssm_conv1d": (channels, 4),
        "ssm_alpha": (heads, hidden),
        "ssm_beta": (heads, hidden),
        "ssm_a": (heads,),
        "ssm_dt.bias": (heads,),
        "ssm_norm": (shape.value_dim,),
        "ssm_out": (hidden, values),
    }


def delta_net_keys(shape: Shape) -> dict[str, Any]:
    return {
        "rope.dimension_count": shape.head_dim // 4,
        "rope.dimension_sections": np.array([11, 11, 10, 0], np.int32),
        "ssm.conv_kernel": 4,
        "ssm.state_size": shape.key_dim,
        "ssm.group_count": shape.key_heads,
        "ssm.time_step_rank": shape.value_heads,
        "ssm.inner_size": shape.value_heads * shape.value_dim,
    }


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
    return Tensor.of_floats(name if name.endswith(".bias") else f"{name}.weight", values)


def write_model(path: Path, recipe: str, shape: Shape = Shape()) -> Path:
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
    vocabulary = encoder_vocabulary if shape.arch == "bert" else random_vocabulary
    metadata = {"general.architecture": shape.arch} | vocabulary(shape.vocab)
    metadata |= {f"{shape.arch}.{key}": value for key, value in sizes.items()}
    rng = np.random.default_rng(1)

    def random_tensor(name: str, size: tuple[int, ...]) -> Tensor:
        if len(size) == 1:
            return random_vector(rng, name, size[0])
        kind, rows = matrix_type(recipe, name, shape), math.prod(size[:-1])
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
