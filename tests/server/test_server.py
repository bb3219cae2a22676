"""The server's plain routes, its guards, and its life as a process."""

import asyncio
import http.client
import json
import subprocess
import sys
from unittest.mock import Mock
from urllib.parse import urlencode, urlsplit

import pytest
from random_models import SMALL, write_model
from served import serving, wait_for
from soak import beside_a_long_prompt, soak
from starlette.exceptions import HTTPException
from support import BONSAI, LLAMA2, LLAMA32, not_under_wine, overwrites_a_mapped_file
from support.processes import ask_to_end, press_ctrl_c
from support.requests import ENDLESS

from rlx_run import load
from rlx_run.server import guard
from rlx_run.server.service import Service

GENERATE = "/api/llama2/generate?max_tokens=1"


@pytest.fixture(scope="module")
def server():
    with serving("-w", LLAMA2) as served:
        yield served


def events(text):
    """As a browser reads them: each one's name, and its data."""
    for block in text.split("\n\n")[:-1]:
        fields = [line.split(":", 1) for line in block.split("\n")]
        name = next((value.strip() for key, value in fields if key == "event"), None)
        yield name, "\n".join(value.removeprefix(" ") for key, value in fields if key == "data")


def test_the_plain_routes_keep_spaces_and_newlines(server):
    runner, prompt = load(LLAMA2), "  Once\n\n upon\n"
    options = {"temperature": 1, "seed": 3, "max_tokens": 30}
    answer = server.call("/api/llama2/generate?" + urlencode({"prompt": prompt, **options}))
    *pieces, (last, speed) = events(answer.text)
    assert answer.headers.get_content_type() == "text/event-stream"
    assert "".join(data for _, data in pieces) == prompt + runner.generate(prompt, **options).text
    assert (last, float(speed) > 0) == ("speed", True)

    answer = server.call(
        "/api/llama2/chat?" + urlencode({"prompt": "U", "system_prompt": "S", **options})
    )
    expected = runner.generate("[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST]", **options).text
    assert "".join(data for name, data in events(answer.text) if not name) == expected
    assert server.call(GENERATE + "&promt=x").status == 400
    assert "Once" not in server.log.read_text()


@overwrites_a_mapped_file
def test_health_fails_once_the_model_is_lost(tmp_path):
    (model := tmp_path / "m.gguf").write_bytes(LLAMA2.read_bytes())
    with serving("-w", model, "--max-memory-gb", 0.103) as served:  # so that it needs its file
        assert served.call("/health").status == 200
        model.write_bytes(BONSAI.read_bytes())
        assert served.call("/v1/completions", {"prompt": "x"}).status == 500
        wait_for(lambda: served.call("/health").status == 503)


@overwrites_a_mapped_file
def test_health_fails_once_an_embedding_model_is_lost(tmp_path):
    model = write_model(tmp_path / "m.gguf", "F16", SMALL["bert"])
    with serving("-w", model) as served:
        assert served.call("/v1/embeddings", {"input": "x"}).status == 200
        model.write_bytes(BONSAI.read_bytes())
        assert served.call("/v1/embeddings", {"input": "x"}).status == 500
        assert served.call("/health").status == 503


def test_tokenize_health_metrics_and_the_api_page(cli, server):
    expected = cli("tokenize", "-w", LLAMA2, "-p", "a time</s>", "--json").json
    assert (
        server.call("/tokenize", {"prompt": "a time</s>"}, Content_Type="text/plain").json
        == expected
    )
    assert server.call("/health").json == {"status": "ok"}
    server.call(GENERATE)
    assert server.metrics()["time_to_first_token_seconds_count"] > 0
    assert "/v1/completions" in server.call("/openapi.json").json["paths"]
    for path in ("/chat/completions", "/v1/absent", "/v1/chat/completions"):
        message = server.call(path).json["error"]["message"]
        assert (f"no GET {path};" in message, "POST /v1/chat/completions" in message) == (
            True,
            True,
        )
    assert server.call("/health", None, "HEAD").status == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1", "Sec_Fetch_Site": "same-origin"}, 200),
        ({"Host": "site.example"}, 403),
        ({"Host": "127.0.0.1.site.example", "Origin": "http://127.0.0.1.site.example"}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec_Fetch_Site": "cross-site"}, 403),
    ],
)
def test_other_sites_are_refused(server, headers, status):
    for answer in (
        server.call(GENERATE, **headers),
        server.call("/v1/completions", {"prompt": "x"}, **headers),
    ):
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (status, None)


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_past_the_limit(server, chunked):
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
    body = b" " * (4 << 20) + b"{}"
    connection.request("POST", "/tokenize", iter([body]) if chunked else body)
    assert connection.getresponse().status == 413
    connection.close()


def test_a_key_an_origin_and_a_host_of_ones_own():
    site, key = "https://site.example", {"Authorization": "Bearer secret"}
    with serving(
        "-w", LLAMA2, "--api-key", "secret", "--cors-origin", site, "--allow-host", "Proxy.example"
    ) as server:
        for wrong in ("", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer é"):
            assert server.call(GENERATE, Authorization=wrong).status == 401
        assert [
            server.call(path).status for path in ("/", "/health", "/metrics", "/v1/models")
        ] == [200, 200, 401, 401]
        answer = server.call(GENERATE, Origin=site, Host="proxy.example", **key)
        assert (answer.status, answer.headers["Access-Control-Allow-Origin"]) == (200, site)
        assert (
            server.call(
                GENERATE, None, "OPTIONS", Origin=site, Access_Control_Request_Method="GET"
            ).status
            == 200
        )
        assert server.call(GENERATE, Origin="https://other.example", **key).status == 403


def test_a_port_in_use(cli, server):
    cli("serve", "-w", LLAMA2, "--port", urlsplit(server.url).port).refused(1, "cannot listen")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_hang_up(stream):
    with serving("-w", LLAMA32, "--max-requests", 1) as server:
        connection = http.client.HTTPConnection(urlsplit(server.url).netloc)
        connection.request("POST", "/v1/completions", json.dumps(ENDLESS | {"stream": stream}))
        wait_for(lambda: server.metrics()["kv_pages_in_use"])
        refusal = server.call(GENERATE)
        assert (refusal.status, refusal.headers["Retry-After"]) == (429, "2")
        connection.close()
        wait_for(lambda: server.metrics()["kv_pages_in_use"] == 0)
        assert server.metrics()["generated_tokens_total"] < 100_000
        assert server.call(GENERATE).status == 200
        assert server.log.read_text().count("\n") == 1


@not_under_wine("Wine cannot send Ctrl-Break")
def test_sigterm_lets_a_reply_finish():
    with serving("-w", LLAMA32) as server:
        with server.open(
            "/v1/completions", ENDLESS | {"stream": True, "max_tokens": 2000}
        ) as response:
            ask_to_end(server.process)
            assert b'"finish_reason": "length"' in response.read()
        assert server.process.wait(60) == 0


def test_a_second_ctrl_c_stops_at_once():
    with (
        serving("-w", LLAMA32) as server,
        server.open("/v1/completions", ENDLESS | {"stream": True}),
    ):
        press_ctrl_c(server.process)
        wait_for(lambda: "Ctrl-C" in server.log.read_text())
        press_ctrl_c(server.process)
        assert (server.process.wait(60), server.log.read_text().count("\n")) == (130, 2)


def test_steps_do_not_pile_up_calls_on_a_busy_loop():
    service, loop, runner = Mock(), Mock(), Mock()
    service._running, runner.step.side_effect = [Mock(runner=runner)], [True] * 9 + [False]
    Service._run_steps(service, loop)
    assert (runner.step.call_count, loop.call_soon_threadsafe.call_count) == (10, 1)


def test_a_body_that_stalls_is_given_up():
    body = guard._Body(asyncio.Event().wait, deadline=0, size=guard.BodySize("/"))
    with pytest.raises(HTTPException, match="408"):
        asyncio.run(body.receive_within_limits())


def test_an_empty_key_does_not_open_the_server(cli, monkeypatch):
    cli("serve", "-w", LLAMA2, "--api-key", " ").refused(2, "--api-key")
    monkeypatch.setenv("RLX_API_KEY", "")
    cli("serve", "-w", LLAMA2).refused(2, "RLX_API_KEY")


def test_the_context_is_what_the_memory_holds():
    with serving("-w", BONSAI, "--kv-cache-size", "128KiB", "--only-named") as server:
        room = server.call("/v1/models").json["data"][0]["max_model_len"]
        fits, past = (server.call("/v1/completions", {"prompt": [1] * n}) for n in (room, room + 1))
        assert (room, fits.status, fits.json["choices"][0]["out_of_memory"]) == (128, 200, True)
        assert past.json["error"]["code"] == "context_length_exceeded"


def test_offsets_point_into_the_echoed_text(server):
    body = {"prompt": "Once</s> upon a", "echo": True, "logprobs": 0, "max_tokens": 1}
    (choice,) = server.call("/v1/completions", body).json["choices"]
    tokens, offsets = (choice["logprobs"][key] for key in ("tokens", "text_offset"))
    assert offsets[:2] == [0, 0]  # the start token, and the first word
    assert (offsets[tokens.index("</s>")], offsets[-1]) == (4, len(body["prompt"]))


def test_an_error_names_the_field_and_quotes_the_client_unchanged(server):
    def error(**fields):
        return server.call("/v1/chat/completions", {"messages": []} | fields).json["error"]

    refusal = error(tool_choice="use --seed", tools=[{"name": "f"}])
    assert refusal["message"].startswith("tool_choice is 'use --seed'")
    assert (refusal["param"], error(stop=3)["param"]) == ("tool_choice", "stop")
    harmless = {"prompt": "x", "stop": "", "top_k": -1, "metadata": {}, "store": True}
    assert server.call("/v1/completions", harmless).status == 200


def test_a_short_soak():
    report = soak(150)
    assert sorted(report["outcomes"]) == ["bad", "hang-up", "oversized", "streamed", "whole"]
    assert (report["server_errors"], report["pages_still_in_use"], report["log"]) == (0, 0, [])
    assert report["preemptions"] > 0


def test_generated_requests_find_no_server_error(tmp_path):
    pytest.importorskip("schemathesis", reason="needs the clients extra")
    with serving("-w", BONSAI, "--max-seq", 64, "--only-named") as server:
        command = [
            sys.executable,
            "-c",
            "from schemathesis.cli import schemathesis; schemathesis()",
        ]
        command += ["run", f"{server.url}/openapi.json", "--checks", "not_a_server_error"]
        command += ["--max-examples", "10", "--seed", "1", "--phases", "fuzzing"]
        subprocess.run(command, check=True, cwd=tmp_path)


def test_the_soak_beside_a_long_prompt_runs():
    report = beside_a_long_prompt(LLAMA32, tokens=7000, pages=20)
    assert (report["pages_on_disk"], report["short_requests"] > 0) == (20, True)
