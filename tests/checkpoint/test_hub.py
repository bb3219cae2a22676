"""Downloading, from a stand-in for the hub on loopback."""

import base64
import hashlib
import json
import re
import shutil
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from random_models import SMALL, write_model
from served import serving
from support import (
    BONSAI,
    LLAMA2,
    LLAMA32,
    QWEN2,
    QWEN35,
    ROOT,
    edit_json,
    needs_links,
    rewrite,
    run_process,
)
from support.folders import CONFIGS, write_folder
from support.writers import Tiny

from rlx_run import HubUnreachableError, RlxError
from rlx_run.checkpoint.hub import fetch as client
from rlx_run.checkpoint.hub import stand_in
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.progress import silent
from rlx_run.runner.source import check_runnable

COMMIT = "c" * 40
DISK_FULL = 112 if sys.platform == "win32" else 28
REPOSITORIES = {
    "acme/gguf": {"m-Q4_K_M.gguf": BONSAI, "m-F16.gguf": LLAMA2, "mmproj-F16.gguf": LLAMA2},
    "acme/folder": {file.name: file for file in QWEN2.iterdir()} | {"model.onnx": LLAMA2},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(
            f"{'PART' if 'Range' in self.headers else self.command} {self.path}"
        )
        match = re.match(r"(/api/models)?/(acme/\w+)/?(\w*)/?\w*/?([^?]*)", self.path)
        files = self.server.repositories.get(match[2]) if match else None
        if self.server.status != 200 or files is None:
            return self.answer(
                self.server.status if files else 404, b"", "RepoNotFound" * (not files)
            )
        if re.search("/(revision|tree)/(?!main|v2|c{40})", self.path):
            return self.answer(404, b"", "RevisionNotFound")
        if match[3] == "resolve" and self.server.gated:
            return self.answer(401, b"", "GatedRepo")
        if match[3] == "resolve":
            data = files[match[4]].read_bytes()
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and self.server.has_ranges:
                part = data[int(span[1]) : int(span[2]) + 1]
                where = f"bytes {span[1]}-{int(span[1]) + len(part) - 1}/{len(data)}"
                return self.answer(206, part, more={"Content-Range": where})
            return self.answer(200, data, cut=self.server.cuts)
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

    def answer(self, status, body, error="", cut=False, more=None):
        self.send_response(status)
        headers = {"Content-Length": len(body), "ETag": digest(body), "X-Repo-Commit": COMMIT}
        for name, value in (headers | {"X-Error-Code": error} | (more or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # a client that wanted only the header
                self.wfile.write(body[: len(body) // 2] if cut else body)

    def log_message(self, *arguments):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.status, server.gated, server.cuts = [], 200, False, False
        server.repositories, server.has_ranges = dict(REPOSITORIES), True
        server.url = f"http://127.0.0.1:{server.server_port}"
        env = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
        server.env = env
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


def test_an_image_encoder_is_downloaded_for_the_first_picture_or_when_asked_for(hub, tmp_path):
    hub.run("convert", QWEN35, "-o", model := tmp_path / "m.gguf").check_returncode()
    hub.repositories["acme/gguf"] = {"m-Q4_K_M.gguf": model, "mmproj-F16.gguf": LLAMA2}
    assert hub.run("run", "acme/gguf", "hi", "-n", 1, "--raw").returncode == 0
    assert downloads(hub) == {"m-Q4_K_M.gguf"}
    with_picture = ["run", "acme/gguf", "hi", "--image", ROOT / "fixtures" / "pictures" / "1.png"]
    offline = hub.run(*with_picture, HF_HUB_OFFLINE="1")
    assert (offline.returncode, "pull acme/gguf --images" in offline.stderr) == (1, True)
    for command in (with_picture, ["pull", "acme/gguf", "--images"]):
        assert "no mmproj file" in hub.run(*command).stderr  # as the stand-in's is a language model
    assert downloads(hub) == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}


def test_a_server_downloads_the_encoder_of_a_model_that_it_is_given(hub, tmp_path, monkeypatch):
    hub.run("convert", QWEN35, "-o", model := tmp_path / "m.gguf").check_returncode()
    hub.repositories["acme/gguf"] = {"m-Q4_K_M.gguf": model, "mmproj-F16.gguf": LLAMA2}
    hub.run("pull", "acme/gguf").check_returncode()
    for name, value in hub.env.items():
        monkeypatch.setenv(name, value)
    picture = base64.b64encode((ROOT / "fixtures" / "pictures" / "1.png").read_bytes()).decode()
    asked = {"model": "acme/gguf", "prompt": "hi", "images": [picture]}
    with serving("--chat-template", "chatml") as server:
        assert "pull acme/gguf --images" in server.call("/api/generate", asked).text
    assert downloads(hub) == {"m-Q4_K_M.gguf"}
    with serving("acme/gguf") as server:  # The stand-in's mmproj is a language model.
        assert re.search("without pictures: .* no mmproj file", server.log.read_text())
    assert downloads(hub) == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}


def test_the_default_file_does_not_depend_on_what_is_cached(hub):
    for name, expected in (("acme/gguf:f16", LLAMA2), ("acme/gguf", BONSAI)):
        pulled = hub.run("pull", "-w", name, "--quiet")
        assert (pulled.returncode, pulled.stderr) == (0, "")
        assert Path(pulled.stdout.strip()).read_bytes() == expected.read_bytes()
    assert downloads(hub) == {"m-F16.gguf", "m-Q4_K_M.gguf"}
    Path(pulled.stdout.strip()).unlink()
    assert hub.run("pull", "-w", "acme/gguf", HF_HUB_OFFLINE="1").returncode == 1


def test_list_and_remove(hub, tmp_path):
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
    assert hub.run("remove", "acme/folder", "-y").returncode == 0
    assert not list(tmp_path.glob("hub/models--*"))


@needs_links
@pytest.mark.parametrize("no_links", ["0", "1"])
def test_remove_deletes_only_the_downloads_that_are_named(hub, tmp_path, no_links):
    def run(*arguments):
        return hub.run(*arguments, HF_HUB_DISABLE_SYMLINKS=no_links)

    hub.repositories["acme/gguf"] = {"m-Q4_0.gguf": BONSAI, "m-Q8_0.gguf": LLAMA2}
    named = Path(run("pull", "acme/gguf", "--alias", "small").stdout.strip())
    other_type = Path(run("pull", "acme/gguf:Q8_0").stdout.strip())
    older = shutil.copytree(named.parent, named.parent.with_name("d" * 40), symlinks=True)
    (older / other_type.name).unlink()
    converted = Path(shutil.copy(LLAMA32, named.with_name("mine-Q5_0.gguf")))

    assert run("remove", "small", "-y").returncode == 0
    assert (named.exists(), other_type.exists()) == (False, True)
    assert "not downloaded" in run("remove", "small", "-y").stderr
    assert "not downloaded" in run("remove", "acme/gguf:Q5_0", "-y").stderr

    named.symlink_to(outside := Path(shutil.copy(BONSAI, tmp_path / "moved.gguf")))
    assert run("remove", "acme/gguf", "-y").returncode == 0
    assert list(named.parent.iterdir()) == [converted]
    assert outside.read_bytes() == (older / named.name).read_bytes() == BONSAI.read_bytes()
    blobs = [blob.name for blob in named.parents[2].glob("blobs/*")]
    assert digest(LLAMA2.read_bytes()) not in blobs


def test_the_index_names_the_shards(hub, tmp_path):
    shard = "model.safetensors-00001-of-00001.safetensors"
    (index := tmp_path / "index").write_text(json.dumps({"weight_map": {"lm_head.weight": shard}}))
    files = {file.name: file for file in QWEN35.iterdir()}
    files |= {shard: files.pop("model.safetensors"), "model.safetensors.index.json": index}
    copies = ("consolidated.safetensors", "model-00001-of-00001.safetensors")
    hub.repositories["acme/qwen"] = files | dict.fromkeys(copies, LLAMA2)
    request = ("--prompt-ids", "1,2,3", "-n", 4, "--temperature", 0)
    result = hub.run("run", "acme/qwen", *request)
    assert result.stdout == hub.run("run", QWEN35, *request).stdout != "", result.stderr
    assert downloads(hub) == set(files)
    (entry,) = json.loads(hub.run("list", "--json").stdout)
    assert entry["bytes"] == sum(file.stat().st_size for file in files.values())


@pytest.mark.parametrize("command", [["pull"], ["run", "-p", "hi"]])
def test_a_model_that_cannot_run_is_not_downloaded(hub, tmp_path, command):
    folder = shutil.copytree(QWEN2, tmp_path / "odd")
    edit_json(folder / "config.json", model_type="mamba")
    hub.repositories["acme/odd"] = {file.name: file for file in folder.iterdir()}
    result = hub.run(*command, "-w", "acme/odd")
    assert re.fullmatch("error: acme/odd has .*mamba.* not downloaded\n", result.stderr)
    assert (result.returncode, "model.safetensors" in downloads(hub)) == (1, False)
    if command[0] == "run":  # which can be told what the repository has wrong
        config = QWEN2 / "config.json"
        assert hub.run(*command, "-n", 1, "-w", "acme/odd", "--config", config).returncode == 0


@pytest.fixture
def check(hub, monkeypatch):
    """Checks a file or a folder from its headers, which take several requests."""
    monkeypatch.setattr(stand_in, "HEADER_SIZES", [64 << n for n in range(16)])
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)

    def check(path):
        files = {file.name: file for file in (path.iterdir() if path.is_dir() else [path])}
        hub.repositories["acme/m"] = dict(files)
        weights = [name for name in files if name.endswith((".gguf", ".safetensors"))]
        urls = {name: f"{hub.url}/acme/m/resolve/main/{name}" for name in weights}
        small = {name: file for name, file in files.items() if name not in weights}
        entry = "" if path.is_dir() else path.name
        stand_in.check_stand_in("acme/m", urls, small, lambda at: check_runnable(at / entry))

    return check


@pytest.mark.parametrize("model", [LLAMA2, LLAMA32, BONSAI, QWEN2, QWEN35, *CONFIGS])
def test_a_model_that_runs_passes_the_check(check, tmp_path, model):
    check(model if isinstance(model, Path) else write_folder(tmp_path / "m", model))


@pytest.mark.parametrize("arch", SMALL)
def test_a_gguf_of_each_architecture_passes_the_check(check, tmp_path, arch):
    check(write_model(tmp_path / "m.gguf", "Q8_0", SMALL[arch]))


def test_split_and_llama2c_files_are_checked_and_downloaded(hub, tmp_path):
    (folder := tmp_path / "files").mkdir()
    Tiny().gguf(folder / "m.gguf", split_max_tensors=8)
    Tiny().llama2c(folder / "stories.bin", 1)
    hub.repositories["acme/m"] = files = {file.name: file for file in folder.iterdir()}
    for name in ("acme/m", "acme/m:stories.bin"):
        assert hub.run("pull", name, "--quiet").stderr == ""
    previewed = {line.rsplit("/")[-1] for line in hub.requests if line.startswith("PART")}
    assert downloads(hub) == set(files) >= previewed > {"stories.bin", "m-00003-of-00003.gguf"}


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture mamba"),
        ({"tokenizer.ggml.model": "rwkv"}, {}, "rwkv"),
        ({}, {"blk.0.ffn_down.weight": None}, "lacks the tensor blk.0.ffn_down"),
        ({}, {"odd.weight": Tensor.of_floats("", np.ones(32, np.float32))}, "odd.weight"),
    ],
)
def test_a_header_tells_what_cannot_run(hub, check, tmp_path, keys, tensors, words, has_ranges):
    if tensors and not stand_in._makes_holes(tmp_path):
        pytest.skip("needs sparse files")
    hub.has_ranges = has_ranges
    with pytest.raises(RlxError, match=f"^acme/m.m.gguf .*{words}"):
        check(rewrite(LLAMA32, tmp_path / "m.gguf", keys, tensors))


def test_without_sparse_files_the_settings_are_still_checked(check, tmp_path, monkeypatch):
    monkeypatch.setattr(stand_in, "_makes_holes", lambda folder: False)
    check(LLAMA32)
    check(QWEN2)
    with pytest.raises(RlxError, match="mamba"):
        check(rewrite(LLAMA32, tmp_path / "m.gguf", {"general.architecture": "mamba"}))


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
    assert (offline.returncode, f"name {snapshot}" in offline.stderr) == (1, True)
    if name == "gguf":  # a type says which file is meant
        assert hub.run("pull", "acme/gguf:F16", HF_HUB_OFFLINE="1").returncode == 0
    assert (hub.run("pull", "-w", f"acme/{name}").returncode, downloads(hub)) == (0, {missing})


@pytest.mark.parametrize(
    ("why", "kind"),
    [
        ("Data processing error: CAS service error", HubUnreachableError),
        (f"IO Error: No space left on device (os error {DISK_FULL})", RlxError),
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
