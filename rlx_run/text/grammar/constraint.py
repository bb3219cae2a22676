"""Finds the tokens with which a reply stays within a grammar."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from rlx_run.errors import Message, RlxError, SchemaNotMetError, log
from rlx_run.files import finite
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.grammar.compiler import LIMITS
from rlx_run.text.grammar.forced_text import ForcedTextWatch
from rlx_run.text.tokenizer.base import Tokenizer

Mask = NDArray[np.bool_]
OPEN_EXPONENT = re.compile(rb"(?<![\d.])[\d.]+[eE]\+?\d*\Z")
LONGEST_NUMBER = 400  # in bytes; a float cannot have more digits before its point


class Grammar(NamedTuple):
    text: str
    # For what the grammar cannot hold: by a tool's name, or None for the answer's schema.
    checks: dict[str | None, Callable[[Any, str], None]]


class GrammarConstraint:
    def __init__(
        self,
        tokenizer: Tokenizer,
        options: GenerationOptions,
        grammar: Grammar,
        vocabulary: LLTokenizer,
    ) -> None:
        self._tokenizer, self._end_ids = tokenizer, list(tokenizer.end_ids)
        self._matcher = LLMatcher(vocabulary, grammar.text, log_level=0, limits=LIMITS)
        self._options, self._checks, self._written = options, grammar.checks, bytearray()
        self._watch = ForcedTextWatch(grammar.text) if options.grammar else None
        self._is_json = options.must_call or options.schema is not None

    def check(self, text: str, calls: Sequence[tuple[str, Any]], is_whole: bool) -> None:
        """Of a reply that has ended: raises for whatever the grammar could not rule out."""
        for name, arguments in calls:
            if check := self._checks.get(name):
                check(arguments, f"the call of {name}")
        if self._is_json and is_whole and not calls:
            try:
                value = json.loads(text, parse_float=finite)
            except (ValueError, RecursionError):
                raise SchemaNotMetError(
                    "the reply has a number too large, or nesting too deep, to be read"
                ) from None
            if check := self._checks.get(None):
                check(value, "the reply")
            elif self._options.must_call:
                raise SchemaNotMetError("the reply is no call that can be read")
        if self._is_json and any(
            s in self._written.decode(errors="replace") for s in self._options.stop
        ):
            log.warning(
                Message("a {stop} string lies inside the reply's JSON, which was kept whole")
            )

    def allowed(self, size: int) -> Mask:
        if self._watch:
            self._watch.look_ahead(self._written)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        bits = np.unpackbits(mask, bitorder="little").view(bool)
        allowed = bits[:size]
        allowed[self._end_ids] = bits[size]
        if self._is_json:
            self._forbid_overflow(allowed)
        self._forbid_lone_space(allowed)
        self._check_matcher(bool(allowed.any()))
        return allowed

    def _forbid_overflow(self, allowed: Mask) -> None:
        """JSON's grammar takes 1e999, which its readers turn into infinity."""
        number = OPEN_EXPONENT.search(self._written[-LONGEST_NUMBER:])
        if number and re.sub(rb"\\.", b"", self._written).count(b'"') % 2 == 0:  # not in a string
            for token_id in np.flatnonzero(allowed).tolist():
                more = re.match(rb"\+?\d+", self._tokenizer.token_bytes(token_id))
                if more and math.isinf(float(number[0] + more[0])):
                    allowed[token_id] = False

    def _forbid_lone_space(self, allowed: Mask) -> None:
        """A model starts a number with one. Where a string must come instead, it would go on from
        a spelling of ' "' that it has never seen, and write nonsense."""
        if self._written.endswith(b'":') and self._matcher.compute_ff_bytes().startswith(b' "'):
            ids = np.flatnonzero(allowed).tolist()
            lone = [i for i in ids if self._tokenizer.token_bytes(i) == b" "]
            allowed[lone] = len(lone) == len(ids)

    def push(self, token_id: int) -> bool:
        """Whether the reply is now complete, and nothing may follow."""
        self._written += self._tokenizer.token_bytes(token_id)
        self._check_matcher(self._matcher.consume_token(token_id))
        return self._matcher.is_stopped()

    def _check_matcher(self, can_go_on: bool) -> None:
        if self._matcher.is_error() or not can_go_on:
            why = self._matcher.get_error().partition("\n")[0] or "no token fits it"
            raise RlxError(f"the constraint could not be followed: {why:.300}")


def vocabulary_of(tokenizer: Tokenizer, size: int, as_text: Iterable[str]) -> LLTokenizer:
    """A grammar can spell the tokens of `as_text`, even if they are control tokens."""
    return LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, size, as_text)))


class _Vocabulary:
    """What llguidance reads. Its end token is one past the model's, and stands for all of those."""

    def __init__(self, tokenizer: Tokenizer, size: int, as_text: Iterable[str]) -> None:
        self._tokenizer, self.bos_token_id, self.eos_token_id = tokenizer, None, size
        hidden = {*tokenizer.control_ids.values(), *tokenizer.end_ids}
        hidden -= set(map(tokenizer.id_of, as_text))
        self.tokens = [tokenizer.token_bytes(i) for i in range(size + 1)]
        self.special_token_ids = [
            i for i, data in enumerate(self.tokens) if i in hidden or not data
        ]
        for i in self.special_token_ids:
            self.tokens[i] = self.tokens[i] or b"<unused %d>" % i
        self._bytes = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Spells text that the grammar forces. It must come back exactly."""
        with suppress(RlxError, UnicodeDecodeError):
            ids = self._tokenizer.encode_within(text.decode())
            if b"".join(self.tokens[i] for i in ids) == text:
                return ids
        return [self._bytes[byte] for byte in text if byte in self._bytes]
