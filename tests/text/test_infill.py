"""Filling in the middle, in the library, the command and three routes."""

from dataclasses import replace

import ollama
import openai
import pytest
from served import Served
from support import BONSAI, GRANITE
from support.server import in_this_process

from rlx_run import UsageError, load
from rlx_run.protocol.infill import InfillRequest, InfillResponse

PREFIX, SUFFIX = "def add(a, b):\n", "\n\nprint(add(1, 2))\n"


def test_the_real_granite_fills_in_the_middle(download, cli):
    weights, greedy = download(GRANITE), {"max_tokens": 20, "temperature": 0}
    with in_this_process(weights, greedy) as served:
        expected = served.runner.generate(
            f"<|fim_prefix|>{PREFIX}<|fim_suffix|>{SUFFIX}<|fim_middle|>", **greedy
        )
        assert "return a + b" in expected.text
        result = served.runner.generate(PREFIX, suffix=SUFFIX, **greedy)
        assert result.prompt_token_ids == expected.prompt_token_ids
        gpt = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
        body = {"input_prefix": PREFIX[:4], "prompt": PREFIX[4:], "input_suffix": SUFFIX}
        # The rest is as llama.vim sends it.
        body |= {"id_slot": 0, "input_extra": [], "samplers": ["infill"], "t_max_predict_ms": 250}
        infill = Served(None, served.url, None)
        assert {
            gpt.completions.create(model="m", prompt=PREFIX, suffix=SUFFIX).choices[0].text,
            ollama.Client(served.url).generate("m", PREFIX, suffix=SUFFIX).response,
            infill.call("/infill", body).json["content"],
        } == {expected.text}
        more = body | {"input_extra": [{"filename": "a.py", "text": "x = 1"}]}
        assert infill.call("/infill", more).json["tokens_evaluated"] > len(result.prompt_token_ids)

        spelled = served.runner.generate("<|fim_middle|>", suffix="<|fim_middle|>", max_tokens=0)
        assert spelled.prompt_token_ids.count(result.prompt_token_ids[-1]) == 1
    ran = cli("run", weights, "-p", PREFIX, "--suffix", SUFFIX, "-n", 20, "--json")
    assert ran.json["text"] == expected.text


def test_a_reply_ends_before_a_line_that_is_indented_less():
    result = replace(
        load(BONSAI).generate([1], max_tokens=1), text="a\n    b\n\n\t\t\t\tc\n  d\n    e"
    )
    response = InfillResponse("m", InfillRequest(n_indent=4)).whole([result])
    assert response["content"] == "a\n    b\n\n\t\t\t\tc"


def test_a_suffix_is_refused_where_it_would_be_lost(cli):
    cli("run", BONSAI, "a", "--suffix", "b").refused(2, "no tokens to fill in", "--suffix")
    cli("run", BONSAI, "a", "--suffix", "b", "--system", "c").refused(2, "--suffix", "--system")
    with pytest.raises(UsageError, match="plain text"):
        load(BONSAI).chat([{"role": "user", "content": "a"}], suffix="b")
