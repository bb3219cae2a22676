"""Loads a model, and beside it the small one that `--draft-weights` names."""

from dataclasses import replace

from rlx_run.backends.base import Backend
from rlx_run.backends.budget import USUAL_CONTEXT
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.cpu.backend import CpuBackend
from rlx_run.backends.resources import Resources
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.backends.threads import ThreadPool
from rlx_run.engine.draft_model.small_model import SmallModel
from rlx_run.errors import Message, Option, RlxError, log
from rlx_run.native import standard_floats
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.source import ModelSource


@standard_floats()
def load_with_draft_model(
    source: ModelSource, options: ModelOptions, progress: Progress, shared: Resources
) -> tuple[Backend, SmallModel]:
    own = ModelOptions(
        weights=options.draft_weights, prefill_chunk=options.prefill_chunk, speculate=False
    )
    try:
        small = _open(own, progress)
        small.require("generate")
        _check_vocabulary(source, small)
        if options.max_memory_gb or options.kv_cache_size:
            own = replace(own, kv_cache_size=_sequence_bytes(small, options))
        shared = shared._replace(pool=shared.pool or ThreadPool(options.threads))
        backend = CpuBackend(small.program, own, small.config.context_length, progress, shared)
    except RlxError as error:
        raise error.within(Option("draft_weights")) from None
    if small.weight_bytes > source.weight_bytes / 2:
        log.warning("the draft model is over half the size of the main one, and will gain little")
    taken = small.weight_bytes + (own.kv_cache_size or 0)
    options = less_memory(options, taken, "the draft model")
    vocab_sizes = small.config.vocab_size, source.config.vocab_size
    draft_model = SmallModel(backend, vocab_sizes, options.prefill_chunk)
    return source.load(options, progress, shared.less_memory(taken)), draft_model


def less_memory(options: ModelOptions, size: int, user: str) -> ModelOptions:
    """What is left of --max-memory-gb beside another model."""
    if not options.max_memory_gb:
        return options
    if (taken := size / 1e9) >= options.max_memory_gb:
        raise RlxError(Message("{} alone needs {:.2f} GB; raise {max_memory_gb}", user, taken))
    log.info(Message("{} takes {:.2f} GB of {max_memory_gb}", user, taken))
    return replace(options, max_memory_gb=options.max_memory_gb - taken)


def _open(options: ModelOptions, progress: Progress) -> ModelSource:
    """Rounding float weights makes drafts twice as fast, and hardly worse."""
    source = ModelSource(options, progress)
    if all(matrix.type.weights == 1 for op in source.program for matrix in op.matrices):
        return ModelSource(replace(options, quantize="Q8_0"), progress)
    return source


def _check_vocabulary(large: ModelSource, small: ModelSource) -> None:
    ours, theirs = large.tokenizer, small.tokenizer
    if not (len(ours) and len(theirs)):
        raise RlxError("one of the two models has no tokenizer, so their tokens cannot be compared")
    if (token := ours.first_difference(theirs)) is not None:
        raise RlxError(
            f"its vocabulary is not the main model's: token {token} is {theirs.piece(token)!r:.40} "
            f"there, and {ours.piece(token)!r:.40} here; choose a smaller model of the same family"
        )


def _sequence_bytes(source: ModelSource, options: ModelOptions) -> int:
    groups = CacheGroups.of(source.program, options.prefill_chunk)
    return groups.bytes_for((options.max_seq or USUAL_CONTEXT) + PAGE_TOKENS)
