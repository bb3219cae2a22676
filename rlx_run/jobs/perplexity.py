"""Scores how well a model predicts a text, and what packed arithmetic changes in that."""

import math
from collections.abc import Iterator
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from rlx_run.backends.base import Backend, prefill
from rlx_run.backends.span import Sequence, Span
from rlx_run.checkpoint.blocks import Floats
from rlx_run.checkpoint.rope_math import fixed_precision
from rlx_run.engine.sampling import log_normalizer
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.native import softmax_weights
from rlx_run.options.commands import PerplexityOptions
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.checks import check_memory
from rlx_run.runner.source import ModelSource

DEFAULT_WINDOW = 512
LOGITS_PER_STEP = 6_000_000  # which bounds the memory, however long the window


def perplexity(
    model: ModelOptions, options: PerplexityOptions, text: str, progress: Progress
) -> dict[str, Any]:
    if options.kl and not model.packed and model.kv_type == "f16":
        raise UsageError(
            Message("{kl} compares packed weights with {no_packed}; leave out one of the two")
        )
    if model.draft_weights:
        log.warning(Message("{draft_weights} has no effect on perplexity, which writes no reply"))
    source = ModelSource(model, progress)
    source.require("generate")
    context = source.context_limit(model.max_seq)
    window = options.window or min(DEFAULT_WINDOW, context)
    if window > context:
        raise RlxError(Message("{window} is {}, but the context holds {}", window, context))
    pieces = list(windows(source.tokenizer.with_bos([]), source.tokenizer.encode(text), window))
    if not pieces:
        raise RlxError("the text is too short to score: no token in it follows another")
    targets = [token for piece in pieces for token in piece[1:]]
    chunk = min(model.prefill_chunk, 1 + LOGITS_PER_STEP // source.config.vocab_size)

    def predictions(settings: ModelOptions) -> Iterator[Floats]:
        own = source if settings.kv_type == model.kv_type else ModelSource(settings, progress)
        backend = own.load(settings, progress)
        check_memory(len(pieces[0]) - 1, backend)
        return (row for piece in pieces for row in all_logits(backend, piece[:-1], chunk))

    exact = predictions(replace(model, packed=False, kv_type="f16")) if options.kl else None
    surprises, divergences = [], []
    for target, logits in zip(targets, predictions(model), strict=True):
        surprises.append(log_normalizer(logits) - float(logits[target]))
        if exact:
            divergences.append(kl_divergence(next(exact), logits))
        progress("Scoring", len(surprises), len(targets))

    mean = math.fsum(surprises) / len(targets)
    with fixed_precision():
        return {
            "perplexity": float(Decimal(min(mean, 709)).exp()),  # JSON has no infinity
            "mean_nll": mean,
            "mean_kl": math.fsum(divergences) / len(targets) if exact else None,
            "tokens": len(targets),
            "window": window,
        }


def windows(start: list[int], ids: list[int], size: int) -> Iterator[list[int]]:
    """Each predicts up to `size` tokens from its first: the start token, or the one before them."""
    for at in range(0 if start else 1, len(ids), size):
        yield (start or [ids[at - 1]]) + ids[at : at + size]


def all_logits(backend: Backend, ids: list[int], chunk: int) -> Iterator[Floats]:
    for logits in prefill(backend, Span(Sequence(), ids, 0, len(ids)), chunk):
        yield from logits


def kl_divergence(exact: Floats, logits: Floats) -> float:
    weights, total = softmax_weights(exact)
    shift = log_normalizer(logits) - log_normalizer(exact)
    return float((weights * (exact.astype(np.float64) - logits + shift)).cumsum()[-1] / total)
