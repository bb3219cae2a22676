"""Sliding windows on the CPU, with the caches. test_scheduler.py has where a prompt resumes."""

from dataclasses import replace

import numpy as np
import pytest
from random_models import SMALL, Shape, write_model
from support import BONSAI, outcome, rewrite

from rlx_run import RlxError, load
from rlx_run.jobs.rows import identity
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

TEXT = np.random.default_rng(0).integers(0, 299, 3000).tolist()
OPTIONS = {"max_tokens": 9, "ignore_eos": True, "logprobs": 2}
SHAPES = {"some layers": SMALL["gemma3"], "all layers": Shape("llama", window=70)}
PAGE_BYTES = 32 * 2 * 2 * 32 * 2  # of one layer


@pytest.fixture(scope="module", params=SHAPES)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("window") / "m.gguf", "Q4_0", SHAPES[request.param])


def test_a_token_sees_exactly_its_window(tmp_path):
    """With one layer, a token outside the window cannot reach the logits."""
    path = write_model(tmp_path / "m.gguf", "F32", Shape("llama", layers=1, window=70))
    for settings in ({}, {"kv_type": "q8"}, {"device": "reference"}):
        prefill = load(path, **settings).prefill
        changed = [[*TEXT[:at], 299, *TEXT[at + 1 : 200]] for at in (129, 130)]
        outside, inside = (np.array_equal(prefill(one), prefill(TEXT[:200])) for one in changed)
        assert (outside, inside) == (True, False)


def test_the_caches_change_no_bit(model, tmp_path):
    prompts = [TEXT[:700], TEXT[:700], [*TEXT[:555], 7, 8], TEXT[:900], [*TEXT[:40], 7], TEXT[:333]]
    expected = [outcome(load(model).generate(prompt, **OPTIONS)) for prompt in prompts]
    runner = load(model)
    results = [runner.generate(prompt, **OPTIONS) for prompt in prompts]
    assert [outcome(result) for result in results] == expected
    assert [result.cached_tokens for result in results][:4] == [0, 699, 544, 700]

    results = []
    for prompt in prompts:
        with load(model, cache_dir=tmp_path) as runner:
            results.append(runner.generate(prompt, **OPTIONS))
    assert [outcome(result) for result in results] == expected
    assert [result.cached_tokens for result in results][:4] == [0, 699, 544, 700]

    for file in sorted(tmp_path.rglob("*.kv"))[::3]:
        file.unlink()
    with load(model, cache_dir=tmp_path) as runner:
        assert [outcome(runner.generate(prompt, **OPTIONS)) for prompt in prompts] == expected


def test_choices_drafts_and_preemption_change_no_bit(model):
    long = OPTIONS | {"max_tokens": 150}
    alone = load(model)
    expected = [
        outcome(alone.generate(TEXT[n : n + 200], speculate=False, **long)) for n in range(3)
    ]
    drafted = load(model, draft_weights=model)
    assert outcome(drafted.generate(TEXT[:200], **long)) == expected[0]
    tight = load(model, kv_cache_size=34 * PAGE_BYTES, prefill_chunk=32)
    streams = [tight.stream(TEXT[n : n + 200], **long) for n in range(3)]
    assert [outcome(stream.result()) for stream in streams] == expected
    labels = {"choice": ["a" * 40, "ab" * 30, "b"]}
    assert outcome(tight.generate(TEXT[:200], **labels)) == outcome(
        alone.generate(TEXT[:200], **labels)
    )


def test_memory_stops_growing_at_the_window(cli, tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q4_0", SHAPES["all layers"])
    small = {"kv_cache_size": 17 * PAGE_BYTES, "prefill_chunk": 32}  # 272 tokens, without a window
    runner = load(path, **small)
    assert outcome(runner.generate(TEXT, **OPTIONS)) == outcome(
        load(path).generate(TEXT, **OPTIONS)
    )
    runner.prefill(TEXT)
    assert (
        len(runner._driver.engine.backend.groups.windows.part(runner._by_hand.sequence).pages) <= 6
    )
    with pytest.raises(RlxError, match="more memory"):
        load(write_model(tmp_path / "x.gguf", "Q4_0", Shape("llama")), **small).generate(TEXT)
    memory = cli("inspect", path, "--json").json["memory"]
    assert memory["kv_bytes_at_full_context"] < memory["kv_bytes_per_token"] * 500


def test_a_released_job_with_a_window_keeps_its_digest(tmp_path):
    """That release limited the context to the window."""
    path = rewrite(BONSAI, tmp_path / "m.gguf", {"qwen3.attention.sliding_window": 40})
    now, then = (ModelSource(ModelOptions(weights=weights)) for weights in (path, BONSAI))
    assert now.config.context_length == then.config.context_length > 40
    then.config = replace(then.config, context_length=40)
    assert identity.of_model(now, ModelOptions()) == identity.of_model(then, ModelOptions())


def test_a_kept_window_page_counts_once(model):
    """The prompt ends inside the third page, which then has two names."""
    runner = load(model)
    runner.generate(TEXT[:70], **OPTIONS)
    assert runner.stats()["window_pages_kept"] == 3
