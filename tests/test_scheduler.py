"""The engine on a backend with no weights, whose pages hold the tokens themselves."""

import random
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
from support import BONSAI

from rlx_run import RlxError, load
from rlx_run.backends.base import not_finite
from rlx_run.backends.budget import PAGE_TOKENS
from rlx_run.engine.engine import Engine
from rlx_run.engine.request import Request
from rlx_run.engine.scheduler import MOST_RUNNING, MOST_SCORED_TOKENS
from rlx_run.options import GenerationOptions
from rlx_run.text.constraint import Choices
from rlx_run.text.prompt import Prompt

TOKENIZER = load(BONSAI).tokenizer
VOCABULARY, POISON = 200, 199


def logits_after(tokens):
    """They depend on every token, so a page with wrong contents changes them."""
    seed = zlib.crc32(bytes(tokens))
    return np.random.default_rng(seed).permutation(VOCABULARY).astype(np.float32) / 8 - 99 * (
        np.arange(VOCABULARY, dtype=np.float32) == POISON
    )


def greedy(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_after(tokens).argmax()))
    return tokens


class FakeBackend:
    page_bytes = PAGE_TOKENS

    def __init__(self, pages):
        self.budget = SimpleNamespace(
            kv_tokens=pages * PAGE_TOKENS, kept_tokens=pages * PAGE_TOKENS
        )
        self.steps, self.pages_left = [], pages

    def new_page(self):
        if self.pages_left == 0:
            raise RlxError("cannot allocate")
        self.pages_left -= 1
        return np.full(PAGE_TOKENS, 255, np.uint8)

    def read_page(self, page):
        return page

    def write_page(self, page, content):
        page[:] = content

    def step(self, spans):
        rows = []
        for pages, tokens, start, wanted in spans:
            if POISON in tokens:
                raise not_finite()
            for at, token in enumerate(tokens, start):
                pages[at // PAGE_TOKENS][at % PAGE_TOKENS] = token
            held, end = np.concatenate(pages), start + len(tokens)
            rows += [logits_after(held[: at + 1]) for at in range(end - wanted, end)]
        self.steps.append(spans)
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)


class Bench:
    def __init__(self, pages=1000, chunk=256):
        self.backend = FakeBackend(pages)
        self.engine = Engine(self.backend, chunk, None)

    def add(self, ids, max_tokens=3, **options):
        checked = GenerationOptions(
            max_tokens=max_tokens, ignore_eos="choice" not in options, **options
        )
        prompt, room = Prompt(TOKENIZER, None, ids), self.backend.budget.kv_tokens
        choices = Choices(prompt, checked) if checked.choice else None
        self.engine.add(request := Request(prompt, checked, 10**6, room, choices))
        return request

    def run(self, until=None):
        for count in range(100_000):
            if until() if until else self.engine.is_idle:
                self.engine.sweep()
                return count
            self.engine.step()
        pytest.fail("the engine makes no progress")


def text(length, seed=0):
    return random.Random(seed).choices(range(100), k=length)


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_gets_its_solo_results_and_gives_back_its_pages(seed):
    rng = random.Random(seed)
    bench, asked = Bench(rng.choice([6, 9, 40]), rng.choice([1, 7, 64, 256])), []
    bench.backend.pages_left = -1  # branches drop theirs
    for _ in range(15):
        prompt = text(rng.choice([1, 32, 70])) + text(rng.randrange(40), rng.random())
        options = rng.choice([{}, {"prompt_logprobs": 0}, {"choice": ["ab", "ac" * 9, "b"]}])
        asked.append((bench.add(prompt, count := rng.randrange(20, 60), **options), prompt, count))
        for _ in range(rng.randrange(4)):
            bench.engine.step()
        rng.choice(asked)[0].cancelled |= rng.random() < 0.1
    bench.run()
    for request, prompt, count in asked:
        if request.options.choice and not request.cancelled:
            alone = (solo := Bench()).add(prompt, count, choice=request.options.choice)
            solo.run()
            assert (request.choice_probabilities or {}) == alone.choice_probabilities
        elif not request.cancelled:
            assert request.tokens == greedy(prompt, count)
    stats = bench.engine.stats()
    assert (stats["pages_in_use"], stats["running"], stats["waiting"]) == (0, 0, 0)


@pytest.mark.parametrize("chunk", [1, 256])
@pytest.mark.parametrize("long_ones", [1, 3])
def test_a_short_prompt_does_not_wait_for_long_ones(long_ones, chunk):
    bench = Bench(chunk=chunk)
    for seed in range(long_ones):
        bench.add(text(7000, seed))
    bench.engine.step()
    short = bench.add(text(20, 9))
    assert bench.run(until=lambda: short.output) <= (1 if chunk > 1 else 40)


def test_a_long_chat_with_a_short_new_turn_counts_as_short():
    bench = Bench()
    bench.add(history := text(3000))
    bench.run()
    for seed in (1, 2):
        bench.add(text(2000, seed))
    turn = bench.add([*history, 1, 2, 3])
    assert bench.run(until=lambda: turn.output) == 1


def test_short_prompts_do_not_starve_a_long_one():
    bench = Bench()
    long = bench.add(text(1280), 1)
    for step in range(10):
        for seed in range(9):
            bench.add(text(60, 9 * step + seed + 1), 1)
        bench.engine.step()
    assert long.done


def test_prompts_of_one_length_are_not_all_held_at_once():
    bench, most = Bench(), 0
    for seed in range(20):
        bench.add(text(640, seed), 1)
    while not bench.engine.is_idle:
        bench.engine.step()
        most = max(most, bench.engine.stats()["running"])
    assert most <= 4


def test_a_step_has_one_cap_on_scored_tokens_and_on_requests():
    bench = Bench()
    requests = [bench.add(text(100, seed), 0, prompt_logprobs=0) for seed in range(8)]
    bench.add([1], choice=[f"{n} x" for n in range(200)], max_tokens=9)
    bench.run()
    assert [len(request.prompt_logprobs) for request in requests] == [99] * 8
    assert (
        max(sum(s.wanted for s in step) for step in bench.backend.steps) <= MOST_SCORED_TOKENS + 9
    )
    for seed in range(100):
        bench.add(text(2, seed), 9)
    bench.run()
    assert max(map(len, bench.backend.steps)) == MOST_RUNNING


def test_a_nan_fails_only_its_own_request():
    bench = Bench()
    before, bad, after = (bench.add(ids) for ids in (text(9), [1, POISON], text(9, 1)))
    bench.run()
    assert (before.tokens, after.tokens) == (greedy(text(9), 3), greedy(text(9, 1), 3))
    assert "NaN" in str(bad.error)


def test_a_nan_in_a_draft_fails_nothing(monkeypatch):
    monkeypatch.setattr(Request, "draft", lambda self, most: [POISON])
    request = (bench := Bench()).add(text(9))
    bench.run()
    assert (request.error, request.tokens) == (None, greedy(text(9), 3))


def test_a_page_that_cannot_be_had_fails_the_request_that_needed_it():
    bench = Bench()
    bench.backend.pages_left = 3
    small, large = bench.add(text(9), 20), bench.add(text(200, 1))
    bench.run()
    assert (small.tokens, str(large.error)) == (greedy(text(9), 20), "cannot allocate")
    assert (bench.engine.stats()["preemptions"], bench.engine.stats()["pages_in_use"]) == (0, 0)
