"""Keeps a reply within a set of labels or a grammar, which alone needs llguidance."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rlx_run.errors import Message, RlxError
from rlx_run.options.generation import GenerationOptions
from rlx_run.text.chat.prompt import Prompt
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.formats import CLOSE, OPEN

if TYPE_CHECKING:
    from llguidance import LLTokenizer

    from rlx_run.text.grammar.constraint import GrammarConstraint


class Choices:
    """The engine scores the labels whole. Their first tokens only compete with reasoning."""

    def __init__(self, tokenizer: Tokenizer, labels: Sequence[str], space_is_due: bool) -> None:
        self.adds_space = space_is_due and not any(label[:1].isspace() for label in labels)
        self.labels = {one: tokenizer.encode_exactly(" " * self.adds_space + one) for one in labels}

    def allowed(self, size: int) -> NDArray[np.bool_]:
        allowed = np.zeros(size, bool)
        allowed[[ids[0] for ids in self.labels.values()]] = True
        return allowed

    def push(self, token_id: int) -> bool:
        return False


Constraint: TypeAlias = "Choices | GrammarConstraint"


class Constraints:
    """Makes the constraints of one model's replies, which share its vocabulary."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def for_reply(self, prompt: Prompt, options: GenerationOptions) -> "Constraint | None":
        if not options.is_constrained:
            return None
        if len(self._tokenizer) == 0:
            raise RlxError(
                Message("a constraint needs the model's tokenizer; name one with {tokenizer}")
            )
        if options.choice:
            return Choices(self._tokenizer, options.choice, prompt.space_is_due)
        from rlx_run.text.grammar.constraint import GrammarConstraint
        from rlx_run.text.reply_grammar import grammar_for

        grammar = grammar_for(options, prompt.reply_format, self._tokenizer.control_ids)
        constraint = GrammarConstraint(self._tokenizer, options, grammar, self._vocabulary)
        constraint.allowed(self._vocab_size)  # so that it fails now, if it cannot start
        return constraint

    @cached_property
    def _vocabulary(self) -> "LLTokenizer":
        from rlx_run.text.grammar.constraint import vocabulary_of

        return vocabulary_of(self._tokenizer, self._vocab_size, (OPEN, CLOSE))
