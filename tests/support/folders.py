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
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "intermediate_size": None}
    | {"linear_key_head_dim": 16, "linear_value_head_dim": 32}
    | {"layer_types": ["linear_attention", FULL, "linear_attention"]}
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
}


def gated(prefix, inner, names=("gate_proj", "up_proj", "down_proj")):
    shapes = (inner, HIDDEN), (inner, HIDDEN), (HIDDEN, inner)
    return {f"{prefix}.{name}.weight": shape for name, shape in zip(names, shapes, strict=True)}


def attention_shapes(config, layer):
    kind = config["model_type"]
    if config.get("layer_types", [FULL] * LAYERS)[layer] == "linear_attention":
        rows = {"qkv": 192, "z": 128, "a": 4, "b": 4}
        net = {f"in_proj_{name}.weight": (count, HIDDEN) for name, count in rows.items()}
        net |= {"conv1d.weight": (192, 1, 4), "A_log": 4, "dt_bias": 4, "norm.weight": 32}
        net["out_proj.weight"] = HIDDEN, 128
        return {f"linear_attn.{name}": shape for name, shape in net.items()}
    heads = {"qkv": 8} if kind == "phi3" else {"q": 8 if "3_5" in kind else 4, "k": 2, "v": 2}
    shapes = {f"{name}_proj.weight": (count * HEAD, HIDDEN) for name, count in heads.items()}
    shapes["o_proj.weight"] = HIDDEN, 4 * HEAD
    if kind.startswith(("qwen3", "gemma3")):
        shapes |= {"q_norm.weight": HEAD, "k_norm.weight": HEAD}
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
        case "qwen3_5_moe_text":
            shapes = {"mlp.gate.weight": (7, HIDDEN), "mlp.shared_expert_gate.weight": (1, HIDDEN)}
            shapes["mlp.experts.gate_up_proj"] = 7, 2 * EXPERT, HIDDEN
            shapes["mlp.experts.down_proj"] = 7, HIDDEN, EXPERT
            shapes |= gated("mlp.shared_expert", 56)
        case _:
            shapes = gated("mlp", INNER)
    return shapes


def write_folder(folder, name, draft_block=False):
    config = {key: v for key, v in (COMMON | CONFIGS[name]).items() if v is not None}
    is_gemma = name.startswith("gemma3")
    shapes = {"model.embed_tokens.weight": (VOCABULARY, HIDDEN), "model.norm.weight": HIDDEN}
    shapes |= {} if is_gemma else {"lm_head.weight": (VOCABULARY, HIDDEN)}
    norms = ["input", "post_attention", *["pre_feedforward", "post_feedforward"] * is_gemma]
    for layer in range(LAYERS):
        own = {f"{norm}_layernorm.weight": HIDDEN for norm in norms}
        own |= attention_shapes(config, layer) | feed_forward_shapes(config, layer)
        shapes |= {f"model.layers.{layer}.{key}": shape for key, shape in own.items()}
    if draft_block:  # which is like layer 1, the one with attention
        own = {k: v for k, v in shapes.items() if k.startswith("model.layers.1.")}
        shapes |= {key.replace("model.layers.1.", "mtp.layers.0."): v for key, v in own.items()}
        norms = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        shapes |= {f"mtp.{norm}.weight": HIDDEN for norm in norms}
        shapes["mtp.fc.weight"] = HIDDEN, 2 * HIDDEN
    if "images" in name:
        vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = {"model_type": "gemma3", "text_config": config, "vision_config": vision}
        shapes = {f"language_model.{key}": shape for key, shape in shapes.items()}
        shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = 8
    rng = np.random.default_rng(0)
    stores_one = not (is_gemma or name == "qwen35moe")  # these add 1 to a norm's weights
    weights = {
        key: rng.normal(
            float(("norm" in key and stores_one) or ".linear_attn.norm" in key), 0.13, shape
        )
        for key, shape in shapes.items()
    }
    return save(folder, "config.json", config, "model.safetensors", weights)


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
    singles = {key: values.astype("f4") for key, values in weights.items()}
    safetensors.numpy.save_file(singles, folder / weights_name)
    return folder
