"""Errors and notices are data, which each front end spells."""

import pickle

from rlx_run.errors import Message, Option, RlxError, options_named, spelled

ERROR = RlxError(
    Message("{!r} is past {}; raise {max_seq}, or pass {no_think}", "--seed {x}", Option("top_k"))
)


def test_each_front_end_spells_the_options_and_leaves_quoted_text_alone():
    assert spelled(ERROR) == "'--seed {x}' is past --top-k; raise --max-seq, or pass --no-think"
    assert str(ERROR) == "'--seed {x}' is past `top_k`; raise `max_seq`, or pass `think=False`"
    assert (
        spelled(ERROR, str.upper) == "'--seed {x}' is past TOP_K; raise MAX_SEQ, or pass NO_THINK"
    )


def test_an_error_keeps_its_options_within_another_and_across_processes():
    outer = pickle.loads(pickle.dumps(ERROR.within(Option("lora"))))
    assert options_named(outer) == ["lora", "top_k", "max_seq", "no_think"]
    assert spelled(outer) == f"--lora: {spelled(ERROR)}"


def test_an_error_shows_its_text_when_it_is_printed_in_a_list():
    assert "is past `top_k`" in str([ERROR])
