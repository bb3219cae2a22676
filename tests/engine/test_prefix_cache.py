"""Prompts that start alike are computed once, to the same bits, within the memory allowed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BONSAI, outcome

from rlx_run import RlxError, load
from rlx_run.engine.cache.prefixes import PrefixCache

PAGE_BYTES = 32 * 1024  # of the fixture
TEXT = random.Random(0).choices(range(256), k=400)
OPTIONS = {"max_tokens": 10, "logprobs": 2, "ignore_eos": True}


def cold(prompt, **options):
    return outcome(load(BONSAI).generate(prompt, **OPTIONS | options))


@pytest.mark.parametrize("shared", [0, 1, 31, 32, 33, 64, 99, 100])
def test_whole_pages_and_whole_prompts_are_reused(shared):
    runner = load(BONSAI)
    assert runner.generate(TEXT[:100], max_tokens=1).cached_tokens == 0
    result = runner.generate(prompt := [*TEXT[:shared], 256, 5, 6], **OPTIONS)
    expected = shared if shared == 100 else shared // 32 * 32
    assert (result.cached_tokens, outcome(result)) == (expected, cold(prompt))
    again = runner.generate(TEXT[:100], **OPTIONS)
    assert (again.cached_tokens, outcome(again)) == (99, cold(TEXT[:100]))


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_later_turn_computes_only_what_is_new(device):
    runner = load(BONSAI, device=device)
    first = runner.generate(TEXT[:50], **OPTIONS)
    later = runner.generate(prompt := TEXT[:50] + first.token_ids + TEXT[50:70], **OPTIONS)
    assert later.cached_tokens == 59
    assert later.token_ids == load(BONSAI, device=device).generate(prompt, **OPTIONS).token_ids


def test_the_least_recently_used_goes_first():
    runner = load(BONSAI, kv_cache_size=6 * PAGE_BYTES)
    a, b, c, d = ([first, *TEXT[:63]] for first in range(4))
    cached = [runner.generate(p, max_tokens=1).cached_tokens for p in (a, b, c, a, d, a, c, b)]
    assert cached[:6] == [0, 0, 0, 63, 0, 63]
    assert cached[-1] == 0
    assert runner.stats()["pages_kept"] <= 6
    with pytest.raises(RlxError, match="room for 192, since `kv_cache_size`"):
        runner.generate(TEXT[:193])


def test_requests_that_arrive_together_compute_their_prefix_once():
    runner = load(BONSAI)
    streams = [runner.stream([*TEXT[:330], last], **OPTIONS) for last in range(4)]
    assert [stream.result().cached_tokens for stream in streams] == [0, 320, 320, 320]  # 10 pages


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_requests_in_few_pages_gets_its_solo_results(seed):
    rng, solo = random.Random(seed), load(BONSAI)
    runner = load(BONSAI, kv_cache_size=8 * PAGE_BYTES, prefill_chunk=rng.choice([5, 40, 256]))
    requests = [
        (
            TEXT[: rng.choice([1, 32, 45, 70])] + rng.choices(range(3), k=rng.randrange(40)),
            OPTIONS
            | {"max_tokens": rng.randrange(120), "prompt_logprobs": rng.choice([None, None, 1])}
            | rng.choice([{}, {"temperature": 1, "seed": n}]),
        )
        for n in range(24)
    ]
    streams = [runner.stream(prompt, **options) for prompt, options in requests]

    def finish(n):
        if n % 4 == 3:
            next(streams[n].tokens(), None)
            return streams[n].close()
        return outcome(streams[n].result())

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(finish, range(24)))
    for result, (prompt, options) in zip(results, requests, strict=True):
        assert result in (None, outcome(solo.generate(prompt, **options)))
    stats = runner.stats()
    assert (stats["pages_in_use"], stats["running"], stats["waiting"]) == (0, 0, 0)
    assert stats["preemptions"] > 0
    assert stats["pages_kept"] <= 8


def test_a_long_prompt_does_not_freeze_a_reply():
    runner = load(BONSAI)
    reply = runner.stream([1], ignore_eos=True, speculate=False)
    next(reply.tokens())
    before = runner.stats()["generated_tokens"]
    runner.generate(TEXT, max_tokens=1)
    assert runner.stats()["generated_tokens"] - before > len(TEXT) / 64


def test_ctrl_c_while_pages_change_hands_harms_nobody(monkeypatch):
    runner = load(BONSAI)
    bystander = runner.stream(TEXT[:40], **OPTIONS)
    next(bystander.tokens())
    with monkeypatch.context() as patch:
        patch.setattr(PrefixCache, "_add_page", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            runner.generate(TEXT[:90])
    assert outcome(bystander.result()) == cold(TEXT[:40])
    assert runner.stats()["pages_in_use"] == 0
