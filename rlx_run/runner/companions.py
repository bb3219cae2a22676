"""Loads a server's models. They share one pool of threads, and one budget of memory."""

from rlx_run.backends.threads import ThreadPool
from rlx_run.errors import UsageError
from rlx_run.options.generation import Use
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.drafting import less_memory
from rlx_run.runner.source import ModelSource


def load_together(
    main: ModelSource, options: ModelOptions, others: dict[Use, ModelOptions], progress: Progress
) -> dict[Use, LlamaBaseRunner]:
    """By their use, with the main one first."""
    pool, runners = ThreadPool(options.threads), dict[Use, LlamaBaseRunner]()
    if main.use in others:
        raise UsageError(f"two models were given to {main.use} with; leave one out")
    for use, own in others.items():
        (source := ModelSource(own, progress)).require(use)
        options = less_memory(options, source.weight_bytes, f"the model to {use} with")
        runners[use] = LlamaBaseRunner(source, own, progress, pool)
    return {main.use: LlamaBaseRunner(main, options, progress, pool)} | runners
