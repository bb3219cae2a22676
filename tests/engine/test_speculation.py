"""Guesses save steps, and change nothing else."""

import random

import pytest
from support import BONSAI, LLAMA2, LLAMA32, ROOT, outcome

from rlx_run import load
from rlx_run.backends.cpu.backend import CpuBackend
from rlx_run.engine.ngram_drafts import Drafter

REPEATING = [5, 6, 7, 8, 9] * 6


@pytest.fixture
def steps(monkeypatch):
    """The number of tokens in each step that runs."""
    sizes, step = [], CpuBackend.step

    def counted(self, spans):
        sizes.append(sum(len(span.tokens) for span in spans))
        return step(self, spans)

    monkeypatch.setattr(CpuBackend, "step", counted)
    return sizes


def replay(prompt, reply):
    """How many guesses are right, and how many wrong, on the way through a known reply."""
    tokens, right, wrong = list(prompt), 0, 0
    drafter, whole = Drafter(tokens), prompt + reply
    while len(tokens) < len(whole):
        draft, rest = drafter.draft(min(11, len(whole) - len(tokens) - 1)), whole[len(tokens) :]
        kept = next((i for i, guess in enumerate(draft) if guess != rest[i]), len(draft))
        tokens += rest[: kept + 1]
        right, wrong = right + kept, wrong + len(draft) - kept
    return right, wrong


def noise(count, alphabet, seed=0):
    return random.Random(seed).choices(range(alphabet), k=count)


def test_a_copy_is_guessed():
    right, wrong = replay(noise(500, 1000), noise(500, 1000)[100:400])
    assert right > 250
    assert wrong == 0


def test_a_loop_shorter_than_a_draft_is_guessed():
    assert replay([9], [1, 2] * 100)[0] > 160


@pytest.mark.parametrize("alphabet", [4, 10, 50, 1000])
def test_guessing_backs_off_where_it_misses(alphabet):
    assert replay(noise(2000, alphabet), noise(2000, alphabet, seed=1))[1] < 60


def test_guessing_resumes_when_the_text_repeats():
    prompt = noise(500, 10)
    assert replay(prompt, noise(500, 10, seed=1) + prompt[:300])[0] > 200


@pytest.mark.parametrize(
    "sampling", [{"repeat_penalty": 0.5}, {"temperature": 0.4, "seed": 3, "repeat_penalty": 0.7}]
)
@pytest.mark.parametrize("path", [LLAMA2, LLAMA32, BONSAI], ids=lambda path: path.stem)
def test_the_output_is_the_same(steps, path, sampling):
    runner = load(path)
    options = {"max_tokens": 200, "ignore_eos": True, "logprobs": 3, **sampling}
    plain = runner.generate(REPEATING, speculate=False, **options)
    assert steps[1:] == [1] * 199
    assert outcome(runner.generate(REPEATING, **options)) == outcome(plain)
    assert max(steps[201:]) > 1


@pytest.mark.parametrize("wrong_at", [0, 1, 4, None])
def test_any_guesses_stop_where_plain_decoding_does(monkeypatch, steps, wrong_at):
    runner, sampling = load(LLAMA32, max_seq=70), {"temperature": 1, "seed": 1, "logprobs": 1}
    whole = runner.generate(REPEATING, ignore_eos=True, speculate=False, **sampling)
    future = REPEATING + whole.token_ids

    def oracle(self, most):
        draft = future[len(self._tokens) :][:most]
        return [token ^ (i == wrong_at) for i, token in enumerate(draft)]

    monkeypatch.setattr(Drafter, "draft", oracle)
    for limit in ({}, {"max_tokens": 17}, {"stop": whole.text[20:23]}):
        options = {"ignore_eos": True, **sampling, **limit}
        plain = outcome(runner.generate(REPEATING, speculate=False, **options))
        steps.clear()
        assert outcome(runner.generate(REPEATING, **options)) == plain
        assert (len(steps) < len(plain["token_ids"])) == (wrong_at != 0)


def test_a_real_model_that_quotes_takes_few_steps(steps, smollm2):
    text, runner = (ROOT / "LICENSE").read_text(), load(smollm2)
    prompt = f"{text}\n\n{text[:100]}"
    plain = runner.generate(prompt, max_tokens=100, speculate=False)
    steps.clear()
    assert outcome(runner.generate(prompt, max_tokens=100)) == outcome(plain)
    assert len(steps) < 30
