"""Arguments, short flags, hints, help and completion."""

import json
import re
import subprocess

import pytest
from support import (
    BONSAI,
    LLAMA2,
    QWEN2,
    environment_with_the_command,
    link_or_copy,
    needs_bash,
    outcome,
    run_process,
)

from rlx_run.cli.main import COMMANDS

SHOW = ["--raw", "--show-prompt"]


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        ([BONSAI, "hi"], b"", "hi"),
        ([BONSAI, "Summarise"], b"a\r\nb\r\n", "Summarise\n\na\nb"),
        ([BONSAI], b"piped", "piped"),
        ([QWEN2, "-p", "hi"], b"unread", "hi"),
        (["-m", BONSAI, "hi"], b"more", "hi\n\nmore"),
        (["hi", "--model", BONSAI], b"", "hi"),
        ([BONSAI, "hi", "-f", "-"], b"once", "hi\n\nonce"),
        ([BONSAI, "--", "-5 degrees"], b"", "-5 degrees"),
        ([BONSAI, "-p", "-sys"], b"", "-sys"),
        ([BONSAI, "-qp", "-sys"], b"", "-sys"),
    ],
)
def test_the_model_and_the_prompt_as_arguments(cli, arguments, stdin, prompt):
    assert cli("run", *SHOW, *arguments, stdin=stdin).out == prompt + "\n"


def test_one_argument_beside_a_default_model(cli, monkeypatch, tmp_path):
    def ids(*arguments):
        return cli("tokenize", *arguments, stdin=b"").out

    link_or_copy(LLAMA2, blob := tmp_path / "sha256-0")
    own, other = ids(BONSAI, "hello"), ids(LLAMA2, "hello")
    monkeypatch.setenv("RLX_WEIGHTS", str(BONSAI))
    assert ids("hello") == own != other == ids(LLAMA2, "-p", "hello") == ids(blob, "-p", "hello")
    cli("run", "mistyped.gguf", stdin=b"hi").refused(1, "no such file", "mistyped.gguf")
    cli("run", "owner/name", *SHOW).refused(2, "a model or a prompt")
    cli("embed", BONSAI, LLAMA2).refused(2, "a file or a text")


def test_short_flags_are_the_long_ones(cli, tmp_path):
    (file := tmp_path / "f").write_text("text")
    short = ["-m", BONSAI, "-s", "S", "-t", 1, "-c", 40, "-f", file]
    long = ["-w", BONSAI, "--system", "S", "--threads", 1, "--max-seq", 40, "--prompt-file", file]
    result = cli("run", *short, "--json", "--ignore-eos").json
    assert outcome(result) == outcome(cli("run", *long, "--json", "--ignore-eos").json)
    assert len(result["prompt_token_ids"] + result["token_ids"]) == 40


def test_other_commands_take_the_model_as_an_argument(cli):
    assert cli("pull", BONSAI).out == f"{BONSAI}\n"
    assert cli("inspect", BONSAI, "--json").json["architecture"] == "qwen3"
    assert cli("bench", BONSAI, "--prompt-tokens", 2, "-n", 1, "--repeats", 1).status == 0
    assert cli("chat", BONSAI, "-n", 1, stdin=b"/bye\nunread").out == ""


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", BONSAI, "two", "words"], ["'words'", "quotes"]),
        (["run", "-w", BONSAI, "-p", "two", "words"], ["twice", "quotes"]),
        (["run", "-w", BONSAI, LLAMA2, "hi"], ["model is given twice"]),
        (["run", "Say hello"], ["no model"]),
        (["run", BONSAI], ["no prompt", "chat"]),
        (["chat", BONSAI, "hi"], ["extra argument"]),
        (["run", BONSAI, "-sys", "Be brief"], ["--system"]),
        (["run", BONSAI, "-seed", "1"], ["--seed"]),
        (["run", BONSAI, "hi", "--ctx-size=9"], ["--max-seq"]),
        (["run", BONSAI, "hi", "--max_tokens", "1"], ["--max-tokens"]),
        (["--show-completion", "zsh"], ["detects the shell"]),
        (["rm", "x"], ["rlx-run remove"]),
        (["--no-settings", "run", BONSAI, "hi"], ["after the command"]),
    ],
)
def test_wrong_usage_gets_a_hint(cli, arguments, words):
    cli(*arguments).refused(2, *words)


def test_a_near_miss_gets_a_hint(cli):
    cli("run", BONSAI, "hi", "--choice", "a,b").refused(2, "--choice a --choice b")
    assert "warning" not in cli("run", BONSAI, "hi", "--choice", "a,b", "--choice", "c").err
    assert "--temp" in cli("run", BONSAI, "hi", "-t", "0.7").err


def test_a_prompt_after_messages_is_one_more_turn(cli, tmp_path):
    turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (two := tmp_path / "two").write_text(json.dumps(turns))
    (three := tmp_path / "three").write_text(json.dumps([*turns, {"role": "user", "content": "c"}]))
    show = ["run", BONSAI, "--show-prompt", "--messages"]
    assert cli(*show, two, "-p", "c").out == cli(*show, two, "c").out == cli(*show, three).out != ""


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_examples_and_has_every_flag(cli, monkeypatch, name):
    monkeypatch.setenv("COLUMNS", "120")
    page = cli(name, "--help").out
    assert re.match(rf"Usage: .*\n\n.*\n\nExamples:\n  rlx-run {name}", page)
    assert all(flag in page for option in COMMANDS[name].flags for flag in option.opts)


def test_help_shows_the_defaults_that_a_command_uses(cli, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def default(command, flag):
        return re.search(rf"{flag}\b.*\[default: (.*)\]", cli(command, "-h").out)[1]

    assert (default("run", "--max-tokens"), default("chat", "--max-tokens")) == ("512", "4096")
    assert (default("chat", "--temperature")[:11], default("batch", "--seed")) == (
        "the model's",
        "0",
    )


def test_a_run_does_without_slow_imports():
    ran = run_process("run", BONSAI, "hi", "-n", 1, env={"PYTHONPROFILEIMPORTTIME": "1"}, text=True)
    assert ran.returncode == 0
    assert not re.search(r"\| +(rich|pydantic|asyncio|tomllib|huggingface_hub)$", ran.stderr, re.M)


@needs_bash
@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("be", ["bench"]),
        ("run --max-t", ["--max-tokens"]),
        ("run --kv-type q", ["q8"]),
        ("chat ti", ["tiny"]),
    ],
)
def test_completion_in_bash(cli, tmp_path, typed, offered):
    cli("pull", BONSAI, "--alias", "tiny")
    env = environment_with_the_command(tmp_path)
    script = f"""
        eval "$(_RLX_RUN_COMPLETE=source_bash rlx-run)"
        COMP_WORDS=(rlx-run {typed}) COMP_CWORD={len(typed.split())}
        _rlx_run_completion rlx-run
        echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], env=env, text=True).split() == offered
