"""Tokenizers, and random texts to try them on."""

import random

from rlx_run.checkpoint.locate import open_checkpoint
from rlx_run.model.architectures import ARCHITECTURES
from rlx_run.options.loading import SourceOptions
from rlx_run.text.tokenizer.loading import load_tokenizer

ALPHABET = [
    *"aeT'sd 0129.,-\n\r\t\x1c\x85\xa0é\u0301ß中²٣😀\u2028\u3000",
    "  ",
    " the",
    "'LL",
    "123",
]


def tokenizer_of(weights, tokenizer=None):
    options = SourceOptions(weights=weights, tokenizer=tokenizer)
    return load_tokenizer(open_checkpoint(options, ARCHITECTURES).read_vocabulary())


def random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(ALPHABET, k=rng.randrange(30))) for _ in range(count)]
