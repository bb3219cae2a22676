from collections.abc import Iterator, Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

ROW_PADDING: int
SHORT_TILE_ROWS: int
PAGE_TOKENS: int
MOST_TENTATIVE: int
HADAMARD_RUN: int
INDEX_BLOCK: int

def usable_tiers() -> list[str]: ...
def exact_tier(name: str, /) -> str: ...
def set_grid(type: str, entries: NDArray[np.uint32], /) -> None: ...

class Pool:
    def __init__(self, threads: int, /) -> None: ...
    @property
    def barriers(self) -> int: ...
    @property
    def shared_seconds(self) -> float: ...

def read_through(tier: str, pool: Pool, memory: NDArray[np.uint8], /) -> None: ...

class Page:
    def __init__(self, memory: NDArray[np.uint8]) -> None: ...

class Value:
    @property
    def slot(self) -> int: ...
    @property
    def width(self) -> int: ...

class Matrix:
    scale: float
    def __init__(
        self, tier: str, type: str, rows: int, columns: int, memory: NDArray[np.uint8]
    ) -> None: ...
    @staticmethod
    def in_file(tier: str, type: str, columns: int, rows: NDArray[np.uint8]) -> Matrix: ...
    @property
    def quantized(self) -> bool: ...
    def fill(self, pool: Pool, first: int, rows: NDArray[np.uint8], /) -> bool: ...

class Projection:
    def __init__(self, x: Value, weights: Sequence[Matrix], bias: Sequence[float], /) -> None: ...

class Attention:
    def __init__(
        self,
        head_dim: int,
        is_q8: bool,
        window: int,
        scale: float,
        is_causal: bool,
        sinks: Sequence[float],
        biases: Sequence[float],
        /,
    ) -> None: ...

class Index:
    def __init__(self, queries: Value, keys: Value, blocks: int, /) -> None: ...

class Ngrams:
    def __init__(
        self,
        multipliers: Sequence[int],
        sizes: Sequence[int],
        offsets: Sequence[int],
        end_token: int,
        /,
    ) -> None: ...

class Rope:
    def __init__(
        self,
        turns: Sequence[float],
        magnitude: float,
        interleaved: bool,
        unrotated: int,
        shift: int,
        growth: float,
        period: int,
        axes: Sequence[int],
        lag: int,
        /,
    ) -> None: ...

class Activation(Enum):
    sigmoid = 0
    silu = 1
    gelu = 2
    cdf = 3
    exact_gelu = 4
    clamped = 5
    tanh_cdf = 6

class Lookup(Enum):
    token = 0
    position = 1
    segment = 2

class DeltaNet:
    def __init__(
        self,
        key_heads: int,
        key_dim: int,
        epsilon: float,
        convolution: NDArray[np.float32],
        log_decays: NDArray[np.float32],
        step_biases: NDArray[np.float32],
        /,
    ) -> None: ...

_Bytes = NDArray[np.uint8]
_Layout = tuple[Sequence[tuple[int, NDArray[np.float32]]], NDArray[np.int32], int, bool]
_Span = tuple[
    Sequence[int], int, int, Sequence[Page], _Bytes | None, int, int, int, list[_Bytes], int,
    _Layout | None,
]  # fmt: skip

# A Program points into its matrices' memory: keep them for as long as it.
class Program:
    def __init__(self, tier: str, /) -> None: ...
    @property
    def page_bytes(self) -> int: ...
    @property
    def window_page_bytes(self) -> int: ...
    @property
    def state_bytes(self) -> int: ...
    @property
    def journal_bytes(self) -> int: ...
    @property
    def seconds(self) -> list[float]: ...
    def embed(self, slot: int, table: Matrix, scale: float, by: Lookup, /) -> Value: ...
    def pool(self, slot: int, x: Value, is_mean: bool, /) -> Value: ...
    def given(self, slot: int, width: int, /) -> Value: ...
    def emit(self, x: Value, /) -> Value: ...
    def splice(self, x: Value, /) -> Value: ...
    def clamp(self, slot: int, x: Value, low: float, high: float, /) -> Value: ...
    def concat(self, slot: int, x: Value, y: Value, /) -> Value: ...
    def select(self, slot: int, x: Value, /) -> Value: ...
    def heads(self, slot: int, x: Value, size: int, order: Sequence[int], /) -> Value: ...
    def gate(self, slot: int, x: Value, gate: Value, activation: Activation, /) -> Value: ...
    def add(self, slot: int, x: Value, y: Value, scale: float, /) -> Value: ...
    def soft_cap(self, x: Value, cap: float, /) -> Value: ...
    def hadamard(
        self, slot: int, x: Value, signs: NDArray[np.float32], block: int, signs_last: bool, /
    ) -> Value: ...
    def norm(
        self,
        slot: int,
        x: Value,
        weight: NDArray[np.float32],
        epsilon: float,
        bias: Sequence[float],
        run: int,
        /,
    ) -> Value: ...
    def quantize(self, slot: int, x: Value, weight: Matrix, /) -> Value: ...
    def matmul(
        self,
        slot: int,
        product: Projection,
        gate: Projection | None,
        residual: Value | None,
        joins_last: bool,
        activation: Activation,
    ) -> Value: ...
    def route(self, slot: int, x: Value, scores: Value, used: int, rescales: bool, /) -> Value: ...
    def mix(self, slot: int, x: Value, residual: Value | None) -> Value: ...
    def rope(self, slot: int, x: Value, rope: Rope, /) -> Value: ...
    def attention(
        self,
        slot: int,
        queries: Value,
        keys: Value,
        values: Value,
        settings: Attention,
        index: Index | None,
    ) -> Value: ...
    def attend_again(self, slot: int, queries: Value, number: int, /) -> Value: ...
    def fold(self, slot: int, x: Value, size: int, /) -> Value: ...
    def spread(
        self, slot: int, x: Value, gates: Value, scale: float, residual: Value | None
    ) -> Value: ...
    def likeness(self, slot: int, x: Value, y: Value, size: int, /) -> Value: ...
    def token_ids(self, slot: int, /) -> Value: ...
    def history(self, slot: int, x: Value, length: int, step: int, /) -> Value: ...
    def convolve(
        self, slot: int, history: Value, length: int, taps: Sequence[float], /
    ) -> Value: ...
    def ngrams(
        self, slot: int, ids: Value, table: Sequence[Matrix], hashing: Ngrams, /
    ) -> Value: ...
    def delta_net(
        self, slot: int, qkv: Value, alpha: Value, beta: Value, net: DeltaNet, /
    ) -> Value: ...
    def run(
        self,
        pool: Pool,
        spans: Sequence[_Span],
        result: Value,
        out: NDArray[np.float32],
        given: NDArray[np.float32] | None = None,
        emitted: NDArray[np.float32] | None = None,
        piece: int = 0,
        pieces: int = 1,
    ) -> bool: ...

class StandardFloats:
    def restore(self) -> None: ...

class TruncationGuard:
    def __init__(self, mapping: NDArray[np.uint8], /) -> None: ...
    @property
    def has_faulted(self) -> bool: ...

def log(x: float, /) -> float: ...
def top_k(values: NDArray[np.float32], k: int, /) -> list[int]: ...
def exponentiate(tier: str, x: NDArray[np.float32], size: int, scale: float) -> float: ...

class Draw:
    def __init__(
        self,
        tier: str,
        logits: NDArray[np.float32],
        scale: float,
        top_k: int,
        top_p: float,
        min_p: float,
        coin: float,
    ) -> None: ...
    def token(self) -> int: ...

def draw_together(pool: Pool, draws: Sequence[Draw], /) -> list[int]: ...

class StringTable:
    def __init__(self, data: NDArray[np.uint8], count: int) -> None: ...
    @property
    def nbytes(self) -> int: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> bytes: ...
    def __iter__(self) -> Iterator[bytes]: ...
    def find(self, text: str, /) -> int: ...

def merge_pairs(
    words: Sequence[str], tokens: StringTable, merges: StringTable, whole_words_first: bool, /
) -> list[int]: ...
