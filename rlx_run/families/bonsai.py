"""Bonsai, with 1-bit or ternary weights.

The published 1.7B, 4B and 8B files declare `qwen3`. Some sources call Bonsai `llama`, so this
family takes both.
"""

from rlx_run.families.builder import RunnerBuilder
from rlx_run.runner.base import LlamaBaseRunner


class BonsaiRunner(LlamaBaseRunner):
    FAMILY = "bonsai"

    @staticmethod
    def builder() -> "BonsaiRunnerBuilder":
        return BonsaiRunnerBuilder()


class BonsaiRunnerBuilder(RunnerBuilder[BonsaiRunner]):
    runner_type = BonsaiRunner
