"""Reads a template's source, and rewrites what Jinja2 has and MiniJinja lacks."""

import re
import sys
from functools import lru_cache

from rlx_run.text.chat.jinja_filters import FILTERS

# MiniJinja has `replace`, `join` and `format`, and meters what they make. Python does the rest.
TEXT_METHODS = {name for name in dir(str) if not name.startswith("_")}
TEXT_METHODS -= {"replace", "join", "format", "format_map", "encode", "maketrans", "translate"}
WORD_OPERATORS = {"and", "or", "not", "in", "is", "if", "elif", "else"}

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_TOKEN = re.compile(rf"{_STRING}|\w+|\s+|.", re.S)
LONGEST_TAG = 384 if sys.platform == "win32" else 1024  # Its stacks are a quarter as large.
_TAG_START = re.compile(r"\{#.*?(?:#\}|\Z)|\{%[-+]?\s*raw\b.*?(?:endraw|\Z)|(\{[{%])", re.S)
_GENERATION = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_TEXT_CALL = re.compile(rf"\.({'|'.join(sorted(TEXT_METHODS))})\(")
_PASSED_TO_PYTHON = re.compile(rf"is\s+(not\s+)?(iterable|sequence)\b|\|\s*({'|'.join(FILTERS)})\b")
_PERCENT_FORMAT = re.compile(r"\s*%\s*(?:(?=\()|(\w(?:[\w.]|\[[^\[\]]*\]|\([^()]*\))*+)(?![\[(|]))")
_TAG = re.compile(r"\{[{%].*?(?:[%}]\}|\Z)", re.S)
_NESTING = re.compile(
    r"\bset\s+\w+\.\w+\s*=[^%]*[\[{(|]"  # a namespace is given something built
    r"|\b(?:set|with)\s[^%]*[=,(+:]\s*[\[{](?![\]}])"  # a variable is given a filled list
    r"|\.(?:append|extend|insert|update|setdefault)\("
)


@lru_cache(8)
def adapted(source: str) -> str:
    """The same template, with what MiniJinja lacks said in what it has."""
    pieces, at = [], 0
    while found := _TAG_START.search(source, at):
        if tag := _GENERATION.match(source, found.start()):  # which only marks text for training
            body = "endwith" if tag[2] else "with _generation = true"
            pieces += [source[at : found.start()], tag[1], body, tag[3]]
            at = tag.end()
        else:
            pieces.append(source[at : found.end()])
            at = _adapt_tag(source, found.end(), pieces) if found[1] else found.end()
    return "".join([*pieces, source[at:]])


def _adapt_tag(source: str, at: int, pieces: list[str]) -> int:
    """`x.y.rsplit(` becomes `_text(x.y).rsplit(`. Returns where the tag ends."""
    starts = [len(pieces)]  # of the operand that is being read, at each depth of brackets
    previous = ""
    while match := _TOKEN.match(source, at):
        token, start, at = match[0], at, match.end()
        if len(starts) == 1 and source.startswith(("%}", "}}"), start):
            pieces.append(source[start : start + 2])
            return start + 2
        if _TEXT_CALL.match(source, start) and starts[-1] < len(pieces):
            pieces[starts[-1]] = f" _text({pieces[starts[-1]]}"
            pieces.append(")")
        elif _PASSED_TO_PYTHON.match(source, start):
            pieces.append("|default('') ")  # Python would be given None for what is undefined
        elif token[0] in "'\"" and (percent := _PERCENT_FORMAT.match(source, at)):
            operand = adapted(f"{{{{({percent[1]})}}}}")[2:-2] if percent[1] else ""
            token, at = f"{token}|format{operand}", percent.end()
        pieces.append(token)
        if token in ("(", "[", "{"):
            starts.append(len(pieces))
        elif token in (")", "]", "}") and len(starts) > 1:
            starts.pop()
        elif token[0].isalnum() or token[0] in "_'\"":
            if previous != ".":
                starts[-1] = len(pieces) - (token not in WORD_OPERATORS)
        elif token != "." and not token.isspace():
            starts[-1] = len(pieces)
        previous = previous if token.isspace() else token
    return len(source)


def may_crash(source: str) -> bool:
    """Whether it has a very long expression, formats to a width, or can put a value in itself."""
    names = set(re.findall(r"\bset\s+(\w+)\.", source))
    assigned = set(re.findall(r"\bset\s+\w+\.\w+\s*=\s*(\w++)(?!\.)", source))
    is_long = len(source) > 16_384 or any(len(tag) > LONGEST_TAG for tag in _TAG.findall(source))
    return is_long or bool(
        re.search(r"[.|]\s*format\b", adapted(source))
        or names & assigned
        or _NESTING.search(source)
    )
