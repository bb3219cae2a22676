"""Models with recurrent layers: their files, and the same bits however a state was come by."""

import itertools
import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from random_models import HYBRID, write_model
from support import BONSAI, QWEN35, TIERS, edit_json, outcome, rewrite

from rlx_run import Conversation, LlamaBaseConfig, RlxError, load
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

TEXT = random.Random(0).choices(range(256), k=400)
OPTIONS = {"max_tokens": 10, "logprobs": 2, "ignore_eos": True}
# A layout that fills no vector: three value heads to a key head, and odd sizes.
ODD = replace(HYBRID, hadamard_block=0, key_heads=3, value_heads=9, key_dim=20, value_dim=37)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("hybrid") / "m.gguf", "PTQ1_0", HYBRID)


def cold(model, prompt, **options):
    return outcome(load(model).generate(prompt, speculate=False, **OPTIONS | options))


def backend_of(path, device="cpu"):
    options = ModelOptions(weights=path, device=device)
    return ModelSource(options).load(options)


@pytest.mark.parametrize("layers", [1, 4, 5])
@pytest.mark.parametrize("shape", [HYBRID, ODD], ids=["rotated", "odd"])
def test_the_cpu_agrees_with_the_reference(tmp_path, shape, layers):
    path = write_model(tmp_path / "m.gguf", "F32", replace(shape, layers=layers))
    cpu, reference = load(path, prefill_chunk=30), load(path, device="reference", prefill_chunk=9)
    assert np.abs(cpu.prefill(TEXT[:67]) - reference.prefill(TEXT[:67])).max() < 0.01
    assert np.abs(cpu.decode(7) - reference.decode(7)).max() < 0.01


@pytest.mark.parametrize(("type_name", "shape"), [("PTQ1_0", HYBRID), ("F16", ODD)])
def test_threads_chunks_and_tiers(tmp_path, monkeypatch, type_name, shape):
    path, results = write_model(tmp_path / "m.gguf", type_name, shape), []
    for tier, (threads, chunk) in itertools.product(TIERS, [(1, 1), (2, 2), (2, 7), (3, 512)]):
        monkeypatch.setenv("RLX_ISA", tier)
        runner = load(path, threads=threads, prefill_chunk=chunk)
        results.append(outcome(runner.generate(TEXT[:70], **OPTIONS)))
    assert results == [results[0]] * len(results)


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 0), ("reference", 0.01)])
def test_rejected_tokens_leave_no_trace(device, tolerance):
    backend, rng = backend_of(QWEN35, device), random.Random(0)
    expected = backend.step([Span(Sequence(), TEXT, 0, len(TEXT))])
    places = {Sequence(): 0 for _ in range(3)}
    for _ in range(15):
        spans, kept = [], []
        for sequence, start in places.items():
            sure, right = rng.choice([1, 1, 5]), rng.choice([0, 1, 2, 9])
            wrong = [299] * rng.choice([0, 1, 6])
            tokens = TEXT[start : start + sure + right] + wrong
            spans.append(Span(sequence, tokens, start, len(tokens), right + len(wrong)))
            kept += [*range(start, start + sure + right), *[-1] * len(wrong)]
            places[sequence] += sure + right
        is_kept = np.array(kept) >= 0
        assert np.abs(backend.step(spans) - expected[kept])[is_kept].max() <= tolerance
    with pytest.raises(RlxError, match="start it anew"):
        backend.step([Span(sequence, [1], 1, 1)])


def test_speculation_changes_only_the_number_of_steps(model):
    options = {"max_tokens": 150, "temperature": 1, "seed": 1, "logit_bias": {5: 14, 6: 11}}
    result = (runner := load(model)).generate(TEXT[:9], **OPTIONS | options)
    assert outcome(result) == cold(model, TEXT[:9], **options)
    assert len(set(result.token_ids)) > 1  # so that some drafts were wrong
    assert runner.stats()["steps"] < 100


@pytest.mark.parametrize("seed", range(4))
def test_any_mix_of_requests_in_little_memory_gets_its_solo_results(seed):
    rng = random.Random(seed)
    runner = load(QWEN35, kv_cache_size=[76_000, 230_000][seed % 2], prefill_chunk=40)
    requests = [
        (
            TEXT[: rng.choice([1, 32, 70])] + rng.choices(range(3), k=rng.randrange(40)),
            rng.choice(
                [
                    OPTIONS | {"max_tokens": rng.randrange(60, 90), "temperature": 0.5, "seed": n},
                    OPTIONS | {"prompt_logprobs": 1},
                    {"choice": ["xyz", "xz", "zyx"], "ignore_eos": False},
                ]
            ),
        )
        for n in range(20)
    ]
    streams = [runner.stream(prompt, **options) for prompt, options in requests]
    for stream, (prompt, options) in zip(streams, requests, strict=True):
        alone = load(QWEN35).generate(prompt, speculate=False, **options)
        assert outcome(stream.result()) == outcome(alone)
    assert runner.stats()["preemptions"] > 0


@pytest.mark.parametrize("think", [None, False])
def test_a_second_turn_is_read_from_the_start_of_the_last_reply(think):
    runner, options = load(QWEN35), OPTIONS | {"think": think, "temperature": 0}
    chat = Conversation(runner, **options)
    first = chat.reply("Tell me of the time")
    assert bool(first.reasoning) == (think is None)
    second = chat.reply("And then?")
    before_reply = runner.tokenizer.decode(first.prompt_token_ids[: second.cached_tokens], True)
    assert before_reply.endswith("time<|im_end|>\n<|im_start|>assistant\n")
    assert outcome(second) == outcome(load(QWEN35).chat(chat.messages[:-1], **options))


def test_a_batch_reads_a_shared_prefix_once(cli, model):
    prompts = [[*TEXT[:100], last, 7] for last in range(200)]
    rows = "".join(json.dumps({"prompt_ids": ids}) + "\n" for ids in prompts)
    ran = cli("batch", "-w", model, "-i", "-", "-o", "-", "-n", 2, stdin=rows.encode())
    records = [json.loads(line) for line in ran.out.splitlines()]
    assert [record["cached_tokens"] for record in records] == [0] + [96] * 199
    assert records[-1]["token_ids"] == cold(model, prompts[-1], max_tokens=2)["token_ids"]


def test_states_on_disk_serve_later_processes(model, tmp_path):
    def cached_tokens(prompt):
        with load(model, cache_dir=tmp_path) as runner:
            result = runner.generate(prompt, **OPTIONS)
        assert outcome(result) == cold(model, prompt)
        return result.cached_tokens

    prompts = [TEXT[:100], TEXT[:100], TEXT[:130], [*TEXT[:70], 1, 1], [*TEXT[:70], 2, 2]]
    assert [cached_tokens(prompt) for prompt in prompts] == [0, 99, 99, 0, 64]
    for file in tmp_path.rglob("*.kv"):
        if len(data := bytearray(file.read_bytes())) > 100_000:
            data[-9] ^= 1
            file.write_bytes(data)
    assert [cached_tokens(TEXT[:100]) for _ in range(2)] == [0, 99]


def test_states_count_against_both_sizes(cli, model, tmp_path):
    memory = cli("inspect", "-w", model, "--json").json["memory"]
    floats = 4 * 64 * 64 + 3 * 512 + 15 * (512 + 8)  # matrices, convolution and journal
    assert (memory["state_bytes"], memory["kv_bytes_per_token"]) == (4 * 4 * floats, 4 * 2 * 32)
    assert "411.5 kB of state" in cli("inspect", "-w", model).out
    request = ["run", "-w", model, "--prompt-ids", 1]
    cli(*request, "--kv-cache-size", "400kB").refused(1, "must hold a page of 32 tokens")
    cli(*request, "--cache-dir", tmp_path, "--cache-size", "200kB").refused(2, "295,176 bytes")

    with load(model, kv_cache_size="2MB", cache_dir=tmp_path, cache_size="1MB") as runner:
        for first in range(9):
            runner.generate([first, *TEXT[:40]], max_tokens=1)
        assert runner.stats()["states_kept"] == 2
    assert 500_000 < sum(file.stat().st_size for file in tmp_path.rglob("*.kv")) <= 1_000_000


def test_a_folder_converts_to_a_file_with_the_same_bits(cli, tmp_path):
    assert cli("convert", "-w", QWEN35, "--output", tmp_path / "m.gguf").status == 0
    assert cold(tmp_path / "m.gguf", TEXT[:40]) == cold(QWEN35, TEXT[:40])
    ran = cli("convert", "-w", QWEN35, "--quantize", "Q8_0", "--output", tmp_path / "q.gguf")
    tensors = read_gguf(tmp_path / "q.gguf").read_tensors()
    assert (tensors["blk.0.ssm_conv1d.weight"].type.name, "warning" in ran.err) == ("F32", False)


def test_draft_blocks_and_vision_parts_are_skipped_and_nothing_else(model, tmp_path):
    extra = Tensor.of_floats("", np.ones(8, np.float32))
    keys = {"qwen35.block_count": 6, "qwen35.nextn_predict_layers": 1}
    tensors = dict.fromkeys(["blk.5.nextn.enorm.weight", "v.blk.0.ln1.weight"], extra)
    path = rewrite(model, tmp_path / "m.gguf", keys, tensors)
    assert cold(path, TEXT[:9]) == cold(model, TEXT[:9])
    with pytest.raises(RlxError, match=r"blk\.6\.attn_norm"):
        load(rewrite(path, tmp_path / "n.gguf", tensors={"blk.6.attn_norm.weight": extra}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"attention.indexer.head_count": 1}, "attention.indexer"),
        ({"ssm.group_count": 3}, "3 key heads"),
        ({"ssm.state_size": 0}, "key_dim is 0"),
        ({"ssm.conv_kernel": None}, "ssm.conv_kernel"),
        ({"rope.dimension_count": 34}, "34 of a head's 32"),
        ({"full_attention_interval": 0}, "which of its layers"),
        ({"full_attention_interval": 2}, "blk.1.attn_qkv"),
        ({"attention.recurrent_layers": np.array([True])}, "which of its layers"),
        ({"block_count": 2**31 - 1}, "lacks the tensors"),
        ({"nextn_predict_layers": 5}, "num_layers is 0"),
    ],
)
def test_a_damaged_header_is_refused(cli, model, tmp_path, keys, cause):
    path = rewrite(model, tmp_path / "m.gguf", {f"qwen35.{k}": v for k, v in keys.items()})
    cli("bonsai", "-w", path, "-p", "x").refused(1, cause)


def test_a_damaged_folder_or_config_is_refused(cli, model, tmp_path):
    folder = shutil.copytree(QWEN35, tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    for change, cause in [
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ({"linear_num_value_heads": 4}, "shape"),
        ({"linear_num_key_heads": "2"}, "linear_num_key_heads"),
    ]:
        edit_json(folder / "config.json", text_config=text | change)
        cli("run", "-w", folder, "-p", "x").refused(1, cause)
    growing = {"blk.0.ssm_a": Tensor.of_floats("", np.ones(4, np.float32))}
    cli("run", "-w", rewrite(model, tmp_path / "m.gguf", {}, growing), "-p", "x").refused(
        1, "ssm_a"
    )
    with pytest.raises(RlxError, match="lacks the settings of qwen35"):
        load(model, config=replace(LlamaBaseConfig.from_gguf_path(BONSAI), arch="qwen35"))
    assert load(model, config=LlamaBaseConfig.from_gguf_path(model)).config.key_dim == 64


def test_every_command_runs_one(cli, model):
    assert load(model).with_recommended({}) == {"temperature": 0.5, "top_p": 0.85, "top_k": 20}
    sizes = ["--depth", 9, "--parallel", 2, "--prompt-tokens", 4, "--decode-tokens", 3]
    assert cli("bench", "-w", model, *sizes, "--profile", "--json").json["profile"]["decode"][
        "delta net"
    ]
    text = b"Once upon a time, " * 9
    scores = [
        cli(
            "perplexity", "-w", model, "--input", "-", "--json", "--prefill-chunk", n, stdin=text
        ).json
        for n in (5, 500)
    ]
    assert scores[0] == scores[1]


def test_a_reply_that_never_leaves_its_reasoning_says_so(cli):
    request = ["bonsai", "-w", QWEN35, "-p", "x", "-n", 3]
    ran = cli(*request)
    assert (ran.status, "the model was still thinking" in ran.err) == (4, True)
    assert cli(*request, "--no-think").status == 0
    labels = ["--choice", "a", "--choice", "b"]
    assert cli(*request, *labels).out in ("a\n", "b\n")
    assert "unless you pass --no-think" in cli(*request, *labels, "--think").err


@pytest.mark.parametrize("states", [4, 64])
def test_a_prompt_resumes_near_its_change(model, monkeypatch, states):
    """Four is as many as the 27B keeps."""
    monkeypatch.setattr("rlx_run.backends.cache.states.MOST_KEPT", states)
    rng, runner = random.Random(0), load(model)
    prompt = rng.choices(range(256), k=2000)
    runner.generate(prompt, **OPTIONS)
    for changed in (100, 100, 10, 120, 90, 200, 100, 100, 100):
        prompt = prompt[:-changed] + rng.choices(range(256), k=changed)
        result = runner.generate(prompt, **OPTIONS)
        assert len(prompt) - result.cached_tokens <= changed + 256
    assert outcome(result) == cold(model, prompt)
    if states > 4:
        assert runner.generate([*prompt[:1400], 1], **OPTIONS).cached_tokens >= 1088
