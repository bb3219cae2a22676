"""Shares the memory among weights, working space and sequences, before any is taken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import RlxError, log
from rlx_run.machine import usable_memory
from rlx_run.model import ops
from rlx_run.native import core
from rlx_run.options import ModelOptions

PAGE_TOKENS = core.PAGE_TOKENS
BASE_BYTES = 100_000_000  # Python, its libraries, the tokenizer and the logits
ROW_BYTES = 16  # of activations, for each token of a step and each column of the widest matrix
# Unless --max-seq says, weights make room for the first context, and the second is the least.
USUAL_CONTEXT, LEAST_CONTEXT = 4096, 256
# Unless --kv-cache-size says, finished prompts are kept up to the lesser of these.
KEPT_BYTES, KEPT_TOKENS = 512_000_000, 16384
# Saved states may take KEPT_BYTES again, as long as their number is within these.
FEWEST_KEPT_STATES, MOST_KEPT_STATES = 4, 64
# Each step reads and writes every running state, so past this more of them add little speed.
RUNNING_STATE_BYTES = 3_000_000_000


@dataclass(frozen=True)
class Budget:
    left_in_file: frozenset[Tensor]
    kv_tokens: int  # that fit beside the rest and one recurrent state, over all sequences
    most_kv_tokens: int  # that would fit with all the weights left in their file
    kept_tokens: int  # up to so many, a new page is taken before a finished prompt is dropped
    limit: str  # for messages
    token_bytes: int
    state_pages: int = 0  # as many pages take the memory of one state
    running_states: int = 1
    kept_states: int = 0


def plan(
    sizes: Mapping[Tensor, int],
    mappable: set[Tensor],
    program: list[ops.Op],
    context: int,
    options: ModelOptions,
    free: float | None = None,
) -> Budget:
    """`sizes` has the bytes that each matrix takes in memory, which a mappable one need not.
    `free` is the memory to share, if that is not the host's."""
    free, given = (
        usable_memory() if free is None else free,
        (options.max_memory_gb or math.inf) * 1e9,
    )
    total = min(free, given, 2**62)
    token_bytes, state_bytes = ops.kv_bytes(program), ops.state_bytes(program)
    limit = (
        f"--max-memory-gb is {given / 1e9:g}" if given <= free else f"{free / 1e9:.2f} GB is free"
    )
    widest = max(matrix.shape[-1] for matrix in sizes)
    working = BASE_BYTES + min(options.prefill_chunk, context, USUAL_CONTEXT) * widest * ROW_BYTES
    working += state_bytes
    fixed = working + sum(size for matrix, size in sizes.items() if matrix not in mappable)

    least_tokens = min(context + PAGE_TOKENS, LEAST_CONTEXT)
    if (least := fixed + least_tokens * token_bytes) > total:
        message = f"this model needs {math.ceil(least / 1e7) / 100:.2f} GB of memory, and {limit}"
        if fixed - working > least / 10:
            message += "; a GGUF from `rlx-run convert`, run packed on the cpu, needs less"
        raise RlxError(message)
    page_bytes = PAGE_TOKENS * max(token_bytes, 1)
    if (kv_bytes := (options.kv_cache_size or total) - state_bytes) < page_bytes:
        raise RlxError(
            f"--kv-cache-size must hold a page{' and a state' * bool(state_bytes)} of this model, "
            f"which is {page_bytes + state_bytes:,} bytes"
        )
    wanted = math.ceil((options.max_seq or min(context, USUAL_CONTEXT)) / PAGE_TOKENS) * page_bytes
    reserved = min(wanted, kv_bytes)
    used, left = fixed, set()
    for matrix, size in sizes.items():
        if matrix in mappable and used + size + reserved > total:
            left.add(matrix)
        elif matrix in mappable:
            used += size
    if left:
        size = sum(sizes[matrix] for matrix in left)
        log.warning("%s: %.2f GB of weights stay in their file, which is slower", limit, size / 1e9)
    if kv_bytes < total - used:
        limit = f"--kv-cache-size is {(kv_bytes + state_bytes) / 1e6:g} MB"
    tokens, most = (
        int(min(kv_bytes, total - taken)) // page_bytes * PAGE_TOKENS for taken in (used, fixed)
    )
    kept = tokens if options.kv_cache_size else min(KEPT_TOKENS, KEPT_BYTES // max(token_bytes, 1))
    budget = Budget(frozenset(left), tokens, most, min(kept, tokens), limit, token_bytes)
    return _with_states(budget, page_bytes, state_bytes, options) if state_bytes else budget


def _with_states(
    budget: Budget, page_bytes: int, state_bytes: int, options: ModelOptions
) -> Budget:
    """Saved states take half of the memory at most, since each needs its pages too."""
    state_pages = math.ceil(state_bytes / page_bytes)
    running = 1 + budget.kv_tokens // PAGE_TOKENS // state_pages
    kept = running // 2
    if not options.kv_cache_size:
        running = min(running, max(1, RUNNING_STATE_BYTES // state_bytes))
        kept = min(kept, max(FEWEST_KEPT_STATES, min(KEPT_BYTES // state_bytes, MOST_KEPT_STATES)))
    return replace(budget, state_pages=state_pages, running_states=running, kept_states=kept)
