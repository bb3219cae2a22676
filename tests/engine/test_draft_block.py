"""A model's own draft block predicts as Transformers' does, saves steps, and changes no bit."""

import random
from dataclasses import replace

import numpy as np
import pytest
from random_models import HYBRID, SMALL, write_model
from support import outcome, rewrite
from support.folders import HIDDEN, VOCABULARY, write_folder

from rlx_run import RlxError, load
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint.base import string_table
from rlx_run.checkpoint.gguf.reader import read_gguf
from rlx_run.checkpoint.gguf.writer import write_gguf
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.engine.sampling import Sampler
from rlx_run.model.hadamard import PREFIX
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource

TEXT = random.Random(0).choices(range(VOCABULARY), k=300)
OPTIONS = {"max_tokens": 40, "logprobs": 2, "ignore_eos": True, "temperature": 1, "seed": 1}
SHAPE = replace(HYBRID, draft_block="Q4_0")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("drafts") / "m.gguf", "PTQ1_0", SHAPE)


def drafts_after(weights, tokens, chunk=1000, **options):
    """The block's logits after the tokens, and after two more that it is given as drafts."""
    options = ModelOptions(weights=weights, **options)
    backend, sequence, last = ModelSource(options).load(options), Sequence(), len(tokens) - 1
    for at in range(0, last, chunk):
        backend.step([Span(sequence, tokens[at : min(at + chunk, last)], at, 0)])
    hidden, rows = backend.draft_block.last_hidden(sequence, last), []
    for position, token in enumerate([tokens[-1], 7, 9], last):
        logits, hidden = backend.draft_block.step(sequence, token, position, hidden)
        rows.append(logits)
    return np.array(rows)


def ask_transformers(folder, tokens):
    import safetensors.torch
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpLayer

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    inner = model.model
    block = MtpLayer(model.config, type(inner.layers[1]), type(inner.norm), layer_idx=1).eval()
    names = {"fc": "eh_proj", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    names |= {"norm": "post_norm", "layers.0": "mtp_block"}
    block.load_state_dict(renamed(safetensors.torch.load_file(folder / "model.safetensors"), names))
    with torch.no_grad():
        hidden = inner(torch.tensor([tokens[:-1]])).last_hidden_state
        hidden, rows = torch.cat([torch.zeros(1, 1, HIDDEN), hidden], 1), []
        for ids in (tokens, [*tokens, 7], [*tokens, 7, 9]):
            embedded, places = inner.embed_tokens(torch.tensor([ids])), torch.arange(len(ids))[None]
            mask = torch.full((1, 1, len(ids), len(ids)), -1e30).triu(1)
            turns = inner.rotary_emb(embedded, places[None].expand(3, 1, -1))
            result = block(embedded, hidden, turns, mask, places, None)[:, -1:]
            hidden = torch.cat([hidden, result], 1)
            rows.append([round(x, 4) for x in model.lm_head(result).ravel().tolist()])
    return rows


def test_a_folders_block_agrees_with_transformers_and_so_does_its_gguf(tmp_path, answer_of, cli):
    folder = write_folder(tmp_path / "m", "qwen35moe", draft_block=True)
    expected = answer_of(lambda: ask_transformers(folder, TEXT[:41]))
    ours = drafts_after(folder, TEXT[:41], chunk=7)
    assert np.abs(ours - expected).max() < 0.01
    assert cli("convert", folder, "-o", tmp_path / "m.gguf").status == 0
    assert np.array_equal(drafts_after(tmp_path / "m.gguf", TEXT[:41]), ours)


def ask_transformers_of_qwen4(folder, tokens):
    import safetensors.torch
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.modeling_layers import MtpLayerHC
    from transformers.models.qwen4_exp import modeling_qwen4_exp as modeling

    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()
    inner, streams = model.model, []
    norm, mixer = type(inner.hyper_connection_mixer.hc_norm), type(inner.hyper_connection_mixer)
    block = MtpLayerHC(model.config, type(inner.layers[1]), norm, mixer, layer_idx=1).eval()
    names = {"fc_embedding": "e_proj", "fc_hidden": "h_proj", "layers.0": "mtp_block"}
    names |= {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}
    names["hyper_connection_mixer"] = "hyper_connection_mixer"
    block.load_state_dict(renamed(safetensors.torch.load_file(folder / "model.safetensors"), names))
    for layer in (inner.layers[-1], block.mtp_block):
        layer.register_forward_hook(lambda module, inputs, result: streams.append(result))
    with torch.no_grad():
        inner(torch.tensor([tokens[:-1]]))
        hidden, rows = torch.cat([torch.zeros(1, 1, 4 * HIDDEN), streams[-1]], 1), []
        for ids in (tokens, [*tokens, 7], [*tokens, 7, 9]):
            embedded, places = inner.embed_tokens(torch.tensor([ids])), torch.arange(len(ids))[None]
            mask = modeling.create_compression_mask(
                config=model.config, inputs_embeds=embedded, attention_mask=None, cache=None
            )
            turns = inner.rotary_emb(embedded, places[None].expand(3, 1, -1))
            block(embedded, hidden, turns, mask, places, None)
            hidden = torch.cat([hidden, streams[-1][:, -1:]], 1)
            logits = model.lm_head(block.hyper_connection_mixer(hidden[:, -1:]))
            rows.append([round(x, 4) for x in logits.ravel().tolist()])
    return rows


def renamed(stored, names):
    return {
        key.replace(f"mtp.{theirs}.", f"{ours}."): value
        for key, value in stored.items()
        for theirs, ours in names.items()
        if key.startswith(f"mtp.{theirs}.")
    }


def test_qwen4s_block_agrees_with_transformers(tmp_path, answer_of, cli):
    folder = write_folder(tmp_path / "m", "qwen4exp", draft_block=True)
    expected = answer_of(lambda: ask_transformers_of_qwen4(folder, TEXT[:36]))
    assert np.abs((ours := drafts_after(folder, TEXT[:36], chunk=7)) - expected).max() < 0.01
    assert cli("convert", folder, "-o", tmp_path / "m.gguf").status == 0
    assert np.array_equal(drafts_after(tmp_path / "m.gguf", TEXT[:36]), ours)


def test_a_rotated_model_drafts_as_its_plain_twin_does(tmp_path):
    """The twin's matrices have the rotation multiplied in."""
    rotated = write_model(tmp_path / "m.gguf", "F32", replace(HYBRID, draft_block="F32"))
    rotated = rewrite(rotated, tmp_path / "r.gguf", {f"{PREFIX}gdn_v_grouped": False})
    file, sylvester = read_gguf(rotated), np.ones((1, 1))
    while len(sylvester) < HYBRID.hadamard_block:
        sylvester = np.kron([[1, 1], [1, -1]], sylvester) / 2**0.5
    widths, values = (file.metadata[f"{PREFIX}sign_{key}"] for key in ("widths", "values"))
    signs = {len(part): part for part in np.split(values, np.cumsum(widths))}
    tensors = file.read_tensors()
    for name in [*map(bytes.decode, file.metadata[f"{PREFIX}weight_names"]), "token_embd.weight"]:
        matrix = tensors[name].floats()
        turned = (matrix.reshape(-1, len(sylvester)) @ sylvester).reshape(matrix.shape)
        tensors[name] = Tensor.of_floats(name, (turned * signs[matrix.shape[1]]).astype("f4"))
    keys = {key: value for key, value in file.metadata.items() if not key.startswith(PREFIX)}
    write_gguf(tmp_path / "plain.gguf", keys, list(tensors.values()))
    difference = drafts_after(rotated, TEXT[:41]) - drafts_after(tmp_path / "plain.gguf", TEXT[:41])
    assert np.abs(difference).max() < 0.01


def separated(model, folder):
    """The model without its block, and a file with only that and the embedding."""
    file = read_gguf(model)
    tensors = file.read_tensors()
    block = [one for name, one in tensors.items() if name.startswith(f"blk.{SHAPE.layers}.")]
    keys = {"qwen35.block_count": SHAPE.layers, "qwen35.nextn_predict_layers": 0}
    rest = [one for one in tensors.values() if not one.name.startswith(f"blk.{SHAPE.layers}.")]
    write_gguf(folder / "plain.gguf", file.metadata | keys, rest)
    write_gguf(folder / "mtp-m.gguf", file.metadata, [tensors["token_embd.weight"], *block])
    return folder / "plain.gguf", folder / "mtp-m.gguf"


def test_a_block_may_be_in_a_file_of_its_own(model, tmp_path, free_guesses, cli):
    plain, block = separated(model, tmp_path)
    expected = drafts_after(model, TEXT[:41])
    assert np.array_equal(drafts_after(plain, TEXT[:41], draft_weights=block), expected)
    ran = cli("run", plain, "--draft-weights", block, "-p", "Hi", "-n", 9, "--json")
    assert ran.json["timings"]["drafted_tokens"] > 0
    other = write_model(tmp_path / "other.gguf", "Q4_0", SMALL["qwen3"])
    with pytest.raises(RlxError, match=r"draft_weights.*draft block of another model"):
        load(other, draft_weights=block)
    names = {f"{PREFIX}weight_names": string_table([f"blk.{SHAPE.layers}.ffn_up.weight"])}
    turned = rewrite(block, tmp_path / "mtp-turned.gguf", names)
    assert not np.allclose(drafts_after(plain, TEXT[:41], draft_weights=turned), expected)


def test_no_speculate_and_a_damaged_block_leave_it_unloaded(model, tmp_path, cli):
    def size(weights, *flags):
        ran = cli("inspect", weights, "--json", *flags)
        return ran.json["memory"]["weights_bytes"], "without its draft block" in ran.err

    without, _ = size(separated(model, tmp_path)[0])
    assert size(model)[0] > without
    assert size(model, "--no-speculate") == (without, False)
    wrong = {f"blk.{SHAPE.layers}.nextn.enorm.weight": Tensor.of_floats("", np.ones(8, "f4"))}
    assert size(rewrite(model, tmp_path / "bad.gguf", tensors=wrong)) == (without, True)


@pytest.fixture
def proposals(monkeypatch, free_guesses):
    """Notes the block's logits by position. Given the true reply, most drafts are made right."""
    seen, truth, propose = {}, [], Sampler.propose

    def noted(self, logits, ahead):
        if not ahead:
            seen[self._position] = logits.tobytes()
        token, confidence = propose(self, logits, ahead)
        at = self._position + ahead
        return truth[at] if at < len(truth) and at % 5 else token, confidence

    monkeypatch.setattr(Sampler, "propose", noted)
    return seen, truth


@pytest.mark.parametrize("arch", ["qwen35", "qwen4exp"])
def test_drafts_depend_on_no_cache_and_on_no_earlier_draft(model, tmp_path, proposals, arch):
    if arch == "qwen4exp":
        model = write_model(tmp_path / "m.gguf", "Q4_0", replace(SMALL[arch], draft_block="Q4_0"))
    seen, truth = proposals
    plain = load(model, speculate=False).generate(TEXT[:100], **OPTIONS)
    truth += plain.prompt_token_ids + plain.token_ids
    runner = load(model, cache_dir=tmp_path, prefill_chunk=30)
    for number in range(3):  # cold, from memory, and from the disk
        seen.clear()
        result = runner.generate(TEXT[:100], **OPTIONS)
        assert outcome(result) == outcome(plain)
        assert result.timings.drafted_tokens > result.timings.accepted_tokens > 20
        assert result.cached_tokens == (99 if number else 0)
        for position in (at for at in seen if at % 32 < 29):  # whose drafts fit the last page
            assert seen[position] == drafts_after(model, truth[:position])[0].tobytes()
        runner = load(model, cache_dir=tmp_path) if number else runner


def test_any_mix_of_requests_gets_its_solo_results(model, free_guesses):
    rng, solo = random.Random(0), load(model, speculate=False)
    runner = load(model, kv_cache_size="2MB", max_seq=160, prefill_chunk=30)
    kinds = [OPTIONS, {"max_tokens": 70}, {"regex": "[a-z]{20}"}, {"choice": ["ab", "cd"]}]
    asked = [(TEXT[: rng.randrange(1, 80)], rng.choice(kinds)) for _ in range(16)]
    streams = [runner.stream(prompt, **options) for prompt, options in asked]
    results = [stream.result() for stream in streams]
    for result, (prompt, options) in zip(results, asked, strict=True):
        assert outcome(result) == outcome(solo.generate(prompt, **options))
    assert sum(result.timings.drafted_tokens for result in results) > 20
