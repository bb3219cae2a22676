"""The manual's examples run, and its links and flags exist."""

import os
import re
import shutil
import subprocess

import pytest
import yaml
from support import (
    CROSS_ENCODER,
    GRANITE,
    MINILM,
    ROOT,
    SMOLLM2,
    SMOLVLM,
    environment_with_the_command,
    needs_bash,
)

from rlx_run.cli.main import COMMANDS

HUB_MODEL = re.compile("|".join((SMOLLM2, SMOLVLM, MINILM, CROSS_ENCODER, GRANITE)))
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
]


SCRIPTS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES[1:]
    for number, code in enumerate(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S))
]
RECIPES = (ROOT / "docs" / "recipes.md").read_text("utf-8")
RECIPE_OUTPUTS = dict(
    re.findall(
        r"```sh\n((?:(?!```).)*)```\s*```text\n(.*?)```",
        RECIPES + (ROOT / "docs" / "eval.md").read_text("utf-8"),
        re.S,
    )
)


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, download, monkeypatch, capsys):
    for name in HUB_MODEL.findall(code):
        download(name)
    monkeypatch.chdir(ROOT)
    exec(code, {})
    assert capsys.readouterr().out


@needs_bash
@pytest.mark.parametrize("script", SCRIPTS)
def test_shell_examples_run(script, download, tmp_path):
    """Those that wait for a person, or need a file of the reader's, are marked `console`."""
    for name in HUB_MODEL.findall(script):
        download(name)
    for program in ("jq", "git"):
        if f"{program} " in script and not shutil.which(program):
            pytest.skip(f"needs {program}")
    for name in ("fixtures", "LICENSE"):
        (tmp_path / name).symlink_to(ROOT / name)
    ran = shell(script, tmp_path, "-eo", "pipefail")
    assert ran.returncode == 0, ran.stderr
    if shown := RECIPE_OUTPUTS.get(script):
        assert ran.stdout == shown


@needs_bash
def test_the_golden_file_recipe_fails_without_its_model(tmp_path):
    (recipe,) = (script for script in RECIPE_OUTPUTS if "golden.json" in script)
    ran = shell(recipe, tmp_path)
    assert (ran.returncode, "no such file" in ran.stderr) == (1, True)


@needs_bash
def test_the_workflow_recipe_passes_and_fails_with_its_mark(smollm2, tmp_path):
    workflow = yaml.safe_load(re.search(r"```yaml\n(.*?)```", RECIPES, re.S)[1])
    (script,) = (x["run"] for x in workflow["jobs"]["score"]["steps"] if "eval" in x.get("run", ""))
    script = f"MODEL={workflow['env']['MODEL']}\n{script}"
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    assert shell(script, tmp_path).returncode == 0
    assert shell(script.replace("Sentiment of:", "I hate it."), tmp_path).returncode == 5
    assert "<failure" in (tmp_path / "reports" / "junit.xml").read_text("utf-8")


def shell(script, folder, *flags):
    env = environment_with_the_command(folder) | {
        "GIT_CONFIG_GLOBAL": os.devnull,
        "PYTEST_ADDOPTS": "",
    }
    pipes = {"stdin": subprocess.DEVNULL, "capture_output": True, "errors": "replace"}
    return subprocess.run(["bash", *flags, "-c", script], cwd=folder, env=env, **pipes)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]+)#?([\w-]*)\)", page.read_text("utf-8")):
        text = (page.parent / name).read_text("utf-8", "replace").lower().replace("'", "")
        assert anchor in ["", *(h.replace(" ", "-") for h in re.findall(r"^#+ (.*)", text, re.M))]


def test_the_flags_in_the_manual_exist(cli):
    commands = [[], *([name] for name in COMMANDS)]
    helps = "".join(cli(*command, "--help").out for command in commands)
    flags = re.compile(r"--[a-z][a-z-]+")
    manual = "".join(page.read_text("utf-8") for page in PAGES if page.name != "performance.md")
    manual = re.sub(r"`pytest .*?`|git (diff|log|-c).*?(\||\n)|--amend|--no-deps", "", manual)
    opposites = {f for c in COMMANDS.values() for flag in c.flags for f in flag.secondary_opts}
    assert set(flags.findall(manual)) <= {*flags.findall(helps), *opposites}
