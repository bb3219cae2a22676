import io
import itertools
import json
import os
import shutil
import socket
import sys
from dataclasses import dataclass, replace

import pytest
from support import FIXTURES, IS_WINE, QWEN2, SHARED, SMOLLM2

import rlx_run
from rlx_run.checkpoint.locate import locate
from rlx_run.cli.main import run
from rlx_run.engine import sampling
from rlx_run.engine.draft_model.policy import Costs

ANSWERS = FIXTURES / "peers.json"

if IS_WINE:  # Anthropic's client sets these options if Python has them, and Wine refuses them.
    for option in ("TCP_KEEPINTVL", "TCP_KEEPCNT", "TCP_KEEPIDLE"):
        vars(socket).pop(option, None)


def pytest_addoption(parser):
    parser.addoption("--remake-peers", action="store_true", help="rewrite fixtures/peers.json")


@dataclass
class Ran:
    status: int
    out: str
    err: str

    @property
    def json(self):
        assert self.status == 0, self.err
        return json.loads(self.out)

    def refused(self, status, *words):
        """One `error:` line with these words, and nothing on stdout."""
        assert (self.status, self.out) == (status, ""), self.err
        assert self.err.startswith("error: ")
        assert self.err.count("\n") == 1
        for word in words:
            assert str(word) in self.err


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    for name in [name for name in os.environ if name.startswith("RLX_")]:
        monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def counted_seeds(monkeypatch):
    """A request with no seed samples the same on every run, so no test passes only by luck."""
    monkeypatch.setattr(sampling, "new_seed", itertools.count(1).__next__)


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs the command in this process, which is much quicker than starting one."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return call


@pytest.fixture
def answer_of(request):
    """What this test's function, which asks a peer, returned when the answers were last made."""

    def answer(ask):
        answers, name = json.loads(ANSWERS.read_text()), request.node.name
        if request.config.getoption("remake_peers"):
            answers[name] = ask()
            lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in sorted(answers.items()))
            ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return answers[name]

    return answer


@pytest.fixture
def folder(tmp_path):
    """A Hugging Face folder that a test may change."""
    return shutil.copytree(QWEN2, tmp_path / "model")


@pytest.fixture
def template(tmp_path):
    def write(source):
        (tmp_path / "t.jinja").write_text(source)
        return tmp_path / "t.jinja"

    return write


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the clients extra")
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture(scope="session")
def download():
    def folder_of(name):
        try:
            return locate(name)
        except rlx_run.HubUnreachableError as error:
            pytest.skip(f"needs the network: {error}")

    return folder_of


@pytest.fixture(scope="session")
def smollm2(download):
    return download(SMOLLM2)


@pytest.fixture(scope="session")
def shaped_model():
    """Makes a file with a published model's shape and vocabulary, and few layers."""
    if not SHARED.is_dir():
        pytest.skip("needs ../shared")
    sys.path.insert(0, str(SHARED / "tools"))
    import make_model

    def make(path, shape, recipe, layers=2, **more):
        sizes = replace(make_model.SHAPES[shape], layers=layers)
        make_model.write(path, shape, sizes, recipe, 0, **more)
        return path

    return make


@pytest.fixture
def free_guesses(monkeypatch):
    """So that no test depends on how long a step took."""
    monkeypatch.setattr(Costs, "pays_to_propose", lambda self, chance: chance > 0.1)
    monkeypatch.setattr(Costs, "pays_to_check", lambda self, chance: True)
