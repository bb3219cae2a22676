"""--think-budget ends a reply's reasoning."""

import pytest
from support import BONSAI

from rlx_run import load

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize("budget", [0, 5])
def test_reasoning_ends_at_its_budget(budget):
    runner = load(BONSAI)
    end = runner.tokenizer.id_of("</think>")
    options = {
        "think": True,
        "think_budget": budget,
        "logit_bias": {end: -100},
        "temperature": 1,
        "seed": 1,
    }
    assert (
        runner.chat(HELLO, max_tokens=12, ignore_eos=True, **options).token_ids.index(end) == budget
    )
    assert runner.chat(HELLO, choice=["a", "b"], **options).token_ids.index(end) == budget


def test_a_budget_with_nothing_to_limit_is_warned_of(caplog):
    load(BONSAI).generate("x", max_tokens=1, think_budget=1)
    assert "`think_budget` has no effect" in caplog.text
