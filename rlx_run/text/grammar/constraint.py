"""Keeps a reply within a grammar or a set of labels. llguidance is imported only for the first."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import Message, RlxError, SchemaNotMetError, log
from rlx_run.files import finite
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import THINK_TAGS, Prompt
from rlx_run.text.reply import may_reason, opens_reasoning
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.finder import ToolCall
from rlx_run.text.tools.formats import CLOSE, OPEN

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from rlx_run.text.reply_grammar import Grammar

Mask = NDArray[np.bool_]
OPEN_EXPONENT = re.compile(rb"(?<![\d.])[\d.]+[eE]\+?\d*\Z")
LONGEST_NUMBER = 400  # in bytes; a float cannot have more digits before its point


class Constraint(ABC):
    """Reasoning comes before the constraint starts, and is free."""

    def __init__(self, prompt: Prompt, options: GenerationOptions) -> None:
        self._tokenizer, self._end_ids = prompt.tokenizer, list(prompt.tokenizer.end_ids)
        self._think, self._end_think = map(prompt.tokenizer.id_of, THINK_TAGS)
        self._may_open = may_reason(prompt, options)
        self._thinking = self._may_open and opens_reasoning(prompt)

    def restrict(self, logits: Floats) -> Floats:
        if self._thinking:
            allowed = np.ones(len(logits), bool)
            allowed[self._end_ids] = False
        else:
            allowed = self._allowed(len(logits))
            if self._may_open and self._think is not None:
                allowed[self._think] = True
        return np.where(allowed, logits, np.float32("-inf"))

    def is_reasoning(self, token_id: int) -> bool:
        return self._thinking or (self._may_open and token_id == self._think)

    def push(self, token_id: int) -> bool:
        """Whether the reply is now complete, and nothing may follow."""
        is_reasoning, self._may_open = self.is_reasoning(token_id), False
        self._thinking = is_reasoning and token_id != self._end_think
        return not is_reasoning and self._consume(token_id)

    @abstractmethod
    def _allowed(self, size: int) -> Mask: ...

    def _consume(self, token_id: int) -> bool:
        return False


class Choices(Constraint):
    """The engine scores the labels whole. Their first tokens only compete with reasoning."""

    def __init__(self, prompt: Prompt, options: GenerationOptions) -> None:
        super().__init__(prompt, options)
        self.labels = {
            label: self._tokenizer.encode_exactly(label) for label in options.choice or ()
        }

    def _allowed(self, size: int) -> Mask:
        allowed = np.zeros(size, bool)
        allowed[[ids[0] for ids in self.labels.values()]] = True
        return allowed


class GrammarConstraint(Constraint):
    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        grammar: "Grammar",
        vocabulary: "LLTokenizer",
    ) -> None:
        from llguidance import LLMatcher

        from rlx_run.text.grammar.compiler import LIMITS
        from rlx_run.text.grammar.forced_text import ForcedTextWatch

        super().__init__(prompt, options)
        self._matcher = LLMatcher(vocabulary, grammar.text, log_level=0, limits=LIMITS)
        self._options, self._checks, self._written = options, grammar.checks, bytearray()
        self._watch = ForcedTextWatch(grammar.text) if options.grammar else None
        self._is_json = options.must_call or options.schema is not None

    def check(self, text: str, calls: Sequence[ToolCall], is_whole: bool) -> None:
        """Of a reply that has ended: raises for whatever the grammar could not rule out."""
        for call in calls:
            if check := self._checks.get(call.name):
                check(call.arguments, f"the call of {call.name}")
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

    def _allowed(self, size: int) -> Mask:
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

    def _consume(self, token_id: int) -> bool:
        self._written += self._tokenizer.token_bytes(token_id)
        self._check_matcher(self._matcher.consume_token(token_id))
        return self._matcher.is_stopped()

    def _check_matcher(self, can_go_on: bool) -> None:
        if self._matcher.is_error() or not can_go_on:
            why = self._matcher.get_error().partition("\n")[0] or "no token fits it"
            raise RlxError(f"the constraint could not be followed: {why:.300}")


class Guide:
    """Makes the constraints for one model."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def constraint(self, prompt: Prompt, options: GenerationOptions) -> Constraint | None:
        if not options.is_bound and not any(f.get("strict") for f in options.functions.values()):
            return None
        if len(self._tokenizer) == 0:
            raise RlxError(
                Message("a constraint needs the model's tokenizer; name one with {tokenizer}")
            )
        if options.choice:
            return Choices(prompt, options)
        from rlx_run.text.reply_grammar import grammar_for

        grammar = grammar_for(options, prompt.tool_form or "bare", self._tokenizer.control_ids)
        constraint = GrammarConstraint(prompt, options, grammar, self._vocabulary)
        constraint.restrict(np.zeros(self._vocab_size, np.float32))  # fails now, if it cannot start
        return constraint

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        return LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer, self._vocab_size)))


class _Vocabulary:
    """What llguidance reads. Its end token is one past the model's, and stands for all of those."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer, self.bos_token_id, self.eos_token_id = tokenizer, None, size
        hidden = {*tokenizer.control_ids.values(), *tokenizer.end_ids}
        hidden -= set(map(tokenizer.id_of, (OPEN, CLOSE)))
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
