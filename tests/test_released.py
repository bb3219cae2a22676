"""What a release computed and stored is the same today. These only guard against change."""

import json
import shutil

import pytest
from released import BITS, CASES, JOB_FLAGS, JOBS, RELEASED, digests
from support import BONSAI, SMOLLM2, outcome

from rlx_run import Conversation, load


@pytest.mark.parametrize("case", CASES)
def test_a_released_request_keeps_its_bits(cli, request, tmp_path, case):
    def run(arguments, stdin):
        return cli(*arguments, stdin=stdin.encode()).out

    if CASES[case][0] == SMOLLM2:
        request.getfixturevalue("smollm2")
    assert digests(run, case, tmp_path) == json.loads(BITS.read_text())[case]


def test_a_released_chat_opens_whole(tmp_path):
    conversation = Conversation(load(BONSAI), max_tokens=2)
    conversation.load(RELEASED / "chat.json")
    conversation.save(tmp_path / "chat.json")
    assert (tmp_path / "chat.json").read_bytes() == (RELEASED / "chat.json").read_bytes()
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
    assert [outcome(json.loads(line)) for line in resumed] == [
        outcome(json.loads(line)) for line in whole
    ]
