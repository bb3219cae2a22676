"""The model families. This table makes the CLI's subcommands, and imports no runner until asked."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlx_run.checkpoint import ARCHITECTURES

if TYPE_CHECKING:
    from rlx_run.families.builder import RunnerBuilder


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...]
    summary: str
    builder_path: str

    def builder(self, **options: Any) -> "RunnerBuilder[Any]":
        module, name = self.builder_path.split(".")
        builder_type: type[RunnerBuilder[Any]] = getattr(
            import_module(f".{module}", __name__), name
        )
        return builder_type(**options)


FAMILIES = {
    "llama2": Family(("llama",), "a Llama 2 model", "llama2.Llama2RunnerBuilder"),
    "llama32": Family(("llama",), "a Llama 3.2 model", "llama32.Llama32RunnerBuilder"),
    "bonsai": Family(("llama", "qwen3"), "a Bonsai model", "bonsai.BonsaiRunnerBuilder"),
    "run": Family(ARCHITECTURES, "any supported model", "any.LlamaBaseRunnerBuilder"),
}


def commands_for(architecture: str) -> list[str]:
    return [name for name, family in FAMILIES.items() if architecture in family.architectures]
