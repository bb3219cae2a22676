"""What a request gets when it does not say: labels, reasoning, and an alias's flags."""

import json

import pytest
from served import serving
from support import BONSAI, SHARED, needs_shared
from support.chats import prompt_for

from rlx_run import Conversation, load

HELLO = [{"role": "user", "content": "Hello"}]
LABELS = list("abcdefgh")
OPENS_REASONING = "{% for m in messages %}{{ m.content }}{% endfor %}<think>\n"
SETTINGS = f"""
[models.brief]
weights = '{BONSAI}'
system = "Be brief."
stop = ["e"]
temperature = 50
repeat_penalty = 50
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (settings := tmp_path_factory.mktemp("settings") / "s.toml").write_text(SETTINGS)
    with serving("brief", "--settings", settings) as served:
        yield served


def chat(server, **body):
    return server.call("/v1/chat/completions", {"messages": HELLO} | body).json


def test_a_choice_is_the_likeliest_label_unless_the_request_sets_a_temperature(server):
    def labels(**body):
        return [one["message"]["content"] for one in chat(server, n=8, **body)["choices"]]

    chances = chat(server, choice=LABELS)["choices"][0]["choice_probabilities"]
    assert labels(choice=LABELS) == [max(chances, key=chances.get)] * 8
    assert len(set(labels(choice=LABELS, temperature=50, seed=1))) > 1


def test_a_choice_gets_the_servers_system_message(server):
    whole = [{"role": "system", "content": "Be brief."}, *HELLO]
    expected = load(BONSAI).chat(whole, choice=LABELS).choice_probabilities
    assert chat(server, choice=LABELS)["choices"][0]["choice_probabilities"] == expected


def test_a_conversation_does_not_sample_a_choice():
    assert Conversation(load(BONSAI), choice=LABELS).reply("Hello").seed is None


def test_the_server_gives_an_aliases_flags_to_requests_that_omit_them(server):
    runner, greedy = load(BONSAI), {"temperature": 0, "max_tokens": 40}
    for messages, system in (
        (HELLO, "Be brief."),
        ([{"role": "system", "content": "S"}, *HELLO], "S"),
    ):
        whole = [{"role": "system", "content": system}, *HELLO]
        expected = runner.chat(whole, stop="e", repeat_penalty=50, **greedy)
        answer = chat(server, messages=messages, **greedy)
        assert answer["choices"][0]["message"]["content"] == expected.text
        assert answer["usage"]["total_tokens"] == len(
            expected.prompt_token_ids + expected.token_ids
        )


def test_a_choice_does_not_think_first_unless_it_is_asked_to(template):
    def shown(**options):
        return prompt_for(HELLO, chat_template=template(OPENS_REASONING), **options).text

    assert shown(choice=LABELS) == shown(think=False) == "Hello<think>\n\n</think>\n\n"
    assert shown(choice=LABELS, think=True) == shown() == "Hello<think>"
    result = load(BONSAI).chat(HELLO, choice=LABELS, chat_template=template(OPENS_REASONING))
    assert (result.text in LABELS, result.reasoning) == (True, None)


@needs_shared
@pytest.mark.parametrize(
    "path", sorted(SHARED.glob("templates/Qwen*3*.jinja")), ids=lambda p: p.stem
)
def test_a_published_template_is_told_not_to_think_before_a_choice(path):
    labelled = prompt_for(HELLO, chat_template=path, choice=LABELS).text
    assert labelled == prompt_for(HELLO, chat_template=path, think=False).text
    assert not labelled.rstrip().endswith("<think>")


def test_a_reply_that_is_still_thinking_is_a_failure(cli, template):
    request = ["run", BONSAI, "-p", "Hi", "-n", 4, "--chat-template", template(OPENS_REASONING)]
    ran = cli(*request, "--quiet")
    assert (ran.status, ran.out.strip(), "still thinking" in ran.err) == (4, "", True)
    assert cli(*request, "--json").json["finish_reason"] == "length"


def test_repeated_tools_and_biases_are_joined(cli, tmp_path):
    (tmp_path / "t.json").write_text(json.dumps([{"name": "first"}]))
    request = ["run", BONSAI, "-p", "x", "--tools", tmp_path / "t.json", "--tools"]
    shown = cli(*request, '{"name": "second"}', "--show-prompt").out
    assert shown.index('"first"') < shown.index('"second"')
    cli(*request, tmp_path / "t.json").refused(2, "its own")
    biases = ["--logit-bias", "70=100", "--logit-bias", "71=50"]
    assert cli("run", BONSAI, "-p", "x", "-n", 1, "--json", *biases).json["token_ids"] == [70]
