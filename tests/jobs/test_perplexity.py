"""`perplexity`, against float64 arithmetic on logits taken one token at a time."""

import numpy as np
import pytest
from support import BONSAI, LLAMA2, TIERS, log_softmax

from rlx_run import load

TEXT = "Once upon a time, they were at one with the sea.\nIt is as it was. " * 3


def score(cli, path, *flags, text=TEXT):
    return cli("perplexity", "-w", path, "--input", "-", "--json", *flags, stdin=text.encode())


def logprobs(path, window, packed):
    """The distribution before each scored token, and those tokens."""
    runner = load(path, packed=packed)
    ids, bos = runner.tokenizer.encode(TEXT), runner.tokenizer.with_bos([])
    first, rows = 0 if bos else 1, []
    for at in range(first, len(ids)):
        start = at - (at - first) % window
        rows.append(runner.prefill(bos + ids[start - first : at]))
    return log_softmax(rows), ids[first:]


@pytest.mark.parametrize("window", [1, 40, 512])
@pytest.mark.parametrize("path", [LLAMA2, BONSAI], ids=["with a start token", "without"])
def test_every_token_is_scored_once(cli, path, window):
    report = score(cli, path, "--window", window, "--prefill-chunk", 16, "--kl").json
    (packed, targets), (exact, _) = logprobs(path, window, True), logprobs(path, window, False)
    assert report["tokens"] == len(targets) > 80
    mean = -packed[np.arange(len(targets)), targets].mean()
    assert report["perplexity"] == pytest.approx(np.exp(mean), rel=1e-5)
    divergence = (np.exp(exact) * (exact - packed)).sum(axis=1).mean()
    assert report["mean_kl"] == pytest.approx(divergence, abs=1e-6)


def test_the_score_has_the_same_bits_everywhere(cli, monkeypatch):
    expected = score(cli, BONSAI, "--kl").json
    saved_on_windows = ("\ufeff" + TEXT + "\n").replace("\n", "\r\n")
    for tier in TIERS:
        monkeypatch.setenv("RLX_ISA", tier)
        flags = ["--kl", "--threads", 3, "--prefill-chunk", 7]
        assert score(cli, BONSAI, *flags, text=saved_on_windows).json == expected


def test_refusals(cli):
    cli("perplexity", "-w", BONSAI).refused(2, "--input")
    cli("perplexity", "-w", BONSAI, "--input", "absent.txt").refused(1, "absent.txt")
    score(cli, BONSAI, text="a").refused(1, "too short")
    score(cli, BONSAI, "--window", 65, "--max-seq", 64).refused(1, 65, 64)
    score(cli, BONSAI, "--kl", "--no-packed").refused(2, "--kl")
