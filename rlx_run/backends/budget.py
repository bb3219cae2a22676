"""Shares the memory among weights, working space and sequences, before any is taken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rlx_run.backends.cache.group import most_kept_tokens
from rlx_run.backends.cache.groups import CacheGroups
from rlx_run.backends.span import PAGE_TOKENS
from rlx_run.checkpoint.base import LARGE_TABLE
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError, log
from rlx_run.machine import usable_memory
from rlx_run.model import ops
from rlx_run.model.programs import shares_read
from rlx_run.options.loading import ModelOptions

BASE_BYTES = 100_000_000  # Python, its libraries, the tokenizer and the logits
ROW_BYTES = 16  # of activations, for each token of a step and each column of the widest matrix
# Unless --max-seq says, weights make room for the first context, and the second is the least.
USUAL_CONTEXT, LEAST_CONTEXT = 4096, 256


@dataclass(frozen=True)
class Budget:
    left_in_file: frozenset[Tensor]
    kv_tokens: int  # that fit beside the rest, over all sequences
    most_kv_tokens: int  # that would fit with all the weights left in their file
    kept_tokens: int  # up to so many, a new page is taken before a finished prompt is dropped
    limit: Message | str  # why there is no more room
    spare_bytes: float = 0  # beside the weights, and the sequences that are reserved or kept


def stays_in_file(matrix: Tensor) -> bool:
    """Whatever memory is free."""
    return matrix.mapped and matrix.name == LARGE_TABLE


def working_bytes(program: list[ops.Op], context: int, options: ModelOptions) -> int:
    """The memory for the activations of a step."""
    routed = (op.used * op.width // 2 for op in program if isinstance(op, ops.Experts))
    histories = (op.width // 2 for op in program if isinstance(op, ops.History))
    widest = max(
        *routed, *histories, *(matrix.shape[-1] for op in program for matrix in op.matrices), 0
    )
    return min(options.prefill_chunk, context, USUAL_CONTEXT) * widest * ROW_BYTES


def plan(
    sizes: Mapping[Tensor, int],
    mappable: set[Tensor],
    program: list[ops.Op],
    groups: CacheGroups,
    context: int,
    options: ModelOptions,
    free: float | None = None,
) -> Budget:
    """Also sets the limits of the groups.

    `sizes` has the bytes that each matrix takes in memory, which a mappable one need not.
    `free` is the memory to share, if that is not the host's.
    """
    free = usable_memory() if free is None else free
    given = (options.max_memory_gb or math.inf) * 1e9
    total = min(free, given, 2**62)
    limit = Message("{:.2f} GB is free", free / 1e9)
    if given <= free:
        limit = Message("{max_memory_gb} is {:g}", given / 1e9)
    working = BASE_BYTES + working_bytes(program, context, options)
    fixed = working + sum(size for matrix, size in sizes.items() if matrix not in mappable)

    least_tokens = min(context + PAGE_TOKENS, LEAST_CONTEXT)
    if (least := fixed + groups.bytes_for(least_tokens)) > total:
        message = "this model needs {:.2f} GB of memory, and {}"
        if fixed - working > least / 10:
            message += "; a GGUF from `rlx-run convert`, run packed on the cpu, needs less"
        raise RlxError(Message(message, math.ceil(least / 1e7) / 100, limit))
    if (kv_bytes := options.kv_cache_size or total) < (first := groups.bytes_for(PAGE_TOKENS)):
        problem = "{kv_cache_size} must hold a page of {} tokens, which takes {:,} bytes"
        raise RlxError(Message(problem, PAGE_TOKENS, first))
    reserved = min(groups.bytes_for(options.max_seq or min(context, USUAL_CONTEXT)), kv_bytes)
    used, left, shares = fixed, set(), shares_read(program)
    for matrix, size in sorted(sizes.items(), key=lambda item: -shares[item[0]]):
        if matrix in mappable and (stays_in_file(matrix) or used + size + reserved > total):
            left.add(matrix)
        elif matrix in mappable:
            used += size
    # A table that is only looked up is as fast from its file.
    if size := sum(sizes[matrix] for matrix in left if shares[matrix]):
        log.warning(
            Message(
                "{}: {:.2f} GB of weights stay in their file, which is slower", limit, size / 1e9
            )
        )
    if any(isinstance(op, ops.Pooled) for op in program):
        # An encoder's tables are most of its file. A row is read faster there than from a tile.
        left |= {matrix for matrix in mappable if not shares[matrix]}
    if kv_bytes < total - used:
        limit = Message("{kv_cache_size} is {:g} MB", kv_bytes / 1e6)
    tokens, most = (groups.tokens_in(min(kv_bytes, total - taken)) for taken in (used, fixed))
    for group in groups.others:
        group.set_limits(tokens // PAGE_TOKENS, options.kv_cache_size)
    kept = most_kept_tokens(groups.pages.entry_bytes // PAGE_TOKENS, options.kv_cache_size)
    spare = total - used - max(reserved, groups.bytes_for(kept := min(tokens, kept)))
    return Budget(frozenset(left), tokens, most, kept, limit, spare)
