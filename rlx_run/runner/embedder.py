"""Runs a model that embeds or ranks. Texts of any lengths share a step, with no padding."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from rlx_run.backends.base import Backend, prefill
from rlx_run.backends.span import PAGE_TOKENS, Span
from rlx_run.backends.span import Sequence as TokenSequence
from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import Message, ModelLostError, UsageError, log
from rlx_run.native import softmax_weights
from rlx_run.options.generation import EmbeddingOptions
from rlx_run.progress import Progress, silent
from rlx_run.runner.checks import check_ids, check_memory
from rlx_run.runner.driver import Driver
from rlx_run.runner.source import ModelSource
from rlx_run.text.framing import Framed

MOST_SPARE_PAGES = 64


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
        self._spare_pages: list[Any] = []  # new ones would cost a page fault for every few tokens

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

    def steps(self, framed: Iterable[Framed], options: EmbeddingOptions) -> Iterator[Floats]:
        """The rows of each step. Between steps, other threads and models get their turns."""
        batch, size = list[Framed](), 0
        for one in framed:
            check_memory(len(one.ids), self._driver.engine.backend)
            batch.append(one)
            if (size := size + len(one.ids)) >= self._driver.engine.prefill_chunk:
                yield self._run(batch, options)
                batch, size = [], 0
        if batch:
            yield self._run(batch, options)

    def joined(
        self, framed: list[Framed], steps: list[Floats], options: EmbeddingOptions
    ) -> Embedded:
        none = np.empty((0, self._source.width_for(options)), np.float32)
        return Embedded(np.concatenate([none, *steps]), sum(len(one.ids) for one in framed))

    def _run(self, batch: list[Framed], options: EmbeddingOptions) -> Floats:
        with self._driver.turn() as engine:
            assert engine
            spans = [
                Span(self._sequence(len(ids)), ids, 0, 1, second=second) for ids, second, _ in batch
            ]
            try:
                if self._config.IS_CAUSAL:  # and so a long text can be read a chunk at a time
                    spans = [_last_chunk(engine.backend, s, engine.prefill_chunk) for s in spans]
                rows = engine.backend.step(spans)
            except ModelLostError:
                engine.is_lost = True
                raise
            engine.is_lost = False
            engine.totals.update(steps=1, prompt_tokens=sum(len(one.ids) for one in batch))
            self._spare_pages += (page for span in spans for page in span.sequence.pages)
            del self._spare_pages[MOST_SPARE_PAGES:]
            return np.array([self._finished(row, options) for row in rows], np.float32)

    def _sequence(self, length: int) -> TokenSequence:
        count = min(math.ceil(length / PAGE_TOKENS), len(self._spare_pages))
        return TokenSequence([self._spare_pages.pop() for _ in range(count)])

    def _finished(self, row: Floats, options: EmbeddingOptions) -> Any:
        if self._pooling.kind == "rank":  # the sigmoid of one logit, or the softmax of yes and no
            weights, total = softmax_weights(np.append(row, np.float32(0))[:2])
            return weights[:1] / np.float32(total)
        vector = row[: getattr(options, "dimensions", None)].astype(np.float64)
        length = math.sqrt(math.fsum((vector * vector).tolist()))  # an exact sum has no order
        scaled = vector / length if self._pooling.normalizes and length else vector
        return scaled[: self._source.width_for(options)]  # a model's own cut follows the scaling


def _last_chunk(backend: Backend, span: Span, chunk: int) -> Span:
    """Runs the chunks before it."""
    start = (len(span.tokens) - 1) // chunk * chunk
    list(prefill(backend, Span(span.sequence, span.tokens[:start], 0, 0), chunk))
    return Span(span.sequence, span.tokens[start:], start, 1)


def texts_of(given: Iterable[str], name: str) -> list[str]:
    """A caller's argument, checked."""
    texts = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
    if texts is None or not all(isinstance(text, str) for text in texts):
        raise UsageError(f"{name} must be a list of strings, even if there is only one")
    return texts
