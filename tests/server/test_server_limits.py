"""What one client can cost the server, and the others."""

import http.client
import json
import re
import signal
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from random_models import SMALL, write_model
from served import running, serving, wait_for
from support import BONSAI, LLAMA32
from support.requests import ENDLESS, chained_grammar, chained_schema

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"


def status_of(server, field):
    return int(
        re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]
    )


def connect(server):
    return socket.create_connection((urlsplit(server.url).hostname, urlsplit(server.url).port), 60)


def serving_after(code, *flags):
    start = (
        f"from rlx_run.server import connections; {code}; from rlx_run.__main__ import main; main()"
    )
    return running(sys.executable, "-c", start, "serve", "-w", LLAMA32, *flags)


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_a_huge_body_is_refused_in_little_memory():
    cases = [
        (COMPLETE, {"prompt": [0.5] * 800_000}, "prompt.0: Input should be a valid integer"),
        (COMPLETE, {"prompt": [1] * 1_300_000}, "context holds"),
        (COMPLETE, {"prompt": [[]] * 1_000_000}, "250,000"),
        (COMPLETE, {"prompt": "a b " * 1_000_000}, "has about"),
        (COMPLETE, {"prompt": "a", "stop": [1] * 1_000_000}, "stop"),
        (
            COMPLETE,
            {"prompt": "a", "logit_bias": {f"x{n}": 1 for n in range(200_000)}},
            "logit_bias",
        ),
        (COMPLETE, {f"x{n}": 1 for n in range(200_000)}, "fields"),
        (CHAT, saying("a" * 4_000_000), "has about"),
        (CHAT, saying("<|im_end|>" * 400_000), "has about"),
        (CHAT, {"messages": [1] * 1_000_000}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "x": [""] * 900_000}]}, "values"),
        (CHAT, saying("a") | {"json_schema": chained_schema(5000)}, "chain too deep"),
        (CHAT, saying("a") | {"grammar": chained_grammar(20_000)}, "chain too deep"),
    ]
    with serving("-w", BONSAI, "--max-seq", 8192) as server:
        server.call(CHAT, saying("a") | {"max_tokens": 1, "regex": "a"})
        before = status_of(server, "VmRSS")
        for path, body, word in cases:
            answer = server.call(path, body)
            assert (answer.status in (400, 413), len(answer.text) < 2500) == (True, True)
            assert word in answer.json["error"]["message"]
            assert status_of(server, "VmHWM") - before < 100_000, word


def test_a_huge_text_to_embed_is_refused_or_cut_in_little_memory(tmp_path):
    with serving("-w", write_model(tmp_path / "m.gguf", "F16", SMALL["bert"])) as server:
        start = "a b, " * 200
        cut = server.call("/v1/embeddings", {"input": start, "truncate": True}).json["data"]
        before = status_of(server, "VmRSS")
        for filler in ("a b ", "!!!!"):
            body = {"input": start + filler * 1_000_000}
            assert "this model takes" in server.call("/v1/embeddings", body).text
            assert server.call("/v1/embeddings", body | {"truncate": True}).json["data"] == cut
        assert status_of(server, "VmHWM") - before < 100_000


def test_a_stored_response_keeps_only_what_the_model_reads():
    padded = {"role": "user", "content": "Hi", "unknown": "x" * 3_000_000}
    with serving("-w", BONSAI) as server:
        previous = None
        for _ in range(5):  # of which three would pass the limit for one conversation
            body = {"input": [padded], "previous_response_id": previous, "max_output_tokens": 1}
            previous = server.call("/v1/responses", body).json["id"]
        assert server.call(f"/v1/responses/{previous}").status == 200


def test_choices_count_against_the_limit_and_start_no_threads():
    with serving("-w", LLAMA32, "--max-requests", 16) as server, ExitStack() as stack:
        assert "--max-requests is 16" in server.call(COMPLETE, ENDLESS | {"n": 64}).text
        server.call(COMPLETE, {"prompt": "x"})
        before, body = status_of(server, "Threads"), ENDLESS | {"n": 7, "stream": True}
        statuses = [stack.enter_context(server.open(COMPLETE, body)).status for _ in range(3)]
        assert (statuses, status_of(server, "Threads") < before + 4) == ([200, 200, 429], True)
        stack.close()
        wait_for(lambda: server.call(COMPLETE, {"prompt": ["x"] * 16}).status == 200)


def test_half_sent_headers_time_out_and_an_idle_connection_does_not():
    with serving_after("connections.HEADER_SECONDS = 0.2") as server:
        idle = http.client.HTTPConnection(urlsplit(server.url).netloc)
        for _ in range(2):
            idle.request("GET", "/health")
            assert idle.getresponse().read() == b'{"status": "ok"}'
            with connect(server) as slow:
                slow.sendall(b"GET /health HTTP/1.1\r\nHost: loc")
                assert slow.recv(1) == b""
        idle.sock.sendall(b"GET /hea")
        assert idle.sock.recv(1) == b""


def test_connections_cannot_use_up_the_files():
    code = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))"
    with serving_after(code) as server, ExitStack() as stack:
        for _ in range(400):
            stack.enter_context(connect(server)).sendall(b"POST /v1/")
        assert server.call(COMPLETE, {"prompt": "x"}).status == 200
        assert server.log.read_text().count("\n") == 1


def test_a_client_that_stops_reading_does_not_block_sigterm():
    with serving("-w", LLAMA32) as server, socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((urlsplit(server.url).hostname, urlsplit(server.url).port))
        body = json.dumps(ENDLESS | {"stream": True, "n": 16, "logprobs": 20, "max_tokens": 600})
        head = f"POST {COMPLETE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: server.metrics()["generated_tokens_total"] == 16 * 600)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
