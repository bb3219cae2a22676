"""Tiny encoders with seeded weights, as sentence-transformers saves them."""

import json
import string

import numpy as np
import tokenizers

from support.folders import save

HIDDEN, INNER, LAYERS = 64, 48, 4
COMMON = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_hidden_layers": LAYERS}
COMMON |= {"num_attention_heads": 4, "vocab_size": 40, "pad_token_id": 1}
COMMON |= {"max_position_embeddings": 300}
MODERN = {"model_type": "modernbert", "local_attention": 16, "local_rope_theta": 50.0}
CONFIGS = {
    "mpnet": {"model_type": "mpnet"},
    "nomic": {"model_type": "nomic_bert", "n_positions": 8192, "rotary_emb_fraction": 1.0}
    | {"activation_function": "swiglu", "auto_map": {"AutoModel": "modeling.NomicBertModel"}},
    "modernbert": MODERN,
    "modernbert reranker": MODERN
    | {"num_labels": 1, "classifier_pooling": "mean"}
    | {"architectures": ["ModernBertForSequenceClassification"]},
    "embeddinggemma": {"model_type": "gemma3_text", "use_bidirectional_attention": True}
    | {"sliding_window": 16, "_sliding_window_pattern": 6, "head_dim": 16, "num_key_value_heads": 1}
    | {"layer_types": ["sliding_attention"] * 3 + ["full_attention"], "query_pre_attn_scalar": 16},
}
TANH, IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
DENSE = {"mpnet": [(24, TANH)], "embeddinggemma": [(96, IDENTITY), (32, IDENTITY)]}
SQUARE, UP, DOWN = (HIDDEN, HIDDEN), (INNER, HIDDEN), (HIDDEN, INNER)


def shapes_of(name):
    """Outside the layers, the start of a layer's names, and in each layer."""
    table = (40, HIDDEN)
    if name == "mpnet":
        outer = {"embeddings.word_embeddings": table, "embeddings.LayerNorm": HIDDEN}
        outer |= {
            "embeddings.position_embeddings": (300, HIDDEN),
            "encoder.relative_attention_bias": (32, 4),
        }
        own = {f"attention.attn.{part}": SQUARE for part in "qkvo"} | {
            "attention.LayerNorm": HIDDEN
        }
        return (
            outer,
            "encoder.layer",
            own | {"intermediate.dense": UP, "output.dense": DOWN, "output.LayerNorm": HIDDEN},
        )
    if name == "nomic":
        outer = {
            "embeddings.word_embeddings": table,
            "embeddings.token_type_embeddings": (2, HIDDEN),
            "emb_ln": HIDDEN,
        }
        own = {
            "attn.Wqkv": (3 * HIDDEN, HIDDEN),
            "attn.out_proj": SQUARE,
            "norm1": HIDDEN,
            "norm2": HIDDEN,
        }
        return outer, "encoder.layers", own | {"mlp.fc11": UP, "mlp.fc12": UP, "mlp.fc2": DOWN}
    if name == "embeddinggemma":
        norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        own = {f"{norm}_layernorm": HIDDEN for norm in norms}
        own |= {
            f"self_attn.{part}_proj": (16, HIDDEN) if part in "kv" else SQUARE for part in "qkvo"
        }
        own |= {"self_attn.q_norm": 16, "self_attn.k_norm": 16}
        own |= {"mlp.gate_proj": UP, "mlp.up_proj": UP, "mlp.down_proj": DOWN}
        return {"embed_tokens": table, "norm": HIDDEN}, "layers", own
    outer = {
        "model.embeddings.tok_embeddings": table,
        "model.embeddings.norm": HIDDEN,
        "model.final_norm": HIDDEN,
    }
    if "reranker" in name:
        outer |= {"head.dense": SQUARE, "head.norm": HIDDEN, "classifier": (1, HIDDEN)}
    own = {
        "attn_norm": HIDDEN,
        "attn.Wqkv": (3 * HIDDEN, HIDDEN),
        "attn.Wo": SQUARE,
        "mlp_norm": HIDDEN,
    }
    return outer, "model.layers", own | {"mlp.Wi": (2 * INNER, HIDDEN), "mlp.Wo": DOWN}


def write_encoder(folder, name):
    (outer, start, own), rng, weights = shapes_of(name), np.random.default_rng(0), {}
    shapes = outer | {f"{start}.{i}.{key}": one for i in range(LAYERS) for key, one in own.items()}
    shapes.pop("model.layers.0.attn_norm", None)
    for key, shape in shapes.items():
        is_norm = isinstance(shape, int)
        spread = 2 if "relative" in key else 0.15
        weights[f"{key}.weight"] = rng.normal(is_norm and "gemma" not in name, spread, shape)
        is_biased = name == "mpnet" and key.startswith(f"{start}.")
        if is_biased or key == "classifier" or (is_norm and name in ("mpnet", "nomic")):
            weights[f"{key}.bias"] = rng.normal(0, 0.15, shape if is_norm else shape[0])
    save(folder, "config.json", COMMON | CONFIGS[name], "model.safetensors", weights)
    write_tokenizer(folder)
    if "reranker" not in name:
        write_modules(folder, DENSE.get(name, []), rng)
    return folder


def write_tokenizer(folder):
    tokens = ["<s>", "<pad>", "</s>", "<unk>", *string.ascii_lowercase]
    made = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({t: i for i, t in enumerate(tokens)}, "<unk>")
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    made.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "pad_token": "<pad>",
        "model_max_length": 200,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_modules(folder, dense, rng):
    kinds, width = ["Transformer", "Pooling", *["Dense"] * len(dense), "Normalize"], HIDDEN
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    pooling = {"word_embedding_dimension": HIDDEN, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    for at, (size, activation) in enumerate(dense, 2):
        config = {
            "in_features": width,
            "out_features": size,
            "bias": activation == TANH,
            "activation_function": activation,
        }
        weights = {"linear.weight": rng.normal(0, 0.15, (size, width))}
        weights |= {"linear.bias": rng.normal(0, 0.15, size)} if config["bias"] else {}
        save(folder / f"{at}_Dense", "config.json", config, "model.safetensors", weights)
        width = size
