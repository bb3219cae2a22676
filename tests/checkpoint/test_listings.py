"""Which files a name stands for, in repositories laid out as their publishers do."""

import json

import pytest

from rlx_run import RlxError
from rlx_run.checkpoint.detect import weights_in
from rlx_run.checkpoint.hub.files import choose_files

INDEX = "model.safetensors.index.json"
# Braces stand for a file of each of these types, and `*N` for the N parts of a split file.
LISTINGS = {
    "unsloth": "Q3-{Q2_K,Q2_K_L,Q4_0,Q4_K_M,Q8_0,IQ4_XS,UD-IQ1_M,UD-Q4_K_XL,UD-Q8_K_XL} "
    "BF16/Q3-BF16*2 mmproj-{F16,BF16} imatrix_unsloth",
    "unsloth-dynamic": "G-{Q8_0,UD-Q4_K_M,UD-Q4_K_XL} mtp-G MTP/G-{Q8_0,BF16}-MTP mmproj-F16",
    "unsloth-both": "G-{Q4_K_M,UD-Q4_K_M}",
    "bartowski": "Q_Q3.5-{Q4_0,Q4_0_4_4,Q4_K_L,Q4_K_M,imatrix} Q_Q3.5-Q8_0/Q_Q3.5-Q8_0*2 "
    "mmproj-Q_Q3.5-f16",
    "ggml-org": "Q-{BF16,Q4_K_M,Q8_0} mtp-Q-{BF16,Q4_0,Q8_0} dflash-Q-Q8_0 eagle3-Q-Q8_0",
    "qwen": "qwen2.5-7b-fp16*4 qwen2.5-7b-q2_k qwen2.5-7b-{q4_0,q4_k_m}*2",
    "google": "gemma-3-4b-it-q4_0 mmproj-model-f16-4B",
    "microsoft": "Phi-3-mini-4k-instruct-{q4,fp16}",
    "mradermacher": "M.i1-{Q4_K_M,Q6_K} M.imatrix",
    "suffixes": "M-{Q4_K_M,Q8_0}-imatrix M-imatrix",
    "one": "M-IQ4_XS imatrix",
    "copies": "m-Q4_K_M split/m-Q4_K_M*2",
    "bonsai": "B-27B-{Q1_0,dspark-Q4_1,dspark-bf16,mmproj-Q8_0,mmproj-BF16}",
    "ternary": "B-{Q2_0,Q2_0_g64,PQ2_0,mmproj-Q2_0}",
    "bonsai-2": "B-9B-{PTQ1_0,PQ2_0,Q2_0,PQ2_0-MTP-Q8_0,DFlash2-Q8_0}",
    "bonsai-2-27b": "B-27B-{PTQ1_0,PQ2_0,F16,mmproj-Q8_0}",
    "bonsai-2.5": "B-{PTQ1_0,PTQ1_0-mtp,Q2_0,Q2_0-mtp}",
    "two": "a-Q8_0 b-Q8_0",
}


def ggufs(patterns):
    for pattern in patterns.split():
        start, _, rest = pattern.partition("{")
        kinds, _, end = rest.partition("}")
        for kind in kinds.split(","):
            stem, _, count = (start + kind + end).partition("*")
            parts = [f"-{n + 1:05}-of-{int(count):05}" for n in range(int(count or 0))]
            yield from (f"{stem}{part}.gguf" for part in parts or [""])


@pytest.mark.parametrize(
    ("listing", "selector", "expected"),
    [
        ("unsloth", None, "Q3-Q4_K_M"),
        ("unsloth", "Q2_K", "Q3-Q2_K"),
        ("unsloth", "UD-Q4_K_XL", "Q3-UD-Q4_K_XL"),
        ("unsloth", "q8_k_xl", "Q3-UD-Q8_K_XL"),
        ("unsloth", "BF16", "BF16/Q3-BF16*2"),
        ("unsloth-dynamic", None, "G-UD-Q4_K_M"),
        ("unsloth-dynamic", "Q8_0", "G-Q8_0"),
        ("unsloth-both", None, "G-Q4_K_M"),
        ("bartowski", "Q4_0", "Q_Q3.5-Q4_0"),
        ("bartowski", "Q8_0", "Q_Q3.5-Q8_0/Q_Q3.5-Q8_0*2"),
        ("ggml-org", "Q8_0", "Q-Q8_0"),
        ("qwen", None, "qwen2.5-7b-q4_k_m*2"),
        ("qwen", "F16", "qwen2.5-7b-fp16*4"),
        ("google", None, "gemma-3-4b-it-q4_0"),
        ("microsoft", None, "Phi-3-mini-4k-instruct-q4"),
        ("mradermacher", None, "M.i1-Q4_K_M"),
        ("suffixes", None, "M-Q4_K_M-imatrix"),
        ("one", None, "M-IQ4_XS"),
        ("copies", "q4_k_m", "m-Q4_K_M"),
        ("copies", "split/m-Q4_K_M-00001-of-00002.gguf", "split/m-Q4_K_M*2"),
        ("bonsai", None, "B-27B-Q1_0"),
        ("ternary", "Q2_0", "B-Q2_0"),
        ("ternary", "q2_0_g64", "B-Q2_0_g64"),
        ("ternary", "B-PQ2_0.gguf", "B-PQ2_0"),
        ("bonsai-2", None, "B-9B-Q2_0"),
        ("bonsai-2-27b", None, "B-27B-PQ2_0"),
        ("bonsai-2.5", "ptq1_0", "B-PTQ1_0-mtp"),
        ("bonsai-2.5", "B-PTQ1_0.gguf", "B-PTQ1_0"),
        ("bonsai-2", "PQ2_0", "B-9B-PQ2_0-MTP-Q8_0"),
        ("bonsai-2.5", "Q2_0-mtp", "B-Q2_0-mtp"),
    ],
)
def test_a_name_gives_one_gguf(listing, selector, expected):
    files = ["README.md", "config.json", *ggufs(LISTINGS[listing])]
    assert choose_files("o/n", files, selector) == list(ggufs(expected))


@pytest.mark.parametrize(
    ("listing", "selector", "offered"),
    [
        ("two", None, "a-Q8_0 b-Q8_0"),
        ("ggml-org", "Q4_0", "Q-{BF16,Q4_K_M,Q8_0}"),  # only a drafter has that type
        ("google", "F16", "gemma-3-4b-it-q4_0"),
        ("bonsai-2", "Q8_0", "B-9B-{PQ2_0-MTP-Q8_0,PQ2_0,PTQ1_0,Q2_0}"),
    ],
)
def test_a_name_that_gives_none_lists_the_choices(listing, selector, offered):
    with pytest.raises(RlxError) as refusal:
        choose_files("o/n", ggufs(LISTINGS[listing]), selector)
    assert str(refusal.value).endswith("from: " + ", ".join(ggufs(offered)))


@pytest.mark.parametrize(
    ("shards", "others"),
    [
        ("model.safetensors-00001-of-00001", "vocab.json video_preprocessor_config.json"),
        ("model-00001-of-00002 model-00002-of-00002", "consolidated.safetensors params.json"),
        ("model-00001-of-00001", "original/consolidated.00.pth original/tokenizer.model"),
        ("model-00001-of-00001", "model-00001-of-00002.safetensors pytorch_model.bin m.gguf"),
        ("layers-0 outside", "original/model.safetensors"),
    ],
)
def test_only_the_shards_of_the_index_are_taken(tmp_path, shards, others):
    shards = [f"{name}.safetensors" for name in shards.split()]
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {name: name for name in shards}}))
    needed = [*shards, INDEX, "config.json", "tokenizer.json"]
    assert choose_files("o/n", needed + others.split(), None, tmp_path.joinpath) == needed
    with pytest.raises(RlxError, match=f"lacks the shard {shards[0]}"):
        choose_files("o/n", needed[1:], None, tmp_path.joinpath)


def test_a_single_file_comes_before_an_index_as_in_transformers(tmp_path):
    names = ["model.safetensors", INDEX, "model-00001-of-00001.safetensors"]
    for name in names:
        (tmp_path / name).touch()
    assert choose_files("o/n", names, None) == [weights_in(tmp_path, None).name] == names[:1]


def test_a_tokenizer_comes_along():
    small = ["s/stories.bin", "s/tok512.bin"]
    assert choose_files("o/n", [*small, "tokenizer.bin", "big.bin"], small[0]) == small
    adapter = ["adapter_model.safetensors", "adapter_config.json", "chat_template.jinja"]
    assert choose_files("o/n", [*adapter, "training_args.bin"], None) == adapter


def test_a_plain_file_that_is_downloaded_is_not_replaced_by_its_copy_with_a_draft_block():
    files = list(ggufs(LISTINGS["bonsai-2.5"]))
    assert choose_files("o/n", files, None, has=["B-Q2_0.gguf"].count) == ["B-Q2_0.gguf"]
    assert choose_files("o/n", files, None, has=files.count) == ["B-Q2_0-mtp.gguf"]
