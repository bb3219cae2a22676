"""What each file of this package declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlx_run.checkpoint.rules import FileRules
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.model.layers import Layers
from rlx_run.model.ops import Op


@dataclass(frozen=True)
class Architecture(FileRules):
    config: type[LlamaBaseConfig]
    forward: Callable[[Any, Layers], Op]  # takes that config, and returns the logits
    takes_experts: bool = False
    takes_draft_block: bool = False
