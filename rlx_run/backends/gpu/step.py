"""Cuts a step to the size of the device's buffers, and describes each part for step.wgsl."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from rlx_run.backends.span import Span
from rlx_run.model.rope import Rotation

HEADER_WORDS, TOKEN_WORDS = 3, 4


def parts(spans: Iterable[Span], most_tokens: int, most_wanted: int) -> Iterator[list[Span]]:
    part, tokens_left, wanted_left = list[Span](), most_tokens, most_wanted
    for sequence, tokens, start, wanted, *_ in spans:
        while len(tokens):
            unwanted = max(0, len(tokens) - wanted)
            if count := min(len(tokens), tokens_left, unwanted + wanted_left):
                part.append(Span(sequence, tokens[:count], start, max(0, count - unwanted)))
                tokens_left, wanted_left = tokens_left - count, wanted_left - part[-1].wanted
                tokens, start = tokens[count:], start + count
            else:
                yield part
                part, tokens_left, wanted_left = [], most_tokens, most_wanted
    yield part


def describe(spans: Sequence[Span], rotations: Sequence[Rotation]) -> NDArray[np.uint32]:
    """Three counts, a record for each token, and each sequence's pages.

    Record i has the token's id, its position, where its pages are listed, the number of wanted
    token i, and RoPE's turns. Those come from here, since F32 is too coarse for far positions.
    """
    turns = np.array([turn for rotation in rotations for turn in rotation.turns])
    magnitudes = [rotation.magnitude for rotation in rotations for _ in rotation.turns]
    count, width = sum(len(span.tokens) for span in spans), TOKEN_WORDS + 2 * len(turns)
    records, pages, wanted, at = np.zeros((count, width), np.uint32), list[int](), list[int](), 0
    for span in spans:
        own = records[at : (at := at + len(span.tokens))]
        own[:, 0], own[:, 1] = span.tokens, range(span.start, span.start + len(own))
        own[:, 2] = HEADER_WORDS + records.size + len(pages)
        pages += [page.index for page in span.sequence.pages]
        wanted += range(at - span.wanted, at)
    records[: len(wanted), 3] = wanted
    turned = np.exp(2j * np.pi * np.outer(records[:, 1], turns)) * magnitudes
    records[:, TOKEN_WORDS:] = turned.astype(np.complex64).view(np.uint32)
    header = np.array([count, len(wanted), width], np.uint32)
    return np.concatenate([header, records.ravel(), np.array(pages, np.uint32)])
