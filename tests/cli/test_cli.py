"""The command line as scripts meet it: flags, streams and exit statuses."""

import json
import os
import re
import signal
import subprocess

import pytest
from served import OWN_CONSOLE
from support import (
    BONSAI,
    COMMAND,
    LLAMA2,
    LLAMA32,
    QWEN2,
    TIERS,
    rewrite,
    run_process,
)
from support.processes import press_ctrl_c

from rlx_run import __version__, load
from rlx_run.cli.terminal import harmless

RUN = ["run", "-w", BONSAI]
ENDLESS = [*COMMAND, "run", "-w", str(LLAMA32), "-p", "x", "-n", "100000", "--ignore-eos"]
ENDLESS += ["--temperature", "2", "--seed", "1"]


@pytest.mark.parametrize(
    ("command", "model"),
    [("llama2", LLAMA2), ("llama32", LLAMA32), ("bonsai", BONSAI), ("run", QWEN2)],
)
def test_stdout_is_the_text_and_a_newline(cli, command, model):
    request = [command, "--weights", model, "--raw", "--prompt", "Once upon", "-n", 20]
    expected = load(model).generate("Once upon", max_tokens=20).text + "\n"
    streamed = cli(*request)
    assert (streamed.status, streamed.out) == (0, expected)
    assert re.fullmatch(r"loaded in .* cpu-\w+\n", streamed.err)
    assert vars(cli(*request, "--no-stream", "--quiet")) == {
        "status": 0,
        "out": expected,
        "err": "",
    }


def test_the_json_object(cli):
    result = cli(*RUN, "--prompt-ids", "1, 2,3", "-n", 2, "--json", "--logprobs", 3).json
    assert list(result) == [
        *("text", "reasoning", "tool_calls", "token_ids", "prompt_token_ids", "finish_reason"),
        *("seed", "cached_tokens", "backend", "logprobs", "timings", "prompt_logprobs"),
        *("choice_probabilities", "out_of_memory", "truncated_tokens", "choice_mass"),
    ]
    assert (result["prompt_token_ids"], result["finish_reason"]) == ([1, 2, 3], "length")
    assert list(result["timings"]) == [
        "load_s",
        "prefill_s",
        "decode_s",
        "drafted_tokens",
        "accepted_tokens",
    ]
    for token, entry in zip(result["token_ids"], result["logprobs"], strict=True):
        assert len(entry["top"]) == 3
        assert entry["top"][0] == {"id": token, "logprob": entry["logprob"], "token": None}
    assert cli(*RUN, "-p", "x", "-n", 1, "--json").json["logprobs"] is None


def test_log_probabilities_come_from_the_raw_distribution(cli):
    request = [*RUN, "-p", "x", "-n", 1, "--json", "--logprobs", 5]
    warped = cli(*request, "--temperature", 3, "--top-k", 2, "--repeat-penalty", 5).json
    assert warped["logprobs"][0]["top"] == cli(*request).json["logprobs"][0]["top"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        ([], b"piped\n", "piped"),
        ([], b"\xef\xbb\xbfa\r\nb\r\n\r\n", "a\nb\n"),
        (["-p", r"a\nb"], b"", r"a\nb"),
        (["-p", "Summarise", "--prompt-file", "-"], b"diff\n", "Summarise\n\ndiff"),
    ],
)
def test_where_the_prompt_comes_from(cli, arguments, stdin, prompt):
    assert cli(*RUN, "--raw", "--show-prompt", *arguments, stdin=stdin).out == prompt + "\n"


def test_prompt_and_message_files(cli, tmp_path):
    show, file = [*RUN, "--show-prompt"], tmp_path / "in"
    expected = cli(*show, "--system", "S", "-p", "é\nb").out
    assert expected.startswith("<|im_start|>system\nS<|im_end|>\n<|im_start|>user\né\nb<|im_end|>")
    file.write_bytes("é\r\nb\r\n".encode("utf-8-sig"))
    assert cli(*show, "--system", "S", "--prompt-file", file).out == expected
    file.write_bytes('[\r\n{"role": "user", "content": "é\\nb"}]\r\n'.encode("utf-8-sig"))
    assert cli(*show, "--system", "S", "--messages", file).out == expected
    file.write_bytes("é".encode("utf-16"))
    cli(*show, "--prompt-file", file).refused(1, file, "not UTF-8")
    file.write_text("[" * 100_000)
    cli(*show, "--messages", file).refused(1, file, "not valid JSON")


def test_only_raw_reads_control_tokens(cli):
    def ids(*flags):
        result = cli("run", "-w", LLAMA2, "-p", "<s>a</s>", "-n", 0, "--json", *flags).json
        return [i for i in result["prompt_token_ids"] if i < 3]

    assert (ids(), ids("--raw")) == ([1], [1, 2])


@pytest.mark.parametrize(
    ("arguments", "word"),
    [
        (["run", "-p", "x"], "--weights"),
        (RUN, "no prompt"),
        ([*RUN, "-p", ""], "empty"),
        (["fly"], "fly"),
        (["convert", "-w", BONSAI], "--output"),
        ([*RUN, "--prompt-ids", "1,x"], "--prompt-ids"),
        ([*RUN, "--prompt-ids", "1,,2"], "--prompt-ids"),
        *(
            ([*RUN, "-p", "x", *flags.split()], flags.split()[0])
            for flags in [
                *("--threads 0", "--threads many", "--max-tokens -1", "--temperature -1"),
                *("--temperature nan", "--top-p 0", "--top-p 1.5", "--top-k -1", "--min-p 2"),
                *("--repeat-penalty 0", "--seed -1", "--max-seq 0", "--prefill-chunk 0"),
                *("--quantize Q3", "--device tpu", "--format zip", "--date soon", "--colour"),
                *("--logprobs 5", "--prompt-ids 1", "--system s --raw", "--think --raw"),
            ]
        ),
    ],
)
def test_wrong_usage(cli, arguments, word):
    cli(*arguments).refused(2, word)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "-w", "absent.gguf", "-p", "x"], ["absent.gguf"]),
        (["llama32", "-w", BONSAI, "-p", "x"], [BONSAI, "qwen3", "llama", "rlx-run bonsai"]),
        ([*RUN, "--prompt-ids", "1,9999"], ["9999"]),
        ([*RUN, "--prompt-ids", "1,9999", "--show-prompt"], ["9999"]),
        ([*RUN, "--prompt-ids", "1,2,3", "--max-seq", 2], ["3 tokens", "holds 2"]),
        ([*RUN, "--prompt-file", "absent.txt"], ["absent.txt"]),
        ([*RUN, "-p", "x", "--chat-template", "vicuna"], ["vicuna", "chatml"]),
        (["run", "-w", LLAMA2, "-p", "x", "--system", "s"], ["no chat template"]),
    ],
)
def test_refusals(cli, arguments, words):
    cli(*arguments).refused(1, *words)


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        (["--top-p", 0.5], "--top-p has no effect"),
        (["--date", "today"], "--date has no effect"),
        (["--max-seq", 5000], "past the model's own 4096"),
        (["--max-seq", 30, "--ignore-eos"], "context is full"),
    ],
)
def test_nothing_is_ignored_in_silence(cli, flags, warning):
    result = cli(*RUN, "-p", "x", "-n", 30, *flags)
    assert result.status == 0
    assert re.search(f"^warning: .*{warning}", result.err)


def test_the_environment(cli, monkeypatch):
    monkeypatch.setenv("RLX_WEIGHTS", str(BONSAI))
    monkeypatch.setenv("RLX_DEVICE", "reference")
    request = ["bonsai", "-p", "x", "-n", 1, "--json"]
    assert cli(*request).json["backend"] == "reference"
    request += ["--device", "cpu"]
    assert cli(*request).json["backend"] == f"cpu-{TIERS[0]}"
    version = rf"rlx-run {__version__}, arithmetic 1, {TIERS[0]}(-bw|-vnni|-vbmi)?\n"
    assert re.fullmatch(version, cli("--version").out)
    monkeypatch.setenv("RLX_ISA", "avx2" if "neon" in TIERS else "neon")
    cli(*request).refused(1, "lacks")
    monkeypatch.setenv("RLX_ISA", "mmx")
    cli(*request).refused(2, "RLX_ISA")
    monkeypatch.setenv("RLX_THREADS", "0")
    cli(*request).refused(2, "threads")


def test_inspect(cli, tmp_path):
    report = cli("inspect", "-w", BONSAI, "--json").json
    assert (report["commands"], report["config"]["rope"]["scaling"]) == (["bonsai", "run"], "yarn")
    assert report["tensor_types"]["Q1_0"]["tensors"] == 1 + 2 * 7
    assert report["memory"]["kv_bytes_per_token"] == 2 * 2 * 2 * 64 * 2
    unpacked = cli("inspect", "-w", BONSAI, "--json", "--no-packed").json["memory"]
    assert unpacked["weights_bytes"] * 18 == report["memory"]["weights_bytes"] * 128 * 4
    assert "rlx-run llama32" in cli("inspect", "-w", LLAMA32).out
    unknown = rewrite(BONSAI, tmp_path / "m.gguf", {"general.architecture": "mamba"})
    assert re.search("cannot run .*architecture mamba", cli("inspect", "-w", unknown).out)


def test_bench(cli):
    request = ["bench", "-w", BONSAI, "--prompt-tokens", 40, "-n", 4, "--repeats", 1, "--profile"]
    report = cli(*request, "--depth", 33, "--parallel", 2, "--json").json
    assert min(report[key] for key in ("prefill_tok_s", "decode_tok_s", "read_gb_s")) > 0
    assert sum(report["profile"]["prefill"].values()) <= 40 / report["prefill_tok_s"]
    assert "decode attention" in cli(*request).out
    assert 0 < report["serial_share"]["decode"] < 1
    runs = cli(*request, "--threads", "1,3", "--json").json["runs"]
    assert [(run["threads"], run["tier"][:4]) for run in runs] == [
        (n, TIERS[0][:4]) for n in (1, 3)
    ]
    assert "3 threads" in cli(*request, "--threads", "1, 3").out
    cli(*request, "--threads", "1,0").refused(2, "--threads")
    cli(*request, "--depth", 4090).refused(1, "4130", "4096")


def test_peak_memory_is_not_that_of_the_parent_or_of_measuring_bandwidth():
    ballast = b"x" * 300_000_000
    sizes = ["--prompt-tokens", 1, "-n", 1, "--threads", "1,2"]
    first, second = json.loads(run_process("bench", "-w", BONSAI, *sizes, "--json").stdout)["runs"]
    assert 10_000_000 < first["peak_memory_bytes"] <= second["peak_memory_bytes"] < len(ballast)


def test_text_from_a_file_cannot_drive_the_terminal(cli, tmp_path):
    assert harmless("a\x1b[2J\x9b\tb\n") == "a\\x1b[2J\\x9b\tb\n"
    path = rewrite(BONSAI, tmp_path / "m.gguf", {"general.architecture": "\x1b]0;x\x07\nmore"})
    cli("run", "-w", path, "-p", "x").refused(1, "\\x1b]0;x\\x07 more")


def test_help_imports_nothing_heavy():
    result = run_process("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}, text=True)
    assert (result.returncode, "bonsai" in result.stdout) == (0, True)
    heavy = "numpy|rich|pydantic|gguf|huggingface_hub|hashlib"
    assert not re.search(rf"\| +({heavy})$", result.stderr, re.M)


def test_output_is_utf8_whatever_the_locale():
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONIOENCODING": "ascii"}
    result = run_process(*RUN, "--raw", "--show-prompt", input="é😀".encode(), env=env)
    assert result.stdout == "é😀\n".encode()


@pytest.mark.parametrize("waiting", [b"", b"a diff"])
def test_an_open_pipe_is_not_waited_for_nor_dropped_in_silence(waiting):
    reader, writer = os.pipe()
    os.write(writer, waiting)
    result = run_process(*RUN, "-p", "hi", "-n", 2, stdin=reader)
    os.close(reader)
    os.close(writer)
    assert result.returncode == 0
    assert (b"--prompt-file -" in result.stderr) == bool(waiting)
    assert b"\x1b" not in result.stderr


@pytest.mark.parametrize("status", [130, 141])
def test_an_interrupt_or_a_reader_that_leaves(status):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def default_interrupt():  # a shell has background jobs ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    own = {"creationflags": OWN_CONSOLE} if OWN_CONSOLE else {"preexec_fn": default_interrupt}
    with subprocess.Popen(ENDLESS, **own, **pipes) as process:
        process.stdout.read(1)
        press_ctrl_c(process) if status == 130 else process.stdout.close()
        assert (process.wait(60), process.stderr.read()) == (status, b"")


@pytest.mark.parametrize(
    "flag", ["-w", "--tokenizer", "--config", "--chat-template", "--prompt-file"]
)
def test_a_name_too_long_for_a_file(cli, flag):
    cli("run", "-w", BONSAI, "-p", "hi", flag, "a" * 300).refused(1, "aaaa")


def test_a_template_file_of_the_wrong_kind(cli, tmp_path):
    request = ["run", "-w", QWEN2, "-p", "hi", "--show-prompt"]
    (tmp_path / "t.txt").write_text("USER: {{ prompt }}")
    cli(*request, "--chat-template", tmp_path / "t.txt").refused(1, "messages")
    assert (
        cli(*request, "--chat-template", QWEN2 / "tokenizer_config.json").out == cli(*request).out
    )


def test_a_tilde_is_the_home_folder_in_any_path(cli, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "prompt").write_text("x")
    (tmp_path / "schema").write_text('{"const": 7}')
    assert cli(*RUN, "--prompt-file=~/prompt", "--schema=~/schema").out == "7\n"
    for flag in ("--weights", "--tokenizer", "--config", "--chat-template"):
        cli(*RUN, "-p", "x", f"{flag}=~/absent").refused(1, str(tmp_path / "absent"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")  # noqa: PTH110
@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["--version"]])
def test_help_on_a_full_disk(arguments):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        ran = subprocess.run([*COMMAND, *arguments], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr) == (
        1,
        "error: cannot write the output: No space left on device\n",
    )


def test_logprob_tokens_adds_each_tokens_text(cli):
    request = [*RUN, "-p", "hello", "--regex", "[a-z]{9}", "--json", "--logprobs", 2]
    result = cli(*request, "--prompt-logprobs", 0, "--logprob-tokens").json
    entries = [entry for entry in result["logprobs"] if entry["token"] != "<|im_end|>"]
    assert "".join(entry["token"] for entry in entries) == result["text"]
    assert "hello" in "".join(entry["token"] for entry in result["prompt_logprobs"])
    assert list(entries[0]["top"][0]) == ["id", "logprob", "token"]
    assert cli(*request).json["logprobs"][0]["token"] is None
