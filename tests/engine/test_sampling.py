"""Sampling, against probabilities worked out by hand."""

from collections import Counter

import numpy as np
import pytest
from support import log_softmax

from rlx_run.engine.sampling import Sampler, token_logprob, uniform
from rlx_run.native import core
from rlx_run.options.generation import GenerationOptions

LOGITS = np.log([0.1, 0.4, 0.2, 0.05, 0.25]).astype(np.float32)
DRAWS = 4000


def sampler(prompt=(), **options):
    return Sampler(GenerationOptions(**options), prompt)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.1, 0.4, 0.2, 0.05, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.16, 0.04, 0.0025, 0.0625]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0, 0.25]),
        ({"top_p": 0.7}, [0, 0.4, 0.2, 0, 0.25]),
        ({"top_p": 1e-9}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.7}, [0, 0.4, 0, 0, 0.25]),  # 0.65 is 76% of the three
        ({"min_p": 0.2}, [0.1, 0.4, 0.2, 0, 0.25]),
        ({"min_p": 1}, [0, 1, 0, 0, 0]),
    ],
)
def test_frequencies(options, weights):
    one = sampler(**{"temperature": 1, "seed": 3} | options)
    counts = Counter(one.sample(LOGITS) for _ in range(DRAWS))
    for token, share in enumerate(np.array(weights) / sum(weights)):
        assert abs(counts[token] / DRAWS - share) <= 4 * (share * (1 - share) / DRAWS) ** 0.5


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 40, "min_p": 0.05}, {"top_p": 0.9, "repeat_penalty": 3}]
)
def test_drawing_together_gives_the_tokens_of_drawing_alone(options):
    steps = 3 * np.random.default_rng(0).standard_normal((20, 5, 3000), np.float32)
    alone, together = (
        [sampler(temperature=0.8, seed=seed, **options) for seed in range(5)] for _ in range(2)
    )
    for rows in steps:
        Sampler.draw_together(dict(zip(together, rows, strict=True)), core.Pool(3))
        unread = np.zeros(3000, np.float32)
        expected = [one.sample(row) for one, row in zip(alone, rows, strict=True)]
        assert [one.sample(unread) for one in together] == expected


def test_a_wide_nucleus_keeps_the_lowest_ids_among_equals():
    one = sampler(temperature=1, seed=0, top_p=0.5)
    assert 900 < max(one.sample(np.zeros(2000, np.float32)) for _ in range(200)) < 1000


def test_the_random_numbers_are_splitmix64():
    # The generator's published first outputs for the state 0.
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [uniform(0, i) for i in range(3)] == [(x >> 11) / 2**53 for x in published]


@pytest.mark.parametrize(
    ("logits", "prompt", "options", "expected"),
    [
        ([1, 3, 3], [], {}, [1, 1]),
        ([4, 3, 1], [0], {"repeat_penalty": 2}, [1, 0, 0]),
        ([-1, -1.5, -9], [0], {"repeat_penalty": 2}, [1, 0, 0]),
        ([4, 3, 1], [0], {"presence_penalty": 1.5}, [0, 1, 0, 0]),
        ([4, 3.1, 0], [0], {"frequency_penalty": 0.6}, [0, 0, 1, 0, 1]),
    ],
)
def test_greedy_with_penalties(logits, prompt, options, expected):
    one, logits = sampler(prompt, **options), np.array(logits, np.float32)
    assert [one.sample(logits) for _ in expected] == expected


def test_log_probabilities():
    logits = (np.random.default_rng(0).standard_normal(150_000) * 4).astype(np.float32)
    expected, result = log_softmax(logits), token_logprob(logits, 17, 5)
    assert result.logprob == pytest.approx(expected[17], abs=2e-5)
    assert [c.id for c in result.top] == np.argsort(-logits)[:5].tolist()
    assert [c.logprob for c in result.top] == pytest.approx(np.sort(expected)[:-6:-1], abs=2e-5)
