"""Measures the text speeds in docs/performance.md, and draws its chart. Run it alone."""

import argparse
import subprocess
import sys
from pathlib import Path

from compare import EXPERTS_ROW, FLAGSHIP_ROW, ROOT
from contenders import RLX_RUN

ROWS = (
    "Bonsai-1.7B Q1_0", FLAGSHIP_ROW, "Llama-3.2-1B (Q4_K_M|IQ2_S|IQ3_S)", EXPERTS_ROW,
    "(gpt-oss|Gemma 4|Qwen4).*", "SmolLM2-135M Q8_0",
)  # fmt: skip


def run(script: str, *flags: object) -> None:
    print(f"\n## {script}", flush=True)
    subprocess.run([sys.executable, Path(__file__).with_name(script), *map(str, flags)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--llama-bench", type=Path, required=True, help="that of ik_llama.cpp")
    add("--models", type=Path, default=ROOT / "build/models", help="where to find or make them")
    add("--rounds", type=int, default=2)
    given = parser.parse_args()
    models, rounds = ("--models", given.models), ("--rounds", given.rounds)
    rows = ("--only", f"^({'|'.join(ROWS)})$", "--chart", ROOT / "docs/speed.svg")
    run("compare.py", *models, *rounds, *rows, "--llama-bench", given.llama_bench)
    run("flagship.py", *models, *rounds)
    run("compare.py", *models, *rounds, "--only", "extras")
    if not (real := given.models / "smollm2-1.7b-real-Q8_0.gguf").exists():
        name = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
        subprocess.run([RLX_RUN, "convert", name, "--quantize", "Q8_0", "-o", real], check=True)
    run("labels.py", real, "--rounds", 1, "--peer-rows", 20)
    run("drafts.py", "--weights", real, "--tokens", 48)
    run("kv_types.py", *models)
    run("adapters.py", *models, "--only", "llama32-1b-Q4_K_M", "bonsai-1.7b-Q1_0")
    run("embeddings.py", *rounds, "--texts", 1000)


if __name__ == "__main__":
    main()
