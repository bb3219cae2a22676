"""An evaluation for a terminal, a browser and a CI system, each made from its `--json` object."""

import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import minijinja

from rlx_run.files import replacing

Result = dict[str, Any]
WIDEST_MATRIX = 12  # labels, in a terminal
MOST_CASES = 20  # of each kind, in a terminal
CASE_CHARACTERS = 80
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def summary(result: Result) -> str:
    parts = [_headline(result)]
    for name, scores in result["fields"].items():
        if len(result["fields"]) > 1:
            parts.append(f"{name}: {_headline(scores)}")
        if scores["labels"]:
            parts.append(_label_table(scores))
        if 1 < len(scores["confusion"]) <= WIDEST_MATRIX:
            parts.append(_matrix(scores["confusion"]))
    if result["mistakes"] and not result["labels"]:
        parts.append(_cases("Mistakes", result["mistakes"][:5]))
    if changes := result["baseline"]:
        parts.append(_changes(changes))
        parts += [_cases(x.title(), changes[x]) for x in ("broken", "mended") if changes[x]]
    return "\n\n".join(parts)


def html_report(result: Result) -> str:
    """It has no script and loads nothing. Every value in it is escaped."""
    page = files(__package__).joinpath("report.html").read_text("utf-8")
    filters = {"percent": _percent, "thousands": "{:,}".format, "fixed": "{:.2f}".format}
    environment = minijinja.Environment(
        templates={"report.html": page}, filters=filters, trim_blocks=True, lstrip_blocks=True
    )
    changes = result["baseline"] and _changes(result["baseline"])
    return environment.render_template("report.html", **result, changes=changes).lstrip()


def junit_report(result: Result, name: str) -> str:
    """Its tests fail just when the command does, since a wrong row need not fail a build."""
    tests = {"accuracy": missed_mark(result), "every row is answered": ""}
    if result["failed"]:
        tests["every row is answered"] = f"{result['failed']:,} rows failed"
    counts = {"tests": str(len(tests)), "failures": str(sum(map(bool, tests.values())))}
    suites = Element("testsuites", counts)
    suite = SubElement(
        suites, "testsuite", counts | {"name": f"rlx-run eval {name}", "errors": "0"}
    )
    properties = SubElement(suite, "properties")
    facts = {key: result[key] for key in ("rows", "accuracy", "majority", "min_accuracy")}
    for key, value in (facts | {f"model.{k}": v for k, v in result["model"].items()}).items():
        if value is not None:
            SubElement(properties, "property", name=key, value=str(value))
    details = summary(result)
    if result["mistakes"] and result["labels"]:
        details += "\n\n" + _cases("Mistakes", result["mistakes"])
    for test, problem in tests.items():
        case = SubElement(suite, "testcase", classname=name, name=test, time="0")
        if problem:
            SubElement(case, "failure", message=problem).text = details
    SubElement(suite, "system-out").text = details
    indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(suites, "unicode")}\n'


def missed_mark(result: Result) -> str:
    """What to say if the accuracy is too low."""
    if result["accuracy"] >= (mark := result["min_accuracy"] or 0):
        return ""
    found = f"{result['accuracy']:.4f} ({result['right']:,} of {result['rows']:,})"
    return f"the accuracy is {found}, below the pass mark of {mark}"


def write_whole(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_bytes(NOT_XML.sub(lambda match: ascii(match[0])[1:-1], text).encode())


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _headline(scores: Result) -> str:
    low, high = map(_percent, scores["interval"])
    return (
        f"Accuracy {_percent(scores['accuracy'])} ({scores['right']:,} of {scores['rows']:,}), "
        f"with a 95% interval of {low} to {high}.\n"
        f"Always giving the commonest answer would score {_percent(scores['majority'])}."
    )


def _changes(changes: Result) -> str:
    mended, broken, p_value = len(changes["mended"]), len(changes["broken"]), changes["p_value"]
    score = (
        f"The baseline scored {_percent(changes['accuracy'])} on {changes['rows']:,} of the rows"
    )
    if not (mended or broken):
        return f"{score}. None was mended or broken."
    verdict = "is unlikely to be chance" if p_value < 0.05 else "may be chance"
    return (
        f"{score}. Mended: {mended:,}. Broken: {broken:,}.\n"
        f"That difference {verdict} (p = {p_value:.2g})."
    )


def _label_table(scores: Result) -> str:
    rows = (
        [label, *(f"{one[key]:.3f}" for key in ("precision", "recall", "f1")), f"{one['count']:,}"]
        for label, one in scores["labels"].items()
    )
    return _aligned([["label", "precision", "recall", "f1", "rows"], *rows])


def _matrix(confusion: dict[str, dict[str, int]]) -> str:
    rows = ([truth, *map("{:,}".format, counts.values())] for truth, counts in confusion.items())
    return _aligned([["expected \\ answer", *next(iter(confusion.values()))], *rows])


def _aligned(table: Iterable[Sequence[str]]) -> str:
    rows = [[_one_line(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    )


def _cases(title: str, cases: list[Result]) -> str:
    lines = [f"{title}:"]
    for case in cases[:MOST_CASES]:
        answer, expected, text = (_one_line(case[key]) for key in ("answer", "expected", "text"))
        other = f"was {_one_line(case['before'])}" if title == "Mended" else f"expected {expected}"
        lines.append(f"  {case['where']}: {answer} ({other}): {text}")
    if len(cases) > MOST_CASES:
        lines.append(f"  and {len(cases) - MOST_CASES:,} more")
    return "\n".join(lines)


def _one_line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= CASE_CHARACTERS else text[: CASE_CHARACTERS - 3] + "..."
