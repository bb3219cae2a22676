"""The engine on a backend with no weights, whose pages hold the tokens themselves.

Its recurrent state, if it has one, is a checksum of the tokens that it has taken in. The pages of
its sliding window, if it has one, hold the tokens again.
"""

import random
import zlib
from dataclasses import dataclass

import numpy as np
import pytest

from rlx_run import RlxError
from rlx_run.backends.base import not_finite
from rlx_run.backends.budget import Budget
from rlx_run.backends.cache.groups import CacheGroups, Pages
from rlx_run.backends.cache.states import States
from rlx_run.backends.cache.store import HostStore
from rlx_run.backends.cache.windows import Windows
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.embedding import Embedding
from rlx_run.engine.engine import Engine
from rlx_run.engine.request import Request
from rlx_run.engine.scheduler import MOST_RUNNING, MOST_SCORED_TOKENS
from rlx_run.options.generation import GenerationOptions

VOCABULARY, POISON = 200, 199
both_kinds = pytest.mark.parametrize("recurrent", [False, True], ids=["attention", "hybrid"])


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


class ScarceStore(HostStore):
    def __init__(self, left):
        super().__init__(PAGE_TOKENS)
        self.left = left

    def new(self):
        if self.left == 0:
            raise RlxError("cannot allocate")
        self.left -= 1
        return np.full(PAGE_TOKENS, 255, np.uint8)


class FakeBackend:
    """A state or a window's page costs three ordinary pages."""

    pool = None

    def __init__(self, pages, recurrent, window, chunk):
        tokens, size = pages * PAGE_TOKENS, 3 * PAGE_TOKENS
        self.budget, self.steps = Budget(frozenset(), tokens, tokens, tokens, ""), []
        windows = Windows(size if window else 0, window, chunk)
        states = States(4, size - 4) if recurrent else States(0, 0)
        self.groups = CacheGroups(Pages(PAGE_TOKENS), windows, states)
        self.groups.pages.store = self.store = ScarceStore(pages)
        windows.most_kept, states.most_running, states.most_kept = 4 * windows.most_pages, 8, 4

    def step(self, spans):
        with self.groups.extending(spans):
            rows = [row for span in spans for row in self._run(span)]
        self.steps.append(spans)
        return np.array(rows, np.float32).reshape(-1, VOCABULARY)

    def _run(self, span):
        pages, state = span.sequence.pages, self.groups.states.part(span.sequence).entry
        if POISON in span.tokens:
            raise not_finite()
        for at, token in enumerate(span.tokens, span.start):
            pages[at // PAGE_TOKENS][at % PAGE_TOKENS] = token
        held, window = np.concatenate(pages), self.groups.windows
        if window.tokens:
            own = window.part(span.sequence).pages
            for at, token in enumerate(span.tokens, span.start):
                own[at // PAGE_TOKENS][at % PAGE_TOKENS] = token
            seen = range(max(0, span.start - window.tokens + 1), span.end)
            assert all(own[at // PAGE_TOKENS][at % PAGE_TOKENS] == held[at] for at in seen)
            assert len(own) <= window.most_pages
        if state is not None:
            checksum, journal = state[:4].view(np.uint32), state[4:]
            past = (
                zlib.crc32(journal[: self.groups.states.replayed(span)], checksum[0])
                if span.start
                else 0
            )
            assert past == zlib.crc32(held[: span.start])
            settled = span.end - span.tentative
            checksum[0] = zlib.crc32(held[span.start : settled], past)
            journal[: span.tentative] = held[settled : span.end]
        return [logits_after(held[: at + 1]) for at in range(span.end - span.wanted, span.end)]


@dataclass
class Endless:
    """A guide that allows every token, and never ends a reply."""

    labels: dict
    is_free, banned_ids = False, ()

    def restrict(self, logits, drawn):
        return logits

    def is_answer(self, token_id):
        return True

    def push(self, token_id, is_last):
        return False


class Bench:
    def __init__(self, pages=1000, chunk=256, recurrent=False, window=0):
        self.backend = FakeBackend(pages, recurrent, window, chunk)
        self.engine = Engine(self.backend, chunk, None)

    def add(self, ids, max_tokens=3, cache_prompt=True, **options):
        labels = {label: list(label.encode()) for label in options.pop("choice", ())}
        checked, room = (
            GenerationOptions(max_tokens=max_tokens, **options),
            self.backend.budget.kv_tokens,
        )
        lease = Lease(cache_prompt, prompt_end=len(ids))
        self.engine.add(request := Request(ids, lease, checked, Endless(labels), 10**6, room))
        return request

    def run(self, until=None):
        for count in range(100_000):
            if until() if until else self.engine.is_idle:
                self.engine.sweep()
                return count
            self.step()
        pytest.fail("the engine makes no progress")

    def step(self):
        self.engine.step()
        cache = self.engine._scheduler.cache
        others = sum(3 * (group.in_use + len(group.kept)) for group in self.backend.groups.others)
        assert cache.in_use + len(cache.idle) + others <= cache.capacity

    @property
    def tokens_run(self):
        return sum(len(span.tokens) for step in self.backend.steps for span in step)


def text(length, seed=0):
    return random.Random(seed).choices(range(100), k=length)


def guess_well(request, most):
    """A draft that goes wrong somewhere."""
    count = min(most, request.prompt_length + request.options.max_tokens - len(request.tokens) - 1)
    draft = greedy(request.tokens, count)[len(request.tokens) :]
    return [token if (token + at) % 3 else 0 for at, token in enumerate(draft)]


@both_kinds
@pytest.mark.parametrize("slides", [False, True], ids=["", "window"])
@pytest.mark.parametrize("seed", range(20))
def test_any_mix_gets_its_solo_results_and_gives_back_its_pages(
    seed, slides, recurrent, monkeypatch
):
    rng = random.Random(seed)
    bench, asked = (
        Bench(
            rng.choice([6, 9, 40]),
            rng.choice([1, 7, 64, 256]),
            recurrent,
            slides and rng.choice([1, 20, 32, 33, 70]),
        ),
        [],
    )
    if seed % 2:
        monkeypatch.setattr(Request, "draft", guess_well)
    bench.backend.store.left = -1  # branches drop theirs
    for _ in range(15):
        prompt = text(rng.choice([1, 32, 70])) + text(rng.randrange(40), rng.random())
        options = rng.choice([{}, {"prompt_logprobs": 0}, {"choice": ["ab", "ac" * 9, "b"]}])
        asked.append((bench.add(prompt, count := rng.randrange(20, 60), **options), prompt, count))
        for _ in range(rng.randrange(4)):
            bench.step()
        rng.choice(asked)[0].cancelled |= rng.random() < 0.1
    bench.run()
    for request, prompt, count in asked:
        if (labels := request._guide.labels) and not request.cancelled:
            alone = (solo := Bench()).add(prompt, count, choice=labels)
            solo.run()
            assert request.shares == alone.shares
        elif not request.cancelled:
            assert request.tokens == greedy(prompt, count)
    stats = bench.engine.stats()
    assert (stats["pages_in_use"], stats["running"], stats["waiting"]) == (0, 0, 0)
    assert stats["states_in_use"] == stats["window_pages_in_use"] == 0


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


@both_kinds
def test_a_nan_fails_only_its_own_request(recurrent):
    before = (bench := Bench(recurrent=recurrent)).add(text(9))
    bench.step()
    bad, after = (bench.add(ids) for ids in ([POISON, 1], text(9, 1)))
    bench.run()
    assert (before.tokens, after.tokens) == (greedy(text(9), 3), greedy(text(9, 1), 3))
    assert "NaN" in str(bad.error)


@both_kinds
def test_a_nan_in_a_draft_fails_nothing(monkeypatch, recurrent):
    monkeypatch.setattr(Request, "draft", lambda self, most: [POISON])
    request = (bench := Bench(recurrent=recurrent)).add(text(9))
    bench.run()
    assert (request.error, request.tokens) == (None, greedy(text(9), 3))


def test_a_page_that_cannot_be_had_fails_the_request_that_needed_it():
    bench = Bench()
    bench.backend.store.left = 3
    small, large = bench.add(text(9), 20), bench.add(text(200, 1))
    bench.run()
    assert (small.tokens, str(large.error)) == (greedy(text(9), 20), "cannot allocate")
    assert (bench.engine.stats()["preemptions"], bench.engine.stats()["pages_in_use"]) == (0, 0)


@pytest.mark.parametrize("chunk", [7, 256])
def test_prompts_that_wait_together_read_their_prefix_once(chunk):
    bench = Bench(chunk=chunk, recurrent=True)
    requests = [bench.add(text(330) + text(9, seed), 1) for seed in range(1, 20)]
    bench.run()
    assert [request.cached_tokens for request in requests] == [0] + [320] * 18
    assert bench.tokens_run == 320 + 19 * 19


def test_a_prefix_that_came_twice_is_saved_for_the_third_time():
    bench, cached = Bench(recurrent=True), []
    for seed in (1, 2, 3):
        request = bench.add(prompt := text(100) + text(9, seed))
        bench.run()
        assert request.tokens == greedy(prompt, 3)
        cached.append(request.cached_tokens)
    assert cached == [0, 0, 96]


def test_few_states_are_kept_and_few_run():
    bench = Bench(recurrent=True)
    for seed in range(20):
        bench.add(text(9, seed), 9)
    bench.run()
    assert (max(map(len, bench.backend.steps)), bench.engine.stats()["states_kept"]) == (8, 4)
    again = [bench.add(text(9, seed)) for seed in (19, 0)]
    bench.run()
    assert [request.cached_tokens for request in again] == [8, 0]


def test_a_rejected_draft_is_not_computed_again(monkeypatch):
    monkeypatch.setattr(Request, "draft", guess_well)
    request = (bench := Bench(recurrent=True)).add(text(9), 60)
    bench.run()
    spans = [span for (span,) in bench.backend.steps]
    assert request.tokens == greedy(text(9), 60)
    assert len(spans) < 40
    assert {len(span.tokens) - span.tentative for span in spans[1:]} == {1}


def test_a_step_whose_results_were_thrown_away_harms_no_state(monkeypatch):
    request = (bench := Bench(recurrent=True)).add(text(9), 9)
    bench.run(until=lambda: request.output)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_record", lambda *_: None)
        bench.step()
    bench.run()
    assert request.tokens == greedy(text(9), 9)


@pytest.mark.parametrize("chats_at_first", [3, 6])
def test_each_conversation_needs_one_saved_state(chats_at_first):
    """Three fit in the four that are kept, even after more of them have pushed each other out."""
    bench, chats = Bench(recurrent=True), [text(50, seed) for seed in range(chats_at_first)]
    for turn in range(5):
        reused = []
        for chat in chats if turn < 2 else chats[:3]:
            request = bench.add([*chat, 0])
            bench.run()
            reused.append(request.cached_tokens == len(chat) - 50)
            chat += [0, *text(49, turn)]
    assert reused == [True] * 3


@pytest.mark.parametrize("pages", [15, 22, 30])
def test_rows_wait_for_memory_before_they_take_that_of_their_prefix(pages):
    bench = Bench(pages, recurrent=True)
    bench.backend.store.left = -1
    requests = [
        bench.add(text(320) + text(9, seed), 30, cache_prompt=False) for seed in range(1, 20)
    ]
    bench.run()
    assert [request.cached_tokens for request in requests] == [0] + [320] * 18


def test_a_window_holds_no_more_pages_as_its_sequence_grows():
    bench, counts = Bench(window=100), []
    request = bench.add(text(1500), 1500)
    while not request.done:
        bench.step()
        stats = bench.engine.stats()
        counts.append(
            len(bench.backend.groups.windows.part(request.lease.sequence).pages)
            + stats["window_pages_kept"]
        )
    # The prompt's last page is kept under two names, and counts twice.
    assert max(counts[-700:]) == max(counts[20:700]) <= (512 + 2 * 100) // PAGE_TOKENS + 5


def test_where_a_prompt_resumes_past_its_window():
    bench, document = Bench(window=100), text(2000)

    def cached(prompt, max_tokens=3):
        before, request = bench.tokens_run, bench.add(prompt, max_tokens)
        bench.run()
        assert request.tokens == greedy(prompt, max_tokens)
        return len(prompt) + max_tokens - 1 - (bench.tokens_run - before)

    assert cached(document + text(400, 1), 700) == 0
    chat = greedy(document + text(400, 1), 700)
    assert cached([*chat, 1, 2, 3]) == len(chat) - 1  # its next turn
    assert cached(chat[:2400]) == 2399  # the same prompt, though the reply has left it behind
    assert cached([*document, 101, *text(50, 2)]) == 1984  # another question
    # An earlier parting is known only once it has happened.
    assert [cached([*document[:777], 101 + n, *text(900, n)]) for n in range(3)] == [0, 768, 768]


@pytest.mark.parametrize("is_indivisible", [False, True])
def test_texts_to_embed_share_steps_with_a_reply(is_indivisible):
    bench, texts = Bench(chunk=64), [text(100) + text(length, length) for length in (3, 50, 90)]
    reply = bench.add(text(9, 1), 20)
    tasks = [Embedding(ids, Lease(False), is_indivisible, 0) for ids in texts]
    for task in tasks:
        bench.engine.add(task)
    bench.run()
    assert [task.row.tolist() for task in tasks] == [logits_after(ids).tolist() for ids in texts]
    assert (reply.tokens, bench.engine.stats()["steps"]) == (
        greedy(text(9, 1), 20),
        pytest.approx(21, abs=1),
    )
    reused = sum(map(len, texts)) + 28 - bench.tokens_run
    assert reused == (0 if is_indivisible else 2 * 96)
    assert max(len(span.tokens) for step in bench.backend.steps for span in step) == (
        190 if is_indivisible else pytest.approx(48, abs=16)
    )
