"""A program is a list of operations, each after its inputs."""

import hashlib

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.model.ops import BlockResults, DraftBlock, Embed, Experts, Ngrams, Op


def with_inner(program: list[Op]) -> list[Op]:
    """With the operations of any draft block before it."""
    return [
        one for op in program for one in (*(op.program if isinstance(op, DraftBlock) else ()), op)
    ]


def shares_read(program: list[Op]) -> dict[Tensor, float]:
    """How much of each matrix one token is multiplied by."""
    shares = {matrix: 0.0 for op in program for matrix in op.matrices}
    for op in program:
        if isinstance(op, DraftBlock):  # It runs only while its drafts pay.
            drafted = shares_read(op.program).items()
            shares |= {matrix: max(shares[matrix], share / 10) for matrix, share in drafted}
        elif not isinstance(op, Embed | Ngrams):
            share = op.used / op.scores.width if isinstance(op, Experts) else 1.0
            shares |= dict.fromkeys(op.matrices, share)
    return shares


def identity_of(program: list[Op]) -> str:
    """Differs whenever the operations or the weights do, without reading many weights."""
    digest, places = hashlib.sha256(), {op: at for at, op in enumerate(with_inner(program))}
    for op in places:
        digest.update(type(op).__name__.encode())
        for field, value in vars(op).items():
            digest.update(f" {field}=".encode())
            if isinstance(value, Tensor):
                origin = tuple(part for part in value.origin if not callable(part))
                facts = value.name, value.type, value.shape, origin, value.factors
                digest.update(repr(facts).encode() + value.read(0, 1).tobytes())
            elif not isinstance(value, BlockResults):  # whose operations came before
                digest.update(repr(places[value] if isinstance(value, Op) else value).encode())
    return digest.hexdigest()


def file_digests(program: list[Op]) -> str:
    """Of the files whose times can hide a change, as on Windows. It reads them whole."""
    values = (value for op in with_inner(program) for value in vars(op).values())
    parts = (part for value in values if isinstance(value, Tensor) for part in value.origin)
    digests = dict.fromkeys(part for part in parts if callable(part))
    return "".join(digest().hex() for digest in digests)
