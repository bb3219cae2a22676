"""What is alike on every system only because the code sees to it, and what Windows alone needs."""

import os
import shutil
import subprocess
import sys
import threading

import pytest
from served import OWN_CONSOLE, running, wait_for
from support import BONSAI, COMMAND, LLAMA2, run_process
from support.processes import freeze, press_ctrl_c
from support.requests import lines, records

from rlx_run import RlxError, files, load, machine
from rlx_run.files import reachable, replacing
from rlx_run.jobs.rows import output
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

windows_only = pytest.mark.skipif(sys.platform != "win32", reason="is about Windows")
ROWS = lines({"prompt": f"é {number}"} for number in range(300))
JOB = ["batch", BONSAI, "-n", 40, "--ignore-eos", "--threads", 1]


def test_errors_in_a_pipe_are_utf8_with_lf():
    ran = run_process("run", "absent-é😀.gguf", "-p", "x")
    assert ran.stderr == "error: no such file or folder: absent-é😀.gguf\n".encode()


def test_new_files_have_lf(cli, tmp_path):
    settings, chat, out = (tmp_path / name for name in ("s.toml", "chat.json", "out.jsonl"))
    assert cli("pull", BONSAI, "--alias", "a", "--settings", settings).status == 0
    assert cli("chat", BONSAI, "-n", 2, stdin=f"Hi\n/save {chat}\n".encode()).status == 0
    assert cli(*JOB, "-i", "-", "-o", out, "--limit", 2, stdin=ROWS).status == 0
    for path in (settings, chat, out, output.note_of(out)):
        assert (b"\n" in path.read_bytes(), b"\r" in path.read_bytes()) == (True, False)


def test_a_table_comes_through_a_real_pipe(cli, tmp_path):
    data, flags = b"text\r\na\x1ab\r\nc\r\n", ["--template", "{text}"]
    request = [*JOB, *flags, "--limit", 2, "-i", "-", "-o"]
    assert run_process(*request, tmp_path / "piped.csv", input=data).returncode == 0
    assert cli(*request, tmp_path / "direct.csv", stdin=data).status == 0
    assert (tmp_path / "piped.csv").read_bytes() == (tmp_path / "direct.csv").read_bytes()


def test_rows_stream_from_a_real_pipe_before_it_ends():
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    request = [*COMMAND, *map(str, [*JOB, "--limit", 1, "-i", "-", "-o", "-"])]
    with subprocess.Popen(request, **pipes) as process:
        process.stdin.write(ROWS[:1000])
        process.stdin.flush()
        assert process.wait(60) == 0
        assert len(records(process.stdout.read())) == 1


def test_a_silent_pipe_gets_a_note_and_is_then_read():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "run", BONSAI, "--raw", "--show-prompt"], **pipes) as process:
        assert b"waiting for stdin" in process.stderr.readline()
        assert process.communicate(b"late")[0] == b"late\n"


def test_a_running_job_keeps_others_out_and_lets_readers_in(cli, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(ROWS)
    job = [*JOB, "-i", source, "-o", out := tmp_path / "out.jsonl"]
    with subprocess.Popen([*COMMAND, *map(str, job)], stdin=subprocess.DEVNULL) as process:
        wait_for(lambda: out.exists() and b"\n" in out.read_bytes())
        freeze(process)
        try:
            before = out.read_bytes()
            for flag in ("--overwrite", "--retry-failed"):
                cli(*job, flag).refused(1, "another job")
            assert out.read_bytes() == before
        finally:
            process.kill()


@windows_only
def test_ctrl_c_stops_a_job_so_that_it_resumes(cli, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(ROWS)
    job = [*JOB, "-i", source, "-o", out := tmp_path / "out.jsonl", "-n", 400]
    pipes = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        [*COMMAND, *map(str, job)], creationflags=OWN_CONSOLE, **pipes
    ) as process:
        wait_for(lambda: out.exists() and out.stat().st_size)
        press_ctrl_c(process)
        assert (b"--resume" in process.stderr.read(), process.wait()) == (True, 130)
    assert 0 < len(records(out.read_bytes())) < 300


@windows_only
def test_ctrl_break_ends_a_server_cleanly(tmp_path):
    script = f"""
import pathlib, signal, threading, time, rlx_run.__main__
def press():
    while not pathlib.Path({str(tmp_path / "now")!r}).exists():
        time.sleep(0.05)
    signal.raise_signal(signal.SIGBREAK)
threading.Thread(target=press, daemon=True).start()
rlx_run.__main__.main()
"""
    with running(sys.executable, "-c", script, "serve", BONSAI) as server:
        (tmp_path / "now").touch()
        assert server.process.wait(60) == 0


def test_paths_longer_than_260_characters(cli, tmp_path):
    deep = tmp_path.joinpath(*["d" * 90] * 3)
    os.makedirs(reachable(str(deep)))  # noqa: PTH103
    assert cli("convert", BONSAI, "-o", deep / "m.gguf").status == 0
    request = ["run", deep / "m.gguf", "-p", "x" * 70, "-n", 1, "--json", "--cache-dir", deep]
    assert cli(*request).json["cached_tokens"] == 0 < cli(*request).json["cached_tokens"]
    job = [*JOB, "-i", "-", "-o", deep / "out.jsonl", "--limit", 2]
    assert cli(*job, stdin=ROWS).status == cli(*job, "--resume", stdin=ROWS).status == 0
    assert len(records(files.expanded(deep / "out.jsonl").read_bytes())) == 2


@windows_only
def test_only_a_long_name_is_respelled():
    long = "x" * 250
    assert reachable("short/../name") == "short/../name"
    assert reachable(f"C:/a/../{long}") == reachable(rf"\\?\C:\{long}") == rf"\\?\C:\{long}"
    assert reachable(rf"\\host\share\{long}") == rf"\\?\UNC\host\share\{long}"


def test_a_model_in_use_can_be_moved_away(tmp_path):
    runner = load(path := shutil.copy(BONSAI, tmp_path / "m.gguf"))
    before = runner.generate("x", max_tokens=4).text
    path.rename(tmp_path / "old.gguf")
    shutil.copy(LLAMA2, path)
    assert runner.generate("x", max_tokens=4).text == before


@windows_only
def test_a_model_cannot_be_edited_while_it_is_in_use(tmp_path):
    with load(path := shutil.copy(BONSAI, tmp_path / "m.gguf")) as runner:
        with pytest.raises(PermissionError):
            path.open("r+b")
        assert runner.generate("x", max_tokens=1).token_ids
    del runner
    path.write_bytes(b"free again")


@windows_only
def test_replacing_waits_for_a_reader_but_not_for_ever(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    reader = path.open("rb")
    with pytest.raises(RlxError, match="open in a program"), replacing(path) as draft:
        draft.write_bytes(b"lost")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]
    threading.Timer(0.3, reader.close).start()
    with replacing(path) as draft:
        draft.write_bytes(b"new")
    assert path.read_bytes() == b"new"


@windows_only
def test_only_the_disk_cache_reads_a_whole_model_to_know_it(monkeypatch):
    digests = []
    monkeypatch.setattr(
        "rlx_run.checkpoint.mapped._digest", lambda data: digests.append(len(data)) or b""
    )
    source = ModelSource(ModelOptions(weights=BONSAI))
    assert (bool(source.identity), digests) == (True, [])
    assert (bool(source.certain_identity), digests) == (True, [BONSAI.stat().st_size])


def test_the_deepest_inputs_that_get_no_trial_fit_the_stack():
    """A thread has only 2 MB of it on Windows."""
    script = """
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from rlx_run import RlxError
from rlx_run.text.chat import jinja, jinja_syntax
from rlx_run.text.grammar import compiler

def fit(make, has_trial):
    return make(next(n for n in range(1, 9999) if has_trial(make(n + 1))))

def name(n):
    return chr(97 + n // 26 % 26) + chr(97 + n % 26) + "_" * (n // 676)

def run():
    for make in (
        lambda n: "start: " + "(" * n + '"a"' + ")" * n,
        lambda n: "start: /" + "(" * n + "a" + ")" * n + "/",
        lambda n: "start:AA\\n" + "".join(f"{name(i)}:{name(i + 1)}\\n".upper() for i in range(n)),
        lambda n: "start:aa\\n" + "".join(f"{name(i)}:{name(i + 1)}\\n" for i in range(n)),
    ):
        compiler._started(fit(make, lambda text: len(text) > compiler.SMALL_CHARACTERS), False)
    for link in ("+1", ".a", "|e", "[0]", "()"):
        with suppress(RlxError):
            jinja.render(fit(lambda n: "{{x" + link * n + "}}", jinja_syntax.may_crash), "", {})

ThreadPoolExecutor().submit(run).result()
print("survived")
"""
    assert b"survived" in subprocess.check_output([sys.executable, "-c", script], timeout=60)


def test_free_memory_is_known():
    assert 1e8 < machine.usable_memory() < 1e14


@windows_only
def test_the_default_threads_are_the_fast_cores(monkeypatch):
    from rlx_run import windows

    assert len(windows.processors()) == os.cpu_count()
    fast = [windows.Processor((0, core), 1) for core in (0, 0, 2, 2, 4, 4)]
    slow = [windows.Processor((0, core), 0) for core in range(6, 14)]
    monkeypatch.setattr(windows, "processors", lambda: fast + slow)
    assert machine.usable_cores() == 3


@windows_only
def test_a_process_takes_the_limits_of_a_trial_and_its_affinity():
    script = """
import ctypes
from rlx_run import machine, windows
windows.limit_this_process(30, 1 << 30)
ctypes.WinDLL("kernel32").SetProcessAffinityMask(windows.THIS_PROCESS, 1)
print(machine.usable_cores())
"""
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [b"1"]


def test_a_timeout_that_means_never_fits_a_socket():
    script = """
import socket, rlx_run.checkpoint.hub.fetch
from huggingface_hub import constants
for seconds in (constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT):
    socket.socket().settimeout(seconds)
"""
    never = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), str(10**15))
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | never).returncode == 0
