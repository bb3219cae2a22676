"""Conversations, in the library and in a terminal."""

import io
import json
import os
import re
import select
import signal
import subprocess
import sys

import pytest
from rich.console import Console
from support import BONSAI, COMMAND, LLAMA2, LLAMA32, needs_links, not_on_windows, rewrite

from rlx_run import Conversation, RlxError, load
from rlx_run.cli import chat_screen, terminal

CHAT = ["chat", "-w", LLAMA32, "-n", 8, "--temperature", 0]


def said(conversation, text):
    return "".join(token.text for token in conversation.say(text))


def test_each_turn_sees_the_ones_before():
    runner = load(LLAMA32)
    conversation = Conversation(runner, "S", max_tokens=8, temperature=0)
    first, second = said(conversation, "one"), said(conversation, "two")
    turns = [("system", "S"), ("user", "one"), ("assistant", first), ("user", "two")]
    assert conversation.last.cached_tokens > 20
    assert second == runner.chat([{"role": r, "content": c} for r, c in turns], max_tokens=8).text


def test_retry_replaces_the_last_reply_and_set_changes_the_next(cli, tmp_path):
    def saved(typed, *flags):
        ran = cli(*CHAT, *flags, stdin=f"{typed}\n/save {tmp_path / 'c'}\n/BYE\nunread".encode())
        assert ran.status == 0, ran.err
        return json.loads((tmp_path / "c").read_text())["messages"]

    sampled = saved("one", "--temperature", 2, "--seed", 1, "-n", 5)
    changes = "/set parameter temperature 2\n/set seed=1\n/set Max-Tokens 5"
    assert saved("one") != sampled == saved(f"one\n{changes}\n/retry")
    assert cli(*CHAT, stdin=b"/set max_tokens default\n/set max_tokens").out == "max_tokens  4096\n"
    for typed, words in (
        ("/retry", "no message"),
        ("/set top_q 1", "top_p"),
        ("/set top_p 2", "at most 1"),
    ):
        assert words in cli(*CHAT, stdin=typed.encode()).err


def test_setting_the_temperature_leaves_the_other_recommendations():
    conversation = Conversation(load(BONSAI))
    for temperature, top_k in ((0.2, 20), (0, 0), (None, 20)):
        conversation.set(temperature=temperature)
        assert conversation.options.top_k == top_k


@needs_links
def test_loading_keeps_the_system_message_and_saving_keeps_a_link(tmp_path):
    conversation, file = Conversation(load(LLAMA32), "S", max_tokens=2), tmp_path / "chat.json"
    file.write_text('[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]')
    conversation.load(file)
    assert conversation.reply("c").to_message() == conversation.messages[3]
    file.unlink()
    (link := tmp_path / "link").symlink_to(file)
    conversation.save(link)
    assert json.loads(file.read_text())["messages"][0] == {"role": "system", "content": "S"}


def test_it_samples_as_the_model_recommends(tmp_path):
    assert load(BONSAI).with_recommended({"top_k": 3}) == {
        "temperature": 0.5,
        "top_p": 0.85,
        "top_k": 3,
    }
    stated = load(rewrite(LLAMA32, tmp_path / "m.gguf", {"general.sampling.temp": 0.3}))
    assert stated.with_recommended({}) == {"temperature": 0.3}
    assert stated.with_recommended({"temperature": 0}) == {"temperature": 0}


def test_old_turns_leave_the_prompt_and_stay_in_the_record(caplog):
    runner = load(LLAMA32, max_seq=200)
    conversation = Conversation(runner, "SYSTEM", max_tokens=8, temperature=0)
    for turn in range(12):
        said(conversation, f"turn {turn}.")
    prompt = runner.tokenizer.decode(conversation.last.prompt_token_ids)
    assert ("SYSTEM" in prompt, "turn 0." in prompt, "turn 11." in prompt) == (True, False, True)
    assert "no longer sees" in caplog.text
    with pytest.raises(RlxError, match="context holds 200"):
        said(conversation, "x" * 300)
    assert len(conversation.messages) == 24


def test_commands(cli, tmp_path):
    saved, other = tmp_path / "a b.json", tmp_path / "notes.txt"
    whole = cli(*CHAT, "--system", "S", stdin=b"one\n//two\n").out
    first = cli(
        *CHAT, stdin=f"\ufeffzero\r\n/RESET\r\n\r\n/system S\r\none\r\n/save {saved}\r\n".encode()
    )
    second = cli(*CHAT, stdin=f"/load {saved}\n//two\n/exit\nthree".encode())
    assert (first.out + second.out).endswith(whole)
    content = json.loads(saved.read_text(encoding="utf-8"))
    assert (content["version"], [m["role"] for m in content["messages"]]) == (
        1,
        ["system", "user", "assistant"],
    )
    assert "one" in cli("run", "-w", LLAMA32, "--messages", saved, "--show-prompt").out

    other.write_text("precious")
    cli(*CHAT, stdin=f"/save {other}".encode()).refused(1, "no saved chat")
    saved.write_text(json.dumps(content | {"version": 2}))
    cli(*CHAT, stdin=f"/load {saved}".encode()).refused(1, "version 2")
    cli(*CHAT, stdin=b"/fly").refused(1, "/help")
    cli("chat", "-w", LLAMA2).refused(1, "--chat-template")


def test_a_reply_is_markdown_and_never_markup(monkeypatch):
    console = Console(file=io.StringIO(), width=80)
    monkeypatch.setattr(chat_screen, "Console", lambda: console)
    reply = "# Title\n\n**b** [red]x[/red] <div>y</div> \x1b[2J &#27;\n\n"
    reply += "```\na\n\nb\n```\n1. one\n\n2. two\n\n__init__\nend"
    chat_screen._show_markdown(iter(reply))
    shown = console.file.getvalue()
    assert "b [red]x[/red] <div>y</div> \\x1b[2J" in shown
    assert not re.search("[\x1b#*`]", shown)
    assert re.search(r"Title.* a\s+b\s+1 one\s+2 two\s+__init__ *\nend", shown, re.S)


def on_a_terminal(monkeypatch, texts):
    """All that is written while the reply is drawn. Without colours, it only moves the cursor."""
    screen = io.StringIO()
    console = Console(
        file=screen, width=80, height=24, force_terminal=True, color_system=None, _environ={}
    )
    monkeypatch.setattr(chat_screen, "Console", lambda: console)
    chat_screen._show_markdown(iter(texts))
    return re.sub(r"\r|\x1b\[(2K|1A|\?25[hl])", "", screen.getvalue())


@pytest.mark.parametrize(
    ("reply", "shown"),
    [
        ("<http://a.b/%1B%5D0;hello%07>", "http://a.b/%1B%5D0;hello%07"),
        ("<http://a.b/%C2%9B2J>", "http://a.b/%C2%9B2J"),
        ("[a](http://b/&#12;\x1b[2J)", "a (http://b/%0C"),
        ("![a](http://b/%1B)", "!a (http://b/%1B)"),
        ("a&#27;b&#x9b;c&#12;d&#13;e", "a\ufffdb\ufffdc\\x0cd\\re"),
        ("|a&#12;b|\n|-|\n|<c:%1B><dd:%1B>|", "a\\x0cb"),
        ("```\x1b\n\x1b[2J\n```", "\\x1b[2J"),
        ("a\udcc2\udc9bb", "a\\udcc2\\udc9bb"),
        ("see [1]\n\n[1]: http://a.b/source", "[1]: http://a.b/source"),
        (">" * 30 + " deep", "deep"),
        (f"|a|\n|-|\n|{'long' * 25}end|", "end"),
    ],
)
def test_no_markdown_becomes_an_escape_code_or_vanishes(monkeypatch, reply, shown):
    written = on_a_terminal(monkeypatch, [reply])
    assert shown in written
    assert written.replace("\n", "").isprintable()


def test_bytes_that_are_not_utf8_cannot_drive_the_terminal(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO()))
    monkeypatch.setattr(stdout, "isatty", lambda: True)
    terminal.write("\udcc2\udc9b2J")  # as bytes, the control sequence introducer in UTF-8
    assert stdout.buffer.getvalue() == rb"\udcc2\udc9b2J"


@pytest.mark.parametrize(
    ("start", "piece"),
    [("", "w{} "), ("```\n", "w{}\n\n"), ("", "- w{}\n"), ("|a|\n|-|\n", "|w{}|\n")],
    ids=["paragraph", "code", "list", "table"],
)
def test_a_long_block_is_drawn_in_a_small_share_of_the_time(monkeypatch, start, piece):
    """On a made-up clock, where a token takes 10 ms and parsing a character takes 0.1 ms."""
    clock, parse = {"tokens": 0.0, "parsing": 0.0}, chat_screen.markdown.parse

    def tokens():
        yield start
        for number in range(600):
            clock["tokens"] += 0.01
            yield piece.format(number)

    def slow_parse(parser, text):
        clock["parsing"] += 1e-4 * len(text)
        return parse(parser, text)

    monkeypatch.setattr(chat_screen.markdown, "parse", slow_parse)
    monkeypatch.setattr(chat_screen, "monotonic", lambda: sum(clock.values()))
    monkeypatch.setattr(chat_screen, "thread_time", lambda: clock["parsing"])
    written = on_a_terminal(monkeypatch, tokens())
    assert clock["parsing"] < clock["tokens"] / 4
    assert re.findall(r"w(\d+)", written)[-600:] == [str(number) for number in range(600)]


def test_the_end_of_a_block_taller_than_the_screen_is_in_view(monkeypatch):
    lines = "".join(f"line {number}\n" for number in range(100))
    assert on_a_terminal(monkeypatch, [f"```\n{lines}"]).count("line 99") >= 2


@not_on_windows("needs a POSIX terminal")
def test_in_a_terminal_ctrl_c_stops_a_reply_and_keeps_the_chat(tmp_path):
    import fcntl
    import termios

    ours, theirs = os.openpty()
    saved, screen = tmp_path / "chat.json", b""

    def own_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    def expect(pattern, keys=b""):
        nonlocal screen
        screen = b""
        while not re.search(pattern, screen, re.S):
            assert select.select([ours], [], [], 60)[0], screen
            screen += os.read(ours, 1 << 16)
        os.write(ours, keys)

    command = [*COMMAND, "chat", "-w", LLAMA32, "-n", "100000", "--logit-bias", "81=100"]
    ends = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    env = os.environ | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    with subprocess.Popen(
        command, **ends, env=env, start_new_session=True, preexec_fn=own_terminal
    ) as process:
        try:
            expect(b">", b"one\x1b\rtwo\r")
            expect(b"QQQ", b"\x03")
            expect(b"stopped.*>", f"/save {saved}\r".encode())
            expect(b"holds 2.*>", b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
    question, reply = json.loads(saved.read_text())["messages"]
    assert (question["content"], set(reply["content"])) == ("one\ntwo", {"Q"})
