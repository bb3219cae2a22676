"""One model gives one result, however llama.cpp's converter or Ollama's lays out its GGUF."""

import base64
from dataclasses import replace

import numpy as np
import pytest
from layouts import ENCODERS
from random_models import HYBRID, SMALL, tensor_of, write_adapter, write_model
from support import ROOT, rewrite
from support.texts import random_texts

from rlx_run import RlxError, load
from rlx_run.checkpoint.base import Metadata, string_table
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.architectures import ARCHITECTURES, read_config

IDS = list(range(5, 60))
ALWAYS_FUSED = ("phi3", "nomic-bert", "modern-bert")
QKV = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
FUSED = QKV | {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}
VISION = {
    name: Tensor.of_floats("", np.ones((3, 2, 4, 4), np.float32))
    for name in ("v.patch_embedding.weight", "v.blk.0.attn_q.weight", "mm.input_projection.weight")
}


def result(path, **options):
    runner = load(path, **options)
    return runner.embed(["some words"]) if runner.config.pooling else runner.prefill(IDS)


def joined(parts):
    """Their rows, one matrix after the other, within each expert."""
    first = parts[0]
    if first.name.endswith(".bias"):
        return Tensor.of_floats("", np.hstack([part.floats() for part in parts]))
    rows = [part.read(0, part.rows).reshape(*part.shape[:-1], -1) for part in parts]
    data = np.concatenate(rows, axis=-2)
    shape = (*data.shape[:-1], first.shape[-1])
    return tensor_of("", first.type, shape, data.reshape(-1, data.shape[-1]))


def fused(path, layers=range(9), keys=None):
    tensors, changes = read_gguf(path).read_tensors(), {}
    for layer in layers:
        for whole, parts in FUSED.items():
            for ending in ("weight", "bias"):
                names = [f"blk.{layer}.{part}.{ending}" for part in parts]
                if tensors.keys() >= set(names):
                    changes |= dict.fromkeys(names)
                    changes[f"blk.{layer}.{whole}.{ending}"] = joined([tensors[n] for n in names])
    assert changes
    return rewrite(path, path.with_name("fused.gguf"), keys, changes)


@pytest.mark.parametrize("layers", [range(9), [1]], ids=["every layer", "one layer"])
@pytest.mark.parametrize("arch", [arch for arch in ARCHITECTURES if arch not in ALWAYS_FUSED])
def test_fused_tensors(tmp_path, arch, layers):
    path = write_model(tmp_path / "m.gguf", "Q8_0", replace(SMALL[arch], hadamard_block=0))
    assert np.array_equal(result(fused(path, layers)), result(path))


def test_phi3_with_split_tensors(tmp_path):
    path, changes = write_model(tmp_path / "m.gguf", "F32", SMALL["phi3"]), {}
    tensors = read_gguf(path).read_tensors()
    cuts = {"attn_qkv": (QKV["attn_qkv"], [256, 320]), "ffn_up": (("ffn_gate", "ffn_up"), [512])}
    for whole, (parts, at) in cuts.items():
        changes[name := f"blk.0.{whole}.weight"] = None
        for part, rows in zip(parts, np.split(tensors[name].floats(), at), strict=True):
            changes[f"blk.0.{part}.weight"] = Tensor.of_floats("", rows)
    assert np.array_equal(result(rewrite(path, tmp_path / "x.gguf", {}, changes)), result(path))


def test_a_fused_matrix_that_is_rotated_adapted_or_left_in_its_file(tmp_path):
    """llama.cpp's converter fuses a model's matrices, but not an adapter's."""
    path = write_model(tmp_path / "m.gguf", "Q2_0", HYBRID)
    lora = write_adapter(tmp_path / "a.gguf", HYBRID, only="attn_|ssm_(alpha|beta)")
    key = "prism.hadamard.weight_names"
    names = {name.decode() for name in read_gguf(path).metadata[key]}
    names &= read_gguf(fused(path)).shapes().keys()
    names |= {f"blk.{i}.attn_qkv{'_gate' * (i != 3)}.weight" for i in range(5)}
    other = fused(path, keys={key: string_table(names)})
    expected = result(path, lora=lora)
    assert not np.allclose(expected, result(path), atol=0.01)
    assert np.array_equal(result(other, lora=lora), expected)
    assert np.array_equal(result(other, lora=lora, max_memory_gb=0.2, max_seq=10**6), expected)


def test_quantizing_spares_fused_gates_as_it_does_split_ones(tmp_path):
    path = write_model(tmp_path / "m.gguf", "F32", replace(HYBRID, hadamard_block=0))
    assert np.array_equal(result(fused(path), quantize="Q4_0"), result(path, quantize="Q4_0"))


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("attn_qkv.weight", (384, 256), "both blk.0.attn_qkv and its part blk.0.attn_q.weight"),
        ("attn_qkv.bias", (384,), "both blk.0.attn_qkv and its part blk.0.attn_q.bias"),
        ("attn_qkv.weight", (380, 256), r"implies \[384, 256\]"),
        ("ffn_gate_up.weight", (1024, 256), "ffn_gate_up.weight is not supported"),
    ],
)
def test_a_doubtful_fused_tensor_is_refused(tmp_path, name, shape, cause):
    path = write_model(tmp_path / "m.gguf", "Q1_0", SMALL["qwen2"])
    extra = {f"blk.0.{name}": Tensor.of_floats("", np.ones(shape, np.float32))}
    with pytest.raises(RlxError, match=cause):
        load(rewrite(path, tmp_path / "x.gguf", {}, extra))


def with_keys(path, keys, tensors=None, **others):
    arch = read_gguf(path).architecture
    prefixed = {f"{arch}.{key}": value for key, value in keys.items()}
    return rewrite(path, path.with_name(f"other-{path.name}"), prefixed | others, tensors)


@pytest.mark.parametrize("arch", ["qwen35", "qwen35moe"])
def test_ollamas_qwen35(cli, tmp_path, arch):
    path = write_model(tmp_path / "m.gguf", "Q8_0", replace(SMALL[arch], hadamard_block=0))
    sections = np.array([11, 11, 10], np.int32)
    keys = dict.fromkeys(("mrope_sections", "rope.mrope_section"), sections) | {
        "rope.dimension_sections": sections,
        "rope.mrope_interleaved": True,
        "attention.head_count_kv": np.array([0, 0, 0, 2, 0], np.uint32),
        "full_attention_interval": 2,  # which the list overrides
        "ssm.v_head_reordered": True,
        "vision.block_count": 24,
        "vision.image_mean": np.full(3, 0.5, np.float32),
        **dict.fromkeys(("image_token_id", "vision_start_token_id", "vision_end_token_id"), 7),
    }
    if arch == "qwen35moe":
        keys |= {"feed_forward_length": 0, "norm_top_k_prob": True}
    tensors = VISION | {"mtp.fc.weight": VISION["v.patch_embedding.weight"]}
    for name, tensor in read_gguf(path).read_tensors().items():
        if name.endswith("ssm_dt.bias"):
            tensors |= {name: None, name.removesuffix(".bias"): tensor}
    ollamas = with_keys(path, keys, tensors)
    assert cli("convert", ollamas, "-o", tmp_path / "converted.gguf").status == 0
    for file in (ollamas, tmp_path / "converted.gguf"):
        assert np.array_equal(result(file), result(path))


@pytest.mark.parametrize(
    ("layers", "keys", "factor"),
    [
        (26, {"rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}, 1.0),
        (34, {"attention.layer_norm_rms_epsilon": None, "vision.block_count": 27}, 8.0),
    ],
    ids=["1B", "4B"],
)
def test_ollamas_gemma3(tmp_path, layers, keys, factor):
    """The right values are those of Google's configs. Ollama's 1B states a cap that it has not."""
    shape = replace(SMALL["gemma3"], layers=layers, hidden=32, ffn=32, heads=2)
    absent = dict.fromkeys(("attention.sliding_window_pattern", "final_logit_softcapping"))
    path = with_keys(write_model(tmp_path / "m.gguf", "F32", shape), absent)
    keys = keys | {"rope.freq_base": None, "final_logit_softcapping": 30.0 if factor == 1 else None}
    ours = result(with_keys(path, keys, VISION))
    assert np.array_equal(ours, result(with_keys(path, {"rope.scaling.factor": factor})))


def test_the_vocabulary_and_template_of_ollamas_gemma3(tmp_path):
    import sentencepiece

    added = ["<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<s>", "</s>"]
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter((ROOT / "LICENSE").read_text().splitlines()),
            model_writer=file, model_type="bpe", vocab_size=400, byte_fallback=True,
            add_dummy_prefix=False, remove_extra_whitespaces=False, user_defined_symbols=added,
            normalization_rule_name="identity", minloglevel=2, eos_piece="<eos>", bos_piece="<bos>",
        )  # fmt: skip
    original = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    ids = list(range(400))
    types = np.select(
        [original.IsUnknown(ids), original.IsControl(ids), original.IsByte(ids)], [2, 3, 6], 1
    )
    vocabulary = {
        "model": "llama",
        "merges": None,
        "tokens": string_table([*original.IdToPiece(ids), "<image_soft_token>"]),
        "scores": np.array([*original.GetScore(ids), -1000], np.float32),
        "token_type": np.array([*types, 4], np.int32),
        "eos_token_id": original.eos_id(),
    }
    path = write_model(tmp_path / "m.gguf", "Q1_0", replace(SMALL["gemma3"], vocab=400))
    keys = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    runner = load(with_keys(path, {"mm.tokens_per_image": 256}, **keys))
    assert runner.tokenizer.end_ids == {original.eos_id(), original.PieceToId("<end_of_turn>")}
    for text in ["if a:\n\n\n       <s>the</s>  the   Software", *random_texts(300)]:
        assert runner.tokenizer.encode(text) == original.encode(text), text
    turns = {"system": "S", "user": " U ", "assistant": "A"}
    messages = [{"role": role, "content": turns[role]} for role in (*turns, "user")]
    expected = (
        "<start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
        "<start_of_turn>user\nU<end_of_turn>\n<start_of_turn>model\n"
    )
    prompt = runner.chat(messages, max_tokens=0).prompt_token_ids
    assert prompt == [original.bos_id(), *original.encode(expected)]


def test_ollamas_names_for_settings_are_followed(tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL["qwen3moe"])
    expected = result(with_keys(path, {"expert_weights_norm": False}))
    keys = {"norm_top_k_prob": False, "expert_feed_forward_length": None}
    assert np.array_equal(result(with_keys(path, keys)), expected)
    assert not np.allclose(result(path), expected, atol=0.01)

    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL["bert"])
    assert np.linalg.norm(result(with_keys(path, {"normalize_embeddings": False}))) > 2
    key, table = "tokenizer.ggml.precompiled_charsmap", bytes(range(256))
    path = with_keys(path, {}, **{key: string_table(base64.b64encode(table).decode())})
    assert read_gguf(path).metadata[key].tobytes() == table


def test_a_setting_that_is_listed_for_each_layer(cli, tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL["llama"])
    sizes = {"attention.head_count": 8, "attention.head_count_kv": 2, "feed_forward_length": 512}
    lists = {key: np.array([size, size], np.int32) for key, size in sizes.items()}
    assert np.array_equal(result(with_keys(path, lists)), result(path))
    for heads, words in (([2, 4], "shape"), ([2, 0], "for each layer"), ([2, 3], "cannot share")):
        other = with_keys(path, {"attention.head_count_kv": np.array(heads, np.int32)})
        cli("run", other, "x").refused(1, words)
    other = with_keys(path, {"attention.key_length": np.array([32, 64], np.int32)})
    cli("run", other, "x").refused(1, "key_length differs between layers")


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_layers_may_differ_in_size(tmp_path, device):
    """Repeating a KV head, or adding neurons that are zero, leaves a layer's function as it was."""
    path = write_model(tmp_path / "m.gguf", "F32", SMALL["llama"])
    old = {name: tensor.floats() for name, tensor in read_gguf(path).read_tensors().items()}
    new = {
        name: old[name].reshape(2, 32, 256).repeat(2, axis=0).reshape(128, 256)
        for name in ("blk.1.attn_k.weight", "blk.1.attn_v.weight")
    }
    new |= {
        f"blk.0.ffn_{n}.weight": np.pad(old[f"blk.0.ffn_{n}.weight"], ((0, 64), (0, 0)))
        for n in ("gate", "up")
    }
    new["blk.0.ffn_down.weight"] = np.pad(old["blk.0.ffn_down.weight"], ((0, 0), (0, 64)))
    sizes = {"attention.head_count_kv": [2, 4], "feed_forward_length": [576, 512]}
    keys = {key: np.array(values, np.int32) for key, values in sizes.items()}
    uneven = with_keys(path, keys, {name: Tensor.of_floats(name, x) for name, x in new.items()})
    logits = [load(one, device=device).prefill(range(70)) for one in (path, uneven)]
    assert np.allclose(*logits, atol=2e-3)


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("llama", {"expert_count": 0, "expert_used_count": 0, "rope.scaling.finetuned": True}),
        ("llama", {"tensor_data_layout": "Meta AI original pth", "attention.head_dim": 32}),
        ("qwen2", {"use_parallel_residual": True, "split.count": 1, "quantize.imatrix.file": "x"}),
        ("qwen3moe", {"expert_shared_feed_forward_length": 0, "expert_gating_func": 1}),
        ("phi3", {"attention.sliding_window": 0, "rope.scaling.original_context_length": 4096}),
        ("bert", {"classifier.activation": "tanh", "hidden_activation": "gelu"}),
        ("bert", {"attention.causal": False, "classifier.output_labels": string_table(["A"])}),
    ],
)
def test_harmless_keys_that_converters_write(tmp_path, arch, keys):
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL[arch])
    assert np.array_equal(result(with_keys(path, keys)), result(path))


@pytest.mark.parametrize(
    ("arch", "key", "value"),
    [
        ("llama", "attention.temperature_scale", 0.1),
        ("llama", "a_later_invention", False),
        ("qwen3", "rope.freq_base_swa", 100.0),
        ("qwen35", "ssm.v_head_reordered", False),
        ("gemma3", "rope.scaling.beta_fast", 64.0),
        ("qwen3", "rope.scaling.yarn_truncate", False),
        ("llama", "hidden_activation", "gelu"),
        ("bert", "classifier.activation", "gelu"),
        ("bert", "rope.freq_base", 1000.0),
        ("bert", "attention.sliding_window", 8),
        ("bert", "pooling_type", None),
        ("bert", "pooling_type", 0),
    ],
)
def test_any_other_key_is_refused(cli, tmp_path, arch, key, value):
    path = with_keys(write_model(tmp_path / "m.gguf", "Q1_0", SMALL[arch]), {key: value})
    assert f"{arch}.{key}" in cli("inspect", path, "--json").json["problem"]


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_each_key_that_an_architecture_claims_is_read(tmp_path, arch):
    shape = SMALL[arch] if arch in ENCODERS else replace(SMALL[arch], window=40)
    checkpoint, asked = read_gguf(write_model(tmp_path / "m.gguf", "Q1_0", shape)), set()

    class Watched(Metadata):
        def get(self, key):
            asked.add(key.removeprefix(f"{arch}."))
            return super().get(key)

    watched = Watched(checkpoint.path, checkpoint.metadata)
    config = read_config(replace(checkpoint, metadata=watched))
    unread = set(config.KEYS) - asked - {"vocab_size", "ssm."}  # A shape overrides the first.
    assert unread == {key for key in unread if key.startswith("expert_") and not shape.experts}


def test_a_reranker_without_its_pooler_is_refused(tmp_path):
    """llama.cpp's converter used to drop a BERT's, and the scores would be wrong."""
    head = {"cls.output.weight": Tensor.of_floats("", np.ones(256, np.float32))}
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL["bert"])
    with pytest.raises(RlxError, match="lacks its pooler"):
        load(with_keys(path, {"pooling_type": None}, head))
    head["cls.weight"] = Tensor.of_floats("", np.zeros((256, 256), np.float32))
    (ranked,) = load(with_keys(path, {"pooling_type": None}, head)).rerank("a", ["b"])
    assert ranked["relevance_score"] == 0.5


def test_an_adapters_unknown_key_is_refused(cli, tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q1_0")
    lora = write_adapter(tmp_path / "a.gguf", SMALL["qwen3"])
    lora = rewrite(lora, tmp_path / "b.gguf", {"adapter.lora.prompt_prefix": "Query: "})
    cli("run", path, "x", "--lora", lora).refused(1, "adapter.lora.prompt_prefix")
