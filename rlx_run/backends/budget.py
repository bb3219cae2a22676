"""Shares the memory among weights, working space and sequences, before any is taken."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rlx_run.backends.kv_size import NO_WINDOW, PAGE_TOKENS, KvSize, Window
from rlx_run.checkpoint.tensor import Tensor
from rlx_run.errors import Message, RlxError, log
from rlx_run.machine import usable_memory
from rlx_run.model import ops
from rlx_run.options.loading import ModelOptions

BASE_BYTES = 100_000_000  # Python, its libraries, the tokenizer and the logits
ROW_BYTES = 16  # of activations, for each token of a step and each column of the widest matrix
# Unless --max-seq says, weights make room for the first context, and the second is the least.
USUAL_CONTEXT, LEAST_CONTEXT = 4096, 256
# Unless --kv-cache-size says, finished prompts are kept up to the lesser of these.
KEPT_BYTES, KEPT_TOKENS = 512_000_000, 16384
MOST_KEPT_TOKENS = 1 << 20  # if their pages are empty, since every layer has a window
# The pages of windows may take KEPT_BYTES again, or else so many times what one sequence holds.
FEWEST_KEPT_WINDOWS = 2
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
    limit: Message | str  # why there is no more room
    token_bytes: int  # in the layers that keep every token
    state_pages: int = 0  # as many pages take the memory of one state
    running_states: int = 1
    kept_states: int = 0
    window: Window = NO_WINDOW
    kept_window_pages: int = 0

    @property
    def kv_size(self) -> KvSize:
        return KvSize(self.token_bytes, self.window)


def plan(
    sizes: Mapping[Tensor, int],
    mappable: set[Tensor],
    program: list[ops.Op],
    context: int,
    options: ModelOptions,
    free: float | None = None,
    window: Window = NO_WINDOW,
) -> Budget:
    """`sizes` has the bytes that each matrix takes in memory, which a mappable one need not.
    `free` is the memory to share, if that is not the host's.
    Without a `window`, no page is ever freed."""
    free, given = (
        usable_memory() if free is None else free,
        (options.max_memory_gb or math.inf) * 1e9,
    )
    total = min(free, given, 2**62)
    kv, state_bytes = KvSize.of(program, window), ops.state_bytes(program)
    limit = Message("{:.2f} GB is free", free / 1e9)
    if given <= free:
        limit = Message("{max_memory_gb} is {:g}", given / 1e9)
    routed = (op.used * op.width // 2 for op in program if isinstance(op, ops.Experts))
    widest = max(*routed, *(matrix.shape[-1] for matrix in sizes), 0)
    working = BASE_BYTES + min(options.prefill_chunk, context, USUAL_CONTEXT) * widest * ROW_BYTES
    working += state_bytes
    fixed = working + sum(size for matrix, size in sizes.items() if matrix not in mappable)

    least_tokens = min(context + PAGE_TOKENS, LEAST_CONTEXT)
    if (least := fixed + kv.bytes_for(least_tokens)) > total:
        message = "this model needs {:.2f} GB of memory, and {}"
        if fixed - working > least / 10:
            message += "; a GGUF from `rlx-run convert`, run packed on the cpu, needs less"
        raise RlxError(Message(message, math.ceil(least / 1e7) / 100, limit))
    page_bytes = kv.bytes_for(PAGE_TOKENS)
    if (kv_bytes := (options.kv_cache_size or total) - state_bytes) < page_bytes:
        raise RlxError(
            Message(
                "{kv_cache_size} must hold a page{} of this model, which is {:,} bytes",
                " and a state" * bool(state_bytes),
                page_bytes + state_bytes,
            )
        )
    reserved = min(kv.bytes_for(options.max_seq or min(context, USUAL_CONTEXT)), kv_bytes)
    used, left, shares = fixed, set(), ops.shares_read(program)
    for matrix, size in sorted(sizes.items(), key=lambda item: -shares[item[0]]):
        if matrix in mappable and used + size + reserved > total:
            left.add(matrix)
        elif matrix in mappable:
            used += size
    if left:
        size = sum(sizes[matrix] for matrix in left)
        log.warning(
            Message(
                "{}: {:.2f} GB of weights stay in their file, which is slower", limit, size / 1e9
            )
        )
    if any(isinstance(op, ops.Pooled) for op in program):
        # An encoder's tables are most of its file. A row is read faster there than from a tile.
        left |= {matrix for matrix in mappable if not shares[matrix]}
    if kv_bytes < total - used:
        limit = Message("{kv_cache_size} is {:g} MB", (kv_bytes + state_bytes) / 1e6)
    tokens, most = (kv.tokens_in(min(kv_bytes, total - taken)) for taken in (used, fixed))
    kept = min(tokens, _most_kept(kv.token_bytes, options))
    budget = Budget(frozenset(left), tokens, most, kept, limit, kv.token_bytes)
    if window.tokens:
        pages = _most_kept(window.page_bytes // PAGE_TOKENS, options) // PAGE_TOKENS
        pages = max(pages, FEWEST_KEPT_WINDOWS * window.most_pages)
        budget = replace(budget, window=window, kept_window_pages=pages)
    return _with_states(budget, kv.page_bytes, state_bytes, options) if state_bytes else budget


def _most_kept(token_bytes: int, options: ModelOptions) -> int:
    """In tokens."""
    if options.kv_cache_size:
        return options.kv_cache_size // token_bytes if token_bytes else MOST_KEPT_TOKENS
    return min(KEPT_TOKENS, KEPT_BYTES // max(token_bytes, 1))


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
