"""Proposing the next tokens from where the last few have occurred before.

A step checks several draft tokens for little more than the cost of one. Drafts never choose a
token, so they change only the time that a reply takes.
"""

from itertools import cycle, islice

NGRAM_SIZES = (2, 4)
LONGEST_MATCH = 16  # longer ones count as this
# Checking a proposal costs up to half a step, which a right one saves.
LEAST_CHANCE = 0.5
LEARNING_RATE = 0.1


class Drafter:
    def __init__(self, tokens: list[int]) -> None:
        """`tokens` is the sequence itself, which its owner extends."""
        self._tokens = tokens
        self._followed = len(tokens)
        self._indexed = 0
        self._after: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        # The `_match` tokens before `_source` are also the last ones of the sequence.
        self._match = self._source = 0
        # How often a match of each length has gone on. Proposals that were not made count too, so
        # that backing off costs nothing, and ends as soon as the text repeats again.
        self._chances = [length / (length + 4) for length in range(LONGEST_MATCH + 1)]

    def draft(self, most: int) -> list[int]:
        """As many proposals as are likely to be right, all together."""
        for end in range(self._followed + 1, len(self._tokens) + 1):
            self._follow(end)
        count, chance = 0, 1.0
        while count < most:
            chance *= self._chances[min(self._match + count, LONGEST_MATCH)]
            if chance <= LEAST_CHANCE:
                break
            count += 1
        return list(islice(cycle(self._tokens[self._source : self._source + count]), count))

    def _follow(self, end: int) -> None:
        """Learns from the token before `end`, and finds the best match for the text up to there."""
        tokens, sources = self._tokens, []
        if self._match:
            right = tokens[self._source] == tokens[end - 1]
            self._chances[self._match] += LEARNING_RATE * (right - self._chances[self._match])
            sources.append(self._source + 1)
        for size in NGRAM_SIZES:
            for at in range(max(self._indexed, size), end):
                self._after[tuple(tokens[at - size : at])] = at
            sources.append(self._after.get(tuple(tokens[end - size : end]), 0))
        self._followed = self._indexed = end
        matches = [(self._match_length(source, end), source) for source in sources]
        self._match, self._source = max(matches, key=lambda match: match[0])

    def _match_length(self, source: int, end: int) -> int:
        tokens, most = self._tokens, min(source, LONGEST_MATCH)
        return next((n for n in range(most) if tokens[source - 1 - n] != tokens[end - 1 - n]), most)
