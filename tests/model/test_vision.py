"""Image encoders, beside Transformers; and their bits, wherever and however they run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module

import numpy as np
import pytest
from support import BONSAI, SMOLVLM, TIERS, log_softmax, outcome
from support.peers import digest
from support.seeing import IMAGE, SEEING, picture, transformers_answer, write_seeing_folder

from rlx_run import RlxError, UsageError, load
from rlx_run.checkpoint.gguf.writer import write_gguf
from rlx_run.checkpoint.mmproj import choose_mmproj
from rlx_run.model.vision import encoders

PARTS = ["what is", picture(90, 50), "and this", picture(20, 33, 1), " a cat or a dog? say"]
ASKED = {"max_tokens": 6, "ignore_eos": True, "logprobs": 5, "image_tokens": 70}
ASKED["logit_bias"] = {IMAGE: -100}
PINNED = {"qwen35": "923834d93c0e2fb3", "gemma4 that sees ahead": "649e26b7f066b2e7"}


def turn(*parts):
    typed = (("text" if isinstance(part, str) else "image", part) for part in parts)
    return [{"role": "user", "content": [{"type": kind, kind: part} for kind, part in typed]}]


def distance(result, expected):
    """`expected` has the log-probability of each of the result's likeliest tokens."""
    ours = [[one.logprob for one in entry.top] for entry in result.logprobs]
    print(f"largest difference: {(largest := np.abs(np.subtract(ours, expected)).max()):.4f}")
    return largest


def at_the_same_tokens(result, logits):
    rows = zip(log_softmax(logits.numpy()), result.logprobs, strict=True)
    return [[round(float(row[one.id]), 5) for one in entry.top] for row, entry in rows]


@pytest.fixture(scope="module", params=SEEING)
def seeing(request, tmp_path_factory):
    return write_seeing_folder(tmp_path_factory.mktemp("seeing"), request.param)


def test_a_tiny_model_sees_as_in_transformers(seeing, answer_of):
    result = load(seeing).chat(turn(*PARTS), **ASKED)

    def ask():
        ids, logits = transformers_answer(seeing, PARTS, result.token_ids[:-1])
        return digest(bytes(ids)), at_the_same_tokens(result, logits)

    ids, expected = answer_of(ask)
    assert (digest(bytes(result.prompt_token_ids)), distance(result, expected) < 0.01) == (
        ids,
        True,
    )
    assert distance(load(seeing, device="reference").chat(turn(*PARTS), **ASKED), expected) < 0.01


@pytest.mark.parametrize(("name", "pinned"), PINNED.items())
def test_pictures_keep_their_bits_on_every_system(tmp_path, name, pinned):
    result = load(write_seeing_folder(tmp_path, name)).chat(turn(*PARTS), **ASKED)
    bits = [(one.id, one.logprob.hex()) for entry in result.logprobs for one in entry.top]
    assert digest(repr(bits).encode()) == pinned


@pytest.mark.parametrize(
    ("sizes", "tokens", "longest"),
    [
        ([(640, 480)], 64, 512),
        pytest.param([(333, 901)], 192, 1024, marks=pytest.mark.slow),
        pytest.param([(50, 50), (1400, 1000)], 320, 1024, marks=pytest.mark.slow),
        pytest.param([(1000, 700)], 1088, 2048, marks=pytest.mark.slow),
    ],
)
def test_the_real_smolvlm_sees_as_in_transformers(download, answer_of, sizes, tokens, longest):
    folder, pictures = download(SMOLVLM), [picture(*size) for size in sizes]
    messages = turn(*pictures, "Which colours do you see?")
    result = load(folder).chat(messages, max_tokens=6, logprobs=5, image_tokens=tokens)

    def ask():
        torch, transformers = import_module("torch"), import_module("transformers")
        processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[pictures], size={"longest_edge": longest})
        ids = list(map(int, inputs["input_ids"][0]))
        model = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=torch.float32
        )
        with torch.no_grad():
            whole = torch.tensor([ids + result.token_ids[:-1]])
            pixels = torch.tensor(np.array(inputs["pixel_values"]))
            logits = model(input_ids=whole, pixel_values=pixels).logits[0, len(ids) - 1 :]
        return digest(repr(ids).encode()), at_the_same_tokens(result, logits)

    ids, expected = answer_of(ask)
    assert digest(repr(result.prompt_token_ids).encode()) == ids
    assert distance(result, expected) < 0.05


def test_the_bits_are_the_same_however_it_is_run(seeing, monkeypatch, tmp_path):
    def answer(runner, parts=PARTS):
        return runner.chat(turn(*parts), **ASKED)

    expected = outcome(answer(load(seeing, threads=1)))
    for tier in TIERS:
        monkeypatch.setenv("RLX_ISA", tier)
        assert outcome(answer(load(seeing, threads=3, prefill_chunk=7))) == expected, tier
    monkeypatch.delenv("RLX_ISA")

    runner = load(seeing, cache_dir=tmp_path)
    others = [[*PARTS[:3], picture(20, 33, 2), PARTS[4]], [*PARTS[:4], "other"], ["only text"]]
    with ThreadPoolExecutor(5) as pool:
        first, other, *_, again = pool.map(partial(answer, runner), [PARTS, *others, PARTS])
    assert outcome(first) == outcome(again) == outcome(answer(runner)) == expected
    assert (other.prompt_token_ids, other.logprobs != first.logprobs) == (
        first.prompt_token_ids,
        True,
    )
    assert outcome(other) == outcome(answer(load(seeing), others[0]))
    assert runner.stats()["pictures_encoded"] == 3
    runner.close()

    later = load(seeing, cache_dir=tmp_path)
    from_disk = answer(later)
    assert (outcome(from_disk), from_disk.cached_tokens > 64) == (expected, True)
    unseen = [*PARTS[:1], picture(90, 50, 3), *PARTS[2:]]
    assert outcome(answer(later, unseen)) == outcome(answer(load(seeing), unseen))


def test_a_label_after_a_picture_is_scored_as_its_tokens_are(seeing):
    runner = load(seeing)
    free = runner.chat(
        turn(*PARTS), **ASKED | {"logit_bias": dict.fromkeys([0, 1, 2, *range(28, 50)], -100)}
    )
    chosen = runner.chat(turn(*PARTS), choice=[free.text], logprobs=5, image_tokens=70)
    assert chosen.logprobs == free.logprobs


def test_other_replies_go_on_while_a_picture_is_encoded(tmp_path):
    runner = load(write_seeing_folder(tmp_path, "qwen35"))
    talking = runner.stream("abc", max_tokens=400, ignore_eos=True, speculate=False)
    looking, said = runner.stream(turn(PARTS[1]), max_tokens=1), 0
    while not runner.stats()["pictures_encoded"]:
        runner.step()
        said += len(talking.poll()[0])
    assert said >= 5  # There are four pieces in the tower, and one in the projector.
    looking.close()
    abandoned = runner.stream(turn(PARTS[3]), max_tokens=1)
    for _ in range(3):
        runner.step()
    abandoned.close()
    assert outcome(runner.chat(turn(*PARTS), **ASKED)) == outcome(
        load(tmp_path).chat(turn(*PARTS), **ASKED)
    )


def test_a_salt_keeps_pictures_apart(tmp_path):
    runner = load(write_seeing_folder(tmp_path, "qwen35"))
    for salt, question, count in (("a", "x", 1), ("a", "y", 1), ("b", "x", 2)):
        runner.chat(turn(question, PARTS[1]), max_tokens=1, cache_salt=salt)
        assert runner.stats()["pictures_encoded"] == count


def test_an_encoder_with_no_room_stays_in_its_file_and_has_the_same_bits(seeing):
    def asked(runner):
        answer = outcome(runner.chat(turn(*PARTS), **ASKED))
        return answer, runner._driver.engine.pictures.encode.__self__.left_in_file

    expected, left = asked(load(seeing))
    assert not left
    answer, left = asked(load(seeing, max_memory_gb=0.11, kv_cache_size="1G"))
    assert answer == expected
    assert left


def test_a_gguf_finds_its_mmproj_and_has_the_folders_bits(cli, seeing, tmp_path, monkeypatch):
    parts = []
    monkeypatch.setattr(encoders, "_typed", lambda tensors, _: parts.append(tensors) or tensors)
    runner = load(seeing)
    expected, encoder = (
        outcome(runner.chat(turn(*PARTS), **ASKED)),
        runner.source.image_encoder.find(),
    )
    model = tmp_path / "Tiny-F32.gguf"
    assert cli("convert", seeing, "-o", model).status == 0
    with pytest.raises(UsageError, match=r"cannot see pictures.*`mmproj`"):
        (loaded_before := load(model)).chat(turn(*PARTS))

    (kind,) = (name for name, one in encoders.ENCODERS.items() if one is type(encoder))
    keys = {k: np.float32(v) if type(v) is list else v for k, v in encoder.keys.items()}
    keys = {key: value for key, value in keys.items() if "sees_ahead" not in key}
    tensors = [replace(one, name=name, shape=one.shape or (1,)) for name, one in parts[0].items()]
    keys |= {"general.architecture": "clip", "clip.projector_type": kind}
    write_gguf(mmproj := tmp_path / "mmproj-Tiny-f16.gguf", keys, tensors)
    assert outcome(loaded_before.chat(turn(*PARTS), **ASKED)) == expected
    with pytest.raises(RlxError, match="this one is qwen3"):
        load(BONSAI, mmproj=mmproj).chat(turn(*PARTS))
    with pytest.raises(RlxError, match="no mmproj file"):
        load(model, mmproj=model).chat(turn(*PARTS))


@pytest.mark.parametrize(
    ("names", "is_alone", "chosen"),
    [
        (["mmproj-BF16.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"], True, "mmproj-F16.gguf"),
        (["mmproj-F16.gguf"], False, None),
        (["mmproj-Big-9B-f16.gguf", "Tiny-2B-mmproj-Q8_0.gguf"], False, "Tiny-2B-mmproj-Q8_0.gguf"),
        (
            ["mmproj-Tiny-2B-Q8_0.gguf", "Tiny-2B.mmproj-bf16.gguf"],
            True,
            "Tiny-2B.mmproj-bf16.gguf",
        ),
    ],
)
def test_an_mmproj_is_chosen_only_if_it_must_be_the_models(names, is_alone, chosen):
    assert choose_mmproj("Tiny-2B-UD-Q4_K_XL.gguf", names, is_alone) == chosen


@pytest.mark.parametrize("size", [(1, 1), (5000, 1), (3, 4000), (4000, 3000)])
def test_no_shape_takes_more_tokens_than_it_may(seeing, size):
    encoder = load(seeing).source.image_encoder.find()
    assert all(0 < encoder.plan(size, most).tokens <= most for most in (1, 7, 70, 320))
