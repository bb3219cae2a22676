"""`batch`, and `generate_many`."""

import itertools
import json
import subprocess

import pytest
from served import wait_for
from support import BONSAI, COMMAND, LLAMA32, outcome
from support.processes import freeze
from support.requests import SAMPLED, lines, records

from rlx_run import RlxError, UsageError, load
from rlx_run.runner.many import ROWS_AHEAD

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def piped(cli):
    def run(rows, *flags, status=0):
        data = rows if isinstance(rows, bytes) else lines(rows)
        ran = cli("batch", "--input", "-", "--output", "-", *SAMPLED, *flags, stdin=data)
        assert ran.status == status, ran.err
        return records(ran.out)

    return run


def test_each_record_is_the_single_call(cli, piped):
    cases = [
        ({"prompt": "a<|im_end|>"}, ["-p", "a<|im_end|>"]),
        ({"prompt": "a<|im_end|>", "raw": True}, ["-p", "a<|im_end|>", "--raw"]),
        (
            {"messages": HELLO, "system": "S", "logprobs": 1},
            ["-p", "Hello", "--system", "S", "--logprobs", 1],
        ),
        ({"prompt_ids": [1, 2], "seed": 5, "max_tokens": 2}, ["--prompt-ids", "1,2", "-n", 2]),
        (
            {"prompt": "a", "schema": {"type": "boolean"}},
            ["-p", "a", "--schema", '{"type": "boolean"}'],
        ),
    ]
    results = piped([row for row, _ in cases])
    assert [record.pop("id") for record in results] == [1, 2, 3, 4, 5]
    assert (results[3]["seed"], len({record["seed"] for record in results})) == (5, 5)
    for record, (_, flags) in zip(results, cases, strict=True):
        assert record == outcome(
            cli("run", *SAMPLED, *flags, "--seed", record["seed"], "--json").json
        )


def test_a_seed_follows_the_job_and_the_id(piped):
    a, b = ({"id": name, "prompt": "x", "metadata": {"k": [name]}} for name in "ab")
    first = piped([a, b])
    assert first == piped([b, a], "--seed", 0)[::-1] != piped([a, b], "--seed", 1)
    assert first[0]["metadata"] == {"k": ["a"]}


def test_files_as_people_save_them(piped):
    rows = [{"id": n, "prompt": "é\u2028x"} for n in range(3)]
    untidy = "\ufeff" + "\r\n \r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    assert piped(untidy.encode()) == piped(rows)


def test_a_bad_line_gets_a_record_and_the_job_goes_on(piped):
    bad = [{"prompt": "x", "temprature": 1, "id": "t"}, {}, {"prompt": 3}, {"prompt": "x" * 5000}]
    bad += [
        {"prompt": "x", "messages": HELLO},
        {"prompt": "x", "schema": {"not": {}}},
        [],
        {"prompt": "\ud800"},
    ]
    *errors, good = piped(b"\n{oops\n\xff\n" + lines([*bad, {"prompt": "x"}]), status=1)
    assert [(list(record), record["line"]) for record in errors] == [
        (["id", "line", "error"], n) for n in range(2, 12)
    ]
    assert (errors[2]["id"], "temprature" in errors[2]["error"]) == ("t", True)
    assert good["finish_reason"] == "length"


def test_a_line_replaces_the_jobs_constraint_and_a_cut_one_exits_4(piped):
    cut, chosen = piped(
        [{"prompt": "x"}, {"prompt": "x", "choice": ["no"]}], "--regex", "z{99}", status=4
    )
    assert (cut["cut_short"], chosen["text"], "cut_short" in chosen) == (True, "no", False)


def test_a_null_is_an_absent_key(piped):
    keys = ("id", "max_tokens", "temperature", "schema", "system", "custom_id", "messages", "seed")
    flags = ("--regex", "[ab]{5}", "--system", "S")
    assert piped([dict.fromkeys(keys) | {"prompt": "x"}], *flags) == piped(
        [{"prompt": "x"}], *flags
    )


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (json.dumps(HELLO[0], indent=1).encode(), "one whole JSON object"),
        ('{"prompt": "x"}'.encode("utf-16"), "save it as UTF-8"),
        (b'{"prompt": "x", "metadata": NaN}', "no finite number"),
        (b'{"prompt": "x", "top_p": 2}', "line 1: top_p must"),
        (b'{"prompt": "x", "body": "text"}', "unknown option 'body'"),
    ],
)
def test_the_last_word_names_the_first_cause(cli, data, cause):
    ran = cli("batch", "-i", "-", "-o", "-", *SAMPLED, "-q", stdin=data)
    assert (ran.status, cause in ran.err) == (1, True)


def test_a_cut_reply_in_openais_form_exits_4(piped):
    body = {"messages": HELLO, "max_tokens": 1, "response_format": {"type": "json_object"}}
    [record] = piped([{"custom_id": "a", "body": body | {"logit_bias": {"123": 100}}}], status=4)
    assert (record["cut_short"], record["error"]["code"]) == (True, "cut_short")


def test_a_prompt_of_spaces_gets_no_answer_unless_it_is_raw(piped):
    blank, raw = piped([{"prompt": " \n"}, {"prompt": " ", "raw": True}], status=1)
    assert (blank["error"], "error" in raw) == ("the row has no text", False)


def test_openais_lines_are_answered_in_its_shape(piped):
    body = {"model": "m", "messages": HELLO, "temperature": 0, "max_completion_tokens": 3}
    row = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    rows = [
        row,
        {"custom_id": "b", "body": {"prompt": "x", "n": 2}},
        row | {"body": body | {"audio": {}}},
    ]
    chat, completion, refused = results = piped(rows, status=1)
    assert (chat["custom_id"], chat["response"]["status_code"], chat["error"]) == ("a", 200, None)
    assert (
        chat["response"]["body"]["choices"][0]["message"]["content"]
        == load(BONSAI).chat(HELLO, max_tokens=3).text
    )
    assert completion["response"]["body"]["usage"]["completion_tokens"] == 2 * 6
    assert (refused["response"], "audio" in refused["error"]["message"]) == (None, True)
    assert results == piped(rows, status=1)
    for flags in (["--choice", "a"], ["--raw"]):
        assert flags[0][2:] in piped([row], *flags, status=1)[0]["error"]["message"]


@pytest.fixture
def job(tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(lines({"prompt": f"row {n}"} for n in range(400)))
    return ["batch", "--input", source, "--output", tmp_path / "out.jsonl", *SAMPLED]


@pytest.mark.parametrize("kept", [0, 10, 5000, -1, None])
def test_resuming_after_a_cut_anywhere(cli, job, kept):
    assert cli(*job, "--resume").status == 0
    whole = (output := job[4]).read_bytes()
    output.write_bytes(whole[:kept])
    assert cli(*job, "--resume", "--threads", 1).status == 0
    assert records(output.read_bytes()) == records(whole)


def test_resuming_after_a_kill(cli, job, piped):
    output, job = job[4], [*job, "-n", 40, "--ignore-eos"]
    with subprocess.Popen([*COMMAND, *map(str, job)], stdin=subprocess.DEVNULL) as process:
        wait_for(lambda: output.exists() and output.stat().st_size)
        freeze(process)
        cli(*job, "--resume").refused(1, "another job")
        process.kill()
    assert output.read_bytes().count(b"\n") < 400
    assert cli(*job, "--resume").status == 0
    assert records(output.read_bytes()) == piped(job[2].read_bytes(), *job[-3:])


def test_an_output_is_never_harmed(cli, job):
    source, output = job[2], job[4]
    assert cli(*job).status == 0
    output.write_bytes(before := output.read_bytes()[:5000])
    cli(*job).refused(1, "--resume", "--overwrite")
    cli(*job, "--resume", "-n", 7).refused(1, "different set of options")
    cli(*job, "--resume", "-w", LLAMA32).refused(1, "different model")
    cli(*job, "--overwrite", "-w", "absent.gguf").refused(1, "absent.gguf")
    cli(*job, "--overwrite", "--schema", '{"not": {}}').refused(1, "cannot be enforced")
    cli(*job, "--overwrite", "--output", source).refused(1, "is the input")
    source.write_bytes(source.read_bytes().replace(b"399", b"last"))
    cli(*job, "--resume").refused(1, "different input")
    assert output.read_bytes() == before
    assert cli(*job, "--overwrite").status == 0
    assert len(records(output.read_bytes())) == 400


def test_resuming_never_pairs_a_record_with_another_row(cli, job, tmp_path):
    source, output, schema = job[2], job[4], tmp_path / "schema.json"
    schema.write_text('{"const": 1}')
    source.write_bytes(lines({"id": name, "prompt": "x", "schema": str(schema)} for name in "abc"))
    assert cli(*job).status == 0
    first, _, third = (whole := output.read_bytes()).splitlines(keepends=True)
    output.write_bytes(first + third)
    cli(*job, "--resume").refused(1, "line 2", "not the record")

    output.write_bytes(first)
    schema.write_text('{"const": 2}')
    cli(*job, "--resume").refused(1, "different input")
    schema.write_text('{"const": 1}')
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert cli(*job, "--resume").status == 0
    assert records(output.read_bytes()) == records(whole)


def test_generate_many_streams_shares_a_prefix_and_keeps_memory_flat():
    runner, taken = load(BONSAI), itertools.count()
    prompts = ([7] * 70 + [*b"%09d" % next(taken)][::-1] for _ in itertools.repeat(None))
    results = runner.generate_many(prompts, max_tokens=3, temperature=1)

    def pages_after(count):
        assert min(result.cached_tokens for result in itertools.islice(results, count)) >= 64
        return runner.stats()["pages_in_use"] + runner.stats()["pages_kept"]

    first = next(results)
    assert outcome(first) == outcome(
        runner.generate(first.prompt_token_ids, max_tokens=3, temperature=1, seed=first.seed)
    )
    assert pages_after(200) >= pages_after(2000) / 2
    assert next(taken) <= 2202 + ROWS_AHEAD


def test_generate_many_raises_in_the_turn_of_the_bad_prompt():
    results = load(BONSAI).generate_many(["a", [9999], HELLO], max_tokens=1)
    assert next(results).prompt_token_ids == [97]
    with pytest.raises(RlxError, match=r"prompt 2.*9999"):
        next(results)
    assert next(results).finish_reason == "length"


def test_generate_many_loses_nothing_when_its_input_fails():
    runner = load(BONSAI)
    results = runner.generate_many(([10 // n] for n in (2, 1, 0)), max_tokens=1)
    assert [next(results).prompt_token_ids for _ in range(2)] == [[5], [10]]
    with pytest.raises(ZeroDivisionError):
        next(results)
    for one_prompt in ("text", HELLO, [1, 2], None):
        with pytest.raises(UsageError, match="several prompts"):
            runner.generate_many(one_prompt)
