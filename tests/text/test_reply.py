"""From tokens to streamed text: split characters, stop strings, spaces and reasoning."""

import random

import pytest
from support import BONSAI, LLAMA2

from rlx_run import load
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.reply import Reply
from rlx_run.text.stop_strings import StopStrings

BYTES, PIECES = load(BONSAI).tokenizer, load(LLAMA2).tokenizer


def pieces_of(ids, tokenizer=BYTES, prompt=None, **options):
    reply, pieces = Reply(prompt or Prompt(tokenizer, "", [65]), GenerationOptions(**options)), []
    for count, token in enumerate(ids, 1):
        pieces.append(reply.read(token, token in tokenizer.end_ids, last=count == len(ids)))
        if reply.stopped:
            break
    return pieces


def texts_of(*arguments, **options):
    return [piece.text for piece in pieces_of(*arguments, **options)]


def test_a_character_waits_for_all_its_bytes():
    assert texts_of("a😀".encode()) == ["a", "", "", "", "😀"]


def test_a_character_cut_by_the_limit_is_marked():
    assert texts_of("a😀".encode()[:3]) == ["a", "", "\ufffd"]


def test_no_part_of_a_stop_string_leaks():
    assert texts_of(b"a<<ENDb", stop="<END") == ["a", "", "<", "", "", ""]
    assert texts_of(b"a<EN", stop="<END") == ["a", "", "", "<EN"]
    assert texts_of(BYTES.encode(" the time"), stop="im") == [" the", " t"]


def test_stop_strings_do_not_depend_on_how_the_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab", k=12))
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 6))) for _ in range(2)]
        end = next((n for n in range(13) if text[:n].endswith(tuple(stops))), None)
        cut = 12 if end is None else end - max(len(s) for s in stops if text[:end].endswith(s))
        matcher, size, out = StopStrings(stops), rng.choice([1, 2, 3, 4, 12]), ""
        for at in range(0, 12, size):
            out += "" if matcher.hit else matcher.push(text[at : at + size], at + size == 12)
        assert out == text[:cut]


def test_the_dummy_space_is_dropped_at_the_start_of_the_sequence_only():
    ids = PIECES.encode("a time")
    continued = Prompt(PIECES, "Once upon", ["Once upon"])
    assert "".join(texts_of(ids, PIECES, continued)) == " a time"
    assert "".join(texts_of(ids, PIECES, Prompt(PIECES, "", []))) == "a time"


@pytest.mark.parametrize(("special", "text"), [(False, "ab"), (True, "a<|im_start|>b<|im_end|>")])
def test_control_tokens_are_hidden(special, text):
    ids = BYTES.encode("a<|im_start|>b<|im_end|>", special=True)
    assert "".join(texts_of(ids, special=special)) == text


@pytest.mark.parametrize(
    ("prompt", "is_chat", "generated", "reasoning", "text"),
    [
        ("assistant\n", True, "<think>\nhm.\n</think>\n\nYes", "hm.\n", "Yes"),
        ("assistant\n<think>\n", True, "hm.</think>\n\nYes", "hm.", "Yes"),
        ("assistant\n", True, "Write <think> so", "", "Write <think> so"),
        ("raw", False, "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning_is_kept_apart(prompt, is_chat, generated, reasoning, text):
    pieces = pieces_of(
        BYTES.encode(generated), prompt=Prompt(BYTES, prompt, [65], is_chat), stop="hm"
    )
    assert "".join(piece.reasoning for piece in pieces) == reasoning
    assert "".join(piece.text for piece in pieces) == text


@pytest.mark.parametrize(
    ("stop", "text"),
    [("<|im_start|>", "a\n"), ("\n<|im_start|>user", "a"), ("<|im_start|>x", None), ("im_", None)],
)
def test_a_stop_string_may_spell_a_control_token(stop, text):
    ids = BYTES.encode("a\n<|im_start|>user b", special=True)
    assert "".join(texts_of(ids, stop=stop)) == (text or "a\nuser b")
