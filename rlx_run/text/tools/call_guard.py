"""Holds a call to its syntax once the model has begun one of its own accord.

It steps in only when the token that was drawn would break the call, so a reply without a slip keeps
its tokens. The tool's schema is left to `strict`: its grammar fixes the order of the arguments, and
would lose one that the model meant to write later.
"""

import re
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from rlx_run.checkpoint.blocks import Floats
from rlx_run.text.grammar.lark import ANYTHING
from rlx_run.text.tokenizer.base import Tokenizer
from rlx_run.text.tools.formats import Begun

CANDIDATES = 64  # If none of the likeliest tokens fits, the model has given the call up.
# Arguments are JSON, with the slips that lenient_json.py repairs.
RULES = rf"""
arguments: /\s+/? object
object: "{{" (pair ("," pair)* ","?)? "}}"
pair: STRING ":" value
value: object | "[" (value ("," value)* ","?)? "]" | STRING | NUMBER | WORD
STRING: /"([^"\\]|\\(.|\n))*"/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?/
WORD: /[tT]rue|[fF]alse|null|None/
UP_TO_AN_END_TAG: REST ("</function>" | "</tool_call>") REST
REST: {ANYTHING}
%ignore /[ \t\r\n]+/
"""
AFTER_A_QUOTE = re.compile(rb'"[\s,]*\Z')


class CallGuard:
    def __init__(self, tokenizer: Tokenizer, begun: Begun) -> None:
        grammar = LLMatcher.grammar_from_lark(f"start: {begun.syntax} REST?{RULES}")
        self._matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        self._tokenizer, self._tail, self.is_done = tokenizer, b"", False
        self._take(begun.text.encode())

    def restrict(self, logits: Floats, drawn: Callable[[Floats], int]) -> Floats:
        """The logits themselves, unless the token that they give would break the call."""
        if self._fits(token_id := drawn(logits)) or self._follows_a_stray_quote(token_id):
            return logits
        likeliest = np.argsort(-logits, kind="stable")[:CANDIDATES].tolist()
        if not (fitting := list(filter(self._fits, likeliest))):
            return logits
        restricted = np.full_like(logits, -np.inf)
        restricted[fitting] = logits[fitting]
        return restricted

    def push(self, token_id: int) -> None:
        self._take(self._tokenizer.token_bytes(token_id))

    def _take(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-100:]
        self.is_done = not self._matcher.consume_tokens(list(data)) or self._matcher.is_accepting()

    def _fits(self, token_id: int) -> bool:
        if token_id in self._tokenizer.end_ids:
            return self._is_in_a_value()
        data = list(self._tokenizer.token_bytes(token_id))
        return self._matcher.validate_tokens(data) == len(data)

    def _is_in_a_value(self) -> bool:
        """A model that stops there has lost a quote or a tag, and would go on by inventing more."""
        takes_any_text = self._matcher.validate_tokens([1]) == 1
        return takes_any_text and not self._tail.rstrip().endswith(b"</parameter>")

    def _follows_a_stray_quote(self, token_id: int) -> bool:
        """The model thinks that the string goes on. Closing the call now would cut its value."""
        if token_id in self._tokenizer.end_ids:
            return False
        data = self._tokenizer.token_bytes(token_id)
        good = self._matcher.validate_tokens(list(data))
        return bool(AFTER_A_QUOTE.search(self._tail + data[:good])) and data[good] not in b"}]<"
