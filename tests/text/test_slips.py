"""Calls that models write wrongly. Each is repaired or stays text, and none gets wrong values."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from random_models import random_vocabulary, write_model
from support import BONSAI, rewrite
from support.chats import TOKENIZERS, prompt_for, script

from rlx_run import load
from rlx_run.checkpoint.base import string_table
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.reply import Reply
from rlx_run.text.tools.finder import CallFinder
from rlx_run.text.tools.formats import FORMATS

TEXT = {"type": "string"}
WRITE = {"name": "write", "parameters": {"properties": {"path": TEXT, "text": TEXT}}}
MEANT = {"path": "a.txt", "text": "one\ntwo"}
XML = (
    "<tool_call>\n<function=write>\n<parameter=path>\na.txt\n</parameter>\n"
    "<parameter=text>\none\ntwo\n</parameter>\n</function>\n</tool_call>"
)
JSON = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': MEANT})}\n</tool_call>"
TOKENIZER = TOKENIZERS[BONSAI]
END = min(TOKENIZER.end_ids)


def found_in(form, reply, size):
    finder, previews = CallFinder(FORMATS[form], {"write": WRITE}, [1]), []
    text, calls = "", []
    for end in range(size, len(reply) + size, size):
        more, made = finder.push(reply[end - size : end], end >= len(reply))
        text, calls = text + more, [*calls, *made]
        previews += filter(None, [finder.preview and finder.preview()])
    assert {call.name for call in calls} <= {"write"}
    return text, [call.arguments for call in calls], [start for _, start in previews]


@pytest.mark.parametrize("size", [1, 4, 999])
@pytest.mark.parametrize(
    ("form", "old", "new"),
    [
        ("xml", "a.txt\n</parameter>", "a.txt"),
        ("xml", "two\n</parameter>", "two"),
        ("xml", "\n</parameter>", ""),
        ("xml", "a.txt\n</parameter>", "a.txt\n</path>"),
        ("xml", "two\n</parameter>", "two</text>"),
        ("xml", "</parameter>\n", "</parameter>\n</parameter>\n"),
        ("xml", "<tool_call>\n", ""),
        ("xml", "\n</function>", ""),
        ("xml", "\n</tool_call>", ""),
        ("xml", "=write", "=Write"),
        ("xml", "=write", '="write"'),
        ("xml", "\n<param", "\n  <param"),
        ("tagged", "\\n", "\n"),
        ("tagged", '"}}', '",}}'),
        ("tagged", "}}", "}}}"),
        ("tagged", '"write"', '"functions.write"'),
        ("tagged", '"arguments"', '"args"'),
        ("tagged", "<tool_call>\n", ""),
    ],
)
def test_a_slip_with_one_meaning_is_repaired(form, old, new, size):
    slipped = (XML if form == "xml" else JSON).replace(old, new)
    text, calls, previews = found_in(form, f"I will write it.\n{slipped}", size)
    assert (text, calls) == ("I will write it.", [MEANT])
    assert all(json.dumps(MEANT).startswith(start) for start in previews)


@pytest.mark.parametrize(
    ("arguments", "meant"),
    [
        (r'{"text": "\d+ \w"}', {"text": r"\d+ \w"}),
        ('{"a": True, "b": [None, "True,]"]}', {"a": True, "b": [None, "True,]"]}),
        (r'{"path": "C:\new\path"}', None),
        (r'{"text": "it\'s"}', None),
        ('{"text": "echo "hi""}', None),
        (r'{"path": "\d+", "text": "\bword\b"}', None),
        ('{"path": "a", "path": "b"}', None),
        ('{}, "type": "dir"', None),
        ('"{} and more"', None),
        ('{}, "args": {"a": 1}', None),
    ],
)
def test_json_is_repaired_only_where_it_is_certain(arguments, meant):
    body = f'{{"name": "write", "arguments": {arguments}}}'
    for reply in (f"<tool_call>\n{body}\n</tool_call>", f"<tool_call>```json\n{body}\n```"):
        assert found_in("tagged", reply, 3)[:2] == (("", [meant]) if meant else (reply, []))


@pytest.mark.parametrize("size", [1, 999])
@pytest.mark.parametrize(
    "reply",
    [
        XML.replace("a.txt\n</parameter>\n<parameter=text>", "a.txt\n<parameter=mode>"),
        XML.replace("\n</parameter>\n<parameter=text>\n", " or <parameter=text> "),
        XML.replace("=text", "=path"),
        XML.replace("\n</parameter>\n<parameter=text>", " <parameter=text>"),
        *(
            XML.replace("two\n</parameter>", f"two\n{ending}")
            for ending in ("</param>", "</parameter", "</value>", "</parameter>\nDone.")
        ),
        XML.replace("one\ntwo", XML),
        XML.replace("</parameter>\n<parameter=text>", "</parameter>\nand\n<parameter=text>"),
        "A call looks like this:\n```\n" + XML[12:-13] + "\n```",
        "A call looks like this:\n" + JSON[12:-13],
        'People:\n{"name": "Ada"}\n{"name": "Bo"}\n',
    ],
)
def test_what_has_two_readings_is_not_delivered_with_either(reply, size):
    text, calls, _ = found_in("xml", reply, size)
    if reply.count("<tool_call>") == 1 or not calls:
        assert (text, calls) == (reply, [])
    else:  # the inner call is whole
        assert calls == [MEANT]


def test_an_example_before_a_call_is_no_call_and_a_closed_value_may_hold_tags():
    example = f"Not this:\n{JSON[12:-13]}".replace("a.txt", "b.txt")
    assert found_in("tagged", f"{example}\n{JSON}", 3)[:2] == (example, [MEANT])
    text = "<tool_call>\n</function>\n<a>"
    assert found_in("xml", XML.replace("one\ntwo", text), 3)[1] == [MEANT | {"text": text}]


def test_no_lost_cut_or_doubled_tags_give_wrong_arguments():
    rng, delivered = random.Random(0), 0
    for _ in range(1500):
        lines = XML.split("\n")
        for _ in range(rng.randint(1, 3)):
            at = rng.choice([at for at, line in enumerate(lines) if "/" in line or "_" in line])
            lines[at : at + 1] = rng.choice(
                [[], [lines[at]] * 2, [lines[at][: rng.randint(7, 11)]]]
            )
        calls = found_in("xml", "\n".join(lines), rng.choice([1, 5, 999]))[1]
        assert calls in ([], [MEANT]), lines
        delivered += len(calls)
    assert delivered > 500


@pytest.mark.parametrize(
    ("written", "reasoning", "text", "count"),
    [
        (f"<think>Hm.\n{JSON}", "Hm.", "", 1),
        (f"<think>Hm.\n{JSON}\n{JSON}\n</think>\n\n", "Hm.", "", 2),
        (f"<think>{JSON} No.\n{JSON}", f"{JSON} No.", "", 1),
        (f"<think>{JSON} No.</think>", f"{JSON} No.", "", 0),
        (f"<think>Maybe {JSON}</think>No need.", f"Maybe {JSON}", "No need.", 0),
        (f"<think>{JSON}</think>{JSON}", JSON, "", 1),
    ],
)
def test_a_call_in_the_reasoning_counts_if_it_ends_the_reply(
    monkeypatch, written, reasoning, text, count
):
    script(monkeypatch, runner := load(BONSAI), written)
    result = runner.chat([{"role": "user", "content": "Go"}], tools=[WRITE], chat_template="chatml")
    assert (result.reasoning, result.text) == (reasoning, text)
    assert [call.arguments for call in result.tool_calls] == [MEANT] * count
    assert result.finish_reason == ("tool_calls" if count else "stop")


def test_mistrals_reasoning_is_told_from_its_answer(monkeypatch, tmp_path):
    vocabulary = random_vocabulary(300)
    tokens = [token.decode() for token in vocabulary["tokenizer.ggml.tokens"]]
    types = vocabulary["tokenizer.ggml.token_type"]
    tokens[297:299], types[297:] = ("[THINK]", "[/THINK]"), 3
    keys = {"tokenizer.ggml.tokens": string_table(tokens), "tokenizer.ggml.token_type": types}
    runner = load(rewrite(write_model(tmp_path / "m.gguf", "Q4_0"), tmp_path / "x.gguf", keys))
    script(monkeypatch, runner, "[THINK]Perhaps 41[/THINK]42")
    result = runner.chat([{"role": "user", "content": "Go"}], chat_template="llama2")
    assert (result.reasoning, result.text) == ("Perhaps 41", "42")


@pytest.mark.parametrize(
    ("begun", "drawn", "second", "chosen"),
    [
        ('{"path": "a"', "}", "]", "}"),
        ('{"path": "a"', "]", "}", "}"),
        ('{"path": "a"}', None, "}", "}"),
        ('{"path": "a"}\n', "<", "}", "}"),
        ('{"path": ', "'", '"', '"'),
        ('{"path": "a', "\n", "b", "\n"),
        ('{"text": "echo "', "h", "}", "h"),
        ('{"path": "a}}\n</tool_call>', None, "<", None),
        ('{"path": "a"}}', None, "x", None),
    ],
)
def test_a_begun_call_takes_the_next_best_token_in_place_of_a_slip(begun, drawn, second, chosen):
    def id_of(character):
        return END if character is None else TOKENIZER.encode(character)[0]

    options = {"tools": [WRITE], "chat_template": "chatml"}
    reply = Reply(prompt_for("Go", **options), GenerationOptions(**options))
    for token_id in TOKENIZER.encode(f'<tool_call>\n{{"name": "write", "arguments": {begun}'):
        reply.push(token_id, is_last=False)
    logits = np.zeros(len(TOKENIZER), np.float32)
    logits[[id_of(drawn), id_of(second)]] = 9, 5
    assert reply.restrict(logits, lambda row: int(row.argmax())).argmax() == id_of(chosen)


@pytest.mark.parametrize(
    ("written", "may_end"),
    [("a", True), ("a\n</parameter>\n", False), ("a\n</parameter>\n</function>", True)],
)
def test_a_turn_cannot_end_between_the_values_of_an_xml_call(written, may_end):
    prompt = replace(prompt_for("Go", chat_template="chatml"), reply_format=FORMATS["xml"])
    reply, logits = Reply(prompt, GenerationOptions(tools=[WRITE])), np.zeros(END + 1, np.float32)
    logits[END] = 9
    for token_id in TOKENIZER.encode(f"<tool_call>\n<function=write>\n<parameter=path>\n{written}"):
        reply.push(token_id, is_last=False)
    assert (reply.restrict(logits, lambda row: int(row.argmax())).argmax() == END) == may_end
