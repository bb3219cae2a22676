"""Has llguidance compile a grammar, and says what is wrong with it.

llguidance recurses along references, and bounds only some of its work. So a large grammar is first
tried in a child process, which this file is, where a crash or a hang harms no other request.
"""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

# The defaults refuse an object with 600 optional properties.
LIMITS = LLParserLimits(max_items_in_row=20_000, step_max_items=200_000, verbose_errors=False)
SMALL_CHARACTERS = 4096  # too few to fill a thread's stack
TRIAL_SECONDS = 3  # of processor time
TRIAL_BYTES = 1 << 30
TRIAL_STACK_BYTES = 6 << 20  # less than the 8 MiB that the real run has
TOO_COMPLEX = "it is too complex to compile: its rules chain too deep, or it is too large"


@lru_cache(16)
def compiled(text: str, is_gbnf: bool = False) -> tuple[str, str]:
    """The grammar in llguidance's own form, and its first problem, if it has any."""
    if len(text) <= SMALL_CHARACTERS:
        return _compiled(text, is_gbnf)
    try:
        child = subprocess.run(
            [sys.executable, "-P", __file__],
            input=json.dumps([text, is_gbnf]).encode(),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            capture_output=True,
            timeout=20 * TRIAL_SECONDS,
        )
        grammar, problem = json.loads(child.stdout)
    except (ValueError, subprocess.TimeoutExpired):
        return "", TOO_COMPLEX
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


def _trial() -> None:
    grammar, problem = _compiled(*json.load(sys.stdin))
    if not problem:
        LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS).compute_bitmask()
    print(json.dumps([grammar, problem]))


if __name__ == "__main__":
    with suppress(ImportError, ValueError, OSError):  # not on Windows, and not all on macOS
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_CPU, (TRIAL_SECONDS, TRIAL_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (TRIAL_BYTES, TRIAL_BYTES))
    threading.stack_size(TRIAL_STACK_BYTES)
    threading.Thread(target=_trial).start()
