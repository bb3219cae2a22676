"""The model families. This table makes the CLI's subcommands, and imports no runner until asked."""

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlx_run.families.builder import RunnerBuilder


@dataclass(frozen=True)
class Family:
    architectures: tuple[str, ...] | None  # rows of model/architectures.py, or None for all
    summary: str
    builder_path: str
    # Its makers' sampling. Under any command, that is the default for files of these weight types.
    sampling: dict[str, float] = field(default_factory=dict)
    weight_types: tuple[str, ...] = ()

    def takes(self, architecture: str) -> bool:
        return self.architectures is None or architecture in self.architectures

    def builder(self, **options: Any) -> "RunnerBuilder[Any]":
        module, name = self.builder_path.split(".")
        builder_type: type[RunnerBuilder[Any]] = getattr(
            import_module(f".{module}", __name__), name
        )
        return builder_type(**options)


FAMILIES = {
    "llama2": Family(("llama",), "a Llama 2 model", "llama2.Llama2RunnerBuilder"),
    "llama32": Family(("llama",), "a Llama 3.2 model", "llama32.Llama32RunnerBuilder"),
    "bonsai": Family(
        ("llama", "qwen3", "qwen35"),
        "a Bonsai model",
        "bonsai.BonsaiRunnerBuilder",
        sampling={"temperature": 0.5, "top_p": 0.85, "top_k": 20},
        weight_types=("Q1_0", "Q2_0", "Q2_0_g128", "PTQ1_0"),
    ),
    "run": Family(None, "any supported model", "any.LlamaBaseRunnerBuilder"),
}
SAMPLING_BY_TYPE = {name: one.sampling for one in FAMILIES.values() for name in one.weight_types}


def commands_for(architecture: str) -> list[str]:
    return [name for name, family in FAMILIES.items() if family.takes(architecture)]
