"""Run Llama-family language models. The names in `__all__` are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rlx_run.errors import CutShortError, HubUnreachableError, RlxError, UsageError

if TYPE_CHECKING:
    from rlx_run.api import *  # noqa: F403

__version__ = "0.3.0"
__all__ = [  # noqa: F405
    "AsyncStream",
    "BonsaiRunner",
    "BonsaiRunnerBuilder",
    "Conversation",
    "CutShortError",
    "Evaluation",
    "Generation",
    "GenerationKeywords",
    "HubUnreachableError",
    "Label",
    "Llama2Runner",
    "Llama2RunnerBuilder",
    "Llama32Runner",
    "Llama32RunnerBuilder",
    "LlamaBaseConfig",
    "LlamaBaseRunner",
    "LlamaBaseRunnerBuilder",
    "ModelKeywords",
    "RlxError",
    "RopeConfig",
    "Stream",
    "Timings",
    "Token",
    "TokenLogprob",
    "ToolCall",
    "UsageError",
    "evaluate",
    "load",
]


def __getattr__(name: str) -> Any:
    """Imports numpy and the rest on first use, so that `rlx-run --help` does without them."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    is_heavy = name in ("evaluate", "Evaluation")
    return getattr(import_module("rlx_run.jobs.eval.library" if is_heavy else "rlx_run.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
