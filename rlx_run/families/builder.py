"""Collects a runner's options, and holds a file to the architectures of its family."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar

from rlx_run.errors import RlxError
from rlx_run.families import FAMILIES, SAMPLING_BY_TYPE, commands_for
from rlx_run.model.architectures import ARCHITECTURES, why_unsupported
from rlx_run.model.config import LlamaBaseConfig
from rlx_run.options.generation import Use
from rlx_run.options.loading import ModelOptions
from rlx_run.progress import Progress, silent
from rlx_run.runner.base import LlamaBaseRunner
from rlx_run.runner.source import ModelSource

PathLike = str | os.PathLike[str]
Runner = TypeVar("Runner", bound=LlamaBaseRunner)


class RunnerBuilder(Generic[Runner]):
    """A method for each model flag. `ModelOptions` says what each means."""

    runner_type: type[Runner]

    def __init__(self, **options: Any) -> None:
        self._options = ModelOptions.from_keywords(options)
        self._progress: Progress = silent

    def weights(self, name: PathLike) -> Self:
        return self._set(weights=name)

    def tokenizer(self, path: PathLike) -> Self:
        return self._set(tokenizer=path)

    def mmproj(self, name: PathLike) -> Self:
        return self._set(mmproj=name)

    def config(self, config: PathLike | LlamaBaseConfig) -> Self:
        return self._set(config=config)

    def format(self, name: str) -> Self:
        return self._set(format=name)

    def packed_weights(self, packed: bool = True) -> Self:
        return self._set(packed=packed)

    def quantize(self, type_name: str) -> Self:
        return self._set(quantize=type_name)

    def lora(self, path: PathLike, strength: float = 1.0) -> Self:
        """Adds an adapter to those given so far."""
        return self._set(lora=(*self._options.lora, (path, strength)))

    def device(self, names: str | Sequence[str]) -> Self:
        return self._set(device=names)

    def threads(self, count: int) -> Self:
        return self._set(threads=count)

    def prefill_chunk(self, tokens: int) -> Self:
        return self._set(prefill_chunk=tokens)

    def max_seq(self, tokens: int) -> Self:
        return self._set(max_seq=tokens)

    def max_memory_gb(self, budget: float) -> Self:
        return self._set(max_memory_gb=budget)

    def kv_cache_size(self, size: int | str) -> Self:
        return self._set(kv_cache_size=size)

    def cache_dir(self, folder: PathLike) -> Self:
        return self._set(cache_dir=folder)

    def cache_size(self, size: int | str) -> Self:
        return self._set(cache_size=size)

    def kv_type(self, name: str) -> Self:
        return self._set(kv_type=name)

    def speculate(self, speculate: bool = True) -> Self:
        return self._set(speculate=speculate)

    def draft_weights(self, name: PathLike) -> Self:
        return self._set(draft_weights=name)

    def progress(self, report: Progress) -> Self:
        """Calls report(task, done, total) while downloading, loading and reading a prompt."""
        self._progress = report
        return self

    def build(self) -> Runner:
        return self.runner_type(self.open_source(), self._options, self._progress)

    def build_for(self, use: Use) -> Runner:
        """Refuses a model of another use before its weights are read."""
        return self.runner_type(self.open_source(use), self._options, self._progress)

    def open_source(self, use: Use | None = None) -> ModelSource:
        """Reads the header, and no weight."""
        source = ModelSource(self._options, self._progress, SAMPLING_BY_TYPE)
        family = self.runner_type.FAMILY
        path, found = source.checkpoint.path, source.checkpoint.architecture
        expected = FAMILIES[family].architectures or ARCHITECTURES
        wanted = f"`{family}` expects {' or '.join(expected)}"
        if reason := why_unsupported(source.checkpoint):
            raise RlxError(f"{path} has {reason}" + ("" if found in expected else f"; {wanted}"))
        if use:
            source.require(use)
        if found not in expected:
            commands = " or ".join(f"`rlx-run {name}`" for name in commands_for(found))
            raise RlxError(f"{path} has the architecture {found}, but {wanted}; use {commands}")
        return source

    def _set(self, **changes: Any) -> Self:
        self._options = replace(self._options, **changes)
        return self
