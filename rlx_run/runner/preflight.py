"""Refuses a model that would not run, before its weights are downloaded."""

from pathlib import Path

import numpy as np

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.options.loading import SourceOptions


def check_runnable(stand_in: Path, options: SourceOptions | None = None) -> None:
    """Does all that loading does before it reads a matrix."""
    from rlx_run.runner.source import ModelSource  # which imports this

    overrides = {name: getattr(options, name, None) for name in SourceOptions.declarations()}
    source = ModelSource(SourceOptions(**overrides | {"weights": str(stand_in)}))
    if source.checkpoint.metadata.get("general.type") == "adapter":
        return  # only its base model can tell
    _ = source.config, source.tokenizer
    for name, tensor in source.tensors.items():
        if name.startswith("rope_"):  # divisors, for which a stand-in's zeros would be refused
            source.tensors[name] = Tensor.of_floats(name, np.ones(tensor.shape, np.float32))
    _ = source.program
