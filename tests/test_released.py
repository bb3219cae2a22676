"""What a release computed and stored is the same today. These only guard against change."""

import json
import math
import shutil
from dataclasses import dataclass, replace

import pytest
from released import (
    BITS,
    CASES,
    JOB_FLAGS,
    JOBS,
    RELEASED,
    SECOND,
    SECOND_JOBS,
    as_released,
    digests,
    write_encoder,
)
from support import BONSAI, SMOLLM2, edit_json

from rlx_run import Conversation, LlamaBaseConfig, load
from rlx_run.checkpoint import requantize
from rlx_run.jobs.rows import identity
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource


@pytest.mark.parametrize("case", CASES)
def test_a_released_request_keeps_its_bits(cli, request, monkeypatch, tmp_path, case):
    monkeypatch.setattr(requantize, "LOSSLESS", math.inf)  # One case is ruined by its rounding.

    def run(arguments, stdin):
        return cli(*arguments, stdin=stdin.encode()).out

    if CASES[case][0] == SMOLLM2:
        request.getfixturevalue("smollm2")
    assert digests(run, case, tmp_path) == json.loads(BITS.read_text())[case]


@pytest.mark.parametrize("release", [RELEASED, SECOND], ids=["0.1", "0.2"])
def test_a_released_chat_opens_whole(tmp_path, release):
    conversation = Conversation(load(BONSAI), max_tokens=2)
    conversation.load(release / "chat.json")
    conversation.save(tmp_path / "chat.json")
    assert (tmp_path / "chat.json").read_bytes() == (release / "chat.json").read_bytes()
    conversation.reply("More")
    assert (conversation.system, len(conversation.messages)) == ("Be brief.", 6)


@pytest.mark.parametrize("name", JOBS)
def test_a_released_job_resumes(cli, tmp_path, name):
    whole = (RELEASED / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    (output := tmp_path / f"{name}.jsonl").write_bytes(whole[0] + whole[1] + whole[2][:40])
    shutil.copy(RELEASED / f"{name}.jsonl.job", tmp_path)
    ran = cli("batch", "-w", JOBS[name], "-o", output, *JOB_FLAGS, "--resume")
    assert (ran.status, "after 2 from before" in ran.err) == (0, True), ran.err
    resumed = output.read_bytes().splitlines()
    assert [as_released(json.loads(line)) for line in resumed] == [
        as_released(json.loads(line)) for line in whole
    ]


@pytest.mark.parametrize("name", SECOND_JOBS)
def test_a_job_of_the_second_release_resumes(cli, tmp_path, name):
    begun = f"{name}.partial" if name.endswith(".npy") else name
    whole = (SECOND / begun).read_bytes()
    (tmp_path / begun).write_bytes(whole[:-20])
    shutil.copy(SECOND / f"{begun}.job", tmp_path)
    words = [write_encoder(tmp_path) if word == "ENCODER" else word for word in SECOND_JOBS[name]]
    ran = cli(*words, "-o", tmp_path / name, "--resume")
    assert (ran.status, "after 3 from before" in ran.err, "earlier" in ran.err) == (0, True, False)
    resumed, expected = ((folder / name).read_bytes() for folder in (tmp_path, SECOND))
    if name.endswith(".jsonl"):
        resumed, expected = (
            [as_released(json.loads(line)) for line in data.splitlines()]
            for data in (resumed, expected)
        )
    assert resumed == expected


def test_the_settings_of_the_second_release_open(cli):
    settings = ["--settings", SECOND / "config.toml", "--json"]
    assert cli("run", "spam.v2", "You won!", *settings).json["text"] == "no"
    values = cli("config", *settings).json["values"]
    assert {name: values[name]["value"] for name in ("speculate", "logit_bias", "tools")} == {
        "speculate": False,
        "logit_bias": {"70": 1.5, "71": -1.0},
        "tools": [{"name": "f"}],
    }
    values = cli("config", "--command", "serve", *settings).json["values"]
    assert (values["port"]["value"], values["api_key"]["value"]) == (9000, "(hidden)")


def test_a_new_field_of_the_config_changes_a_jobs_digest_only_when_it_is_set():
    @dataclass(frozen=True)
    class Later(LlamaBaseConfig):
        loops: int = 0

    def digest(config):
        source.config = config
        return identity.of_model(source, options)

    source = ModelSource(options := ModelOptions(weights=BONSAI))
    later = Later(**vars(source.config))
    released = json.loads((RELEASED / "gguf.jsonl.job").read_text())["model"]
    assert digest(later) == released != digest(replace(later, loops=8))


def test_a_job_whose_tokenizer_has_flags_resumes_from_a_released_note(cli, folder, tmp_path):
    request = ["batch", "-w", folder, "-o", tmp_path / "folder.jsonl", *JOB_FLAGS, "--resume"]
    for name in ("folder.jsonl", "folder.jsonl.job"):
        shutil.copy(RELEASED / name, tmp_path)
    edit_json(folder / "tokenizer_config.json", pad_token="<|im_end|>")  # which it did not read
    assert cli(*request).status == cli(*request[:-1], "--overwrite").status == 0
    edit_json(folder / "tokenizer_config.json", pad_token=None)
    cli(*request).refused(1, "different tokenizer")
