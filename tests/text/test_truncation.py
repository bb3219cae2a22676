"""`--truncate`."""

import pytest
from support import BONSAI, LLAMA2

from rlx_run import Conversation, RlxError, load

TEXT = " ".join(f"w{number}é" for number in range(300))


@pytest.mark.parametrize("part", ["head", "tail", "middle"])
@pytest.mark.parametrize("flags", [[BONSAI, "-s", "Be brief."], [LLAMA2], [BONSAI, "--raw"]])
def test_that_part_goes_and_the_template_stays(cli, part, flags):
    show = ["run", *flags, "-p", TEXT, "--show-prompt", "--json"]
    whole, ran = cli(*show).json, cli(*show, "-c", 120, "-n", 20, "--truncate", part)
    before, after = whole["prompt"].split(TEXT)
    prompt, ids = ran.json["prompt"], ran.json["prompt_token_ids"]
    kept = prompt[len(before) : len(prompt) - len(after)]
    start = {"head": 0, "tail": len(kept), "middle": (len(kept) + 1) // 2}[part]
    assert prompt == before + TEXT[:start] + TEXT[len(TEXT) - len(kept) + start :] + after
    assert 96 <= len(ids) <= 100
    assert ran.json["truncated_tokens"] == len(whole["prompt_token_ids"]) - len(ids)
    assert f"{ran.json['truncated_tokens']:,} tokens were cut" in ran.err


def test_the_field_is_null_without_the_flag(cli):
    request = ["run", BONSAI, "hi", "-n", 1, "--json"]
    assert cli(*request).json["truncated_tokens"] is None
    assert cli(*request, "--truncate", "tail").json["truncated_tokens"] == 0


def test_ids_conversations_and_what_cannot_be_cut():
    runner = load(BONSAI, max_seq=100)
    result = runner.generate(list(range(200)), truncate="middle", max_tokens=50)
    assert (result.prompt_token_ids, result.truncated_tokens) == (
        [*range(25), *range(175, 200)],
        150,
    )
    turns = [("user", TEXT), ("assistant", "Yes"), ("user", "Why?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    for part, kept in (("head", "w299é"), ("tail", "w0é")):
        ids = runner.chat(messages, truncate=part, max_tokens=1).prompt_token_ids
        assert all(word in runner.tokenizer.decode(ids) for word in (kept, "Yes", "Why?"))
    many = [{"role": ("user", "assistant")[n % 2], "content": f"<{n}>"} for n in range(41)]
    ids = runner.chat(many, truncate="head", max_tokens=1).prompt_token_ids
    assert runner.tokenizer.decode(ids).count("<") > 2
    assert "<40>" in runner.tokenizer.decode(ids)
    assert runner.generate([1] * 75, truncate="tail").truncated_tokens == 0
    assert messages[0]["content"] == TEXT
    assert Conversation(runner, truncate="tail", max_tokens=1).reply(TEXT).truncated_tokens > 0
    with pytest.raises(RlxError, match="system message whole"):
        runner.chat([{"role": "system", "content": TEXT}, *messages], truncate="head")
