"""Llama 3.2. Its RoPE scaling and tied embedding come from the file."""

from rlx_run.families.builder import RunnerBuilder
from rlx_run.runner.base import LlamaBaseRunner


class Llama32Runner(LlamaBaseRunner):
    FAMILY = "llama32"

    @staticmethod
    def builder() -> "Llama32RunnerBuilder":
        return Llama32RunnerBuilder()


class Llama32RunnerBuilder(RunnerBuilder[Llama32Runner]):
    runner_type = Llama32Runner
