"""Any supported architecture, on the shared runner itself."""

from typing import Any

from rlx_run.families.builder import PathLike, RunnerBuilder
from rlx_run.runner.base import LlamaBaseRunner


class LlamaBaseRunnerBuilder(RunnerBuilder[LlamaBaseRunner]):
    runner_type = LlamaBaseRunner


def load(weights: PathLike, **options: Any) -> LlamaBaseRunner:
    """Loads a model of any family. The options are the model flags, in snake case."""
    return LlamaBaseRunnerBuilder(weights=weights, **options).build()
