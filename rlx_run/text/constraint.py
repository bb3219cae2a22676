"""Keeps a reply within a grammar, token by token. llguidance is imported only when one is."""

from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from rlx_run.checkpoint.blocks import Floats
from rlx_run.errors import RlxError
from rlx_run.options import GenerationOptions
from rlx_run.text.prompt import Prompt
from rlx_run.text.reply import THINK_TAGS, may_reason, opens_reasoning
from rlx_run.text.tokenizer import Tokenizer
from rlx_run.text.tools import CLOSE, OPEN

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class Constraint:
    """Reasoning comes before the grammar starts, and is free."""

    def __init__(
        self, matcher: "LLMatcher", tokenizer: Tokenizer, prompt: Prompt, options: GenerationOptions
    ) -> None:
        self._matcher, self._end_ids = matcher, list(tokenizer.end_ids)
        self._think, self._end_think = map(tokenizer.id_of, THINK_TAGS)
        self._may_open = may_reason(tokenizer, prompt, options)
        self._thinking = self._may_open and opens_reasoning(prompt)

    def restrict(self, logits: Floats) -> Floats:
        if self._thinking:
            allowed = np.ones(len(logits), bool)
            allowed[self._end_ids] = False
        else:
            mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            bits = np.unpackbits(mask, bitorder="little").view(bool)
            allowed = bits[: len(logits)]
            allowed[self._end_ids] = bits[len(logits)]
            self._check(bool(allowed.any()))
            if self._may_open and self._think is not None:
                allowed[self._think] = True
        return np.where(allowed, logits, np.float32("-inf"))

    def push(self, token_id: int) -> bool:
        """Whether the reply is now complete, and nothing may follow."""
        opens, self._may_open = self._may_open and token_id == self._think, False
        if opens or self._thinking:
            self._thinking = token_id != self._end_think
            return False
        self._check(self._matcher.consume_token(token_id))
        return self._matcher.is_stopped()

    def _check(self, can_go_on: bool) -> None:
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
        from llguidance import LLMatcher

        from rlx_run.text.grammar import grammar_for

        grammar = grammar_for(options, prompt.tool_form or "bare")
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0)
        constraint = Constraint(matcher, self._tokenizer, prompt, options)
        constraint.restrict(np.zeros(self._vocab_size, np.float32))  # fails now, if it cannot start
        return constraint

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        if len(self._tokenizer) == 0:
            raise RlxError("a constraint needs the model's tokenizer; name one with --tokenizer")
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
