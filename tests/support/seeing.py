"""Tiny models that see, as Hugging Face folders; pictures for them; and what Transformers says."""

import json
import string
from importlib import import_module

import numpy as np
import safetensors.numpy
from PIL import Image, ImageDraw

from support.folders import HIDDEN, save, write_folder

WIDTH, INNER, PATCH = 48, 72, 4
LETTERS = [*string.ascii_lowercase, "Ġ", "Ċ", "?"]
QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
GEMMA_TOKENS = ["<|image>", "<|image|>", "<image|>"]
START, IMAGE, END = 40, 41, 42
TEMPLATE = (
    "{% for m in messages %}<s>{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}<s>"
)
# For each, its language model among those of folders.py, and its `model_type`.
SEEING = {
    "qwen35": ("qwen35moe", "qwen3_5_moe"),
    "qwen4": ("qwen4exp", "qwen4_exp"),
    "gemma4": ("gemma4", "gemma4"),
    "gemma4 that sees ahead": ("gemma4 with experts", "gemma4"),
}


def picture(width, height, seed=0):
    """Blocks of colour, made without any arithmetic that could differ between machines."""
    draw, image = np.random.default_rng(seed), Image.new("RGB", (width, height), "white")
    for _ in range(12):
        xs, ys = (sorted(draw.integers(0, side, 2).tolist()) for side in (width, height))
        colour = tuple(draw.integers(0, 256, 3).tolist())
        ImageDraw.Draw(image).rectangle((xs[0], ys[0], xs[1], ys[1]), colour)
    return image


def with_biases(shapes):
    weights = {f"{name}.weight": shape for name, shape in shapes.items()}
    return weights | {f"{name}.bias": np.ravel(shape)[0] for name, shape in shapes.items()}


def qwen_parts():
    vision = {"depth": 2, "hidden_size": WIDTH, "intermediate_size": INNER, "num_heads": 2}
    vision |= {"patch_size": PATCH, "out_hidden_size": HIDDEN, "num_position_embeddings": 49}
    shapes = {"patch_embed.proj": (WIDTH, 3, 2, PATCH, PATCH), "merger.norm": WIDTH}
    shapes |= {"merger.linear_fc1": (4 * WIDTH,) * 2, "merger.linear_fc2": (HIDDEN, 4 * WIDTH)}
    block = {"norm1": WIDTH, "norm2": WIDTH, "attn.qkv": (3 * WIDTH, WIDTH)}
    block |= {"attn.proj": (WIDTH, WIDTH), "mlp.linear_fc1": (INNER, WIDTH)}
    block |= {"mlp.linear_fc2": (WIDTH, INNER)}
    shapes |= {f"blocks.{at}.{name}": shape for at in (0, 1) for name, shape in block.items()}
    shapes = with_biases(shapes) | {"pos_embed.weight": (49, WIDTH)}
    config = {"vision_config": vision, "vision_start_token_id": START, "vision_end_token_id": END}
    processor = {"patch_size": PATCH, "size": {"shortest_edge": 256, "longest_edge": 70 * 64}}
    processor |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
    return config, {f"model.visual.{name}": shape for name, shape in shapes.items()}, processor


def gemma_parts(is_large):
    """The small published models have limits, and the large ones standardize."""
    vision = {"num_hidden_layers": 2, "hidden_size": WIDTH, "intermediate_size": INNER}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": WIDTH // 2}
    vision |= {"patch_size": PATCH, "position_embedding_size": 256}
    vision |= {"use_clipped_linears": not is_large, "standardize": is_large}
    matrices = {f"self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"}
    matrices |= {f"mlp.{part}_proj": (INNER, WIDTH) for part in ("gate", "up")}
    matrices |= {"mlp.down_proj": (WIDTH, INNER)}
    block = {f"{name}.linear.weight": shape for name, shape in matrices.items()}
    limits = [] if is_large else ["input_min", "input_max", "output_min", "output_max"]
    block |= {f"{name}.{limit}": () for name in matrices for limit in limits}
    norms = ("input", "post_attention", "pre_feedforward", "post_feedforward")
    block |= {f"{name}_layernorm.weight": WIDTH for name in norms}
    block |= {f"self_attn.{part}_norm.weight": WIDTH // 2 for part in "qk"}
    shapes = {
        f"encoder.layers.{at}.{name}": shape for at in (0, 1) for name, shape in block.items()
    }
    shapes["patch_embedder.input_proj.weight"] = WIDTH, 3 * PATCH**2
    shapes["patch_embedder.position_embedding_table"] = 2, 256, WIDTH
    shapes |= dict.fromkeys(("std_bias", "std_scale") if is_large else (), WIDTH)
    shapes = {f"model.vision_tower.{name}": shape for name, shape in shapes.items()}
    shapes["model.embed_vision.embedding_projection.weight"] = HIDDEN, WIDTH
    config = {"vision_config": vision, "boi_token_id": START, "eoi_token_id": END}
    return config, shapes, {"patch_size": PATCH, "max_soft_tokens": 70}


def write_seeing_folder(folder, name):
    language, model_type = SEEING[name]
    text = json.loads((write_folder(folder, language) / "config.json").read_text())
    weights = safetensors.numpy.load((folder / "model.safetensors").read_bytes())
    weights = {key.replace("model.", "model.language_model.", 1): x for key, x in weights.items()}
    is_qwen = name.startswith("qwen")
    config, shapes, processor = qwen_parts() if is_qwen else gemma_parts("ahead" in name)
    if "ahead" in name:
        text["use_bidirectional_attention"] = "vision"
    draw = np.random.default_rng(1)
    for key, shape in shapes.items():
        means = {"_min": -1.5, "_max": 1.5, "q_norm": 0.3, "norm": 1, "std_scale": 1}
        mean = next((x for part, x in means.items() if part in key and "bias" not in key), 0)
        weights[key] = np.asarray(draw.normal(mean, 0.13, shape))
    config |= {"model_type": model_type, "text_config": text, "image_token_id": IMAGE}
    save(folder, "config.json", config, "model.safetensors", weights)

    tokens = QWEN_TOKENS if is_qwen else GEMMA_TOKENS
    spare = [f"<{number}>" for number in range(50)]
    names = ["<pad>", "<s>", "</s>", *LETTERS, "zz", *spare[33:START], *tokens, *spare[END + 1 :]]
    added = [{"id": i, "content": x, "special": True} for i, x in enumerate(names) if "<" in x]
    splitter = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    model = {"type": "BPE", "vocab": {x: i for i, x in enumerate(names)}, "merges": ["z z"]}
    template = TEMPLATE.replace("PICTURE", "".join(tokens) if is_qwen else tokens[1])
    for file, content in {
        "tokenizer.json": {"added_tokens": added, "pre_tokenizer": splitter, "model": model},
        "tokenizer_config.json": {"chat_template": template, "eos_token": "</s>"},
        "preprocessor_config.json": processor,
    }.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def transformers_answer(folder, parts, following):
    """The ids of a turn of texts and pictures, and the logits from its end through `following`."""
    torch, transformers = import_module("torch"), import_module("transformers")
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager"
    )
    assert not report["missing_keys"]
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    pictures = [part for part in parts if not isinstance(part, str)]
    if "size" in settings:
        inputs = transformers.Qwen2VLImageProcessorPil(**settings)(pictures, return_tensors="pt")
        counts = iter((inputs["image_grid_thw"].prod(1) // 4).tolist())
    else:
        inputs = transformers.Gemma4ImageProcessorPil(**settings)(pictures, return_tensors="pt")
        counts = map(int, inputs.pop("num_soft_tokens_per_image"))
    ids = [1]
    for part in parts:
        if isinstance(part, str):
            ids += [3 + LETTERS.index(letter) for letter in part.replace(" ", "Ġ")]
        else:
            ids += [START, *[IMAGE] * next(counts), END]
    whole = torch.tensor([[*ids, 2, 1, *following]])
    with torch.no_grad():
        logits = model(input_ids=whole, mm_token_type_ids=(whole == IMAGE).int(), **inputs).logits
    return [*ids, 2, 1], logits[0, len(ids) + 1 :]
