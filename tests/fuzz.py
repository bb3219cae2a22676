"""Runs seeded cases in a child process with caps on time and memory, and reports each crash.

    python tests/fuzz.py 100000 [FIRST]

A crash is a signal, a case past its cap, a status of 500, any exception but an RlxError, or a
reply that was accepted and does not fit its schema.
"""

import asyncio
import faulthandler
import json
import random
import re
import resource
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import jsonschema
import referencing
from support import BONSAI, QWEN35, fuzz_cases
from support.app import app_for

from rlx_run import RlxError, load
from rlx_run.options.commands import ServerOptions
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.rendering import chat_prompt
from rlx_run.text.tools.xml_calls import leading_call

SECONDS_A_CASE, BYTES, CASES_A_CHILD = 20, 2 << 30, 2000
KINDS = ("schema", "grammar", "template", "body", "tool")
HI = [{"role": "user", "content": "Hi"}]


class Target:
    def __init__(self, folder):
        self.app, self.runner = app_for(BONSAI, ServerOptions(), max_seq=512, threads=1)
        self.file = Path(folder) / "t.jinja"
        self.hybrid = load(QWEN35, max_seq=4096, threads=1)
        self.loop = asyncio.new_event_loop()

    def generate(self, **options):
        closers = dict.fromkeys(b'"]},', 3)
        return self.runner.generate(
            [1], max_tokens=24, temperature=1, seed=1, logit_bias=closers, **options
        )

    def schema(self, rng):
        schema = fuzz_cases.schema(rng)
        result = self.generate(schema=schema if isinstance(schema, dict) else [schema])
        if result.finish_reason == "stop":
            value, errors = result.parsed, []
            with suppress(Exception):  # a schema that jsonschema cannot apply
                jsonschema.Draft202012Validator.check_schema(schema)
                oracle = jsonschema.Draft202012Validator(schema, registry=referencing.Registry())
                errors = [e for e in oracle.iter_errors(value) if e.validator != "multipleOf"]
            # The oracle knows no formats, so it misjudges a branch that turns on one.
            assert not errors or re.search("(?=.*'format').*'(oneOf|not|if)'", str(schema)), errors[
                0
            ]

    def tool(self, rng):
        """In the form whose grammar and parser read the schema themselves."""
        schema = inner = fuzz_cases.schema(rng)
        if not isinstance(inner, dict) or rng.random() < 0.8:
            defined = inner.pop("$defs", {}) if isinstance(inner, dict) else {}
            schema = {"properties": {"a": inner}, "required": ["a"]}
            schema |= {"$defs": defined} if "$ref" in str(inner) else {}
        tools = {"f": {"name": "f", "parameters": schema}}
        value = rng.choice(["1", "a", "[1]", "None", '{"a": 1}'])
        leading_call(f"<function=f><parameter=a>{value}</parameter></function>", tools, False)
        options = {"tools": [*tools.values()], "tool_choice": "f", "think": False, "seed": 1}
        self.hybrid.chat(HI, max_tokens=80, temperature=1, logit_bias={10: 4}, **options)

    def grammar(self, rng):
        if rng.random() < 0.3:
            self.generate(regex=fuzz_cases.pattern(rng))
        else:
            self.generate(grammar=fuzz_cases.grammar(rng) + "\n")

    def template(self, rng):
        self.file.write_text(fuzz_cases.template(rng))
        options = GenerationOptions(chat_template=self.file)
        chat_prompt(self.runner.tokenizer, HI, options).fits(512)

    def body(self, rng):
        status, text = self.loop.run_until_complete(self.post(*fuzz_cases.body(rng)))
        assert status < 500, text
        assert "server_error" not in text
        if status != 200:
            raise RlxError(json.loads(text)["error"]["message"])

    async def post(self, path, data):
        sent, inbox = [], asyncio.Queue()
        inbox.put_nowait({"type": "http.request", "body": data})

        async def send(message):
            sent.append(message)

        scope = {"type": "http", "method": "POST", "path": path, "query_string": b""}
        await self.app(scope | {"headers": [(b"host", b"localhost")]}, inbox.get, send)
        inbox.put_nowait({"type": "http.disconnect"})
        return sent[0]["status"], b"".join(part.get("body", b"") for part in sent).decode()


def child(first, end):
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with tempfile.TemporaryDirectory() as folder:
        target = Target(folder)
        for seed in range(first, end):
            faulthandler.dump_traceback_later(SECONDS_A_CASE, exit=True)
            try:
                getattr(target, KINDS[seed % len(KINDS)])(random.Random(seed))
                outcome = "ran"
            except RlxError:
                outcome = "refused"
            except BaseException:
                outcome = traceback.format_exc(limit=-2)[-600:]
            print(json.dumps(outcome), flush=True)
        target.runner.close()
    faulthandler.cancel_dump_traceback_later()


def fuzz(count, first=0):
    """How the cases of each kind ended, and each crash by its seed."""
    counts, crashes, seed, end = Counter(), {}, first, first + count
    while seed < end:
        command = [
            sys.executable,
            __file__,
            "--child",
            str(seed),
            str(min(end, seed + CASES_A_CHILD)),
        ]
        ran = subprocess.run(command, capture_output=True, text=True, errors="replace")
        outcomes = [json.loads(line) for line in ran.stdout.splitlines()]
        if ran.returncode:
            outcomes.append(f"exit status {ran.returncode}: {ran.stderr[-600:]}")
        for outcome in outcomes:
            if outcome in ("ran", "refused"):
                counts[f"{KINDS[seed % len(KINDS)]} {outcome}"] += 1
            else:
                crashes[seed] = outcome
                print(f"seed {seed}, a {KINDS[seed % len(KINDS)]}: {outcome}", flush=True)
            seed += 1
    return dict(sorted(counts.items())), crashes


if __name__ == "__main__":
    if sys.argv[1] == "--child":
        child(*map(int, sys.argv[2:]))
    else:
        counts, crashes = fuzz(*map(int, sys.argv[1:]))
        print(counts, f"{len(crashes)} crashes")
        sys.exit(bool(crashes))
