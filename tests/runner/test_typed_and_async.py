"""The library as a type checker and an event loop meet it."""

import asyncio
import re

import keywords
import pytest
from support import BONSAI, ROOT, outcome

from rlx_run import RlxError, UsageError, load

ENDLESS = {"max_tokens": 4000, "ignore_eos": True, "speculate": False}
HELLO = [{"role": "user", "content": "Hello"}]
PROGRAM = """
from typing import Any, assert_type
from pydantic import BaseModel
from rlx_run import Conversation, Generation, load

class Verdict(BaseModel):
    label: str

runner = load("m.gguf", threads=2, kv_cache_size="1GB", settings=True)
options: dict[str, Any] = {}
released: Generation = runner.generate(prompt="a", **options)
assert_type(runner.chat([], schema=Verdict, max_tokens=1, stop=["a"]).parsed, Verdict)
assert_type(runner.stream("a", schema=Verdict).result().parsed, Verdict)
assert_type(next(runner.generate_many(["a"], schema=Verdict)).parsed, Verdict)
assert_type(runner.generate("a", schema={"type": "object"}).parsed, Any)
assert_type(runner.generate("a", temperature=1, seed=None).parsed, Any)
async def main() -> None:
    assert_type((await runner.achat([], schema=Verdict)).parsed, Verdict)
    async for piece in runner.astream("a"):
        assert_type(piece, str)
runner.generate("a", max_token=1)  # wrong
runner.generate("a", max_tokens="1")  # wrong
load("m.gguf", thread=2)  # wrong
Conversation(runner, temprature=1)  # wrong
"""


def test_the_keywords_are_those_of_the_options():
    assert keywords.TARGET.read_text() == keywords.source(), "run python tests/keywords.py"


def test_mypy_knows_the_options_and_the_type_of_parsed(monkeypatch):
    mypy = pytest.importorskip("mypy.api", reason="needs the lint extra")
    monkeypatch.chdir(ROOT)
    report = mypy.run(["--config-file=", "--strict", "--follow-imports=silent", "-c", PROGRAM])[0]
    wrong = [n for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert [int(n) for n in re.findall(r":(\d+): error", report)] == wrong, report


def test_async_calls_give_the_results_of_their_namesakes_and_share_steps():
    runner, options = load(BONSAI), {"max_tokens": 30, "temperature": 1, "ignore_eos": True}

    async def main():
        calls = (runner.agenerate("Once", seed=seed, **options) for seed in range(48))
        results, steps = await asyncio.gather(*calls), runner.stats()["steps"]
        pieces = [piece async for piece in runner.astream("Once", seed=0, **options)]
        return results, steps, pieces, await runner.achat(HELLO, seed=1, **options)

    results, steps, pieces, reply = asyncio.run(main())
    for seed, result in enumerate(results):
        assert outcome(result) == outcome(runner.generate("Once", seed=seed, **options))
    assert steps < 48 * 30 / 4
    assert pieces == list(runner.stream("Once", seed=0, **options))
    assert outcome(reply) == outcome(runner.chat(HELLO, seed=1, **options))


@pytest.mark.parametrize("tokens_first", [0, 3])
def test_cancelling_the_task_ends_the_generation(tokens_first):
    runner = load(BONSAI)

    async def main():
        task = asyncio.create_task(runner.agenerate("Once", **ENDLESS))
        await asyncio.sleep(0)
        while runner.stats()["generated_tokens"] < tokens_first:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())  # which waits for its threads
    assert not runner.step()
    assert runner.stats()["pages_in_use"] == 0
    assert runner.stats()["generated_tokens"] < 4000


def test_leaving_an_async_stream_ends_it_and_errors_reach_the_caller():
    runner = load(BONSAI)

    async def main():
        async for _ in runner.astream("Once", **ENDLESS):
            break
        with pytest.raises(UsageError, match="did you mean max_tokens"):
            await runner.agenerate("Once", max_token=1)
        async with runner.astream("Once", **ENDLESS) as stream:
            await anext(stream)
        with pytest.raises(RlxError, match="closed before its end"):
            await stream.result()

    asyncio.run(main())
    assert not runner.step()
