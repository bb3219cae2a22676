"""`eval` and `rlx_run.evaluate`."""

import json
import random
from xml.etree import ElementTree

import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn import metrics
from sklearn.calibration import calibration_curve
from support import BONSAI, FIXTURES

from rlx_run import UsageError, evaluate, load
from rlx_run.jobs.eval.metrics import sign_test
from rlx_run.jobs.eval.scorer import Scorer
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.answers import Answer, AnswerKey, normal

REVIEWS, LABELS = FIXTURES / "reviews.csv", ["positive", "negative"]
LABEL = [
    "--template",
    "{text}",
    "--choice",
    LABELS[0],
    "--choice",
    LABELS[1],
    "--expected",
    "label",
]
ALWAYS = {label: ["--choice-offset", f"{label}=100"] for label in LABELS}


@pytest.fixture
def score(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags, source=REVIEWS: cli("eval", BONSAI, "-i", source, *flags)


@pytest.mark.filterwarnings("ignore:A single label")
@pytest.mark.parametrize("seed", range(20))
def test_every_figure_is_that_of_scikit_learn_and_scipy(seed):
    draw, labels = random.Random(seed), list("abcd")
    rows = draw.choice([1, 3, 200])
    truths, answers = draw.choices(labels[:3], k=rows), draw.choices(labels[1:], k=rows)
    shares = [draw.random() for _ in truths]
    scorer = Scorer(AnswerKey(["label"], GenerationOptions(choice=labels)))
    for truth in truths:
        scorer.expect([truth], "")
    for truth, answer, share in zip(truths, answers, shares, strict=True):
        scorer.add(0, "", "", [truth], Answer(answer, share))
    found, is_right = scorer.evaluation(model={}), pd.Series(truths) == answers

    assert found.accuracy == metrics.accuracy_score(truths, answers)
    assert found.majority == pd.Series(truths).value_counts(normalize=True).max()
    wilson = binomtest(int(is_right.sum()), rows).proportion_ci(method="wilson")
    assert found.interval == pytest.approx(wilson, abs=1e-12)
    report = metrics.classification_report(truths, answers, output_dict=True, zero_division=0)
    expected = {label: [*report[label].values()] for label in labels if label in report}
    assert {label: [*one.values()] for label, one in found.labels.items()} == expected
    matrix = metrics.confusion_matrix(truths, answers, labels=list(expected))
    assert [[*row.values()] for row in found.confusion.values()] == matrix.tolist()
    accuracies, means = calibration_curve(is_right, shares, n_bins=10, pos_label=True)
    assert [one.accuracy for one in found.calibration] == pytest.approx(accuracies)
    assert [one.probability for one in found.calibration] == pytest.approx(means)
    wrong = sorted(pd.Series(shares)[~is_right], reverse=True)[:20]
    assert [case.probability for case in found.mistakes] == wrong
    mended, broken = draw.randrange(1, 3000), draw.randrange(3000)
    assert sign_test(mended, broken) == pytest.approx(binomtest(mended, mended + broken).pvalue)


@pytest.mark.parametrize(
    ("one", "other", "are_equal"),
    [
        (" Paris. ", '"paris"', True), ("36", 36.0, True), ("1e2", "100", True),
        ("TRUE", True, True), ("e\u0301", "\u00e9", True),
        ('{"b": [1.0], "a": "X"}', {"a": "x", "b": [1]}, True),
        (".5", "0.50", True), ("007", "7", False), ("C++", "C", False), ("-1", "1", False),
        ("[1, 2]", "[2, 1]", False), ("1" * 30, "1" * 29 + "2", False),
    ],
)  # fmt: skip
def test_short_answers_are_compared_as_a_person_would(one, other, are_equal):
    assert (normal(one) == normal(other)) == are_equal


def test_the_command_scores_what_batch_answers_and_the_library_agrees(score, cli):
    calibrated = [*LABEL, "--calibrate", FIXTURES / "labelled.csv"]
    result = score(*calibrated, "--json", "-o", "e.csv").json
    cli("batch", BONSAI, "-i", REVIEWS, "-o", "b.csv", *calibrated)
    written = pd.read_csv("e.csv")
    assert written.equals(pd.read_csv("b.csv"))
    assert (result["rows"], result["accuracy"]) == (20, (written.answer == written.label).mean())
    assert list(result["model"]) == ["name", "revision", "digest"]
    known = pd.read_csv(FIXTURES / "labelled.csv").values.tolist()
    for given in ((written.text, written.label), (written[["text", "label"]], "label")):
        found = json.loads(
            json.dumps(evaluate(load(BONSAI), *given, LABELS, calibrate=known).to_dict())
        )
        for key in (
            "accuracy",
            "interval",
            "majority",
            "labels",
            "confusion",
            "model",
            "calibration",
        ):
            assert found[key] == result[key]
    with pytest.raises(UsageError, match="20 texts, and 1 expected"):
        evaluate(load(BONSAI), written.text, ["positive"])


@pytest.mark.parametrize("target", ["o.csv", "o.jsonl", "o.xlsx"])
def test_a_resumed_evaluation_has_the_same_figures(score, target):
    score(*LABEL, "-o", target, "--limit", 7)
    ran = score(*LABEL, "-o", target, "--resume", "--json")
    assert ("after 7 from before" in ran.err, ran.json) == (True, score(*LABEL, "--json").json)


def test_the_pass_mark_sets_the_status_and_junit_agrees(score):
    for mark, status in ((0.5, 0), (0.501, 5)):
        ran = score(*LABEL, *ALWAYS["positive"], "--min-accuracy", mark, "--junit", "out/j.xml")
        suite = ElementTree.parse("out/j.xml").find("testsuite")
        assert (ran.status, suite.get("failures")) == (status, str(status // 5))
        assert ran.out.startswith(
            "Accuracy 50.0% (10 of 20), with a 95% interval of 29.9% to 70.1%"
        )
    assert "below the pass mark of 0.501" in suite.find("testcase/failure").get("message")


@pytest.mark.parametrize("baseline", ["b.csv", "b.jsonl", "b.xlsx", "b.parquet", "b.jsonl.gz"])
def test_rows_are_matched_with_a_baseline_wherever_they_have_moved(score, baseline):
    rows = [["=a", "positive"], ["b\r\nc", "negative"], ["d", "Negative"], ["gone", "positive"]]
    pd.DataFrame(rows, columns=["text", "label"]).to_excel("old.xlsx")
    score(*LABEL, *ALWAYS["positive"], "-o", baseline, source="old.xlsx")
    pd.DataFrame([["new", "negative"], *rows[2::-1]], columns=["text", "label"]).to_csv("new.csv")
    ran = score(*LABEL, *ALWAYS["negative"], "--baseline", baseline, "--json", source="new.csv")
    changes = ran.json["baseline"]
    assert (changes["rows"], changes["accuracy"]) == (3, 1 / 3)
    assert [[case["text"][0] for case in changes[x]] for x in ("mended", "broken")] == [
        ["d", "b"],
        ["="],
    ]
    score(*LABEL, "--baseline", baseline).refused(1, "none of these rows")


@pytest.mark.parametrize("target", ["o.jsonl", "o.csv"])
def test_a_baseline_is_read_by_its_own_columns_and_never_by_line(score, target):
    rows = pd.read_csv(REVIEWS).assign(answer="mine")
    rows.to_json("old.jsonl", orient="records", lines=True)
    rows[::-1].drop(columns="answer").to_json("new.jsonl", orient="records", lines=True)
    flags = [*LABEL, "--calibrate", FIXTURES / "labelled.csv", "--json"]
    before = score(*flags, "-o", target, source="old.jsonl").json["accuracy"]
    changes = score(*flags, "--baseline", target, source="new.jsonl").json["baseline"]
    assert (changes["accuracy"], changes["mended"], changes["broken"]) == (before, [], [])


def test_a_schemas_fields_are_scored_each_and_together(score, tmp_path):
    fixed = {
        "age": {"const": 36},
        "city": {"type": "string", "pattern": "^Oslo$"},
        "x": {"const": 1},
    }
    schema = json.dumps({"type": "object", "properties": fixed, "required": list(fixed)})
    (tmp_path / "a.csv").write_text("text,AGE,town\na,36.0,oslo\nb,36,Rome\nc,36,\nd,,\n")
    flags = [*LABEL[:2], "--schema", schema, "--expected", "AGE", "--expected"]
    result = score(*flags, "town=city", "--json", source="a.csv").json
    assert (result["rows"], result["right"], result["unlabelled"]) == (3, 1, 1)
    assert {name: one["right"] for name, one in result["fields"].items()} == {"AGE": 3, "town": 1}
    score(*flags, "town", source="a.csv").refused(2, "COLUMN=PROPERTY", "age, city, x")
    truths = [{"age": 36, "city": "Oslo"}, {"age": 36, "city": None}]
    assert evaluate(load(BONSAI), ["a", "b"], truths, schema=schema).accuracy == 0.5


def test_requests_folders_and_short_texts_are_scored(score, tmp_path):
    lines = [{"prompt": "a", "regex": "Oslo\\.", "label": "oslo"}, {"prompt": "b", "regex": "x"}]
    lines[1]["metadata"] = {"label": "y"}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = score("--expected", "label", "--json", "-o", "o.jsonl", source="a.jsonl").json
    assert result["confusion"]["y"] == {"oslo": 0, "y": 0, "(other)": 1}
    again = score("--expected", "label", "--json", "--baseline", "o.jsonl", source="a.jsonl").json
    assert again["baseline"]["accuracy"] == result["accuracy"] == 0.5
    for name in ("positive/a.txt", "positive/b.txt", "negative/c.txt"):
        (tmp_path / "mail" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "mail" / name).write_text(name)
    flags = [*LABEL[2:-1], "folder", *ALWAYS["positive"], "--json"]
    assert score(*flags, "-o", "m.csv", source="mail").json["right"] == 2
    assert (
        score(*flags, "--baseline", "m.csv", source=tmp_path / "mail").json["baseline"]["rows"] == 3
    )


def test_a_failed_row_is_wrong_and_users_text_stays_text_in_the_reports(score, tmp_path):
    text = '</td><script>alert(1)</script>{{ 7 * 7 }}\x1b\ufffe\ud800]]>"'
    rows = [{"text": text, "label": "negative"}, {"text": "", "label": "positive"}]
    (tmp_path / "a.json").write_text(json.dumps([*rows, {"text": text[:-5], "label": "negative"}]))
    flags = [*LABEL, *ALWAYS["positive"], "--report", "r.html", "--junit", "j.xml", "--json"]
    ran = score(*flags, source="a.json")
    assert (ran.status, json.loads(ran.out)["confusion"]["positive"]["(no answer)"]) == (1, 1)
    assert text[:41] in ElementTree.parse("j.xml").findtext(".//failure")
    page = (tmp_path / "r.html").read_text("utf-8")
    assert ("<script" in page, "&lt;script&gt;" in page, "{{ 7 * 7 }}" in page) == (
        False,
        True,
        True,
    )
    assert (page.count("<circle"), score(*flags, source="a.json").status) == (1, 1)


def test_rows_that_were_learnt_from_are_pointed_out(score):
    assert "also has line 2 and 19 more" in score(*LABEL, "--calibrate", REVIEWS).err


@pytest.mark.parametrize(
    ("flags", "status", "words"),
    [
        (LABEL[:-2], 2, ["--expected"]),
        ([*LABEL[:-1], "kind"], 2, ["no column 'kind'", "text, label"]),
        ([*LABEL, "--template", "{text} {Label}"], 2, ["would show the model"]),
        ([*LABEL, "--expected", "text"], 2, ["only for a --schema"]),
        ([*LABEL[:4], *LABEL[-2:]], 1, ["line 3", "'negative'", "only positive"]),
        ([*LABEL, "--report", REVIEWS], 1, ["is the input"]),
        ([*LABEL, "--report", FIXTURES / "labelled.csv"], 1, ["no earlier report"]),
        ([*LABEL, "--report", "x", "--junit", "x"], 2, ["a file of its own"]),
        ([*LABEL, "--baseline", FIXTURES / "labelled.csv"], 1, ["is no --output"]),
        ([*LABEL, "--min-accuracy", 90], 2, ["from 0 to 1"]),
    ],
)
def test_a_fault_is_named_before_any_row_is_run(score, flags, status, words):
    score(*flags).refused(status, *words)
