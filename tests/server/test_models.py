"""Models by name, loaded on demand under one budget."""

import json
import random
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from random_models import SMALL, Shape, write_model
from served import serving, wait_for
from support import BONSAI, LLAMA2, LLAMA32, QWEN2, not_on_windows

from rlx_run import load
from rlx_run.backends.budget import BASE_BYTES
from rlx_run.options.loading import ModelOptions
from rlx_run.server.models.entry import entry_for
from rlx_run.server.models.flags import Setup

HELLO = [{"role": "user", "content": "Hello"}]


def complete(server, model, **fields):
    body = {"model": model, "prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0}
    return server.call("/v1/completions", body | fields)


def text_of(weights, **options):
    return load(weights).generate([1, 2, 3], **{"max_tokens": 4} | options).text


def loaded(server):
    return [model["name"] for model in server.call("/api/ps").json["models"]]


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Settings with two aliases, and a cache in which owner/tiny is downloaded."""
    repo, commit = tmp_path / "hub/models--owner--tiny", "a" * 40
    (repo / f"snapshots/{commit}").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(commit)
    shutil.copy(LLAMA2, repo / f"snapshots/{commit}/tiny.gguf")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:9")  # a download would be a 400, not a 404
    (settings := tmp_path / "config/rlx-run/config.toml").parent.mkdir(parents=True)
    settings.write_text(
        f"[models.short]\nweights = '{LLAMA32}'\nmax_tokens = 2\n"
        "[models.absent]\nweights = 'owner/absent'\n"
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    shutil.copy(LLAMA2, tmp_path / "folder/file.gguf")
    shutil.copytree(QWEN2, tmp_path / "folder/model")
    return settings


def test_a_name_gets_its_own_model_or_a_404(home):
    with serving("-w", BONSAI, "-w", QWEN2) as server:
        assert loaded(server) == [BONSAI.name]
        for name, answerer, weights in [
            ("", BONSAI.name, BONSAI),
            ("gpt-4o", BONSAI.name, BONSAI),
            (QWEN2.name.upper(), QWEN2.name, QWEN2),
            (str(QWEN2), QWEN2.name, QWEN2),
            ("Short:latest", "short", LLAMA32),
            ("owner/tiny:tiny.gguf", "owner/tiny:tiny.gguf", LLAMA2),
        ]:
            reply = complete(server, name).json
            assert (reply["model"], reply["choices"][0]["text"]) == (answerer, text_of(weights))
        assert complete(server, "short", max_tokens=None).json["usage"]["completion_tokens"] == 2
        paths = [
            "folder/file.gguf",
            "folder/model",
            str(LLAMA2),
            "../x",
            "owner/tiny:../../x",
            "a\\b",
        ]
        (reference := home.with_name("ref")).write_text("a" * 40)
        paths += [f"owner/tiny@{at}:tiny.gguf" for at in (reference, "../../../config/rlx-run/ref")]
        for name in ["owner/other", "owner/tiny:Q8_0", "absent", "a/" + "b" * 999, *paths]:
            answer = complete(server, name)
            assert (answer.status, answer.json["error"]["code"]) == (404, "model_not_found"), name
        listed = [model["id"] for model in server.call("/v1/models").json["data"]]
        assert listed == [BONSAI.name, QWEN2.name, "short", "owner/tiny:tiny.gguf"]

        home.write_text(f"[models.new]\nweights = '{LLAMA2}'\n")
        assert complete(server, "new").json["model"] == "new"
        wrong_kind = server.call("/v1/embeddings", {"model": "new", "input": "x"})
        assert (wrong_kind.status, "cannot embed" in wrong_kind.text) == (400, True)


def test_an_alias_on_the_command_line_keeps_its_settings_to_itself(home):
    name = "owner/tiny:tiny.gguf"
    home.write_text(
        f"[models.cut]\nweights = '{name}'\nmax_tokens = 1\nmax_memory_gb = 0.104\n"
        f"[models.label]\nweights = '{name}'\nchoice = ['a', 'b']\n"
    )
    with serving("cut") as server:
        replies = [complete(server, one, max_tokens=None).json for one in ("", name)]
        assert [(r["model"], r["usage"]["completion_tokens"]) for r in replies] == [
            ("cut", 1),
            (name, 16),
        ]
        assert loaded(server) == ["cut", name]
        assert "does not take choice" in complete(server, "label").headers["Rlx-Warning"]


def test_a_model_that_can_never_fit_unloads_no_other(home, tmp_path):
    large = write_model(tmp_path / "large.gguf", "Q4_0", Shape(hidden=1024, ffn=4096))
    home.write_text(f"[models.large]\nweights = '{large}'\npacked = false\n")
    with serving("-w", BONSAI, "--max-memory-gb", 0.15) as server:
        assert re.search(
            r"large needs 0\.2\d GB.*--max-memory-gb is 0.15", complete(server, "large").text
        )
        assert loaded(server) == [BONSAI.name]


@not_on_windows("a model that is in use cannot be replaced there")
def test_a_file_that_is_replaced_is_loaded_anew(home, tmp_path):
    home.write_text(f"[models.m]\nweights = '{shutil.copy(LLAMA2, tmp_path / 'm.gguf')}'\n")
    with serving() as server:
        assert complete(server, "m").json["choices"][0]["text"] == text_of(LLAMA2)
        Path(shutil.copy(LLAMA32, tmp_path / "new.gguf")).replace(tmp_path / "m.gguf")
        assert complete(server, "m").json["choices"][0]["text"] == text_of(LLAMA32)


def test_only_named_hides_the_others(home):
    with serving("-w", BONSAI, "--only-named") as server:
        names = ["gpt-4o", "short", "owner/tiny:tiny.gguf"]
        assert [complete(server, name).status for name in names] == [200, 404, 404]
        assert len(server.call("/v1/models").json["data"]) == 1


def test_with_no_model_it_serves_what_is_downloaded(home):
    with serving() as server:
        assert loaded(server) == []
        assert complete(server, "short").json["choices"][0]["text"] == text_of(LLAMA32)
        assert "no default model" in complete(server, "gpt-4o").text


def test_flags_reach_every_model_but_for_those_that_name_its_files(home, template):
    own = template("{% for m in messages %}{{ m.content }}{% endfor %}")
    sampling = {"temperature": 1.5, "seed": 3}
    flags = ["--temperature", 1.5, "--seed", 3, "--chat-template", own]
    with serving("-w", BONSAI, *flags) as server:
        for name, weights, options in [
            ("", BONSAI, {"chat_template": own}),
            ("short", LLAMA32, {}),
        ]:
            body = {"model": name, "messages": HELLO, "max_tokens": 5}
            expected = load(weights).chat(HELLO, max_tokens=5, **sampling, **options)
            reply = server.call("/v1/chat/completions", body)
            assert reply.json["choices"][0]["message"]["content"] == expected.text
        assert complete(server, "short", temperature=None).json["choices"][0]["text"] == text_of(
            LLAMA32, **sampling
        )


def test_a_model_that_fails_to_load_harms_no_other(home, tmp_path):
    with serving("-w", BONSAI, "-w", shutil.copy(LLAMA2, tmp_path / "m.gguf")) as server:
        (tmp_path / "m.gguf").write_bytes(b"GGUF")
        assert complete(server, "m.gguf").status == 400
        assert complete(server, "").status == server.call("/health").status == 200
        shutil.copy(LLAMA2, tmp_path / "m.gguf")
        assert complete(server, "m.gguf").json["choices"][0]["text"] == text_of(LLAMA2)


def budget_for(paths, spare_bytes):
    """For the two largest of these, and so many bytes of sequences."""
    sizes = [
        entry_for("", Setup(ModelOptions(weights=path), {})).card.loaded_bytes for path in paths
    ]
    return (sum(sorted(sizes)[-2:]) + 2 * BASE_BYTES + spare_bytes) / 1e9


def check_mixed_requests(paths, budget, count, longest):
    """Returns the server's metrics, and the most memory that it ever had."""
    rng, runners = random.Random(0), {path.name: load(path) for path in paths}
    prompts = [[rng.randrange(256) for _ in range(rng.randint(1, longest))] for _ in range(8)]
    cases = [(rng.choice([*runners]), rng.choice(prompts), rng.randrange(3)) for _ in range(count)]
    options = {"max_tokens": 6, "temperature": 1, "logprobs": 0, "ignore_eos": True}
    flags = [word for path in paths for word in ("-w", path)]
    with serving(*flags, "--max-memory-gb", budget, "--only-named") as server:

        def ask(case):
            name, prompt, seed = case
            reply = complete(server, name, prompt=prompt, seed=seed, **options).json
            assert len(loaded(server)) <= 2
            return reply["model"], reply["choices"][0]["logprobs"]["token_logprobs"]

        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(ask, cases))
        status = Path(f"/proc/{server.process.pid}/status")
        peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
        metrics = server.metrics()
    for (name, prompt, seed), answer in zip(cases, answers, strict=True):
        expected = runners[name].generate(prompt, seed=seed, **options).logprobs
        assert answer == (name, [entry.logprob for entry in expected])
    return metrics, peak and 1024 * int(peak[1])


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Each has another kind of memory."""
    folder = tmp_path_factory.mktemp("three")
    names = ("qwen3", "qwen35", "gemma3")
    return [write_model(folder / f"{name}.gguf", "Q4_0", SMALL[name]) for name in names]


def test_three_models_in_the_memory_of_two_give_their_own_bits(three):
    metrics, _ = check_mixed_requests(three, budget_for(three, 1_000_000), 150, 200)
    assert metrics["model_loads_total"] > 15
    assert metrics["generated_tokens_total"] == 150 * 6


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_models_stay_within_the_budget(tmp_path):
    shape = Shape(layers=12, hidden=1536, ffn=4096, head_dim=128, kv_heads=8)
    shapes = [replace(shape, arch=arch) for arch in ("llama", "qwen2", "qwen3")]
    paths = [write_model(tmp_path / f"{one.arch}.gguf", "Q8_0", one) for one in shapes]
    budget = budget_for(paths, 20_000_000)
    assert sum(path.stat().st_size for path in paths) > 1e9 * budget
    assert check_mixed_requests(paths, budget, 500, 40)[1] < 1e9 * budget


def test_a_request_waits_for_room_and_no_stream_is_cut(three):
    flags = [word for path in three for word in ("-w", path)]
    long = {"prompt": [1], "max_tokens": 8000, "ignore_eos": True, "stream": True, "temperature": 0}
    with (
        serving(*flags, "--max-memory-gb", budget_for(three, 30_000_000)) as server,
        ThreadPoolExecutor() as pool,
        server.open("/v1/completions", long | {"model": three[0].name}) as first,
        server.open("/v1/completions", long | {"model": three[1].name}) as second,
    ):
        waiting = pool.submit(complete, server, three[2].name)
        for _ in range(200):
            assert "error" not in json.loads(next(filter(bytes.strip, second))[6:])
        assert not waiting.done()
        first.close()
        assert waiting.result().json["choices"][0]["text"] == text_of(three[2])
        assert wait_for(lambda: loaded(server)) == [three[1].name, three[2].name]
        assert "error" not in json.loads(next(filter(bytes.strip, second))[6:])


def test_a_cache_that_shrinks_under_running_requests_changes_no_bit(three):
    for path in three:
        prompts, options = [[n] * 90 for n in range(6)], {"max_tokens": 30, "ignore_eos": True}
        runner, expected = load(path), [load(path).generate(one, **options) for one in prompts]
        streams = [runner.stream(one, **options) for one in prompts]
        for _ in range(8):
            runner.step()
        memory = runner.cache_memory
        size = memory.needed_for(120)
        assert memory.held > 2 * size
        memory.limit(size)
        assert memory.held <= 1.1 * size  # it counts other entries in whole pages
        assert [one.result().token_ids for one in streams] == [one.token_ids for one in expected]
        memory.limit(0)
        assert memory.held == 0
