"""Requests whose results are frozen, and the script that records them in fixtures/released.

    PYTHONPATH=benchmarks python tests/released.py PATH/TO/RELEASED/rlx-run

It adds what is missing, and never replaces what a release has written.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from layouts import ENCODERS
from random_models import SMALL, write_adapter, write_model
from support import BONSAI, FIXTURES, LLAMA2, LLAMA32, QWEN2, QWEN35, SMOLLM2, outcome

from rlx_run.checkpoint import blocks
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.model.architectures import ARCHITECTURES

RELEASED = FIXTURES / "released"
BITS = RELEASED / "bits.json"

ONCE_OPTIONAL = (
    "prompt_logprobs",
    "choice_probabilities",
    "out_of_memory",
    "truncated_tokens",
    "token",
)
SAMPLED = {"temperature": 0.9, "seed": 7}
FILTERED = SAMPLED | {"top_k": 40, "top_p": 0.95, "min_p": 0.01, "logit_bias": {"70": 1.5}}
FILTERED |= {"repeat_penalty": 1.1, "presence_penalty": 0.2, "frequency_penalty": 0.1}
IDS = {"prompt_ids": [i * i % 293 for i in range(101)], "max_tokens": 8, "ignore_eos": True}
BY_IDS = {"greedy": IDS | {"prompt_logprobs": 1}, "sampled": IDS | FILTERED}

TEXT = {"prompt": "Once upon a time, é <|im_end|> 123", "max_tokens": 24}
TURNS = [("system", "Be brief."), ("user", "Hello"), ("assistant", "Hi"), ("user", "And then?")]
CHAT = {"messages": [{"role": role, "content": text} for role, text in TURNS], "max_tokens": 60}
CHAT |= {"chat_template": "chatml"} | SAMPLED
FIELDS = {"age": {"type": "integer", "minimum": 0, "maximum": 99}, "pet": {"enum": ["cat", "dog"]}}
FIELDS |= {"name": {"type": "string", "maxLength": 3}, "size": {"type": "number"}}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
BY_TEXT = {
    "text": TEXT,
    "raw": TEXT | SAMPLED | {"raw": True, "stop": ["e"]},
    "chat": CHAT,
    "schema": CHAT | {"schema": SCHEMA},
    "regex": CHAT | {"regex": "[a-z]{3}-[0-9]+!"},
    "grammar": CHAT | {"grammar": 'root ::= "(" ([a-c] | root) ")"'},
    "tool": CHAT | {"tools": [{"name": "f", "parameters": SCHEMA}], "tool_choice": "f"},
}

SOME_TYPES = dict.fromkeys(
    ("qwen3moe", "qwen35moe", "gemma3", "phi3", "granite", "bert"), ("F16", "Q1_0", "Q4_K")
)
SOME_TYPES |= {
    arch: ("F16", "Q4_K")
    for arch in ARCHITECTURES
    if arch not in (*SOME_TYPES, "llama", "qwen2", "qwen3")
}
SOME_TYPES["qwen35"] = ("F16", "Q1_0", "Q2_0", "PTQ1_0")
# A model's name: its weights, or the type and architecture of random ones; flags; requests.
CASES = {
    f"{arch} {type_name}": ((type_name, arch), [], BY_IDS)
    for arch in ARCHITECTURES
    for type_name in SOME_TYPES.get(arch, blocks.TYPES)
}
CASES |= {path.stem: (path, [], BY_IDS | BY_TEXT) for path in (LLAMA2, LLAMA32, BONSAI, QWEN2)}
CASES |= {
    f"tiny-llama2 as {name}": (LLAMA2, ["--quantize", name], BY_IDS)
    for name in ("BF16", "Q8_0", "Q4_0", "Q2_0")
}
CASES["tiny-bonsai unpacked"] = (BONSAI, ["--no-packed"], BY_IDS)
CASES["tiny-qwen35"] = (QWEN35, [], BY_IDS)
CASES["tiny-bonsai with q8 keys and values"] = (BONSAI, ["--kv-type", "q8"], BY_IDS)
CASES["gemma3 with q8 keys and values"] = (("Q4_K", "gemma3"), ["--kv-type", "q8"], BY_IDS)
CASES["qwen3 with an adapter"] = (("Q1_0", "qwen3"), ["--lora"], BY_IDS)
CASES["smollm2"] = (SMOLLM2, [], {"text": TEXT, "schema": BY_TEXT["schema"]})

JOBS = {"gguf": BONSAI, "folder": QWEN2}
JOB_FLAGS = ["--input", RELEASED / "rows.jsonl", "-n", 6, "--temperature", 1, "--system", "S"]

# The outputs that 0.2 stored, and their commands. ENCODER stands for `write_encoder`'s file.
SECOND = RELEASED / "0.2"
TABLE = ["--input", SECOND / "rows.csv"]
SECOND_JOBS = {
    "folder.jsonl": ["batch", QWEN2, *JOB_FLAGS],
    "labels.csv": [
        "batch",
        LLAMA32,
        *TABLE,
        "--template",
        "{text}?",
        "--choice",
        "a",
        "--choice",
        "b c",
    ],
    "vectors.npy": ["embed", "ENCODER", "--input", SECOND / "texts.txt"],
}


def write_encoder(folder):
    return write_model(folder / "encoder.gguf", "F16", SMALL["bert"])


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def content_digest(path):
    """Of a GGUF's keys and tensors, in any order."""
    checkpoint = read_gguf(path)
    keys = [(k, list(v) if np.iterable(v) else str(v)) for k, v in checkpoint.metadata.items()]
    tensors = sorted(checkpoint.read_tensors().items())
    data = [str([(k, list(map(str, v))) for k, v in sorted(keys)]).encode()]
    return digest(b"".join(data + [t.read(0, t.rows).tobytes() for _, t in tensors]))


def as_released(record):
    """The fields that the first releases wrote. They left out these where they said nothing."""

    def written(value):
        if isinstance(value, dict):
            kept = (
                k
                for k, v in value.items()
                if k != "choice_mass" and (k not in ONCE_OPTIONAL or not (v is None or v is False))
            )
            return {key: written(value[key]) for key in kept}
        return list(map(written, value)) if isinstance(value, list) else value

    return written(outcome(record))


def digests(run, case, folder):
    """Of each request's whole JSON. `run` takes arguments and stdin, and returns stdout."""
    weights, flags, requests = CASES[case]
    found = {}
    if isinstance(weights, tuple):
        shape = SMALL[weights[1]]
        flags = [*flags, write_adapter(folder / "a.gguf", shape)] if "--lora" in flags else flags
        weights = write_model(folder / "m.gguf", weights[0], shape)
        tensors = read_gguf(weights).read_tensors().values()
        # If this one differs, numpy has drawn other numbers, and the kernels are not to blame.
        found["weights"] = digest(b"".join(t.read(0, t.rows).tobytes() for t in tensors))
        if shape.arch in ENCODERS:
            vectors = run(["embed", weights, TEXT["prompt"], "", "a b " * 50, "--json"], "")
            return found | {"vectors": digest(json.dumps(json.loads(vectors)).encode())}
    rows = "".join(json.dumps({"id": name} | row) + "\n" for name, row in requests.items())
    lines = run(["batch", "-w", weights, "-i", "-", "-o", "-", "--logprobs", 3, *flags], rows)
    for record in map(json.loads, lines.splitlines()):
        assert record.get("logprobs"), record
        record.pop("error", None)  # which a row that was cut short has now
        found[record["id"]] = digest(json.dumps(as_released(record)).encode())
    return found


def record(command):
    def run(arguments, stdin=""):
        words = [command, *map(str, arguments), "--quiet"]
        return subprocess.run(words, input=stdin, text=True, stdout=subprocess.PIPE).stdout

    bits = json.loads(BITS.read_text()) if BITS.exists() else {}
    with tempfile.TemporaryDirectory() as folder:
        bits |= {case: digests(run, case, Path(folder)) for case in CASES if case not in bits}
    lines = (f"{json.dumps(case)}: {json.dumps(found)}" for case, found in bits.items())
    BITS.write_text("{\n" + ",\n".join(lines) + "\n}\n")

    if not (chat := RELEASED / "chat.json").exists():
        typed = f"/system Be brief.\nHello, é\nAnd then?\n/save {chat}\n"
        run(["chat", "-w", BONSAI, "-n", 6, "--temperature", 0, "--think"], typed)
    for name, weights in JOBS.items():
        if not (output := RELEASED / f"{name}.jsonl").exists():
            run(["batch", "-w", weights, "-o", output, *JOB_FLAGS])


if __name__ == "__main__":
    record(sys.argv[1])
