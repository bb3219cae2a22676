"""Whatever is given reaches the model."""

import itertools
import json
import random
import re

import pytest
from support import BONSAI, LLAMA32, SHARED, needs_shared
from support.chats import CALL, CONVERSATION, TOOLS, prompt_for

from rlx_run import RlxError, UsageError

SHOW = ["run", "-w", BONSAI, "--show-prompt"]
USER = {"role": "user", "content": "U"}
OPEN = [USER, {"role": "assistant", "content": "It is "}]


def test_repeated_prompts_and_files_are_joined(cli, tmp_path):
    for name in "cd":
        (tmp_path / name).write_text(name + "\n")
    files = ["--prompt-file", tmp_path / "c", "--prompt-file", "-", "--prompt-file", tmp_path / "d"]
    ran = cli(*SHOW, "--raw", "-p", "a", *files, "-p", "b", stdin=b"piped")
    assert (ran.out, ran.err) == ("a\n\nb\n\nc\n\npiped\n\nd\n", "")


@pytest.mark.parametrize("flag", ["--messages", "--prompt-ids"])
def test_a_second_input_does_not_replace_the_first(cli, flag):
    cli(*SHOW, flag, "1", flag, "2").refused(2, flag, "more than once")


def test_text_parts_do_not_run_together():
    parts = [{"type": "text", "text": "…12"}, {"type": "input_text", "text": "34…"}]
    assert "\n…12\n34…<" in prompt_for([USER | {"content": parts}]).text


ONE_SYSTEM = (
    "{% for m in messages[:1] if m.role == 'system' %}{{ m.content | upper }}{% endfor %}"
    "{% for m in messages if m.role != 'system' %}{{ m.content | tojson }}{% endfor %}"
)


# The rules of Gemma's and Mistral's templates.
ALTERNATES = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}"
)


def random_history(rng):
    """As OpenAI's API allows it, with a different word in each text and each call."""
    words, messages = (f"W{number}W" for number in itertools.count()), []
    for role in rng.choices(["system", "developer", "user", "user", "assistant", "call"], k=6):
        if role != "call":
            messages.append({"role": role, "content": next(words)})
            continue
        functions = [{"name": "f", "arguments": json.dumps({"a": next(words)})} for _ in "12"]
        calls = [
            {"id": f"c{n}", "function": f} for n, f in enumerate(functions[: rng.randint(1, 2)])
        ]
        said = rng.choice([None, next(words)])
        messages.append({"role": "assistant", "content": said, "tool_calls": calls})
        messages += [
            {"role": "tool", "tool_call_id": c["id"], "content": next(words)} for c in calls
        ]
    return messages


def check_histories(path):
    rng = random.Random(0)
    for _ in range(40):
        messages, tools = random_history(rng), rng.choice([(), TOOLS])
        text = prompt_for(messages, LLAMA32, chat_template=path, tools=tools).text
        assert set(re.findall(r"W\d+W", json.dumps(messages))) <= set(re.findall(r"W\d+W", text))


@pytest.mark.parametrize("source", [ONE_SYSTEM, ALTERNATES], ids=["one system", "alternates"])
def test_any_history_reaches_the_model_whole(template, source):
    check_histories(template(source))


def test_a_conversation_is_changed_no_more_than_its_template_needs(template):
    source = (
        "{% for m in messages %}{% if m.role != 'system' or loop.first %}"
        "{{ m.role }}:{{ m.content }},{% endif %}{% endfor %}"
    )
    system = {"role": "system", "content": "S"}
    shown = prompt_for([system, system, USER, system, USER], chat_template=template(source)).text
    assert shown == "system:S\nS,user:U,user:S,user:U,"


def test_a_template_that_cannot_show_a_message_is_refused(template):
    with pytest.raises(RlxError, match=r"leaves out the content of message 1 \(user\)"):
        prompt_for([*OPEN, USER], chat_template=template("{{ messages[-1].content }}"))


@pytest.mark.parametrize(
    ("more", "lost"),
    [
        (USER | {"name": "Ada"}, "the name of message 5"),
        (USER | {"audio": {"id": "a"}}, "the audio of message 5"),
        ({"role": "assistant", "content": "A", "reasoning": "R", "annotations": []}, None),
    ],
)
def test_a_field_that_a_template_has_no_place_for_earns_a_warning(template, caplog, more, lost):
    prompt_for([*CONVERSATION, more, USER], chat_template=template(ONE_SYSTEM))
    assert lost in caplog.text if lost else caplog.text == ""


def test_other_spellings_of_a_message_reach_the_template(template):
    replayed = [
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": "", "reasoning": "R"},
        {"role": "assistant", "function_call": {"name": "f", "arguments": '{"a": 1}'}},
        {"role": "function", "name": "f", "content": "T"},
    ]
    source = (
        "{% for m in messages %}{{ m.role }} {{ m.content }}{{ m.reasoning_content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments.a }}"
        "{% endfor %},{% endfor %}"
    )
    text = prompt_for(replayed, chat_template=template(source), describe_tools=False).text
    assert text == "assistant No.,assistant R,assistant f1,tool T,"


def test_a_last_assistant_message_is_continued_or_earns_a_warning(cli):
    def shown(messages, *flags):
        return cli(*SHOW, "--messages", "-", *flags, stdin=json.dumps(messages).encode())

    continued = shown(OPEN, "--continue")
    assert continued.out == "<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nIt is \n"
    assert (continued.err, "--continue" in shown(OPEN).err) == ("", True)
    shown([USER], "--continue").refused(2, "last message")
    cli(*SHOW, "-p", "x", "--raw", "--continue").refused(2, "template")
    line = json.dumps({"messages": OPEN, "continue": True, "max_tokens": 1}).encode()
    record = cli("batch", "-w", BONSAI, "-i", "-", "-o", "-", stdin=line).json
    assert (
        record["prompt_token_ids"] == shown(OPEN, "--continue", "--json").json["prompt_token_ids"]
    )


def test_a_message_that_cannot_be_continued(template):
    with pytest.raises(RlxError, match="leaves out"):
        prompt_for(OPEN, chat_template=template("{{ messages[0] }}"), continue_final_message=True)
    with pytest.raises(UsageError, match="no tool call"):
        prompt_for([OPEN[1] | {"tool_calls": [CALL]}], continue_final_message=True)


@needs_shared
@pytest.mark.parametrize("path", sorted(SHARED.glob("templates/*.jinja")), ids=lambda p: p.stem)
class TestPublishedTemplates:
    def test_a_continued_message_renders_as_in_transformers(self, path):
        theirs = pytest.importorskip(
            "transformers.utils.chat_template_utils", reason="needs the text-peers extra"
        )
        settings = {"bos_token": "<|begin_of_text|>", "date_string": "26 Jul 2024"}
        (expected,), _ = theirs.render_jinja_template(
            [OPEN], chat_template=path.read_text(), continue_final_message=True, **settings
        )
        ours = prompt_for(OPEN, LLAMA32, chat_template=path, continue_final_message=True)
        assert ours.text == expected

    def test_any_history_reaches_the_model_whole(self, path):
        check_histories(path)

    def test_past_calls_of_any_form_do_not_end_the_conversation(self, path, caplog):
        broken = {"function": {"name": "second", "arguments": '{"city": Oslo'}}
        turns = [USER, {"role": "assistant", "tool_calls": [CALL, broken]}]
        turns += [{"role": "tool", "content": text} for text in ("result 1", "result 2")]
        text = prompt_for([*turns, USER], LLAMA32, chat_template=path, tools=TOOLS).text
        assert text.index("second") < text.index("Oslo") < text.index("result 2")
        assert text.rindex("weather") < text.index("result 1") < text.index("result 2")
        assert "leaves out" not in caplog.text


def test_a_template_that_changes_its_messages(template, caplog):
    source = "{{ messages.pop(0).content }}{{ messages.pop(0).content }}"
    assert (prompt_for([USER, USER], chat_template=template(source)).text, caplog.text) == (
        "UU",
        "",
    )
