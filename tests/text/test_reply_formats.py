"""Harmony and Gemma 4's format: their reasoning, their calls, and their tokens."""

import json
import random
from functools import partial

import jsonschema
import numpy as np
import pytest
import tokenizers
from random_models import Shape, random_vocabulary, write_model
from support import rewrite
from support.chats import script
from support.folders import write_folder

from rlx_run import load
from rlx_run.checkpoint.base import string_table
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.rendering import chat_prompt
from rlx_run.text.tools.formats import FORMATS

TAGS = {
    "harmony": "<|start|> <|end|> <|message|> <|channel|> <|constrain|> <|return|> <|call|>",
    "gemma": """<|turn> <turn|> <|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|think|>
        <|tool_response> <tool_response|>""",
}
TEMPLATES = {
    "harmony": """<|start|>system<|message|>Reasoning: {{ reasoning_effort or 'medium' }}
{{- tools | tojson if tools }}<|end|>{% for m in messages %}
{%- if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}{% for call in m.tool_calls or [] -%}
<|start|>assistant to=functions.{{ call.function.name }}<|call|>
{%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endfor %}
{%- endfor %}{{ '<|start|>assistant' if add_generation_prompt }}""",
    "gemma": """{{ '<|think|>' if enable_thinking }}{{ tools | tojson if tools }}
{%- for m in messages %}{{ '<|turn>' + m.role + ' ' + m.content }}
{%- for call in m.tool_calls or [] %}{{ '<|tool_call>call:' + call.function.name }}
{%- endfor %}<turn|>{% endfor %}<|turn>model
{{ '<|channel>thought\n<channel|>' if not enable_thinking }}""",
}
PLACE = {"type": "object", "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}}}
PROPERTIES = {"city": {"type": "string", "maxLength": 9}, "unit": {"enum": ["C", 'F"']}}
PROPERTIES |= {"is hot": {"type": "boolean"}, "at": PLACE | {"required": ["x"]}}
WEATHER = {"name": "weather", "description": "Tells it."}
WEATHER["parameters"] = {"type": "object", "properties": PROPERTIES, "required": ["city", "unit"]}
ASKED = [{"role": "user", "content": "Hi"}]
NEXT, FINAL = "<|end|><|start|>assistant", "<|channel|>final<|message|>"
THOUGHT = f"<|channel|>analysis<|message|>Hm.{NEXT}"
OSLO, Q = '{"city": "Oslo"}', '<|"|>'


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    made, folder = {}, tmp_path_factory.mktemp("formats")
    path = write_model(folder / "m.gguf", "Q8_0", Shape(layers=1))
    for name, tags in TAGS.items():
        keys = random_vocabulary(300 - len(tags.split()))
        tokens = [*map(bytes.decode, keys["tokenizer.ggml.tokens"]), *tags.split()]
        types = np.append(keys["tokenizer.ggml.token_type"], [4] * len(tags.split()))
        keys |= {
            "tokenizer.ggml.tokens": string_table(tokens),
            "tokenizer.chat_template": TEMPLATES[name],
        }
        keys["tokenizer.ggml.token_type"] = types.astype(np.int32)
        made[name] = load(rewrite(path, folder / f"{name}.gguf", keys))
    return made


@pytest.mark.parametrize(
    ("form", "written", "reasoning", "text", "calls"),
    [
        ("harmony", f"{THOUGHT}{FINAL}Yes<|return|>", "Hm.", "Yes", []),
        ("harmony", f"{FINAL}Yes<|return|>", "", "Yes", []),
        (
            "harmony",
            f"{THOUGHT}<|channel|>final <|constrain|>json<|message|>{{}}<|return|>",
            "Hm.",
            "{}",
            [],
        ),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait{NEXT}{FINAL}Yes<|return|>",
            "",
            "Wait\n\nYes",
            [],
        ),
        *(
            (
                "harmony",
                f"{THOUGHT}{header}<|message|>{OSLO}<|call|>",
                "Hm.",
                "",
                [{"city": "Oslo"}],
            )
            for header in (
                "<|channel|>commentary to=functions.weather <|constrain|>json",
                "<|channel|>commentary to=functions.weather<|constrain|>json",
                "<|channel|>commentary to=functions.weather<|channel|>commentary",
                " to=functions.weather<|channel|>commentary json",
                "<|channel|>analysis to=functions.weather code",
                "<|channel|>commentary to=weather",
            )
        ),
        (
            "harmony",
            f"<|channel|>commentary<|message|>Wait{NEXT} to=functions.weather<|message|>{OSLO}",
            "",
            "Wait",
            [{"city": "Oslo"}],
        ),
        ("harmony", f"{THOUGHT}<|channel|>final Yes<|return|>", "Hm.", "Yes", []),
        ("harmony", f"<|channel|>??{NEXT}{THOUGHT}{FINAL}Yes<|return|>", "Hm.", "Yes", []),
        ("harmony", f"<|channel|>commentary to=assistant{FINAL}Yes<|return|>", "", "Yes", []),
        ("harmony", "<|channel|>analysis to=python<|message|>1+1<|call|>", "1+1", "", []),
        ("gemma", "Yes<|channel>thought\nHm.<channel|>!<turn|>", "Hm.", "Yes!", []),
        (
            "gemma",
            f"<|channel>thought\nHm.<channel|>call:weather{{city:{Q}Oslo{Q}}}",
            "Hm.",
            "",
            [{"city": "Oslo"}],
        ),
        ("gemma", "call:weather{at:1}", "", "call:weather{at:1}", []),
        ("gemma", "<|channel>thought\nHm.<channel|>Yes<turn|>", "Hm.", "Yes", []),
        ("gemma", "<|channel>thought\n<channel|>thought<turn|>", "", "thought", []),
        *(
            (
                "gemma",
                f"<|tool_call>call:weather{body}<tool_call|><|tool_response>",
                "",
                "",
                [meant],
            )
            for body, meant in (
                ("{}", {}),
                (f"(city:{Q}Oslo{Q})", {"city": "Oslo"}),
                (
                    f'{{city:{Q}a:"b",\n{{c:\\n}}{Q},is hot:true}}',
                    {"city": 'a:"b",\n{c:\\n}', "is hot": True},
                ),
                (
                    f"{{at:{{x:-1.5e2, y:[{Q}{Q},None,{{z:null}}]}}}}",
                    {"at": {"x": -150, "y": ["", None, {"z": None}]}},
                ),
                (f"{{{Q}city{Q}:{Q}Oslo{Q}}}", {"city": "Oslo"}),
                ('{"city": "a, b: c"}', {"city": "a, b: c"}),
            )
        ),
        (
            "gemma",
            "Wait" + "<|tool_call>call:weather{at:1}<tool_call|>" * 2,
            "",
            "Wait",
            [{"at": 1}] * 2,
        ),
    ],
)
def test_a_reply_is_read_as_it_was_meant(
    runners, monkeypatch, form, written, reasoning, text, calls
):
    script(monkeypatch, runners[form], written)
    result = runners[form].generate(ASKED, tools=[WEATHER], max_tokens=300)
    assert (result.reasoning or "", result.text) == (reasoning, text)
    assert [call.arguments for call in result.tool_calls] == calls


@pytest.mark.parametrize("think", [None, True, False])
@pytest.mark.parametrize("form", TAGS)
def test_noise_keeps_to_each_constraint(runners, form, think):
    for seed in range(3):
        options = {"think": think, "think_budget": 3 if think else None, "max_tokens": 400}
        ask = partial(runners[form].generate, ASKED, seed=seed, temperature=1, **options)
        assert (
            0
            <= json.loads(ask(schema=PROPERTIES["at"] | {"additionalProperties": False}).text)["x"]
            <= 9
        )
        assert ask(choice=["yes", "no"]).text in ("yes", "no")
        (call,) = ask(tools=[WEATHER], tool_choice="weather").tool_calls
        jsonschema.validate(call.arguments, WEATHER["parameters"])


@pytest.mark.parametrize("written", ["Yes", "call"])
@pytest.mark.parametrize("form", TAGS)
def test_a_strict_tool_is_optional(runners, monkeypatch, form, written):
    call = {
        "harmony": "<|channel|>commentary to=functions.weather <|constrain|>json<|message|>"
        '{"city": "Oslo", "unit": "C"}',
        "gemma": f"<|tool_call>call:weather{{city:{Q}Oslo{Q},unit:{Q}C{Q}}}<tool_call|>",
    }[form]
    start = f"Hm.{NEXT}{FINAL * (written == 'Yes')}" if form == "harmony" else ""
    script(monkeypatch, runners[form], start + written.replace("call", call))
    result = runners[form].generate(ASKED, tools=[WEATHER | {"strict": True}], max_tokens=300)
    expected = ("Yes", []) if written == "Yes" else ("", [{"city": "Oslo", "unit": "C"}])
    assert (result.text, [one.arguments for one in result.tool_calls]) == expected


def test_harmony_is_told_the_effort_and_sees_its_earlier_reasoning(runners):
    def prompt(messages=ASKED, **options):
        return chat_prompt(
            runners["harmony"].tokenizer, messages, GenerationOptions(**options)
        ).text

    assert "Reasoning: medium" in prompt()
    assert "Reasoning: high" in prompt(reasoning_effort="high")
    assert prompt(think=False).endswith(FINAL)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "1", "content": "Cold"}
    assert "analysis<|message|>Hm." in prompt([*ASKED, turn, result], tools=[WEATHER])


def test_an_effort_asks_for_reasoning(runners):
    options = GenerationOptions(reasoning_effort="high", choice=["a", "b"])
    harmony, gemma = (chat_prompt(runners[form].tokenizer, ASKED, options).text for form in TAGS)
    assert (harmony.endswith("analysis<|message|>"), gemma.startswith("<|think|>")) == (True, True)


def test_harmony_keeps_its_own_header_from_stop_strings_and_invents_no_turn(runners, monkeypatch):
    runner = runners["harmony"]
    script(monkeypatch, runner, f" to=functions.weather<|message|>{OSLO}<|call|>")
    assert len(runner.generate(ASKED, tools=[WEATHER], stop=".", max_tokens=99).tool_calls) == 1
    script(monkeypatch, runner, f"{FINAL}Yes<|end|><|start|>user<|message|>More?")
    assert runner.generate(ASKED, max_tokens=99).text == "Yes"


def test_what_the_published_templates_cannot_take_is_mended():
    harmony, gemma = FORMATS["harmony"], FORMATS["gemma"]
    tool = {"name": "f", "parameters": {"properties": {"n": {"enum": [1, 2], "default": 1}}}}
    declared = harmony.as_declared(tool)["function"]
    assert (declared["description"], declared["parameters"]["properties"]["n"]["default"]) == (
        "",
        "1",
    )
    calls = [{"function": {"name": name}} for name in "fg"]
    turn = {"role": "assistant", "content": "Wait", "reasoning_content": "Hm.", "tool_calls": calls}
    (mended,) = harmony.as_history([turn])
    assert (mended["thinking"], mended["content"]) == ("Hm.\nWait", "")
    mended, *results = gemma.as_history([turn, {"role": "tool", "name": "g"}, {"role": "tool"}])
    names = {call["id"]: call["function"]["name"] for call in mended["tool_calls"]}
    assert [names[result["tool_call_id"]] for result in results] == ["g", "f"]
    rendered = "a<turn|>\n<|turn>model\nWait<turn|>\n"
    assert gemma.finished(rendered, GenerationOptions(), None) == rendered.removesuffix("<turn|>\n")


def test_a_budget_ends_harmonys_reasoning_for_good(runners, monkeypatch):
    script(monkeypatch, runners["harmony"], f"{THOUGHT.replace(NEXT, 'x' * 99)}")
    result = runners["harmony"].generate(ASKED, think_budget=2, max_tokens=40)
    assert (result.reasoning, set(result.text)) == ("Hm", {"x"})


@pytest.mark.parametrize("form", TAGS)
def test_what_a_user_spells_stays_text(runners, form):
    tokenizer = runners[form].tokenizer
    plain, spelled = (
        chat_prompt(tokenizer, [{"role": "user", "content": text}], GenerationOptions()).ids
        for text in ("Hi", TAGS[form])
    )
    tags = set(map(tokenizer.id_of, TAGS[form].split()))
    assert [i for i in spelled if i in tags] == [i for i in plain if i in tags]


def test_gemma_4_tokenizes_as_its_library_does(cli, tmp_path):
    """The same token has two merges here, so scores could not stand in for their ranks."""
    merges = [
        ("b", "c"),
        ("a", "b"),
        ("ab", "c"),
        ("▁", "a"),
        ("\n", "\n"),
        ("a", "bc"),
        ("▁", "▁"),
    ]
    tokens = [
        "<pad>",
        "<eos>",
        "<bos>",
        *"abc▁\n",
        "<0xC3>",
        "<0xA9>",
        "<0x5D>",
        *dict.fromkeys(map("".join, merges)),
    ]
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE({t: i for i, t in enumerate(tokens)}, merges, byte_fallback=True)
    )
    made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    made.add_special_tokens(tokens[:3])
    made.save(str((folder := write_folder(tmp_path / "m", "gemma4")) / "tokenizer.json"))
    (folder / "generation_config.json").write_text(
        json.dumps({"bos_token_id": 2, "suppress_tokens": list(range(4, 50))})
    )
    assert cli("convert", folder, "-o", tmp_path / "m.gguf").status == 0
    runner, rng = load(tmp_path / "m.gguf"), random.Random(0)
    for text in ("".join(rng.choices("aabbcc  \né]", k=30)) for _ in range(200)):
        assert runner.tokenizer.encode(text) == made.encode(text).ids
        assert runner.tokenizer.decode(made.encode(text).ids) == text
    result = runner.generate("a", max_tokens=30, ignore_eos=True, temperature=2, seed=1)
    assert (result.prompt_token_ids[0], max(result.token_ids)) == (2, 3)
