"""Texts to embed, and sentence-transformers' answers for them."""

import base64
from importlib import import_module

import numpy as np

from rlx_run.options.generation import VectorOptions
from support import ROOT

LONG = (ROOT / "LICENSE").read_text() * 3
TEXTS = [
    "Crème brûlée, Ærøskøbing, İstanbul and e\u0301",
    "東京は日本の首都です。 한국어 Привет",
    "👩‍👩‍👧 ok 🎉🎉",
    "def f(x):\n\treturn x**2  # <b>square</b>",
    "",
    LONG,
]


def packed(vectors):
    """In steps of 1/10,000, to keep the stored answers small."""
    return base64.b64encode(np.rint(np.asarray(vectors) * 1e4).astype("<i2").tobytes()).decode()


def unpacked(text, like):
    return np.frombuffer(base64.b64decode(text), "<i2").reshape(like.shape) / 1e4


def ids_of(runner, texts, options=None):
    framed = runner.embedder.frame(texts, options or VectorOptions(truncate="tail"))
    return [one.ids for one in framed]


def ask_sentence_transformers(folder, texts, **settings):
    model = import_module("sentence_transformers").SentenceTransformer(str(folder), device="cpu")
    ids = model.tokenizer(texts, truncation=True, max_length=model.max_seq_length)["input_ids"]
    return {"ids": ids, "vectors": packed(model.float().encode(texts, **settings))}
