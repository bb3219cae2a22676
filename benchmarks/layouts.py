"""The tensors and keys that a GGUF of each architecture has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, ...]]
ENCODERS = ("bert", "mpnet", "nomic-bert", "modern-bert", "gemma-embedding")
HYBRIDS = ("qwen35", "qwen35moe", "qwen4exp")
STREAMS = 4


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
    draft_block: str = ""  # the type of its matrices, if a hybrid has one
    # Of gemma4, whose layers with a window have heads of half the size.
    period: int = 2  # of the layers without one
    shared_layers: int = 0
    layer_input: int = 0
    # Of qwen4exp.
    mixer_rank: int = 64
    index_heads: int = 16
    index_tokens: int = 64
    ngram_rows: int = 97  # for each head


def encoder_shapes(shape: Shape) -> Shapes:
    hidden, ffn = shape.hidden, shape.ffn
    layer: Shapes = {f"attn_{n}": (hidden, hidden) for n in ("q", "k", "v", "output")}
    layer |= {"ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    layer |= {"attn_output_norm": (hidden,), "layer_output_norm": (hidden,)}
    shapes = {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}
    shapes["token_embd_norm"] = (hidden,)
    tables = {"token_embd": shape.vocab, "position_embd": shape.context, "token_types": 2}
    biases = {f"{name}.bias": size[:1] for name, size in shapes.items()}
    if shape.arch == "mpnet":
        shapes["attn_rel_bias"] = (32, shape.heads)
        del tables["token_types"]
    if shape.arch == "nomic-bert":
        biases = {name: size for name, size in biases.items() if "_norm" in name}
        shapes = {k: v for k, v in shapes.items() if not k.endswith(("_q", "_k", "_v"))}
        own: Shapes = {"attn_qkv": (3 * hidden, hidden), "ffn_gate": (ffn, hidden)}
        shapes |= in_layers([own] * shape.layers)
        del tables["position_embd"]
    return shapes | biases | {name: (rows, hidden) for name, rows in tables.items()}


def modern_bert_shapes(shape: Shape) -> Shapes:
    hidden, ffn = shape.hidden, shape.ffn
    first: Shapes = {"attn_qkv": (3 * hidden, hidden), "attn_output": (hidden, hidden)}
    first |= {"ffn_norm": (hidden,), "ffn_up": (2 * ffn, hidden), "ffn_down": (hidden, ffn)}
    outer = {
        "token_embd": (shape.vocab, hidden),
        "token_embd_norm": (hidden,),
        "output_norm": (hidden,),
    }
    return outer | in_layers([first, *[first | {"attn_norm": (hidden,)}] * (shape.layers - 1)])


def in_layers(layers: list[Shapes]) -> Shapes:
    return {f"blk.{i}.{name}": size for i, own in enumerate(layers) for name, size in own.items()}


def tensor_shapes(shape: Shape) -> Mapping[str, tuple[int, ...]]:
    if shape.arch in ("bert", "mpnet", "nomic-bert"):
        return encoder_shapes(shape)
    if shape.arch == "modern-bert":
        return modern_bert_shapes(shape)
    hidden, ffn = shape.hidden, shape.ffn
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    layer: Shapes
    layer = {"attn_norm": (hidden,), "attn_q": (q, hidden), "attn_k": (kv, hidden)}
    layer |= {"attn_v": (kv, hidden), "attn_output": (hidden, q), "ffn_norm": (hidden,)}
    layer |= {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
    if shape.arch.startswith(("qwen3", "qwen4", "gemma")):
        layer |= {"attn_q_norm": (shape.head_dim,), "attn_k_norm": (shape.head_dim,)}
    if shape.arch.startswith("gemma"):
        layer |= {"post_attention_norm": (hidden,), "post_ffw_norm": (hidden,)}
    if shape.arch == "phi3":
        layer = {
            k: v for k, v in layer.items() if k not in ("attn_q", "attn_k", "attn_v", "ffn_gate")
        }
        layer |= {"attn_qkv": (q + 2 * kv, hidden), "ffn_up": (2 * ffn, hidden)}
    if shape.experts:
        replaced = () if shape.arch == "gemma4" else ("ffn_gate", "ffn_up", "ffn_down")
        layer = {k: v for k, v in layer.items() if k not in replaced}
        layer |= expert_shapes(shape)
    if shape.arch in ("qwen2", "gpt-oss"):
        layer |= {"attn_q.bias": (q,), "attn_k.bias": (kv,), "attn_v.bias": (kv,)}
    if shape.arch == "gpt-oss":
        layer |= {"attn_output.bias": (hidden,), "attn_sinks": (shape.heads,)}
        layer |= {f"{k}.bias": v[:-1] for k, v in expert_shapes(shape).items()}
        layer["post_attention_norm"] = layer.pop("ffn_norm")
    outer = {"token_embd": (shape.vocab, hidden), "output_norm": (hidden,)}
    outer |= {} if shape.tied else {"output": (shape.vocab, hidden)}
    layers = [layer] * shape.layers
    if shape.arch in HYBRIDS:
        layer |= {"attn_q": (2 * q, hidden), "post_attention_norm": layer.pop("ffn_norm")}
        recurrent = {k: v for k, v in layer.items() if k == "attn_norm" or k[:4] != "attn"}
        recurrent |= delta_net_shapes(shape)
        layers = [recurrent if (i + 1) % 4 else layer for i in range(shape.layers)]
    if shape.draft_block:
        norms = {f"nextn.{name}": (hidden,) for name in ("enorm", "hnorm", "shared_head_norm")}
        layers.append(layer | norms | {"nextn.eh_proj": (hidden, 2 * hidden)})
    if shape.arch == "gemma-embedding":
        outer |= {"dense_2": (ffn, hidden), "dense_3": (hidden, ffn)}
    if shape.arch == "gemma4":
        return gemma4_shapes(shape, outer, layer)
    return (
        qwen4_shapes(shape, outer, layers)
        if shape.arch == "qwen4exp"
        else outer | in_layers(layers)
    )


def gemma4_shapes(shape: Shape, outer: Shapes, layer: Shapes) -> Shapes:
    hidden, size, layers = shape.hidden, shape.layer_input, []
    layer = layer | {"layer_output_scale": (1,)}
    if size:
        width = size * shape.layers
        outer = outer | {
            "per_layer_token_embd": (shape.vocab, width),
            "per_layer_proj_norm": (size,),
        }
        outer["per_layer_model_proj"] = (width, hidden)
        layer |= {"inp_gate": (size, hidden), "proj": (hidden, size), "post_norm": (hidden,)}
    if shape.experts:
        layer |= dict.fromkeys(("post_ffw_norm_1", "post_ffw_norm_2", "pre_ffw_norm_2"), (hidden,))
        layer |= {"ffn_gate_inp.scale": (hidden,), "ffn_down_exps.scale": (shape.experts,)}
    for number, ffn in enumerate(gemma4_widths(shape), 1):
        dim = shape.head_dim // (2 if number % shape.period else 1)
        q, kv = shape.heads * dim, shape.kv_heads * dim
        own = layer | {"attn_q": (q, hidden), "attn_k": (kv, hidden), "attn_v": (kv, hidden)}
        own |= {"attn_output": (hidden, q), "attn_q_norm": (dim,), "attn_k_norm": (dim,)}
        own |= {"ffn_gate": (ffn, hidden), "ffn_up": (ffn, hidden), "ffn_down": (hidden, ffn)}
        if shape.experts and dim == shape.head_dim:
            del own["attn_v"]
        layers.append(own)
    return outer | {"rope_freqs": (shape.head_dim // 2,)} | in_layers(layers)


def gemma4_widths(shape: Shape) -> list[int]:
    return [shape.ffn] * (shape.layers - shape.shared_layers) + [
        2 * shape.ffn
    ] * shape.shared_layers


def qwen4_shapes(shape: Shape, outer: Shapes, layers: list[Shapes]) -> Shapes:
    hidden, wide, size = shape.hidden, STREAMS * shape.hidden, shape.head_dim // 2

    def mixer(name: str) -> Shapes:
        rank = shape.mixer_rank
        return {f"{name}_norm": (wide,), f"{name}_down": (rank, wide), f"{name}_up": (wide, rank)}

    def without_norms(own: Shapes) -> Shapes:
        gone = ("attn_norm", "post_attention_norm", "output_norm", "nextn.shared_head_norm")
        return {name: size for name, size in own.items() if name not in gone}

    mixers = mixer("hc_attn") | mixer("hc_ffn")
    mixers |= dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (STREAMS, wide))
    index = {"indexer.q_proj": (shape.index_heads * size, hidden), "indexer.q_norm": (size,)}
    index |= {"indexer.k_proj": (size, hidden), "indexer.k_norm": (size,)}
    layers = [without_norms(own) | mixers | (index if "attn_q" in own else {}) for own in layers]
    layers[1] |= {"ple_key": (wide, hidden), "ple_value": (hidden, hidden), "ple_conv1d": (wide, 4)}
    layers[1] |= {f"ple_norm_{name}": (wide,) for name in ("key", "query", "conv")}
    if shape.draft_block:
        layers[-1] |= mixer("nextn.hc_head") | {"nextn.hnorm": (wide,)}
    table = {
        "per_layer_token_embd": (
            ngram_heads(shape) * shape.ngram_rows,
            hidden // ngram_heads(shape),
        )
    }
    return without_norms(outer) | mixer("output_hc") | table | in_layers(layers)


def ngram_heads(shape: Shape) -> int:
    return min(16, shape.hidden // 64)


def qwen4_keys(shape: Shape) -> dict[str, Any]:
    heads, count = ngram_heads(shape), shape.layers + bool(shape.draft_block)
    ratios = [4 * ((i + 1) % 4 == 0 or i == shape.layers) for i in range(count)]
    return {
        "hyper_connection.count": STREAMS,
        "hyper_connection.low_rank": shape.mixer_rank,
        "attention.indexer.head_count": shape.index_heads,
        "attention.indexer.key_length": shape.head_dim // 2,
        "attention.indexer.top_k": shape.index_tokens,
        "attention.compress_ratios": np.array(ratios, np.int32),
        "embedding_length_per_layer_input": shape.hidden // heads,
        "ple.layers": np.array([1], np.int32),
        "ple.ngram_size": 3,
        "ple.heads_per_ngram": heads // 2,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": 7,
        "ple.layer_multipliers": np.array([3**27, 5**19, 7**15], np.uint64),
        "ple.head_vocab_sizes": (shape.ngram_rows - np.arange(heads)).astype(np.uint64),
        "ple.head_offsets": (shape.ngram_rows * np.arange(heads)).astype(np.uint64),
    }


def gemma4_keys(shape: Shape) -> dict[str, Any]:
    halves = ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa")
    return dict.fromkeys(halves, shape.head_dim // 2) | {
        "rope.dimension_count": shape.head_dim,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "feed_forward_length": np.array(gemma4_widths(shape), np.int32),
        "attention.sliding_window_pattern": np.arange(1, shape.layers + 1) % shape.period > 0,
        "attention.shared_kv_layers": shape.shared_layers,
        "embedding_length_per_layer_input": shape.layer_input,
        "final_logit_softcapping": 30.0,
    }


def yarn_keys(factor: float, original_context: int) -> dict[str, Any]:
    keys = {"type": "yarn", "factor": factor, "original_context_length": original_context}
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def expert_shapes(shape: Shape) -> Shapes:
    hidden, size = shape.hidden, shape.expert_ffn
    one = {"ffn_gate": (size, hidden), "ffn_up": (size, hidden), "ffn_down": (hidden, size)}
    shapes: Shapes = {"ffn_gate_inp": (shape.experts, hidden)}
    shapes |= {f"{name}_exps": (shape.experts, *matrix) for name, matrix in one.items()}
    if shape.arch in HYBRIDS:
        shapes |= {f"{name}_shexp": matrix for name, matrix in one.items()}
        shapes["ffn_gate_inp_shexp"] = (1, hidden)
    return shapes


def family_keys(shape: Shape) -> dict[str, Any]:
    keys = delta_net_keys(shape) if shape.arch in HYBRIDS else {}
    if shape.experts:
        keys |= {"expert_count": shape.experts, "expert_used_count": shape.experts_used}
        keys["expert_feed_forward_length"] = shape.expert_ffn
    if shape.arch in HYBRIDS and shape.experts:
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
    if shape.arch in ENCODERS:
        keys |= {"attention.layer_norm_epsilon": 1e-12, "pooling_type": 1}
    if shape.arch in ("nomic-bert", "modern-bert", "gemma-embedding"):
        keys |= {"attention.causal": False, "rope.freq_base": 1000.0}
    if shape.arch == "modern-bert":
        keys |= {"attention.sliding_window_pattern": 3, "rope.freq_base_swa": 100.0}
    if shape.arch == "gemma-embedding":
        keys |= {"dense_2_feat_in": shape.hidden, "dense_2_feat_out": shape.ffn}
        keys |= {"dense_3_feat_in": shape.ffn, "dense_3_feat_out": shape.hidden}
    if shape.arch == "gpt-oss":
        keys |= yarn_keys(32.0, 4096) | {"rope.freq_base": 150000.0}
    if shape.arch == "mistral3":
        keys |= yarn_keys(16.0, 64) | {"rope.scaling.yarn_log_multiplier": 1.0}
        keys["attention.temperature_scale"] = 0.1
    if shape.arch == "gemma4":
        keys |= gemma4_keys(shape)
    if shape.arch == "qwen4exp":
        keys |= qwen4_keys(shape)
    return keys


def delta_net_shapes(shape: Shape) -> Shapes:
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
