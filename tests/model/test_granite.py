"""The real Granite 4.0 350M against Transformers, and the files that other programs write."""

import math
from importlib import import_module

import numpy as np
import pytest
from random_models import SMALL, write_model
from support import GRANITE, ROOT, edit_json, outcome, rewrite
from support.folders import write_folder
from support.peers import digest, top5, transformers_logits

from rlx_run import load

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "Get the weather in a city", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
QUESTION = [{"role": "user", "content": "What is the weather in Oslo?"}]


@pytest.fixture(scope="module")
def runner(download):
    with load(download(GRANITE)) as loaded:
        yield loaded


def test_its_folder_and_our_gguf_match_transformers(cli, answer_of, download, runner, tmp_path):
    folder, text = download(GRANITE), (ROOT / "LICENSE").read_text()
    messages = [{"role": "user", "content": f"{text}\nWhich licence is this? 123456 é"}]
    result = runner.chat(messages, tools=TOOLS, max_tokens=8, logprobs=50, ignore_eos=True)

    def ask():
        tokenizer = import_module("transformers").AutoTokenizer.from_pretrained(folder)
        prompt = tokenizer.apply_chat_template(messages, TOOLS, add_generation_prompt=True)[
            "input_ids"
        ]
        rows = transformers_logits(folder, prompt + result.token_ids)[len(prompt) - 1 : -1]
        return {"prompt": digest(str(prompt).encode()), "tops": [top5(row.numpy()) for row in rows]}

    expected = answer_of(ask)
    assert digest(str(result.prompt_token_ids).encode()) == expected["prompt"]
    errors = [
        (abs({candidate.id: candidate.logprob for candidate in entry.top}[i] - logprob), logprob)
        for entry, top in zip(result.logprobs, expected["tops"], strict=True)
        for i, logprob in top
    ]
    # The F16 keys and values move the least likely tokens most.
    likely = max(error for error, logprob in errors if logprob > math.log(1e-6))
    print(f"largest difference: {likely:.4f}, and {max(errors)[0]:.4f} with the unlikely tokens")
    assert (likely < 0.02, max(errors)[0] < 0.05) == (True, True)
    path = tmp_path / "m.gguf"
    assert cli("convert", folder, "-o", path).status == 0
    with load(path) as converted:
        again = converted.chat(messages, tools=TOOLS, max_tokens=8, logprobs=50, ignore_eos=True)
    path.unlink()
    assert outcome(again) == outcome(result)


def test_it_calls_a_tool_and_reads_the_result(runner):
    first = runner.chat(QUESTION, tools=TOOLS)
    (call,) = first.tool_calls
    assert (call.name, call.arguments, first.text) == ("weather", {"city": "Oslo"}, "")
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
    assert "17" in runner.chat([*QUESTION, first.to_message(), result], tools=TOOLS).text


def test_the_keys_that_llama_cpps_converter_adds(cli, tmp_path):
    path = write_model(tmp_path / "m.gguf", "Q8_0", SMALL["granite"])
    keys = {"expert_count": 0, "expert_used_count": 0, "expert_shared_feed_forward_length": 512}
    keys |= {"ssm.state_size": 256, "ssm.conv_kernel": 4, "rope.scaling.finetuned": True}
    keys["attention.head_count_kv"] = np.array([2, 2], np.int32)
    theirs = rewrite(path, tmp_path / "theirs.gguf", {f"granite.{k}": v for k, v in keys.items()})
    assert np.array_equal(load(theirs).prefill([1, 2]), load(path).prefill([1, 2]))
    without = rewrite(path, tmp_path / "nope.gguf", {"granite.rope.scaling.finetuned": False})
    cli("run", without, "x").refused(1, "turns RoPE off")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_types": ["mamba", "attention", "mamba"]}, "mamba"),
        ({"layer_types": None}, "Mamba"),
        ({"position_embedding_type": "nope"}, "nope"),
        ({"position_embedding_type": None}, "without RoPE"),
        ({"num_local_experts": 4}, "num_local_experts"),
        ({"residual_multiplier": -1}, "out of range"),
    ],
)
def test_its_other_variants_are_refused(cli, tmp_path, changes, words):
    edit_json(write_folder(tmp_path / "m", "granite 4") / "config.json", **changes)
    cli("run", tmp_path / "m", "--prompt-ids", 1).refused(1, words)
