"""Pieces of llguidance's language for grammars."""

import json

ANYTHING = r"/(.|\n)*/"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
