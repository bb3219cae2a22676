"""Llama 2, and models of its shape such as TinyLlama."""

from rlx_run.families.builder import RunnerBuilder
from rlx_run.runner.base import LlamaBaseRunner


class Llama2Runner(LlamaBaseRunner):
    FAMILY = "llama2"

    @staticmethod
    def builder() -> "Llama2RunnerBuilder":
        return Llama2RunnerBuilder()


class Llama2RunnerBuilder(RunnerBuilder[Llama2Runner]):
    runner_type = Llama2Runner
