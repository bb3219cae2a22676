"""Bonsai, with 1-bit or ternary weights.

The first 1.7B, 4B and 8B files declare `qwen3`. Bonsai 27B, Bonsai 2 and Bonsai 2.5 declare
`qwen35`. Some sources call Bonsai `llama`, so this family takes that too.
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
