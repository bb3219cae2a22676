"""No command writes over a file that it reads, and a file that changes crashes nothing."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from random_models import write_model
from served import serving
from support import BONSAI, LLAMA2, needs_modes, not_on_windows, overwrites_a_mapped_file

from rlx_run import RlxError
from rlx_run.files import replacing


@pytest.mark.parametrize(
    "victim", ["m.gguf", "schema.json", "t.jinja", "named.json", "link", "model/tokenizer.json"]
)
def test_batch_refuses_to_write_over_any_input(cli, folder, monkeypatch, victim):
    monkeypatch.chdir(home := folder.parent)
    shutil.copy(BONSAI, "m.gguf")
    texts = {"schema.json": '{"const": 1}', "named.json": '{"const": 2}'}
    texts |= {
        "t.jinja": "{{ messages }}",
        "in": json.dumps({"prompt": "x", "schema": "named.json"}),
    }
    for name, text in texts.items():
        (home / name).write_text(text)
    (home / "link").hardlink_to("m.gguf")
    before, weights = (home / victim).read_bytes(), "model" if "/" in victim else "m.gguf"
    request = ["batch", "-w", weights, "-i", "in", "--schema", "schema.json", "--overwrite"]
    cli(*request, "--chat-template", "t.jinja", "-o", victim).refused(
        1, Path(victim), "is the input"
    )
    assert (home / victim).read_bytes() == before


def test_nor_does_its_note_or_convert_or_chat(cli, tmp_path):
    model = shutil.copy(BONSAI, tmp_path / "out.job")
    request = ["batch", "-w", model, "-i", "-", "-o", tmp_path / "out"]
    cli(*request, stdin=b'{"prompt": "x"}').refused(1, "is the input")
    cli("convert", "-w", model, "-o", model, "--overwrite").refused(1, "is the input")
    cli("chat", "-w", model, "--history", model).refused(1, "is the input")
    assert model.read_bytes() == BONSAI.read_bytes()


@overwrites_a_mapped_file
@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_server_outlives_a_copy_over_its_weights(tmp_path, device):
    model, body = tmp_path / "m.gguf", {"messages": [{"role": "user", "content": "Once upon"}]}
    body |= {"temperature": 0, "max_tokens": 5, "regex": "[a-z ]+"}
    with serving(
        "-w", shutil.copy(LLAMA2, model), "--device", device, "--chat-template", "llama2"
    ) as server:
        before = server.call("/v1/chat/completions", body).json["choices"]
        for content in (b"", BONSAI.read_bytes()):
            model.write_bytes(content)
            assert server.call("/v1/chat/completions", body).json["choices"] == before


@overwrites_a_mapped_file
@pytest.mark.parametrize(
    ("change", "fails"),
    [
        ("path.write_bytes(b'')", True),
        ("path.write_bytes(path.read_bytes()[:-999] + bytes(999))", True),
        ("path.unlink(); path.write_bytes(b'new')", False),
    ],
)
def test_weights_that_stay_in_a_file_which_changes(tmp_path, change, fails):
    script = f"""
import pathlib, rlx_run
path = pathlib.Path({str(write_model(tmp_path / "m.gguf", "Q8_0"))!r})
runner = rlx_run.load(path, max_memory_gb=0.1006, prefill_chunk=8)
before = runner.prefill([1, 2])
{change}
try:
    print((runner.prefill([1, 2]) == before).all())
except rlx_run.RlxError as error:
    print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert ("was changed while in use" if fails else "True") in printed


@needs_modes
@pytest.mark.parametrize("mode", [0o600, 0o666])
def test_a_file_that_is_written_again_keeps_its_permissions(cli, tmp_path, mode):
    (link := tmp_path / "link.gguf").symlink_to(file := tmp_path / "m.gguf")
    file.touch()
    file.chmod(mode)
    if os.geteuid() == 0:
        os.chown(file, 1234, 5678)
    old = file.stat()
    assert cli("convert", BONSAI, "-o", link, "--overwrite").status == 0
    new = file.stat()
    assert (new.st_mode, new.st_uid, new.st_gid) == (old.st_mode, old.st_uid, old.st_gid)
    assert (link.is_symlink(), file.read_bytes()[:4]) == (True, b"GGUF")


@not_on_windows("needs a named pipe in a folder")
def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(RlxError, match="not a regular file"), replacing(pipe):
        pass
    assert pipe.is_fifo()
