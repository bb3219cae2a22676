"""Has llguidance compile a grammar, and says what is wrong with it."""

import re
import sys
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from rlx_run.text.child_process import in_child

# The defaults refuse an object with 600 optional properties.
LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
# A grammar gets a trial if it could fill a thread's stack, or if it intersects parts of itself,
# which can take any time and memory.
SMALL_CHARACTERS = 1024 if sys.platform == "win32" else 4096  # Its stacks are a quarter as large.
INTERSECTION = re.compile(r'"(pattern|patternProperties|allOf|oneOf)"|[&~]')
TOO_COMPLEX = "it is too complex to compile: its rules chain too deep, or it is too large"


@lru_cache(64)
def compiled(text: str, is_gbnf: bool = False) -> tuple[str, str]:
    """The grammar in llguidance's own form, and its first problem, if it has any."""
    if len(text) <= SMALL_CHARACTERS and not INTERSECTION.search(text):
        return _compiled(text, is_gbnf)
    grammar, problem = in_child(_started, text, is_gbnf) or ("", TOO_COMPLEX)
    return grammar, problem


def _compiled(text: str, is_gbnf: bool) -> tuple[str, str]:
    try:
        grammar = grammar_from("gbnf", text) if is_gbnf else text
        has_failed, notes = LLMatcher.validate_grammar_with_warnings(grammar, limits=LIMITS)
    except RecursionError:
        return "", TOO_COMPLEX
    except Exception as error:  # the reader of GBNF raises this very class
        return "", str(error) or TOO_COMPLEX
    return grammar, notes[0] if has_failed or notes else ""


def _started(text: str, is_gbnf: bool) -> tuple[str, str]:
    grammar, problem = _compiled(text, is_gbnf)
    if not problem:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()
    return grammar, problem
