"""The settings file, aliases and `config`."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import BONSAI, LLAMA2, needs_modes, outcome

from rlx_run import RlxError, load
from rlx_run.options.settings import Settings, default_path

TINY = f"[models.tiny]\nweights = '{BONSAI}'\n"


@pytest.fixture
def settings():
    def write(text, encoding="utf-8"):
        default_path().parent.mkdir(parents=True, exist_ok=True)
        default_path().write_bytes(text.encode(encoding))
        return default_path()

    return write


def test_the_order_is_flag_environment_alias_command_top_level(cli, settings, monkeypatch):
    def context(*flags):
        result = cli("run", "tiny", "--prompt-ids", 1, "--ignore-eos", "--json", *flags).json
        return 1 + len(result["token_ids"])

    for text, expected in [("", 5), ("[run]\nmax_seq = 6\n", 6), ("[chat]\nmax_seq = 6\n", 5)]:
        settings(f"max_seq = 5\n{text}{TINY}")
        assert context() == expected
    settings(f"max_seq = 5\n[run]\nmax_seq = 6\n{TINY}max_seq = 7")
    assert context() == 7
    monkeypatch.setenv("RLX_MAX_SEQ", "8")
    assert (context(), context("-c", 9)) == (8, 9)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("max_tokens = 3\r\n\r\nstop = 'never'\r\nthink = false\r\n", "utf-8-sig"),
        ("# mine\nMax-Tokens = '3'\nSTOP = ['never']\nno_think = true", "utf-8"),
        ("[Run]\n--max-tokens = 3\nthink = 'no'\n[models]\nother = 'a/b'", "utf-8"),
    ],
)
def test_settings_as_people_save_them(cli, settings, text, encoding):
    expected = outcome(cli("run", BONSAI, "hi", "-n", 3, "--no-think", "--json").json)
    settings(text, encoding)
    assert outcome(cli("run", BONSAI, "hi", "--json").json) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("max_token = 3", ["max_token", "did you mean max_tokens"]),
        ("[serv]\nport = 1", ["[serv]", "serve"]),
        ("[serve]\nschema = 'x'", ["schema", "[serve]"]),
        ("[models.other]\nthreads = 1", ["needs weights"]),
        ("[models.qwen3.5]\nweights = 'a'", ["needs quotes"]),
        ("yes = true", ["only as a flag"]),
        ("threads = 0", ["threads", "whole number"]),
        ("temp = 1\nTemperature = 1", ["twice"]),
        ('weights = "C:\\Users\\m.gguf"', ["not valid TOML", "line 1", "single quotes"]),
        ("stop = " + "[" * 5000, ["not valid TOML"]),
        ("#" * (2 << 20), ["limit"]),
        ("tool_choice = 'required'", ["needs --tools", "comes from"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_setting_is_refused_with_its_place(cli, settings, text, words):
    path = settings(text)
    cli("run", BONSAI, "hi").refused(2, path, *words)
    assert cli("run", BONSAI, "hi", "-n", 1, "--no-settings").status == 0


def test_which_file_is_read(cli, settings, tmp_path, monkeypatch):
    def tokens(*flags):
        return len(cli("run", BONSAI, "hi", "--ignore-eos", "--json", *flags).json["token_ids"])

    monkeypatch.chdir(tmp_path)
    for name, count in (("config.toml", 2), ("other.toml", 3)):
        (tmp_path / name).write_text(f"max_tokens = {count}")
    settings("max_tokens = 1")
    assert tokens() == 1
    monkeypatch.setenv("RLX_SETTINGS", "config.toml")
    assert (tokens(), tokens("--settings", "other.toml"), tokens("--no-settings")) == (2, 3, 512)
    cli("run", BONSAI, "hi", "--settings", "absent.toml").refused(1, "absent.toml")


def test_a_flag_overrides_the_settings_that_it_clashes_with(cli, settings):
    settings("system = 'S'\nthink = false\nregex = 'x'\njson = true")
    assert cli("run", BONSAI, "hi").json["text"] == "x"
    assert cli("run", BONSAI, "hi", "--raw", "--choice", "y", "--no-json").out == "y\n"


def test_a_relative_path_starts_at_the_settings_file(cli, settings):
    shutil.copy(BONSAI, settings("model = 'm.gguf'\ncache_dir = 'kept'").parent / "m.gguf")
    assert cli("run", "hi " * 40, "-n", 1).status == 0
    assert (default_path().parent / "kept").is_dir()


def test_an_alias_is_quiet_however_it_is_named(cli, settings):
    settings(f"{TINY}quiet = true")
    for model in (["tiny"], ["-w", "tiny"]):
        ran = cli("run", *model, "-p", "hi", "-n", 1)
        assert (ran.status, ran.err) == (0, "")
    assert "loaded in" in cli("run", "tiny", "hi", "-n", 1, "--no-quiet").err


def test_an_alias_may_build_on_another(cli, settings):
    settings(f"weights = 'Label'\n{TINY}system = 'S'\n[models.label]\nmodel = 'tiny'\nchoice = 'y'")
    assert cli("run", "hi").out == "y\n"
    assert "system\nS" in cli("run", "label", "hi", "--show-prompt").out
    assert "`chat` does not take choice" in cli("chat").err
    assert "did you mean tiny" in cli("run", "tinny", stdin=b"hi").err
    assert cli("pull", "label", "--alias", "copy").status == 0
    assert cli("run", "copy", "hi").out == "y\n"
    settings("[models]\na = 'b'\nb = 'a'")
    cli("run", "a", "hi").refused(1, "no such file")


def test_pull_adds_an_alias_and_keeps_the_rest_of_the_file(cli, settings, monkeypatch):
    monkeypatch.chdir(BONSAI.parent)
    assert cli("pull", BONSAI.name, "--alias", "one").status == 0
    path = settings(f"# Mine\n{default_path().read_text()}")
    before = path.read_text()
    for _ in range(2):
        assert cli("pull", LLAMA2, "--alias", "llama2.0").status == 0
    assert (
        path.read_text() == f'{before}\n[models."llama2.0"]\nweights = {json.dumps(str(LLAMA2))}\n'
    )
    cli("pull", LLAMA2, "--alias", "ONE").refused(1, "already", BONSAI)
    cli("pull", path, "--alias", "junk").refused(1, "no GGUF")
    cli("pull", LLAMA2, "--alias", "a]\nb").refused(2, "one word")
    monkeypatch.chdir(path.parent)
    assert cli("pull", "one").out == f"{BONSAI}\n"


@needs_modes
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_an_alias_is_added_to_the_file_as_it_is_by_then(tmp_path, end):
    (link := tmp_path / "link.toml").symlink_to(file := tmp_path / "real.toml")
    file.write_text("threads = 1\n")
    file.chmod(0o664)
    stale = [Settings.read(link) for _ in range(9)]
    file.write_bytes(edited := f"\ufeffthreads = 2{end}# An edit".encode())
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: stale[n].add_alias(f"m{n}", f"o/{n}"), range(8)))
    with pytest.raises(RlxError, match="already"):
        stale[8].add_alias("m0", "o/other")
    assert sorted(Settings.read(link).aliases) == [f"m{n}" for n in range(8)]
    assert (data := file.read_bytes()).startswith(edited)
    assert set(re.findall(r"\r?\n", data.decode())) == {end}
    assert (link.is_symlink(), file.stat().st_mode & 0o777) == (True, 0o664)


def test_each_file_of_tools_is_looked_for_beside_the_settings(settings):
    path = settings("tools = ['a.json', 'absent.json']")
    (beside := path.with_name("a.json")).touch()
    assert Settings.read(path).top["tools"].value == [str(beside), "absent.json"]


def test_config_says_where_each_value_came_from(cli, settings, monkeypatch):
    path = settings(f"threads = 3\nport = 1\n[serve]\napi_key = 'secret'\n{TINY}date = 2025-01-31")
    monkeypatch.setenv("RLX_MAX_SEQ", "64")
    report = cli("config", "tiny", "--json").json
    values = {name: tuple(entry.values()) for name, entry in report["values"].items()}
    assert report["settings"] == str(path)
    assert values["threads"] == (3, f"the top level of {path}")
    assert values["date"] == ("2025-01-31", f"[models.tiny] of {path}")
    assert (values["max_seq"], values["top_k"]) == ((64, "RLX_MAX_SEQ"), (0, "the default"))
    assert (values["port"][0], values["serve.api_key"][0]) == (1, "(hidden)")
    assert "secret" not in cli("config", "--command", "serve").out


def test_the_library_reads_settings_only_when_asked(settings, caplog):
    path = settings(f"port = 1\nmax_seq = 9\n{TINY}system = 'S'")
    with pytest.raises(RlxError, match="no such file"):
        load("tiny")
    assert load(BONSAI).max_seq == 4096
    assert (
        load("tiny", settings=True).max_seq,
        load("tiny", settings=path, max_seq=7).max_seq,
    ) == (9, 7)
    assert "does not take system" in caplog.text
