"""Runs a model that embeds or ranks. Texts of any lengths share a step, with no padding."""

import math
import os
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from rlx_run.checkpoint.blocks import Floats
from rlx_run.engine.cache.tree import Lease
from rlx_run.engine.embedding import Embedding
from rlx_run.errors import Message, RlxError, UsageError, log
from rlx_run.native import softmax_weights, standard_floats
from rlx_run.options.generation import EmbeddingOptions
from rlx_run.progress import Progress, silent
from rlx_run.runner.checks import check_ids, check_memory
from rlx_run.runner.driver import Driver
from rlx_run.runner.source import ModelSource
from rlx_run.text.framing import Framed


class Ranked(TypedDict):
    index: int
    relevance_score: float


class Embedded(NamedTuple):
    rows: Floats  # a vector, or one score, for each text
    tokens: int

    def ranked(self, top: int | None = None) -> list[Ranked]:
        """Best first, and the earlier of two equals."""
        scores: list[float] = self.rows.ravel().tolist()
        order = sorted(range(len(scores)), key=lambda index: -scores[index])[:top]
        return [Ranked(index=index, relevance_score=scores[index]) for index in order]


class Embedder:
    def __init__(self, source: ModelSource, driver: Driver) -> None:
        assert source.config.pooling
        self._source, self._config, self._pooling = source, source.config, source.config.pooling
        self._driver, self.framer = driver, source.framer

    def embed(
        self,
        texts: Sequence[str],
        options: EmbeddingOptions,
        names: Sequence[str] = (),
        progress: Progress = silent,
    ) -> Embedded:
        framed, steps, done = self.frame(texts, options, names), [], 0
        for rows in self.steps(framed, options):
            steps.append(rows)
            progress("Texts", done := done + len(rows), len(framed))
        return self.joined(framed, steps, options)

    def frame(
        self, texts: Sequence[str | list[int]], options: EmbeddingOptions, names: Sequence[str] = ()
    ) -> list[Framed]:
        """Checks them all, so that a mistake shows before any is run. Errors use the `names`."""
        self._source.width_for(options)
        noun = "text" if options.USE == "embed" else "document"
        names = names or [f"the {noun} at index {index}" for index in range(len(texts))]
        framed = list(map(self.framer.for_options(options), texts, names))
        for one in framed:
            check_ids(one.ids, self._config)
        if cut := sum(bool(one.truncated) for one in framed):
            log.warning(Message("{truncate} cut {} of the {}s", f"{cut:,}", noun))
        return framed

    def steps(
        self, framed: Iterable[Framed], options: EmbeddingOptions
    ) -> Generator[Floats, None, None]:
        """The rows in order, a few at a time. Other threads' texts share the steps."""
        engine, unread, salt = self._driver.engine, iter(framed), os.urandom(16).hex()
        tasks: deque[Embedding] = deque()
        try:
            while True:
                # Enough are queued to fill each step. Only these may share cached pages.
                waiting = sum(len(task.tokens) - task.computed for task in tasks if not task.done)
                while waiting < 2 * engine.prefill_chunk and (one := next(unread, None)):
                    check_memory(len(one.ids), engine.backend)
                    lease = Lease(cache_prompt=False, salt=salt, prompt_end=len(one.ids))
                    tasks.append(Embedding(one.ids, lease, not self._config.IS_CAUSAL, one.second))
                    self._driver.submit(tasks[-1])
                    waiting += len(one.ids)
                if not tasks:
                    return
                self._driver.step(tasks[0])
                rows = []
                with standard_floats():
                    while tasks and tasks[0].done:
                        rows.append(self._finished(tasks.popleft(), options))
                if rows:
                    yield np.array(rows, np.float32)
        finally:
            for task in tasks:
                self._driver.withdraw(task)

    def joined(
        self, framed: list[Framed], steps: list[Floats], options: EmbeddingOptions
    ) -> Embedded:
        none = np.empty((0, self._source.width_for(options)), np.float32)
        return Embedded(np.concatenate([none, *steps]), sum(len(one.ids) for one in framed))

    def _finished(self, task: Embedding, options: EmbeddingOptions) -> Any:
        if (row := task.row) is None:
            raise task.error or RlxError("this text was withdrawn")
        if self._pooling.kind == "rank":  # the sigmoid of one logit, or the softmax of yes and no
            weights, total = softmax_weights(np.append(row, np.float32(0))[:2])
            return weights[:1] / np.float32(total)
        vector = row[: getattr(options, "dimensions", None)].astype(np.float64)
        length = math.sqrt(math.fsum((vector * vector).tolist()))  # an exact sum has no order
        scaled = vector / length if self._pooling.normalizes and length else vector
        return scaled[: self._source.width_for(options)]  # a model's own cut follows the scaling


def texts_of(given: Iterable[str], name: str) -> list[str]:
    """A caller's argument, checked."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{name} must be a list of strings, even if there is only one")
    return texts
