"""The manual's examples run, and its links and flags exist."""

import re

import pytest
from support import ROOT, SMOLLM2

from rlx_run.cli.main import TOOLS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, request, monkeypatch, capsys):
    if SMOLLM2 in code:
        request.getfixturevalue("smollm2")
    monkeypatch.chdir(ROOT)
    exec(code, {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / name).read_text(), re.M)
        assert anchor in ["", *(heading.lower().replace(" ", "-") for heading in headings)]


def test_the_flags_in_the_manual_exist(cli):
    commands = [["run"], [], *([tool.__name__] for tool in TOOLS)]
    helps = "".join(cli(*command, "--help").out for command in commands)
    flags = re.compile(r"--[a-z][a-z-]+")
    assert set(flags.findall((ROOT / "docs/cli.md").read_text())) <= set(flags.findall(helps))
