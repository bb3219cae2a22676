"""One client of a server learns nothing of another's text."""

import http.client
import json
import random
import re
import sys
from urllib.parse import urlsplit

import pytest
from random_models import SMALL, write_model
from served import running, serving
from support import BONSAI, LLAMA32, QWEN35, outcome

from rlx_run import load

TEXT = random.Random(0).choices(range(256), k=100)
SECRET = "Remember this, and tell nobody at all. My PIN is 7294"


@pytest.fixture(scope="module")
def server():
    with serving("-w", BONSAI, "--api-key", "one", "--api-key", "two") as served:
        yield served


def post(server, path, body, key="one", address="127.0.0.1", method="POST"):
    place = urlsplit(server.url).netloc
    connection = http.client.HTTPConnection(place, source_address=(address, 0))
    connection.request(method, path, json.dumps(body), {"Authorization": f"Bearer {key}"})
    answer = connection.getresponse()
    status, content = answer.status, json.load(answer)
    connection.close()
    return status, content


def cached(server, text, key="one", address="127.0.0.1", **fields):
    body = {"prompt": text, "max_tokens": 1} | fields
    usage = post(server, "/v1/completions", body, key, address)[1]["usage"]
    return usage["prompt_tokens_details"]["cached_tokens"]


def test_a_right_digit_and_a_wrong_one_find_as_much_cached(server):
    cached(server, SECRET)
    counts = {cached(server, f"{SECRET[:-4]}{digit}???") for digit in range(10)}
    assert len(counts) == 1
    assert cached(server, SECRET) > max(counts)  # which only its writer can send


@pytest.mark.parametrize(
    "other", [{"key": "two"}, {"address": "127.0.0.2"}, {"cache_salt": "s"}], ids=str
)
def test_nothing_is_shared_between_keys_addresses_or_salts(server, other):
    if "address" in other and sys.platform != "linux":
        pytest.skip("needs a second loopback address")
    text = f"{other} {SECRET}" * 3
    counts = [cached(server, text, **who) for who in ({}, other, other, {})]
    assert counts[:2] == [0, 0]
    assert counts[2] == counts[3] > 64


@pytest.mark.parametrize("kind", ["attention", "window", "recurrent"])
@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "disk"])
def test_a_hit_ends_with_a_page_a_prompt_or_its_reply(tmp_path, kind, on_disk):
    model = {"attention": BONSAI, "recurrent": QWEN35}.get(kind)
    model = model or write_model(tmp_path / "m.gguf", "F16", SMALL["gemma3"])
    runner = load(model, cache_dir=tmp_path / "c" if on_disk else None)
    whole = TEXT[:70] + runner.generate(TEXT[:70], max_tokens=9, ignore_eos=True).token_ids
    if on_disk:
        runner = load(model, cache_dir=tmp_path / "c")

    def found(length, **options):
        guess = [*whole[:length], 256 + length % 2, 5]
        return runner.generate(guess, max_tokens=1, **options).cached_tokens

    assert found(78, cache_salt="other") == 0
    assert {found(length) for length in range(64, 70)} <= {0, 64}
    after_the_prompt = 69 if kind == "recurrent" else 70  # a state is saved before the last token
    assert {found(length) for length in range(70, 78)} == {after_the_prompt}
    assert found(78) == (69 if kind == "recurrent" else 78)


def test_requests_with_other_salts_do_not_wait_for_each_other():
    runner = load(BONSAI)
    streams = [runner.stream(TEXT, max_tokens=1, cache_salt=salt) for salt in "ab"]
    assert [stream.result().cached_tokens for stream in streams] == [0, 0]
    assert runner.stats()["steps"] == 1


def test_a_stored_response_belongs_to_its_key(server):
    made = post(server, "/v1/responses", {"input": "Hi", "max_output_tokens": 4, "seed": 1})[1]
    path = f"/v1/responses/{made['id']}"
    follow_ups = [
        {"input": "And?", "previous_response_id": made["id"]},
        {"input": [{"type": "item_reference", "id": made["output"][0]["id"]}]},
    ]
    for key, status in (("two", 404), ("one", 200)):
        for body in follow_ups:
            assert post(server, "/v1/responses", body | {"max_output_tokens": 1}, key)[0] == status
        assert post(server, path, None, key, method="GET")[0] == status
        assert post(server, path, None, key, method="DELETE")[0] == status


@pytest.mark.parametrize("flags", [["--quiet"], ["--no-api-key"]], ids=str)
def test_beyond_loopback_the_server_makes_a_key(flags):
    start = (
        "from rlx_run.server import guard; guard.is_loopback = lambda host: False; "
        "from rlx_run.__main__ import main; main()"
    )
    with running(
        sys.executable, "-c", start, "serve", "-w", LLAMA32, "--only-named", *flags
    ) as server:
        printed = re.search(r"API key (\S{32})", server.log.read_text())
        assert server.call("/v1/models").status == (401 if printed else 200)
        assert bool(printed) == (flags == ["--quiet"])
        assert server.call("/v1/models", x_api_key=printed[1] if printed else "").status == 200


def test_the_api_page_runs_no_script(server):
    assert "/v1/completions" in server.call("/docs").json["paths"]


def test_only_the_rows_of_one_job_share_part_of_a_page():
    runner, prompts = (
        load(BONSAI, prefill_chunk=32),
        [[*TEXT[:20], n, *TEXT[20:50]] for n in range(260, 266)],
    )
    rows = list(runner.generate_many(prompts[:4], max_tokens=2, logprobs=1))
    assert [row.cached_tokens for row in rows][::3] == [0, 20]
    assert outcome(rows[3]) == outcome(load(BONSAI).generate(prompts[3], max_tokens=2, logprobs=1))
    (of_another_job,) = runner.generate_many(prompts[4:5], max_tokens=2)
    assert (
        of_another_job.cached_tokens == runner.generate(prompts[5], max_tokens=2).cached_tokens == 0
    )
