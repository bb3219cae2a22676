"""Asks Transformers and llama.cpp, and compares with their answers."""

import hashlib
from importlib import import_module

import numpy as np

from rlx_run.jobs.perplexity import all_logits, windows
from rlx_run.options.loading import ModelOptions
from rlx_run.runner.source import ModelSource
from support import log_softmax


def top5(logits):
    logprobs = log_softmax(logits)
    return [[int(i), round(float(logprobs[i]), 5)] for i in np.argsort(logprobs)[-5:]]


def assert_near(rows, expected, tolerance):
    pairs = zip(map(log_softmax, rows), expected, strict=True)
    distance = max(abs(ours[i] - logprob) for ours, top in pairs for i, logprob in top)
    print(f"largest difference: {distance:.4f}")
    assert distance < tolerance


def digest(data):
    return hashlib.sha256(data).hexdigest()[:16]


def llama_cpp_top5(path, prompt, lengths, **settings):
    llama_cpp, tops = import_module("llama_cpp"), []
    model = llama_cpp.Llama(
        str(path), n_ctx=1024, flash_attn=False, n_threads=2, verbose=False, **settings
    )
    for length in lengths:
        model.eval(prompt[model.n_tokens : length])
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        tops.append(top5(np.ctypeslib.as_array(logits, (model.n_vocab(),))))
    model.close()
    return tops


def transformers_logits(folder, ids, adapter=None, new_tokens=0):
    torch, models = import_module("torch"), import_module("transformers").AutoModelForCausalLM
    model, report = models.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert [
        key for key in report["missing_keys"] if "vision" not in key and "modal" not in key
    ] == []
    if new_tokens:
        model.resize_token_embeddings(model.config.vocab_size + new_tokens)
    if adapter:
        model = import_module("peft").PeftModel.from_pretrained(model, adapter)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


def llama_cpp_kl(path, text, window):
    """Its mean KL divergence from the same weights, unpacked."""
    source = ModelSource(options := ModelOptions(weights=path, packed=False))
    unpacked, llama, divergences = source.load(options), import_module("llama_cpp").Llama, []
    theirs = llama(str(path), logits_all=True, flash_attn=True, verbose=False)
    for *ids, _ in windows([], source.tokenizer.encode(text), window):
        theirs.reset()
        theirs.eval(ids)
        exact = log_softmax(list(all_logits(unpacked, ids, 256)))
        difference = exact - log_softmax(theirs.scores[: len(ids)])
        divergences += [*(np.exp(exact) * difference).sum(1)]
    return float(np.mean(divergences))
