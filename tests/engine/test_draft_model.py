"""A draft model saves steps, and changes nothing else."""

import random

import pytest
from support import BONSAI, LLAMA2, LLAMA32, QWEN2, QWEN35, outcome

from rlx_run import load
from rlx_run.backends.base import not_finite
from rlx_run.engine.draft_model.policy import STEPS_BETWEEN_TRIALS, Costs
from rlx_run.engine.draft_model.small_model import SmallModel

TEXT = random.Random(0).choices(range(256), k=300)
OPTIONS = {"max_tokens": 80, "logprobs": 2, "ignore_eos": True}
SAMPLED = {
    "temperature": 0.3,
    "top_k": 20,
    "seed": 1,
    "repeat_penalty": 1.2,
    "logit_bias": {5: 1},
}


@pytest.mark.parametrize("sampling", [{"repeat_penalty": 3}, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.parametrize("model", [QWEN2, QWEN35], ids=lambda path: path.name)
def test_a_rounded_copy_guesses_well(free_guesses, model, sampling):
    runner = load(model, draft_weights=model, prefill_chunk=40)
    result = runner.generate(TEXT[:100], **OPTIONS | sampling)
    plain = load(model).generate(TEXT[:100], speculate=False, **OPTIONS | sampling)
    assert outcome(result) == outcome(plain)
    assert result.timings.drafted_tokens > result.timings.accepted_tokens > 40
    assert runner.stats()["steps"] <= 84 - result.timings.accepted_tokens
    assert (plain.timings.drafted_tokens, plain.timings.accepted_tokens) == (0, 0)


@pytest.mark.parametrize(("model", "small"), [(QWEN35, BONSAI), (BONSAI, QWEN35), (QWEN2, QWEN2)])
def test_any_mix_of_requests_gets_its_solo_results(free_guesses, model, small):
    rng, solo = random.Random(0), load(model)
    runner = load(model, draft_weights=small, kv_cache_size="200kB", max_seq=160, prefill_chunk=30)
    kinds = [OPTIONS, OPTIONS | SAMPLED, {"regex": "[a-z]{20}"}, {"choice": ["ab", "cd"]}]
    asked = [(TEXT[: rng.randrange(1, 80)], rng.choice(kinds)) for _ in range(16)]
    streams = [runner.stream(prompt, **options) for prompt, options in asked]
    results = [stream.result() for stream in streams]
    for result, (prompt, options) in zip(results, asked, strict=True):
        assert outcome(result) == outcome(solo.generate(prompt, speculate=False, **options))
    assert sum(result.timings.drafted_tokens for result in results) > 20
    assert runner._driver.engine.draft_model._cache.in_use == 0


def test_the_draft_model_reads_a_conversation_once(free_guesses, monkeypatch):
    runner, starts, read = load(QWEN2, draft_weights=QWEN2), [], SmallModel._read
    first = runner.generate(TEXT[:200], **OPTIONS | SAMPLED)

    def noted(self, request, follower, *more, **named):
        starts.append(follower.computed)
        return read(self, request, follower, *more, **named)

    monkeypatch.setattr(SmallModel, "_read", noted)
    runner.generate(TEXT[:200] + first.token_ids + TEXT[200:], **OPTIONS | SAMPLED)
    assert min(starts) > 250


def test_a_long_prompt_is_read_only_for_a_reply_that_can_repay_it(free_guesses):
    runner = load(QWEN2, draft_weights=QWEN2, prefill_chunk=1)
    short = runner.generate(TEXT, **OPTIONS | SAMPLED | {"max_tokens": 8})
    assert short.timings.drafted_tokens == 0
    assert not runner._driver.engine.draft_model._cache.idle
    assert runner.generate(TEXT, **OPTIONS | SAMPLED).timings.accepted_tokens > 30


def test_a_draft_model_that_fails_is_set_aside(free_guesses, monkeypatch, caplog):
    def fail(*_, **__):
        raise not_finite()

    monkeypatch.setattr(SmallModel, "_read", fail)
    result = load(QWEN2, draft_weights=QWEN2).generate(TEXT[:9], **OPTIONS | SAMPLED)
    assert outcome(result) == outcome(load(QWEN2).generate(TEXT[:9], **OPTIONS | SAMPLED))
    assert caplog.text.count("the draft model has failed") == 1


def test_a_guess_pays_when_it_saves_more_than_it_costs():
    costs = Costs()
    for size in [1, 9] * 100:  # a step takes 1 s and 0.1 s more for each further token
        costs.add_proposal(0.2)
        costs.learn(size, 1 + 0.1 * (size - 1), generated=2)
    # A token takes (1.4 + 0.2) / 2 = 0.8 s, so the two limits are 0.3 / 0.8 and 0.1 / 0.8.
    assert [costs.pays_to_propose(chance) for chance in (0.36, 0.39)] == [False, True]
    assert [costs.pays_to_check(chance) for chance in (0.115, 0.135)] == [False, True]
    trials = 0
    for _ in range(5 * STEPS_BETWEEN_TRIALS):
        trials += costs.should_start(0.1)
        costs.learn(1, 1, generated=1)
    assert trials == 5


def test_what_cannot_work_is_refused_or_warned_of(cli):
    request = ["run", "-w", BONSAI, "-p", "x", "-n", 2, "--draft-weights"]
    cli(*request, LLAMA2).refused(1, "--draft-weights", "token 0 is '<unk>'")
    cli(*request, "absent.gguf").refused(1, "--draft-weights", "absent.gguf")
    assert "--max-memory-gb" in cli(*request, BONSAI, "--max-memory-gb", 0.001).err
    assert "over half the size" in cli(*request, BONSAI).err
    assert "unused" in cli(*request, LLAMA32, "--no-speculate").err
    sizes = ["--prompt-tokens", 1, "-n", 1, "--repeats", 1]
    assert "no effect on bench" in cli("bench", "-w", BONSAI, *sizes, "--draft-weights", BONSAI).err
