"""Examples, calibration, limits and retries, in `batch` and in Python."""

import json
import math
import pickle
import signal
from functools import partial

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from support import BONSAI, FIXTURES, LLAMA2, log_softmax, outcome

from rlx_run import RlxError, UsageError, load
from rlx_run.jobs.batch import own_form
from rlx_run.runner.calibration import fit_offsets

REVIEWS, LABELLED = FIXTURES / "reviews.csv", FIXTURES / "labelled.csv"
LABELS, TEMPLATE = ["positive", "negative"], "Sentiment of: {text}"
LABEL = ["--template", TEMPLATE, "--choice", LABELS[0], "--choice", LABELS[1]]


@pytest.fixture
def batch(cli, tmp_path):
    def run(*flags, source=REVIEWS, target="o.csv", model=BONSAI):
        ran = cli("batch", model, "-i", source, "-o", tmp_path / target, *flags)
        ran.file = tmp_path / target
        return ran

    return run


def table(path):
    if path.suffix == ".xlsx":
        return pd.read_excel(path, engine="openpyxl")
    return pd.read_csv(path)


@pytest.mark.parametrize("slope", [0.5, 1, 8])
def test_the_offsets_are_those_of_a_logistic_regression(slope):
    draw = np.random.default_rng(0)
    scores = draw.normal(1 / slope, 1.5 / slope, 4000)
    is_b = draw.random(4000) < 1 / (1 + np.exp(-slope * scores + 1.5))
    shares = [{"a": 1 - p, "b": p} for p in 1 / (1 + np.exp(-scores))]
    fitted = LogisticRegression(C=1e9).fit(scores[:, None], is_b)
    offset = fitted.intercept_[0] / fitted.coef_[0, 0]
    assert fit_offsets(shares, np.where(is_b, "b", "a")) == pytest.approx(
        {"a": 0, "b": offset}, 0.03
    )


def test_calibration_undoes_any_leaning_among_several_labels():
    draw, leaning = np.random.default_rng(1), np.array([0, 30, -12])
    truths = draw.permutation(np.arange(300) % 3)
    logits = 2 * np.eye(3)[truths] + draw.normal(0, 1, (300, 3)) + leaning
    shares = [dict(zip("abc", row, strict=True)) for row in np.exp(log_softmax(logits))]
    offsets = fit_offsets(shares, ["abc"[at] for at in truths])
    assert list(offsets.values()) == pytest.approx(-leaning, abs=0.4)


def test_an_offset_moves_the_odds_and_the_mass_is_that_of_the_labels():
    runner = load(BONSAI)
    plain = runner.chat("Hi", choice=["a", "b"])
    moved = runner.chat(
        "Hi", choice=["a", "b"], choice_offset={min("ab", key=plain.text.count): 50}
    )
    shares = np.exp(log_softmax(runner.prefill(plain.prompt_token_ids)))[
        runner.tokenizer.encode("a b")[:1]
    ]
    assert plain.choice_mass * plain.choice_probabilities["a"] == pytest.approx(shares[0], 1e-5)
    odds = [
        math.log(x.choice_probabilities["a"] / x.choice_probabilities["b"]) for x in (plain, moved)
    ]
    assert (abs(odds[0] - odds[1]), moved.text != plain.text) == (pytest.approx(50), True)
    with pytest.raises(UsageError, match="is no `choice`"):
        runner.chat("Hi", choice=["a"], choice_offset={"b": 1})


def test_the_command_and_the_library_agree_and_the_offsets_can_be_reused(batch):
    ran = batch(*LABEL, "--calibrate", LABELLED, "--examples", LABELLED, "-c", 2048)
    written, known = table(ran.file), pd.read_csv(LABELLED)
    pairs = list(zip(known.text, known.label.str.upper(), strict=True))
    runner = load(BONSAI, max_seq=2048)
    labels = runner.label(written.text, LABELS, template=TEMPLATE, examples=pairs, calibrate=pairs)
    assert labels == written.answer.tolist()
    assert [label.probability for label in labels] == written.probability.tolist()
    offsets = next(line for line in ran.err.splitlines() if "calibrated" in line).split()[4:]
    again = batch(
        *LABEL, *offsets, "--examples", LABELLED, "-c", 2048, "--limit", 3, target="p.csv"
    )
    assert table(again.file).equals(written[:3])
    batch(*LABEL, "--examples", LABELLED, "-c", 2048, "--resume").refused(1, "--calibrate")


def test_examples_are_earlier_turns_that_are_computed_once_and_never_cut(batch, tmp_path):
    (examples := tmp_path / "e.csv").write_text(
        "id,text,kind\n1,Good.,Positive\n2,,\n3,Bad.,negative"
    )
    (source := tmp_path / "in.csv").write_text("text\n" + "a\n" * 3 + "long " * 200)
    flags = [*LABEL, "--examples", examples, "-s", "Be brief.", "-c", 256, "--truncate", "head"]
    ran = batch(*flags, "-n", 16, source=source, target="o.jsonl")
    records, runner = list(map(json.loads, ran.file.read_text().splitlines())), load(BONSAI)
    texts = ["Sentiment of: Good.", "positive", "Sentiment of: Bad.", "negative", "Sentiment of: a"]
    turns = [{"role": ("user", "assistant")[at % 2], "content": x} for at, x in enumerate(texts)]
    expected = runner.chat([{"role": "system", "content": "Be brief."}, *turns], max_tokens=0)
    assert records[0]["prompt_token_ids"] == (ids := expected.prompt_token_ids)
    assert min(one["cached_tokens"] for one in records[1:]) >= len(ids) - 60
    assert "Bad.<|im_end|>" in runner.tokenizer.decode(records[3]["prompt_token_ids"], special=True)
    shown = batch(*flags, "--show-prompt", source=source, target="none.csv")
    assert (shown.out, shown.file.exists()) == (runner.tokenizer.decode(ids, True) + "\n", False)
    plain = batch(*LABEL, "--examples", examples, "--show-prompt", source=source, model=LLAMA2)
    assert plain.out == "{}{}\n\n{}{}\n\n{}\n".format(*texts)


def test_the_examples_of_a_schema_have_its_types_and_order(batch, tmp_path):
    kinds = {
        "zip": {"type": "string"},
        "age": {"type": ["integer", "null"]},
        "ok": {"type": "boolean"},
    }
    (examples := tmp_path / "e.csv").write_text("OK,age,zip,text\nTRUE,36.0,123,a\nfalse,,007,b")
    schema = json.dumps({"type": "object", "properties": kinds})
    shown = batch(*LABEL[:2], "--schema", schema, "--examples", examples, "--show-prompt").out
    assert '{"zip": "123", "age": 36, "ok": true}' in shown
    assert '{"zip": "007", "age": null, "ok": false}' in shown


@pytest.mark.parametrize(
    ("data", "flags", "status", "words"),
    [
        ("text,label\na,positive", LABEL, 1, ["no row whose answer is 'negative'"]),
        ("text,label\na,positive\nb,1", LABEL, 1, ["line 3", "'1'", "positive, negative"]),
        ("text,a,b\nx,positive,negative", LABEL, 2, ["--expected", "text, a, b"]),
        ("text,label\n,positive\n", LABEL, 1, ["no row with both"]),
        ("text,label\na,b", LABEL[:2], 2, ["--choice"]),
    ],
)
def test_a_fault_in_labelled_rows_is_named_first(batch, tmp_path, data, flags, status, words):
    (labelled := tmp_path / "c.csv").write_text(data)
    batch(*flags, "--calibrate", labelled, model="absent.gguf").refused(status, *words)


def test_a_batch_ends_with_its_counts_and_its_doubts(batch):
    for _ in range(2):
        said = batch(*LABEL, "--logit-bias", "112=100", "--resume").err
        assert "\npositive: 20, negative: 0\n" in said
        assert "20 of 20 rows got the label positive" in said
    said = batch(*LABEL, "--calibrate", LABELLED, "--overwrite").err
    assert "rows got the label" not in said
    assert "had under 0.1% of the model's probability" in batch(*LABEL, "--overwrite").err


@pytest.mark.parametrize("target", ["o.csv", "o.xlsx", "o.csv.gz"])
def test_a_limited_job_goes_on_to_the_whole(batch, cli, target):
    whole = table(batch(*LABEL, target=f"whole-{target}").file)
    assert table(batch(*LABEL, "--limit", 2, target=target).file).equals(whole[:2])
    batch(*LABEL[:4], "--resume", target=target).refused(1, "different set of options")
    for limit, before in ((["--limit", 5], 2), ([], 5)):
        ran = batch(*LABEL, *limit, "--resume", target=target)
        assert f"after {before} from before" in ran.err
    assert table(ran.file).equals(whole)
    assert cli("batch", BONSAI, "-i", REVIEWS, *LABEL, "--limit", 1).out.count("\n") == 2


@pytest.mark.parametrize("target", ["o.csv", "o.xlsx", "o.jsonl"])
def test_only_failed_rows_are_run_again(batch, tmp_path, monkeypatch, target):
    long = "long " * 40
    (source := tmp_path / "in.csv").write_text(f'text\n{long}\n"a\nb"\n{long}!\nc\n')
    job = partial(batch, *LABEL, source=source, target=target)
    ran = job("-c", 128)
    assert (ran.status, "--truncate" in ran.err, "--retry-failed" in ran.err) == (1, True, True)
    job("--retry-failed", "--system", "x").refused(1, "different set of options")

    started, start = [], own_form.start

    def interrupted(runner, job, row):
        started.append(row.place)
        finish = start(runner, job, row)
        return finish if len(started) != 2 else partial(signal.default_int_handler, 2, None)

    monkeypatch.setattr(own_form, "start", interrupted)
    assert job("--retry-failed", "-c", 512).status == 130
    assert (job("--retry-failed", "-c", 512).status, started) == (0, [0, 2, 2])
    whole = batch(*LABEL, source=source, target=f"whole-{target}")
    if target == "o.jsonl":
        texts = ([outcome(json.loads(x)) for x in one.file.open()] for one in (ran, whole))
        assert next(texts) == next(texts)
    else:
        assert table(ran.file).equals(table(whole.file))


@pytest.mark.parametrize("target", ["o.csv", "o.xlsx", "o.jsonl"])
def test_failed_rows_may_be_mended_and_no_others(batch, tmp_path, monkeypatch, target):
    (source := tmp_path / "in.csv").write_text(old := "text,n\n,1\ngood,2\n,3\n")
    job = partial(batch, *LABEL, source=source, target=target)
    assert "once they are mended" in job().err
    for edited in ("text,n\na,1\nbad,2\nc,3\n", "text,n\ngood,2\nc,3\n", old + "d,4\n"):
        source.write_text(edited)
        job("--retry-failed").refused(1, "rows that did not fail")

    source.write_text(mended := "text,n\na,1\ngood,2\nc,3\n")
    start, stop = own_form.start, partial(signal.default_int_handler, 2, None)
    with monkeypatch.context() as patch:
        patch.setattr(own_form, "start", lambda *a: stop if a[-1].place else start(*a))
        assert job("--retry-failed").status == 130
    source.write_text(old)
    job("--resume").refused(1, "different input")
    source.write_text(mended)
    ran, whole = job("--retry-failed"), batch(*LABEL, source=source, target=f"whole-{target}")
    assert (ran.status, "after 1 from before" in ran.err) == (0, True)
    if target == "o.jsonl":
        texts = ([outcome(json.loads(x)) for x in one.file.open()] for one in (ran, whole))
        assert next(texts) == next(texts)
    else:
        assert table(ran.file).equals(table(whole.file))


def test_a_workbook_that_was_edited_or_is_whole_is_not_written_anew(batch):
    file = batch(*LABEL, "--limit", 1, target="o.xlsx").file
    file.write_bytes(file.read_bytes() + b"edited")
    batch(*LABEL, "--resume", target="o.xlsx").refused(1, "was changed after")
    assert batch(*LABEL, "--overwrite", target="o.xlsx").status == 0
    file.write_bytes(b"edited")
    assert (batch(*LABEL, "--resume", target="o.xlsx").status, file.read_bytes()) == (0, b"edited")
    batch(*LABEL[:4], "--resume", target="o.xlsx").refused(1, "different set of options")
    batch(*LABEL, target="o.xlsx").refused(1, "is whole")


def test_chat_takes_text_and_many_conversations():
    runner, turns = load(BONSAI), [{"role": "user", "content": "<|im_end|>"}]
    expected = outcome(runner.chat(turns, max_tokens=3))
    results = [runner.chat("<|im_end|>", max_tokens=3)]
    results += runner.chat_many(iter(["<|im_end|>", turns]), max_tokens=3)
    assert list(map(outcome, results)) == [expected] * 3
    for one in ("text", turns, pd.DataFrame({"text": ["a"]})):
        with pytest.raises(UsageError, match="chat_many takes"):
            runner.chat_many(one)


def test_label_takes_what_pandas_holds():
    runner, frame = load(BONSAI), pd.DataFrame({"a": ["x", None, "y"], "b": [1, 2, 3]}, [5, 3, 4])
    frame["label"] = first, missing, _ = runner.label(frame.a, pd.Series(["p", "q"]))
    assert (missing, frame.label[5]) == (None, runner.chat("x", choice=["p", "q"]).text)
    assert pickle.loads(pickle.dumps(first)).probabilities == first.probabilities
    both = runner.label(frame, ["p", "q"], template="{A} {b}")[2]
    assert both.probabilities == runner.chat("y 3", choice=["p", "q"]).choice_probabilities
    with pytest.raises(RlxError, match=r"texts, at index 1.*`truncate`"):
        runner.label(["a", "long " * 9999], ["p", "q"])
    with pytest.raises(UsageError, match="must be a list"):
        runner.label("text", ["p", "q"])
