"""A short run of fuzz.py, and the long one."""

import sys

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on memory")
@pytest.mark.parametrize("count", [250, pytest.param(100_000, marks=pytest.mark.slow)])
def test_no_input_crashes(count):
    from fuzz import KINDS, fuzz

    outcomes, crashes = fuzz(count)
    assert crashes == {}
    for kind in KINDS:  # or the cases would test only the first check of each
        assert min(outcomes[f"{kind} ran"], outcomes[f"{kind} refused"]) > count / 40
