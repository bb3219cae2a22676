"""Each setting in a Hugging Face folder is followed as its library does, harmless, or refused."""

import json
import shutil

import numpy as np
import pytest
from support import (
    LLAMA2,
    MINILM,
    QWEN2,
    QWEN35,
    SHARED,
    edit_json,
    link_or_copy,
    needs_shared,
    rewrite,
)
from support.folders import write_folder, write_peft
from support.texts import random_texts, tokenizer_of
from support.vectors import TEXTS, ask_sentence_transformers, ids_of, unpacked

from rlx_run import RlxError, load

ATTENTION = r".*self_attn\.\w+_proj"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def add_to(path, settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


def linked_copy(source, folder):
    """Its small files may be changed."""

    def copy(file, target):
        is_weights = str(file).endswith(".safetensors")
        return (link_or_copy if is_weights else shutil.copy)(file, target)

    return shutil.copytree(source, folder, copy_function=copy)


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="needs the text-peers extra")


@pytest.fixture
def encoder(download, tmp_path):
    return linked_copy(download(MINILM), tmp_path / "encoder")


@pytest.fixture
def adapter(tmp_path):
    return write_peft(tmp_path / "adapter", QWEN2, ATTENTION)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("config.json", {"attention_multiplier": 0.5}),
        ("config.json", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("config.json", {"final_logit_softcapping": 30.0}),  # which only Gemma follows
        ("config.json", {"no_rope_layers": [1, 0]}),
        ("config.json", {"layer_types": ["chunked_attention", "full_attention"]}),
        ("generation_config.json", {"begin_suppress_tokens": [7]}),
        ("generation_config.json", {"stop_strings": ["no token"]}),
        ("tokenizer_config.json", {"do_lower_case": True}),
        ("tokenizer_config.json", {"add_prefix_space": True}),  # in Qwen's class
        ("tokenizer.json", {"post_processor": {"type": "RobertaProcessing"}}),
        ("tokenizer.json", {"decoder": {"type": "WordPiece"}}),
        ("tokenizer.json", {"normalizer": {"type": "NFKC"}}),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(cli, folder, file, settings):
    add_to(folder / file, settings)
    cli("run", "-w", folder, "-p", "x").refused(1, file, *settings)


def test_nested_settings_are_checked_too(cli, folder, tmp_path):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    edit_json(folder / "tokenizer.json", model=model | {"dropout": 0.1})
    cli("tokenize", "-w", folder, "-p", "x").refused(1, "dropout")
    edit_json(folder / "config.json", rope_parameters=YARN | {"llama_4_scaling_beta": 0.1})
    cli("run", "-w", folder, "-p", "x").refused(1, "llama_4_scaling_beta")
    hybrid = shutil.copytree(QWEN35, tmp_path / "hybrid")
    text = json.loads((hybrid / "config.json").read_text())["text_config"]
    for change in ({"attn_output_gate": False}, {"output_gate_type": "sigmoid"}):
        edit_json(hybrid / "config.json", text_config=text | change)
        cli("run", "-w", hybrid, "-p", "x").refused(1, *change)


# From the published files of these families, and of unsloth's and other people's copies.
@pytest.mark.parametrize(
    ("name", "notes"),
    [
        ("mistral", {"pretraining_tp": 1, "is_llama_config": True, "rope_interleaved": False}),
        ("mistral", {"transformers.js_config": {"kv_cache_dtype": {}}, "max_sequence_length": 9}),
        ("mixtral", {"router_aux_loss_coef": 0.02, "_name_or_path": "a/b", "use_cache": True}),
        ("qwen3moe", {"use_qk_norm": True, "qkv_bias": False, "decoder_sparse_step": 1}),
        ("qwen35moe", {"attn_output_gate": True, "output_gate_type": "swish"}),
        ("qwen35moe", {"mamba_ssm_dtype": "float32", "mtp_num_hidden_layers": 1}),
        ("gemma3", {"cache_implementation": "hybrid", "_sliding_window_pattern": 6}),
        ("gemma3 with images", {"boi_token_index": 255999, "mm_tokens_per_image": 256}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "auto_map": {"AutoConfig": "a.B"}}),
        ("phi3", {"unsloth_fixed": True, "unsloth_version": "2026.3.3", "model_name": "a/b"}),
    ],
)
def test_what_publishers_note_in_a_config_is_harmless(tmp_path, name, notes):
    expected = load(write_folder(tmp_path, name)).config
    add_to(tmp_path / "config.json", notes)
    assert load(tmp_path).config == expected


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_scaling": YARN | {"rope_theta": 500.0}},
        {"rope_scaling": YARN | {"factor": None}},
        {"rope_scaling": YARN, "original_max_position_embeddings": 32},
        {},
    ],
    ids=["base", "no factor", "outer context", "no window"],
)
def test_a_config_is_completed_as_in_transformers(transformers, tmp_path, stated):
    config = json.loads((path := write_folder(tmp_path, "mistral") / "config.json").read_text())
    del config["sliding_window"]
    path.write_text(json.dumps(config | {"max_position_embeddings": 8192} | stated))
    theirs, ours = transformers.AutoConfig.from_pretrained(tmp_path), load(tmp_path).config
    theirs.standardize_rope_params()
    rope = theirs.rope_parameters
    original = rope.get("original_max_position_embeddings", 8192)
    assert (ours.rope.base, ours.rope.original_context) == (rope["rope_theta"], original)
    assert ours.rope.factor == (rope.get("factor") or 8192 / original)
    assert ours.sliding_window == theirs.sliding_window


def test_a_model_may_ask_for_no_sampling_and_name_a_stop(folder):
    stated = {"do_sample": False, "temperature": 0.6, "stop_strings": "<|im_start|>"}
    add_to(folder / "generation_config.json", stated | {"max_new_tokens": 2048})
    runner = load(folder)
    assert runner.with_recommended({}) == {"temperature": 0}
    assert runner.tokenizer.id_of("<|im_start|>") in runner.tokenizer.end_ids


def test_a_padding_token_needs_no_row(folder):
    added = {315: {"content": "[PAD]", "special": True}}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, pad_token="[PAD]")
    assert len(load(folder).tokenizer) == 315


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize(("in_config", "in_json"), [(True, False), (False, True), (True, True)])
def test_add_prefix_space(cli, transformers, folder, tmp_path, kind, in_config, in_json):
    words = {"type": "ByteLevel", "add_prefix_space": in_json, "trim_offsets": False}
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    edit_json(
        folder / "tokenizer.json", pre_tokenizer=words, added_tokens=[flags | t for t in added]
    )
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind, add_prefix_space=in_config)
    theirs = getattr(transformers, kind).from_pretrained(folder)
    assert cli("convert", folder, "-o", tmp_path / "m.gguf").status == 0
    for ours in (tokenizer_of(folder), tokenizer_of(tmp_path / "m.gguf")):
        for text in ["the time<|im_end|>the<|im_end|> time", *random_texts(50)]:
            assert ours.encode(text, special=True) == theirs.encode(text), text


@needs_shared
@pytest.mark.parametrize("stated", [True, False])
def test_add_prefix_space_in_sentencepiece(transformers, tmp_path, stated):
    shutil.copy(SHARED / "vocab/llama2-tokenizer.model", tmp_path / "tokenizer.model")
    opposite = transformers.LlamaTokenizer.from_pretrained(tmp_path, add_prefix_space=not stated)
    opposite.save_pretrained(saved := tmp_path / "saved")
    edit_json(saved / "tokenizer_config.json", add_prefix_space=stated)
    theirs = transformers.LlamaTokenizer.from_pretrained(saved)
    assert tokenizer_of(LLAMA2, saved).encode("Hi") == theirs.encode("Hi", add_special_tokens=False)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, None),
        ({"add_dummy_prefix": False}, None),
        ({"model_type": "unigram"}, "Unigram"),
        ({"normalization_rule_name": "nfkc"}, "normalizes"),
    ],
    ids=str,
)
def test_the_settings_inside_a_sentencepiece_model(tmp_path, settings, cause):
    import sentencepiece

    usual = {"model_type": "bpe", "normalization_rule_name": "identity", "byte_fallback": True}
    with (path := tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the time it was", "at one time"]),
            model_writer=file,
            vocab_size=280,
            hard_vocab_limit=False,
            minloglevel=2,
            **usual | settings,
        )
    if cause:
        with pytest.raises(RlxError, match=cause):
            tokenizer_of(LLAMA2, path)
    else:
        original = sentencepiece.SentencePieceProcessor(str(path))
        assert tokenizer_of(LLAMA2, path).encode("the time") == original.encode("the time")


def test_a_gguf_whose_pre_tokenizer_cannot_be_told_is_refused(cli, tmp_path):
    path = tmp_path / "m.gguf"
    assert cli("convert", QWEN2, "-o", path).status == 0
    keys = {"tokenizer.ggml.pre": None, "general.architecture": "llama"}
    with pytest.raises(RlxError, match="`tokenizer`"):
        tokenizer_of(rewrite(path, tmp_path / "older.gguf", keys))


def test_truncate_dim(cli, answer_of, encoder, tmp_path):
    add_to(encoder / "config_sentence_transformers.json", {"truncate_dim": 16})
    expected = answer_of(lambda: ask_sentence_transformers(encoder, TEXTS[:2])["vectors"])
    assert cli("convert", encoder, "-o", tmp_path / "m.gguf").status == 0
    for runner in (load(encoder), load(tmp_path / "m.gguf")):
        vectors = runner.embed(TEXTS[:2])
        assert np.abs(vectors - unpacked(expected, vectors)).max() < 0.002
        assert runner.embed(["a"], dimensions=32).shape == (1, 32)


@pytest.mark.parametrize(
    "stated",
    [{"do_lower_case": False}, {"strip_accents": False}, {"tokenize_chinese_chars": False}],
    ids=str,
)
def test_an_encoders_settings_override_its_tokenizer_json(transformers, encoder, stated):
    usual = ids_of(load(encoder), TEXTS[:2])
    edit_json(encoder / "tokenizer_config.json", **stated)
    theirs = transformers.AutoTokenizer.from_pretrained(encoder)(TEXTS[:2])["input_ids"]
    assert ids_of(load(encoder), TEXTS[:2]) == theirs != usual


@pytest.mark.parametrize(
    ("file", "settings", "cause"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "chat template"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "code of its own"),
        ("config.json", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_an_embedding_setting_that_is_not_followed_is_refused(cli, encoder, file, settings, cause):
    (encoder / file).parent.mkdir(exist_ok=True)
    add_to(encoder / file, settings)
    cli("embed", encoder, "x").refused(1, cause)


def test_modules_are_the_librarys_own_and_in_its_order(cli, encoder):
    first, pooling, scaling = json.loads((path := encoder / "modules.json").read_text())
    for modules in ([first, scaling, pooling], [first | {"type": "own.Transformer"}, pooling]):
        path.write_text(json.dumps(modules))
        cli("embed", encoder, "x").refused(1, "module, which is not supported")


def test_an_adapter_brings_its_embedding_settings(encoder, tmp_path):
    adapter = write_peft(tmp_path / "adapter", encoder, r".*\.query")
    shutil.copytree(encoder / "1_Pooling", adapter / "1_Pooling")
    shutil.copy(encoder / "modules.json", adapter)
    add_to(adapter / "config_sentence_transformers.json", {"truncate_dim": 8})
    assert load(encoder, lora=adapter).embed(["a"]).shape == (1, 8)


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_brings_its_chat_template(cli, adapter, tmp_path, file):
    def prompt(weights, *flags):
        return cli("run", weights, "-p", "hi", "--show-prompt", *flags).out.strip()

    own = "Q: {{ messages[0].content }} A:"
    (adapter / file).write_text(json.dumps({"chat_template": own}) if "json" in file else own)
    assert cli("convert", QWEN2, "-o", tmp_path / "m.gguf").status == 0
    for weights in (QWEN2, tmp_path / "m.gguf"):
        assert prompt(weights, "--lora", adapter) == "Q: hi A:"
        assert prompt(weights, "--lora", f"{adapter}:0") == prompt(weights)
    assert prompt(QWEN2, "--lora", adapter, "--tokenizer", QWEN2) == prompt(QWEN2)
    other = write_peft(tmp_path / "other", QWEN2, ATTENTION)
    shutil.copy(QWEN2 / "tokenizer_config.json", other)
    assert prompt(QWEN2, "--lora", adapter, "--lora", other) == "Q: hi A:"
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ran = cli("run", QWEN2, "-p", "hi", "--lora", adapter, "--lora", other)
    ran.refused(1, "different chat templates")


def test_an_adapter_brings_its_tokenizer(adapter):
    """Trainers rename a token that the base has no use for, and end replies with it."""
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (adapter / name).write_text((QWEN2 / name).read_text().replace("<|im_start|>", "<|own|>"))
    edit_json(adapter / "tokenizer_config.json", eos_token="<|own|>")
    base, ours = load(QWEN2).tokenizer, load(QWEN2, lora=adapter).tokenizer
    renamed = base.id_of("<|im_start|>")
    assert ours.encode("<|own|>", special=True) == [ours.eos_id] == [renamed]
    assert ours.end_ids == {renamed, *base.end_ids}


def test_a_job_resumes_though_an_adapter_has_copies_of_its_bases_files(cli, adapter, tmp_path):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": "a"}\n')
    job = ["batch", QWEN2, "--lora", adapter, "-i", rows, "-o", tmp_path / "out.jsonl", "-n", 1]
    assert cli(*job).status == 0
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(QWEN2 / name, adapter)
    assert cli(*job, "--resume").status == 0
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}")
    cli(*job, "--resume").refused(1, "different model")


def test_an_adapters_config_is_checked_against_what_is_known(cli, adapter):
    run = ["run", QWEN2, "--lora", adapter, "-p", "x", "-n", 1]
    published = {"auto_mapping": {"unsloth_fixed": True}, "megatron_core": "megatron.core"}
    published |= {"qalora_group_size": 16, "peft_version": "0.19.1", "use_a_new_variant": False}
    add_to(path := adapter / "adapter_config.json", published)
    assert cli(*run).status == 0
    config = json.loads(path.read_text())
    for change in (
        {"kasa_config": {"beta": 0.1}},
        {"init_lora_weights": "astra"},
        {"use_a_new_variant": True},
    ):
        path.write_text(json.dumps(config | change))
        cli(*run).refused(1, *change, "merge")
