"""--choice, against the sums of `score`, which runs each label as an ordinary prompt."""

import json
import math
from collections import Counter

import pytest
from support import BONSAI, LLAMA2, outcome

from rlx_run import CutShortError, RlxError, load

PAGE_BYTES = 32 * 1024  # of the fixture
RUNNER = load(BONSAI)
PROMPT = [*b"Which one is it, of these?"]
LABELS = ["spam", "sparrow", "ham", " the time", "é😀", "x"]


def likelihoods(runner, prompt, labels):
    def of(label):
        ids = runner.tokenizer.encode_within(label)
        return math.exp(sum(entry.logprob for entry in runner.score(prompt + ids)[-len(ids) :]))

    return {label: of(label) for label in labels}


def normalized(weights):
    return pytest.approx({k: v / sum(weights.values()) for k, v in weights.items()}, rel=1e-9)


@pytest.mark.parametrize("length", [1, 26, 31, 32, 33])
@pytest.mark.parametrize("model", [BONSAI, LLAMA2])
def test_a_label_is_scored_whole(model, length):
    runner, prompt, labels = load(model), (PROMPT * 2)[:length], LABELS[:-1]
    result = runner.generate(prompt, choice=labels, logprobs=2)
    expected = likelihoods(runner, prompt, labels)
    assert result.choice_probabilities == normalized(expected)
    assert (result.text, result.finish_reason) == (max(expected, key=expected.get), "stop")
    assert result.logprobs == runner.score(prompt + result.token_ids, 2)[length - 1 :]


def test_after_a_header_with_a_colon_the_reply_starts_past_its_space(template):
    source = template(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    )
    result = RUNNER.chat("Which?", choice=["spam", "ham"], chat_template=source)
    spaced = likelihoods(RUNNER, result.prompt_token_ids, [" spam", " ham"])
    expected = {label.strip(): likelihood for label, likelihood in spaced.items()}
    assert result.choice_probabilities == normalized(expected)
    assert result.text == max(expected, key=expected.get)

    spaces = {"max_tokens": 3, "logit_bias": {ord(" "): 100}}
    assert RUNNER.chat("Which?", chat_template=source, **spaces).text == "  "
    assert RUNNER.generate("assistant:", **spaces).text == "   "


def test_the_real_model_prefers_the_likelier_label(smollm2):
    question = [{"role": "user", "content": "Sentiment of: I love it"}]
    runner, labels = load(smollm2, quantize="Q8_0"), ["positive", "negative", "neutral"]
    result = runner.chat(question, choice=labels)
    assert result.text == "positive"
    assert result.choice_probabilities == normalized(
        likelihoods(runner, result.prompt_token_ids, labels)
    )


def test_a_label_that_begins_others_keeps_the_remainder():
    whole = likelihoods(RUNNER, PROMPT, labels := ["a", "ab", "abc", "ad", "b"])
    left = whole | {"a": whole["a"] - whole["ab"] - whole["ad"], "ab": whole["ab"] - whole["abc"]}
    assert RUNNER.generate(PROMPT, choice=[*labels, "a"]).choice_probabilities == normalized(left)


def test_a_temperature_samples_labels_and_a_bias_moves_them():
    labels, draws = ["ab", "ba", "cc"], 600
    shares = RUNNER.generate(PROMPT, choice=labels).choice_probabilities
    roots = {label: share**0.25 for label, share in shares.items()}
    results = RUNNER.generate_many([PROMPT] * draws, choice=labels, temperature=4)
    counts = Counter(result.text for result in results)
    for label, root in roots.items():
        assert abs(counts[label] / draws - root / sum(roots.values())) < 4 * 0.5 / draws**0.5
    biased = RUNNER.generate(PROMPT, choice=labels, logit_bias={99: 50})
    assert (biased.text, biased.choice_probabilities) == ("cc", shares)
    assert RUNNER.generate(PROMPT, choice=labels, logit_bias={99: -50}).text != "cc"


def test_a_few_labels_take_one_step_and_compute_the_prompt_once(monkeypatch):
    runner, sizes = load(BONSAI), []
    backend = runner._driver.engine.backend
    step = backend.step
    monkeypatch.setattr(backend, "step", lambda s: sizes.append([len(x[1]) for x in s]) or step(s))
    runner.generate(PROMPT * 3, choice=["spam", "spat", "ham", "x"])
    assert sizes == [[3 * len(PROMPT)], [3, 2]]


def test_thousands_of_labels():
    labels = [f"label {number}" for number in range(1000, 3500)]
    shares = RUNNER.generate(PROMPT, choice=labels).choice_probabilities
    some = likelihoods(RUNNER, PROMPT, labels[::250])
    assert {label: shares[label] / sum(map(shares.get, some)) for label in some} == normalized(some)
    assert (list(shares), sum(shares.values())) == (labels, pytest.approx(1))


@pytest.mark.parametrize(("pages", "chunk"), [(4, 256), (4, 1), (5, 7), (9, 40)])
def test_few_pages_and_company_change_no_bit(pages, chunk):
    runner = load(BONSAI, kv_cache_size=pages * PAGE_BYTES, prefill_chunk=chunk)
    options = {"choice": [*LABELS, "z" * 60], "logprobs": 1, "temperature": 9, "seed": 1}
    prompts = [(PROMPT * 3)[:length] for length in (65, 20, 64, 50, 68)]
    streams = [runner.stream(prompt, **options) for prompt in prompts]
    assert [outcome(stream.result()) for stream in streams] == [
        outcome(RUNNER.generate(prompt, **options)) for prompt in prompts
    ]
    assert runner.stats()["pages_in_use"] == 0


def test_reasoning_comes_before_the_label():
    bias = {RUNNER.tokenizer.id_of("</think>"): 3}
    options = {"choice": ["yes", "no"], "think": True, "temperature": 1, "seed": 1}
    result = RUNNER.chat([{"role": "user", "content": "Well?"}], logit_bias=bias, **options)
    before = result.prompt_token_ids + result.token_ids[: -len(result.text)]
    assert result.reasoning
    assert result.choice_probabilities == normalized(likelihoods(RUNNER, before, ["yes", "no"]))


def test_a_label_that_does_not_fit():
    with pytest.raises(CutShortError):
        _ = RUNNER.generate(PROMPT, choice=["abc"], max_tokens=2).parsed
    with pytest.raises(RlxError, match="longest `choice` has 5 tokens"):
        load(BONSAI, max_seq=30).generate(PROMPT, choice=["a", "abcde"])


def test_the_field_is_null_without_a_choice(cli):
    request = ["run", "-w", BONSAI, "-p", "x", "--json", "-n", 4]
    shares = cli(*request, "--choice", "spam", "--choice", "ham").json["choice_probabilities"]
    line = b'{"prompt": "x", "choice": ["spam", "ham"]}'
    record = json.loads(cli("batch", "-w", BONSAI, "-i", "-", "-o", "-", stdin=line).out)
    assert (list(shares), record["choice_probabilities"]) == (["spam", "ham"], shares)
    assert cli(*request).json["choice_probabilities"] is None
