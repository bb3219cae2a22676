"""Downloading, from a stand-in for the hub on loopback."""

import hashlib
import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from support import BONSAI, LLAMA2, QWEN2, run_process

from rlx_run import HubUnreachableError, RlxError
from rlx_run.checkpoint import hub as client
from rlx_run.checkpoint.hub import choose_files
from rlx_run.progress import silent

COMMIT = "c" * 40
REPOSITORIES = {
    "acme/gguf": {"m-Q4_K_M.gguf": BONSAI, "m-F16.gguf": LLAMA2, "mmproj-F16.gguf": LLAMA2},
    "acme/folder": {file.name: file for file in QWEN2.iterdir()} | {"model.onnx": LLAMA2},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(f"{self.command} {self.path}")
        match = re.match(r"(/api/models)?/(acme/\w+)/?(\w*)/?\w*/?([^?]*)", self.path)
        files = REPOSITORIES.get(match[2]) if match else None
        if self.server.status != 200 or files is None:
            return self.answer(
                self.server.status if files else 404, b"", "RepoNotFound" * (not files)
            )
        if re.search("/(revision|tree)/(?!main|v2|c{40})", self.path):
            return self.answer(404, b"", "RevisionNotFound")
        if match[3] == "resolve" and self.server.gated:
            return self.answer(401, b"", "GatedRepo")
        if match[3] == "resolve":
            return self.answer(200, files[match[4]].read_bytes(), cut=self.server.cuts)
        listing = [
            {
                "type": "file",
                "path": name,
                "size": file.stat().st_size,
                "oid": digest(file.read_bytes()),
            }
            for name, file in files.items()
        ]
        model = {"id": match[2], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        body = listing if match[3] == "tree" else model
        return self.answer(200, json.dumps(body).encode())

    do_HEAD = do_GET  # noqa: N815

    def answer(self, status, body, error="", cut=False):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.status, server.gated, server.cuts = [], 200, False, False
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        server.run = lambda *a, **more: run_process(*a, env=env | more, text=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloads(hub):
    return {line.rsplit("/")[-1] for line in hub.requests if re.match("GET .*/resolve/", line)}


def test_only_what_is_needed_is_downloaded_and_only_once(hub):
    first = hub.run("run", "-w", "acme/folder", "-p", "hi", "-n", 4)
    assert first.returncode == 0, first.stderr
    assert downloads(hub) == {file.name for file in QWEN2.iterdir()}
    hub.requests.clear()
    assert hub.run("run", "-w", "acme/folder", "-p", "hi", "-n", 4).stdout == first.stdout
    assert hub.requests == []


def test_the_default_file_does_not_depend_on_what_is_cached(hub):
    for name, expected in (("acme/gguf:f16", LLAMA2), ("acme/gguf", BONSAI)):
        pulled = hub.run("pull", "-w", name, "--quiet")
        assert (pulled.returncode, pulled.stderr) == (0, "")
        assert Path(pulled.stdout.strip()).read_bytes() == expected.read_bytes()
    assert downloads(hub) == {"m-F16.gguf", "m-Q4_K_M.gguf"}
    Path(pulled.stdout.strip()).unlink()
    assert hub.run("pull", "-w", "acme/gguf", HF_HUB_OFFLINE="1").returncode == 1


def test_list_and_remove(hub):
    def listed():
        return {one["name"]: one["bytes"] for one in json.loads(hub.run("list", "--json").stdout)}

    assert listed() == {}
    for arguments in (["acme/gguf:f16"], ["acme/gguf", "--alias", "small"], ["acme/folder"]):
        assert hub.run("pull", *arguments).returncode == 0
    sizes = {"acme/folder": sum(file.stat().st_size for file in QWEN2.iterdir())}
    sizes |= dict.fromkeys(("acme/gguf:m-Q4_K_M.gguf", "small"), BONSAI.stat().st_size)
    assert listed() == sizes | {"acme/gguf:m-F16.gguf": LLAMA2.stat().st_size}
    for arguments, words in (
        (["acme/folder"], "--yes"),
        (["--yes"], "no model was named"),
        ([BONSAI, "--yes"], "your own file"),
        (["acme/foldr", "--yes"], "did you mean acme/folder"),
    ):
        assert words in hub.run("remove", *arguments, RLX_WEIGHTS="acme/folder").stderr
    assert hub.run("remove", "acme/gguf:F16", "--yes").returncode == 0
    assert listed() == sizes
    assert hub.run("remove", "small", "-y").returncode == 0
    assert listed() == {"acme/folder": sizes["acme/folder"], "small": 0}


def test_a_revision_is_asked_for_and_then_needs_no_network(hub):
    first = hub.run("pull", "-w", "acme/gguf@v2:F16")
    assert any("/revision/v2" in line for line in hub.requests)
    assert (
        hub.run("pull", "-w", "acme/gguf@v2:F16", HF_HUB_OFFLINE="1").stdout == first.stdout != ""
    )


def test_an_interrupted_download_is_worth_a_retry(hub):
    hub.cuts = True
    assert hub.run("pull", "-w", "acme/gguf").returncode == 3
    hub.cuts = False
    assert (
        Path(hub.run("pull", "-w", "acme/gguf").stdout.strip()).read_bytes() == BONSAI.read_bytes()
    )


def test_failures(hub):
    def failure(name, **env):
        result = hub.run("pull", "-w", name, **env)
        assert re.fullmatch("error: .*\n", result.stderr)
        return result.returncode

    assert failure("acme/gguf", HF_HUB_OFFLINE="1") == 1
    assert failure("acme/missing.gguf") == 1
    assert failure(f"{QWEN2.parent}/missing") == 1
    assert hub.requests == []
    assert failure("acme/missing") == 1
    assert failure("acme/gguf:Q9_9") == 1
    assert failure("acme/gguf@v3") == 1
    hub.gated = True
    assert "HF_TOKEN" in hub.run("pull", "-w", "acme/gguf").stderr
    hub.status = 503
    assert failure("acme/gguf") == 3
    hub.shutdown()
    hub.socket.close()
    assert failure("acme/gguf") == 3


@pytest.mark.parametrize(
    ("selector", "expected"),
    [("Q2_0", "B-Q2_0.gguf"), ("q2_0_g64", "B-Q2_0_g64.gguf"), ("B-PQ2_0.gguf", "B-PQ2_0.gguf")],
)
def test_a_type_names_one_file(selector, expected):
    listing = ["B-Q2_0.gguf", "B-Q2_0_g64.gguf", "B-PQ2_0.gguf", "B-mmproj-Q2_0.gguf"]
    assert choose_files("o/n", listing, selector) == [expected]


def test_an_ambiguous_repository_lists_the_choices():
    with pytest.raises(RlxError, match=r"a-Q8_0\.gguf, b-Q8_0\.gguf"):
        choose_files("o/n", ["a-Q8_0.gguf", "b-Q8_0.gguf"], None)


def test_the_parts_of_a_split_file_and_a_llama2c_tokenizer_come_along():
    parts = [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    assert choose_files("o/n", [*parts, "m-Q4_0.gguf"], "Q8_0") == parts
    small = ["s/stories.bin", "s/tok512.bin"]
    assert choose_files("o/n", [*small, "tokenizer.bin", "big.bin"], small[0]) == small


def test_a_whole_file_is_taken_before_its_parts():
    parts = [f"split/m-Q4_K_M-0000{n}-of-00002.gguf" for n in (1, 2)]
    for selector in (None, "q4_k_m"):
        assert choose_files("o/n", [*parts, "m-Q4_K_M.gguf"], selector) == ["m-Q4_K_M.gguf"]
    assert choose_files("o/n", [*parts, "m-Q4_K_M.gguf"], parts[0]) == parts


@pytest.mark.parametrize(
    ("name", "cached", "missing"),
    [
        ("gguf", ["m-F16.gguf"], "m-Q4_K_M.gguf"),
        ("folder", ["model.safetensors", "config.json", "tokenizer.json"], "tokenizer_config.json"),
    ],
)
def test_some_files_in_the_cache_are_not_taken_for_all(hub, tmp_path, name, cached, missing):
    (home := tmp_path / f"hub/models--acme--{name}/refs").mkdir(parents=True)
    (home / "main").write_text(COMMIT)
    (snapshot := home.parent / "snapshots" / COMMIT).mkdir(parents=True)
    for file in cached:
        shutil.copy(REPOSITORIES[f"acme/{name}"][file], snapshot / file)
    offline = hub.run("pull", "-w", f"acme/{name}", HF_HUB_OFFLINE="1")
    assert (offline.returncode, "may lack files" in offline.stderr) == (0, True)
    assert (hub.run("pull", "-w", f"acme/{name}").returncode, downloads(hub)) == (0, {missing})


@pytest.mark.parametrize(
    ("why", "kind"),
    [
        ("Data processing error: CAS service error", HubUnreachableError),
        ("IO Error: No space left on device (os error 28)", RlxError),
    ],
)
def test_a_failed_xet_download(monkeypatch, why, kind):
    def fail(*arguments, **settings):
        raise RuntimeError(why)

    listing = type("Info", (), {"siblings": [type("File", (), {"rfilename": "m.gguf"})]})
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(client.hub, "model_info", lambda *arguments, **settings: listing)
    monkeypatch.setattr(client.hub, "snapshot_download", fail)
    with pytest.raises(RlxError, match=re.escape(why)) as refusal:
        client.fetch("acme/xet", None, None, silent)
    assert refusal.type is kind


@pytest.mark.parametrize(
    ("endings", "selector", "expected"),
    [
        ("Q1_0 dspark-Q4_1 dspark-bf16 mmproj-Q8_0 mmproj-BF16", None, "Q1_0"),
        ("PTQ1_0 PQ2_0 Q2_0 PQ2_0-MTP-Q8_0 DFlash2-Q8_0", None, "Q2_0"),
        ("PTQ1_0 PQ2_0 F16 mmproj-Q8_0", None, "PQ2_0"),
        ("PTQ1_0 PTQ1_0-mtp Q2_0 Q2_0-mtp", "ptq1_0", "PTQ1_0"),
        ("PTQ1_0 PTQ1_0-mtp Q2_0 Q2_0-mtp", "Q2_0-mtp", "Q2_0-mtp"),
    ],
)
def test_a_bonsai_repository_gives_its_language_model(endings, selector, expected):
    listing = [f"Bonsai-27B-{ending}.gguf" for ending in endings.split()]
    assert choose_files("o/n", listing, selector) == [f"Bonsai-27B-{expected}.gguf"]
