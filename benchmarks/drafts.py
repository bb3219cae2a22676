"""Times replies to ordinary prompts with and without a draft model, in turns."""

import argparse
from statistics import median
from typing import Any

from compare import print_header, print_row

import rlx_run

PROMPTS = (
    "Explain why the sky is blue.",
    "Write a short story about a lighthouse keeper.",
    "What are the advantages and drawbacks of working from home?",
    "Give me a simple recipe for pancakes.",
    "Write a Python function that checks whether a number is prime.",
    "Write a SQL query for the five customers who spent the most, and explain it.",
    "Write a JavaScript function that removes duplicates from an array.",
    "Write an email to my landlord asking for the heating to be repaired.",
    "Write a polite email that declines a meeting invitation.",
    "Describe the water cycle to a ten-year-old.",
)
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "temperature 0.7": {"temperature": 0.7, "top_p": 0.9, "seed": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--draft-weights", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=128)
    given = parser.parse_args()
    settings = {"quantize": "Q8_0", "threads": given.threads}
    plain = rlx_run.load(given.weights, **settings)
    drafted = rlx_run.load(given.weights, draft_weights=given.draft_weights, **settings)

    print_header("Sampling", "Median gain", "Least", "Most", "Guesses that were right")
    for name, sampling in SAMPLINGS.items():
        gains, right, guessed = [], 0, 0
        for prompt in PROMPTS:
            messages = [{"role": "user", "content": prompt}]
            without = plain.chat(messages, max_tokens=given.tokens, speculate=False, **sampling)
            reply = drafted.chat(messages, max_tokens=given.tokens, **sampling)
            if reply.token_ids != without.token_ids:
                raise SystemExit(f"the draft model changed the reply to {prompt!r}")
            gains.append(without.timings.decode_s / reply.timings.decode_s)
            right += reply.timings.accepted_tokens
            guessed += reply.timings.drafted_tokens
        figures = (f"{gain:.2f}" for gain in (median(gains), min(gains), max(gains)))
        print_row(name, *figures, f"{right / guessed:.0%}")


if __name__ == "__main__":
    main()
