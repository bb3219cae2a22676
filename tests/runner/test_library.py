"""The Python API."""

import gc
import itertools
import os
import subprocess
import sys
import weakref
from dataclasses import fields

import numpy as np
import pytest
from support import BONSAI, LLAMA2, LLAMA32, QWEN2, log_softmax, not_on_windows, outcome, rewrite

import rlx_run
from rlx_run import (
    BonsaiRunner,
    Llama2Runner,
    Llama32Runner,
    LlamaBaseConfig,
    LlamaBaseRunner,
    RlxError,
    UsageError,
    load,
)
from rlx_run.engine.sampling import new_seed
from rlx_run.options.loading import ModelOptions
from rlx_run.text.reply import Reply

PROMPT = [5, 6, 7, 8]


@pytest.fixture
def runner():
    with load(BONSAI) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("family", "name", "model"),
    [
        (Llama2Runner, "llama2", LLAMA2),
        (Llama32Runner, "llama32", LLAMA32),
        (BonsaiRunner, "bonsai", BONSAI),
        (BonsaiRunner, "bonsai", LLAMA2),
    ],
)
def test_builders(family, name, model):
    built = family.builder().weights(model).max_seq(4096).packed_weights(True).build()
    assert (type(built), built.FAMILY) == (family, name)
    assert isinstance(built.inner, LlamaBaseRunner)
    assert built.config == LlamaBaseConfig.from_gguf_path(model)


def test_the_builder_has_a_method_for_each_model_flag():
    for option in fields(ModelOptions):
        name = "packed_weights" if option.name == "packed" else option.name
        assert callable(getattr(BonsaiRunner.builder(), name))
    assert all(getattr(rlx_run, name) for name in rlx_run.__all__)


def test_build_refuses_from_the_header_alone(tmp_path):
    (path := tmp_path / "half.gguf").write_bytes(BONSAI.read_bytes()[:20000])
    config = LlamaBaseConfig.from_gguf_path(path)
    assert (config.arch, config.num_heads, config.num_kv_heads, config.head_dim) == (
        "qwen3",
        4,
        2,
        64,
    )
    with pytest.raises(RlxError, match=r"half\.gguf.*qwen3.*llama.*rlx-run bonsai"):
        Llama2Runner.builder().weights(path).build()
    with pytest.raises(RlxError, match=r"qwen2.*llama or qwen3.*rlx-run run"):
        BonsaiRunner.builder().weights(QWEN2).build()
    with pytest.raises(UsageError, match="weights"):
        BonsaiRunner.builder().build()


def test_driving_by_hand_equals_generating(runner):
    seen, by_hand = [], [int(runner.inner.prefill(PROMPT).argmax())]
    generated = runner.generate_packed(PROMPT, 12, seen.append)  # on a sequence of its own
    while len(by_hand) < 12:
        by_hand.append(int(runner.inner.decode(by_hand[-1]).argmax()))
    assert generated == seen == by_hand


def test_generation_stops_after_an_end_token(tmp_path):
    ids = load(LLAMA2).generate_packed(PROMPT, 12)
    path = rewrite(LLAMA2, tmp_path / "m.gguf", {"tokenizer.ggml.eos_token_id": ids[3]})
    ending = load(path)
    assert ending.generate_packed(PROMPT, 12) == ids[: ids.index(ids[3]) + 1]
    assert ending.generate(PROMPT).finish_reason == "stop"
    assert ending.generate(PROMPT, max_tokens=12, ignore_eos=True).token_ids == ids


@pytest.mark.parametrize("model", [LLAMA2, BONSAI])
def test_a_stream_joins_to_the_text(model):
    loaded, options = load(model), {"max_tokens": 200, "temperature": 2, "seed": 1, "stop": "zz"}
    stream = loaded.stream("Once upon", **options)
    pieces, whole = list(stream), loaded.generate("Once upon", **options)
    assert len(pieces) > 5
    assert "".join(pieces) == whole.text
    assert outcome(stream.result()) == outcome(whole)


def test_a_drawn_seed_is_reported_and_reproduces(runner):
    first = runner.generate("x", max_tokens=20, temperature=1)
    assert outcome(runner.generate("x", max_tokens=20, temperature=1, seed=first.seed)) == outcome(
        first
    )
    assert runner.generate("x", max_tokens=1, seed=5).seed is None
    assert len({new_seed() for _ in range(4)}) > 1


def test_chat_applies_the_template_and_generate_does_not(runner):
    messages = [{"role": "user", "content": "hi"}]
    result = runner.chat(messages, max_tokens=3)
    text = runner.tokenizer.decode(result.prompt_token_ids, special=True)
    assert text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    assert outcome(runner.generate(messages, max_tokens=3)) == outcome(result)
    assert runner.generate("hi", max_tokens=0).prompt_token_ids == list(b"hi")
    thought = runner.chat(messages, max_tokens=9, think=True)
    assert (thought.text, bool(thought.reasoning)) == ("", True)


def test_memory_follows_use_and_abandoned_work_frees_it():
    def fail(token):
        raise KeyError(token)

    long_context = load(LLAMA32)
    expected = long_context.generate_packed(PROMPT, 4)
    assert (long_context.max_seq, long_context.stats()["pages_kept"]) == (131072, 1)
    stream = long_context.stream(PROMPT, ignore_eos=True)
    next(stream)
    assert long_context.stats()["pages_in_use"] == 1
    del stream
    with pytest.raises(KeyError):
        long_context.generate_packed(PROMPT, 4, fail)
    assert long_context.stats()["pages_in_use"] == 0
    assert long_context.generate_packed(PROMPT, 4) == expected


@pytest.mark.parametrize("chunk", [3, 256])
def test_scoring_a_prompt(chunk):
    runner, ids = load(BONSAI, prefill_chunk=chunk), list(range(30, 130))
    runner.generate(ids, max_tokens=1)  # a cached prefix has no logits
    scores = runner.score(ids, top=2)
    expected = [log_softmax(runner.prefill(ids[:end])) for end in range(1, len(ids))]
    assert [entry.id for entry in scores] == ids[1:]
    assert [entry.logprob for entry in scores] == pytest.approx(
        [row[i] for row, i in zip(expected, ids[1:], strict=True)], abs=1e-5
    )
    assert [entry.top[0].id for entry in scores] == [row.argmax() for row in expected]
    both = runner.generate(ids, max_tokens=5, prompt_logprobs=2)
    assert (both.prompt_logprobs, both.token_ids) == (scores, runner.generate_packed(ids, 5))
    assert runner.score([7]) == []


def test_a_bias_moves_the_choice_and_not_the_log_probabilities(runner):
    plain = runner.generate(PROMPT, max_tokens=1, logprobs=2).logprobs[0]
    banned = runner.generate(PROMPT, max_tokens=1, logprobs=2, logit_bias={plain.id: -100})
    assert (banned.token_ids, banned.logprobs[0].top) == ([plain.top[1].id], plain.top)
    with pytest.raises(RlxError, match="9999"):
        runner.generate(PROMPT, logit_bias="9999=1")


def test_the_context_is_never_cut_in_silence():
    small = load(BONSAI, max_seq=8)
    with pytest.raises(RlxError, match=r"9 tokens.*holds 8"):
        small.generate(list(range(9)))
    result = small.generate(PROMPT, ignore_eos=True)
    assert (len(result.token_ids), result.finish_reason) == (8 - len(PROMPT), "length")
    small.prefill(list(range(8)))
    with pytest.raises(RlxError, match="holds 8"):
        small.decode(1)


@pytest.mark.parametrize(
    ("call", "why"),
    [
        (lambda r: r.generate("x", temprature=1), "temprature"),
        (lambda r: r.generate("x", max_tokens=1.5), "`max_tokens`"),
        (lambda r: r.generate("x", temperature=float("nan")), "temperature"),
        (lambda r: r.generate("x", think=True), "chat template"),
        (lambda r: r.generate(""), "empty"),
        (lambda r: r.generate(None), "token ids"),
        (lambda r: r.generate(["a", "b"]), "token ids"),
        (lambda r: r.generate_packed([1, -1], 1), "-1"),
        (lambda r: r.prefill(np.array([10**6])), "1000000"),
        (lambda r: r.decode(1), "prefill first"),
        (lambda r: r.chat({"role": "user"}), "list"),
        (lambda r: (r.close(), r.generate("x")), "closed"),
        (lambda r: load(BONSAI, thread=1), "thread"),
        (lambda r: load(BONSAI, config=3), "LlamaBaseConfig"),
        (lambda r: LlamaBaseConfig.from_gguf_path("absent.gguf"), "absent.gguf"),
    ],
)
def test_every_refusal_is_an_rlx_error(runner, call, why):
    with pytest.raises(RlxError, match=why):
        call(runner)


def test_the_library_prints_nothing_and_imports_no_peer():
    script = f"""
import sys, rlx_run
rlx_run.load({str(QWEN2)!r}, max_seq=10**6).generate("x", max_tokens=2, top_k=3)
assert not {{"torch", "transformers", "typer", "rich"}} & set(sys.modules)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@not_on_windows("needs fork")
def test_a_forked_child_can_use_the_runner():
    script = f"""
import os, threading, rlx_run
runner = rlx_run.load({str(LLAMA2)!r}, threads=3)
expected = runner.generate_packed(range(99), 9)
busy = threading.Thread(target=lambda: runner.generate([1], max_tokens=2000, ignore_eos=True))
busy.start()
for _ in range(5):
    if (child := os.fork()) == 0:
        os._exit(runner.generate_packed(range(99), 9) != expected)
    assert os.waitpid(child, 0)[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120, env=os.environ)


@pytest.mark.parametrize("call", range(1, 7))
def test_ctrl_c_in_one_request_never_garbles_another(monkeypatch, call):
    runner = load(BONSAI)
    options = {"max_tokens": 30, "temperature": 1, "seed": 1, "ignore_eos": True}
    solo = runner.generate("Once", **options).token_ids
    bystander = runner.stream("Once", **options)
    next(bystander.tokens())
    calls, push = itertools.count(1), Reply.push

    def interrupted(*arguments, **keywords):
        if next(calls) == call:
            raise KeyboardInterrupt
        return push(*arguments, **keywords)

    monkeypatch.setattr(Reply, "push", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runner.generate("Twice", **options)
    if call % 2:  # the bystander's own token was being recorded
        with pytest.raises(RlxError, match="interrupted"):
            bystander.result()
    else:
        assert bystander.result().token_ids == solo


def test_a_model_is_released_without_the_garbage_collector():
    gc.disable()
    try:
        with load(BONSAI) as runner:
            runner.chat("Hi", max_tokens=1)
        source = weakref.ref(runner.source)
        del runner
        assert source() is None
    finally:
        gc.enable()
