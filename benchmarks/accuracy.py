"""What calibration and examples do for a small model, on two public sets that NLTK's data has.

python benchmarks/accuracy.py nltk_data/corpora
"""

import argparse
import random
from pathlib import Path
from typing import Any

from rlx_run import evaluate, load

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SCORED, CALIBRATED, EXAMPLES = 500, 100, 8
REVIEW = "Is this movie review positive or negative? Answer with one word.\n\nReview: {text}"
QUESTION = (
    "Does this question ask for a person, a place or a number? Answer with one word."
    "\n\nQuestion: {text}"
)
KINDS = {"HUM": "person", "LOC": "place", "NUM": "number"}
Pairs = list[tuple[str, str]]


def reviews(corpora: Path) -> Pairs:
    """The sentence polarity set of Bo Pang and Lillian Lee."""
    return [
        (line.strip(), label)
        for label in ("positive", "negative")
        for line in _lines(corpora / f"sentence_polarity/rt-polarity.{label[:3]}", "utf-8")
    ]


def questions(corpora: Path) -> Pairs:
    """Three classes of the question set of Xin Li and Dan Roth."""
    lines = _lines(corpora / "qc/train.txt", "latin-1")
    return [(line.partition(" ")[2], KINDS[line[:3]]) for line in lines if line[:3] in KINDS]


def _lines(path: Path, encoding: str) -> list[str]:
    return path.read_text(encoding).strip().split("\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    corpora, runner = parser.parse_args().corpora, load(MODEL)
    for read, template in ((reviews, REVIEW), (questions, QUESTION)):
        random.Random(1).shuffle(rows := read(corpora))
        texts, truths = zip(*rows[:SCORED], strict=True)
        calibrate = {"calibrate": rows[SCORED : SCORED + CALIBRATED]}
        examples, labels = {"examples": rows[-EXAMPLES:]}, sorted(set(truths))
        aids: list[dict[str, Any]] = [{}, calibrate, examples, examples | calibrate]
        for aid in aids:
            found = evaluate(runner, texts, truths, labels, template=template, **aid)
            print(read.__name__, *aid, f"{found.accuracy:.1%}, majority {found.majority:.1%}")


if __name__ == "__main__":
    main()
