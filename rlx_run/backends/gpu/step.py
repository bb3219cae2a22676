"""Cuts a step to the size of the device's buffers, and describes each part for step.wgsl."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.span import Span
from rlx_run.model.rope import Rotation

HEADER_WORDS, TOKEN_WORDS, SPAN_WORDS = 3, 4, 8


class Cut(NamedTuple):
    """As much of a span as one pass takes."""

    span: Span
    # The positions that its state takes in. Those before the span come from the journal.
    settling: range

    @property
    def replayed(self) -> int:
        return self.span.start - self.settling.start


def passes(
    spans: Iterable[Span], groups: CacheGroups, most_tokens: int, most_wanted: int
) -> Iterator[list[Cut]]:
    """Replayed tokens count too, so a part is over the limit by one journal at most."""
    part, tokens_left, wanted_left = list[Cut](), most_tokens, most_wanted
    for span in spans:
        sequence, tokens, start, wanted, *_ = span
        settled, sure = start - groups.states.replayed(span), span.end - span.tentative
        while len(tokens):
            unwanted = max(0, len(tokens) - wanted)
            if (count := min(len(tokens), tokens_left, unwanted + wanted_left)) > 0:
                own = Span(sequence, tokens[:count], start, max(0, count - unwanted))
                part.append(cut := Cut(own, range(settled, min(own.end, sure))))
                tokens_left -= count + cut.replayed
                wanted_left -= own.wanted
                tokens, start, settled = tokens[count:], own.end, cut.settling.stop
            else:
                yield part
                part, tokens_left, wanted_left = [], most_tokens, most_wanted
    yield part


def describe(
    cuts: Sequence[Cut], groups: CacheGroups, rotations: Sequence[Rotation]
) -> NDArray[np.uint32]:
    """Three counts, a record for each token, and then a record and the pages of each span.

    Record i has the token's id, its position, where its span's record is, the number of wanted
    token i, and RoPE's turns. Those come from here, since F32 is too coarse for far positions.
    """
    turns = np.array([turn for rotation in rotations for turn in rotation.turns])
    magnitudes = [rotation.magnitude for rotation in rotations for _ in rotation.turns]
    count, width = sum(len(cut.span.tokens) for cut in cuts), TOKEN_WORDS + 2 * len(turns)
    records, spans, wanted = np.zeros((count, width), np.uint32), list[int](), list[int]()
    at = replayed = 0
    for cut in cuts:
        span, place = cut.span, HEADER_WORDS + records.size + len(spans)
        spans += _span_words(cut, groups, place, at + replayed)
        own = records[at : (at := at + len(span.tokens))]
        own[:, 0], own[:, 1], own[:, 2] = span.tokens, range(span.start, span.end), place
        wanted += range(at - span.wanted, at)
        replayed += cut.replayed
    records[: len(wanted), 3] = wanted
    turned = np.exp(2j * np.pi * np.outer(records[:, 1], turns)) * magnitudes
    records[:, TOKEN_WORDS:] = turned.astype(np.complex64).view(np.uint32)
    header = np.array([count, len(wanted), width], np.uint32)
    return np.concatenate([header, records.ravel(), np.array(spans, np.uint32)])


def _span_words(cut: Cut, groups: CacheGroups, place: int, prepared_row: int) -> list[int]:
    """The fields of `Span` in step.wgsl, and the two lists of pages that they point to."""
    span, settling = cut
    state = groups.states.part(span.sequence).entry
    seen = groups.windows.pages_seen(span.start, span.end)
    window = groups.windows.part(span.sequence).pages
    pages = [*(window[number] for number in seen), *span.sequence.pages]
    lists = place + SPAN_WORDS
    return [
        *(lists + len(seen), (lists - seen.start) % 2**32),
        *(span.start, span.end, settling.start, settling.stop),
        *(state.index if state else 0, prepared_row),
        *(page.index for page in pages),
    ]
