"""Tiny Hugging Face models and PEFT adapters with seeded weights, in the published files' layouts.

Nothing here comes from rlx_run, so that the two cannot share a mistake.
"""

import json
import re

import numpy as np
import safetensors.numpy

HIDDEN, INNER, EXPERT, HEAD, VOCABULARY, LAYERS = 96, 80, 40, 24, 50, 3
COMMON = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
COMMON |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": HEAD}
COMMON |= {"vocab_size": VOCABULARY, "max_position_embeddings": 512, "rms_norm_eps": 1e-6}
COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": EXPERT}
SLIDING, FULL = "sliding_attention", "full_attention"
LONGROPE = {"type": "longrope", "short_factor": [1 + i / 20 for i in range(9)]}
LONGROPE["long_factor"] = [1 + i * i / 4 for i in range(9)]
GEMMA = {"sliding_window": 40, "query_pre_attn_scalar": 13}
GRANITE = {"embedding_multiplier": 12, "attention_multiplier": 0.11, "residual_multiplier": 0.263}
GRANITE |= {"logits_scaling": 4, "rms_norm_eps": 0.5}  # so large that its scaling shows
LINEAR = "linear_attention"
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA_NET |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
QWEN4 = DELTA_NET | {"layer_types": [LINEAR, FULL, LINEAR], "hc_count": 4, "hc_lowrank": 20}
QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 12}
QWEN4 |= {"indexer_budget": 40, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"}
QWEN4["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
}
QWEN4["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 1]}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 23}
NGRAMS |= {"split_ngram_parts": 4, "make_ngram_vocab_size_divisible_by": 128}
NGRAM_BUFFERS = {
    "layer_multipliers": [3**35, 5**24, 7**20],
    "ngram_heads_vocab_sizes": [23, 29, 31, 37],
    "ngram_heads_offsets": [0, 23, 52, 83],
}
GEMMA4 = {"model_type": "gemma4_text", "sliding_window": 40, "global_head_dim": 2 * HEAD}
GEMMA4 |= {"final_logit_softcapping": 30.0, "vocab_size_per_layer_input": VOCABULARY}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
GPT_OSS = {"model_type": "gpt_oss", "sliding_window": 40, "intermediate_size": 64}
GPT_OSS |= {"num_local_experts": 5, "num_experts_per_tok": 2, "swiglu_limit": 7.0}
GPT_OSS |= {"rope_theta": 150000, "rope_scaling": YARN | {"factor": 32.0, "truncate": False}}
GPT_OSS["rope_scaling"]["original_max_position_embeddings"] = 4096

CONFIGS = {
    "mistral": {"model_type": "mistral", "sliding_window": 40},
    "mistral with a full layer": {"model_type": "mistral", "sliding_window": 40}
    | {"layer_types": [FULL, SLIDING, SLIDING]},
    "mixtral": {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3 with a window": {"model_type": "qwen3", "use_sliding_window": True}
    | {"sliding_window": 33, "max_window_layers": 1},
    "qwen3moe": {"model_type": "qwen3_moe", "norm_topk_prob": True} | EXPERTS,
    "qwen3moe with a dense layer": {"model_type": "qwen3_moe", "mlp_only_layers": [1]} | EXPERTS,
    "qwen35moe": {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 56}
    | {"intermediate_size": None, "layer_types": [LINEAR, FULL, LINEAR]}
    | DELTA_NET
    | EXPERTS,
    "gemma3": {"model_type": "gemma3_text", "final_logit_softcapping": 3.0}
    | {"layer_types": [SLIDING, SLIDING, FULL]}
    | {
        "rope_parameters": {
            SLIDING: {"rope_type": "default", "rope_theta": 500.0},
            FULL: {"rope_type": "linear", "rope_theta": 1e5, "factor": 4.0},
        }
    }
    | GEMMA,
    "gemma3 with images": {"model_type": "gemma3_text", "sliding_window_pattern": 2}
    | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    | GEMMA,
    "phi3": {"model_type": "phi3", "sliding_window": 47},
    "phi3 with longrope": {"model_type": "phi3", "partial_rotary_factor": 0.75}
    | {"rope_scaling": LONGROPE, "original_max_position_embeddings": 64},
    "granite": {"model_type": "granite"} | GRANITE,
    "granite 4": {"model_type": "granitemoehybrid", "position_embedding_type": "rope"}
    | {
        "layer_types": ["attention"] * LAYERS,
        "num_local_experts": 0,
        "shared_intermediate_size": 56,
    }
    | {"mamba_n_heads": 4}
    | GRANITE,
    "qwen4exp": {
        "model_type": "qwen4_exp_text",
        "shared_expert_intermediate_size": 56,
        "intermediate_size": None,
    }
    | QWEN4
    | NGRAMS
    | EXPERTS,
    "qwen4 without experts": QWEN4 | {"model_type": "qwen4_text", "output_gate_type": "silu"},
    "gemma4": GEMMA4
    | {"num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL]}
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 8},
    "gemma4 with experts": GEMMA4
    | {"layer_types": [SLIDING, SLIDING, FULL], "hidden_size_per_layer_input": 0}
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "enable_moe_block": True}
    | {"num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": EXPERT},
    "gemma4 unified": GEMMA4
    | {
        "model_type": "gemma4_unified_text",
        "vocab_size_per_layer_input": None,
        "layer_types": [SLIDING, SLIDING, FULL],
    },
    "gpt-oss": GPT_OSS,
    "smollm3": {"model_type": "smollm3", "num_hidden_layers": 4, "tie_word_embeddings": False},
    "ministral3": {
        "model_type": "ministral3",
        "rope_parameters": YARN
        | {"rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 32}
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
    },
}


def gated(prefix, inner, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)
    return {f"{prefix}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def attention_shapes(config, layer):
    kind = config["model_type"]
    if config.get("layer_types", [FULL] * (layer + 1))[layer] == LINEAR:
        rows = {"qkv": 192, "z": 128, "a": 4, "b": 4}
        net = {f"in_proj_{name}.weight": (count, HIDDEN) for name, count in rows.items()}
        net |= {"conv1d.weight": (192, 1, 4), "A_log": 4, "dt_bias": 4, "norm.weight": 32}
        net["out_proj.weight"] = HIDDEN, 128
        return {f"linear_attn.{name}": shape for name, shape in net.items()}
    heads = (
        {"qkv": 8}
        if kind == "phi3"
        else {"q": 8 if "linear_key_head_dim" in config else 4, "k": 2, "v": 2}
    )
    size = HEAD
    if kind.startswith("gemma4") and config["layer_types"][layer] == FULL:
        size, heads = 2 * HEAD, {"q": 4, "k": 1} if config.get("attention_k_eq_v") else heads
    shapes = {f"{name}_proj.weight": (count * size, HIDDEN) for name, count in heads.items()}
    shapes["o_proj.weight"] = HIDDEN, 4 * size
    if kind.startswith(("qwen3", "qwen4", "gemma")):
        shapes |= {"q_norm.weight": size, "k_norm.weight": size}
    if kind.startswith("qwen4"):
        shapes["indexer.index_qk_proj.weight"] = 17 * 12, HIDDEN
        shapes |= {f"indexer.{name}_layernorm.weight": 12 for name in "qk"}
    if kind == "gpt_oss":
        shapes |= {name.replace("weight", "bias"): shape[0] for name, shape in shapes.items()}
        shapes["sinks"] = 4
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def feed_forward_shapes(config, layer):
    match config["model_type"]:
        case "phi3":
            return {
                "mlp.gate_up_proj.weight": (2 * INNER, HIDDEN),
                "mlp.down_proj.weight": (HIDDEN, INNER),
            }
        case "granitemoehybrid":
            shapes = {"shared_mlp.input_linear.weight": (2 * 56, HIDDEN)}
            shapes["shared_mlp.output_linear.weight"] = HIDDEN, 56
        case "mixtral":
            shapes = {"block_sparse_moe.gate.weight": (4, HIDDEN)}
            for expert in range(4):
                shapes |= gated(f"block_sparse_moe.experts.{expert}", INNER, ("w1", "w3", "w2"))
        case "qwen3_moe" if layer not in config.get("mlp_only_layers", ()):
            shapes = {"mlp.gate.weight": (7, HIDDEN)}
            for expert in range(7):
                shapes |= gated(f"mlp.experts.{expert}", EXPERT)
        case "gpt_oss":
            shapes = {"mlp.router.weight": (5, HIDDEN), "mlp.router.bias": 5}
            for name, shape in (("gate_up", (HIDDEN, 128)), ("down", (64, HIDDEN))):
                shapes[f"mlp.experts.{name}_proj"] = 5, *shape
                shapes[f"mlp.experts.{name}_proj_bias"] = 5, shape[1]
        case "gemma4_text" | "gemma4_unified_text":
            shapes = gemma4_shapes(config, layer)
        case "qwen3_5_moe_text" | "qwen4_exp_text":
            shapes = {"mlp.gate.weight": (7, HIDDEN), "mlp.shared_expert_gate.weight": (1, HIDDEN)}
            shapes["mlp.experts.gate_up_proj"] = 7, 2 * EXPERT, HIDDEN
            shapes["mlp.experts.down_proj"] = 7, HIDDEN, EXPERT
            shapes |= gated("mlp.shared_expert", 56)
        case _:
            shapes = gated("mlp", INNER)
    return shapes


def gemma4_shapes(config, layer):
    is_wide = layer >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    shapes = gated("mlp", INNER * (1 + is_wide)) | {"layer_scalar": 1}
    if size := config.get("hidden_size_per_layer_input"):
        shapes["per_layer_input_gate.weight"] = size, HIDDEN
        shapes["per_layer_projection.weight"] = HIDDEN, size
        shapes["post_per_layer_input_norm.weight"] = HIDDEN
    if config.get("enable_moe_block"):
        shapes |= {
            "router.proj.weight": (7, HIDDEN),
            "router.scale": HIDDEN,
            "router.per_expert_scale": 7,
        }
        shapes |= {
            "experts.gate_up_proj": (7, 2 * EXPERT, HIDDEN),
            "experts.down_proj": (7, HIDDEN, EXPERT),
        }
        for place, number in (("post", 1), ("post", 2), ("pre", 2)):
            shapes[f"{place}_feedforward_layernorm_{number}.weight"] = HIDDEN
    return shapes


def mixer_shapes(prefix, injects=True):
    shapes = {
        "hc_norm": 4 * HIDDEN,
        "input_mix_weight_down": (20, 4 * HIDDEN),
        "input_mix_weight_up": (4 * HIDDEN, 20),
    }
    shapes |= {"block_inject_weight": (4, 4 * HIDDEN)} if injects else {}
    return {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def outer_shapes(config):
    """Of what is particular to an architecture, and in no layer or only in the first."""
    if size := config.get("hidden_size_per_layer_input"):
        width = size * config["num_hidden_layers"]
        shapes = {"embed_tokens_per_layer": (VOCABULARY, width), "per_layer_projection_norm": size}
        shapes["per_layer_model_projection"] = width, HIDDEN
    elif "ple_layer_ids" in config:
        own = {
            "key_proj": (4 * HIDDEN, HIDDEN),
            "value_proj": (HIDDEN, HIDDEN),
            "conv1d": (4 * HIDDEN, 1, 4),
        }
        own |= {f"norm_{name}": 4 * HIDDEN for name in ("key", "query", "conv")}
        own |= {f"ple_embedding.ngram_embedding.shard_{n}": (32, HIDDEN // 4) for n in range(4)}
        shapes = {f"layers.0.ple.{name}": shape for name, shape in own.items()}
    else:
        shapes = {}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def write_folder(folder, name, draft_block=False):
    config = {key: v for key, v in (COMMON | CONFIGS[name]).items() if v is not None}
    is_gemma, has_streams = name.startswith("gemma"), name.startswith("qwen4")
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN)}
    shapes |= (
        mixer_shapes("model.hyper_connection_mixer", False)
        if has_streams
        else {"model.norm.weight": HIDDEN}
    )
    shapes |= {} if is_gemma else {"lm_head.weight": (VOCABULARY, HIDDEN)}
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * is_gemma]
    for layer in range(config["num_hidden_layers"]):
        own = {f"{norm}_layernorm.weight": HIDDEN for norm in norms}
        if has_streams:
            own = mixer_shapes("attn_hyper_connection") | mixer_shapes("mlp_hyper_connection")
        own |= attention_shapes(config, layer) | feed_forward_shapes(config, layer)
        shapes |= {f"model.layers.{layer}.{key}": shape for key, shape in own.items()}
    shapes |= outer_shapes(config)
    if draft_block:  # which is like layer 1, the one with attention
        own = {k: v for k, v in shapes.items() if k.startswith("model.layers.1.")}
        shapes |= {key.replace("model.layers.1.", "mtp.layers.0."): v for key, v in own.items()}
        shapes |= draft_shapes(has_streams)
    if "images" in name:
        vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = {"model_type": "gemma3", "text_config": config, "vision_config": vision}
        shapes = {f"language_model.{key}": shape for key, shape in shapes.items()}
        shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = 8
    rng = np.random.default_rng(0)
    stores_one = not name.startswith(
        ("gemma3", "qwen35", "qwen4")
    )  # these add 1 to a norm's weights

    def mean_of(key):
        if name.startswith("gemma4") and ("q_norm" in key or "scal" in key):
            return 0.2 if "q_norm" in key else 1  # It does not scale its scores.
        return float(("norm" in key and stores_one) or ".linear_attn.norm" in key)

    weights = {key: rng.normal(mean_of(key), 0.13, shape) for key, shape in shapes.items()}
    if "ple_layer_ids" in config:
        weights |= {
            f"model.layers.0.ple.ple_embedding.{k}": np.array(v) for k, v in NGRAM_BUFFERS.items()
        }
    for key in (key for key in weights if key.endswith("gate_up_proj_bias")):
        weights[key] *= 40  # so that some values are clamped
    return save(folder, "config.json", config, "model.safetensors", weights)


def draft_shapes(has_streams):
    shapes = {"mtp.pre_fc_norm_embedding.weight": HIDDEN}
    if not has_streams:
        shapes |= {"mtp.pre_fc_norm_hidden.weight": HIDDEN, "mtp.norm.weight": HIDDEN}
        return shapes | {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)}
    shapes |= {f"mtp.fc_{name}.weight": (HIDDEN, HIDDEN) for name in ("embedding", "hidden")}
    shapes["mtp.pre_fc_norm_hidden.weight"] = 4 * HIDDEN
    return shapes | mixer_shapes("mtp.hyper_connection_mixer", False)


def write_peft(folder, base, targets, rank=6, size=0.08, **config):
    """For each of the base's matrices whose module matches the pattern `targets`."""
    rng, weights = np.random.default_rng(1), {}
    with safetensors.safe_open(base / "model.safetensors", "numpy") as file:
        shapes = {key: file.get_slice(key).get_shape() for key in sorted(file.keys())}
    for key, shape in shapes.items():
        if re.fullmatch(targets, module := key.removesuffix(".weight")):
            rows, columns = shape[::-1] if "embed" in key else shape
            own = next(
                (r for end, r in config.get("rank_pattern", {}).items() if module.endswith(end)),
                rank,
            )
            name = "lora_embedding_{}" if "embed" in key else "lora_{}.weight"
            for half, part in (("A", (own, columns)), ("B", (rows, own))):
                weights[f"base_model.model.{module}.{name.format(half)}"] = rng.normal(
                    0, size, part
                )
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 10, "target_modules": targets} | config
    return save(folder, "adapter_config.json", config, "adapter_model.safetensors", weights)


def save(folder, config_name, config, weights_name, weights):
    folder.mkdir(exist_ok=True)
    (folder / config_name).write_text(json.dumps(config))
    singles = {
        key: values.astype("f4") if values.dtype.kind == "f" else values
        for key, values in weights.items()
    }
    safetensors.numpy.save_file(singles, folder / weights_name)
    return folder
