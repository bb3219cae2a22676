// Cutting tokens and rows into pieces that fit the registers. No piece changes a result: each
// output is one chain of operations in one lane.
#pragma once

namespace rlx {
namespace {

constexpr int CACHE_LINE = 64;
// How far ahead of their use weights are asked for, in bytes. The processor's own prefetcher runs
// some blocks ahead in scattered order, and halves the bandwidth unless this stays ahead of it.
constexpr int prefetch_distance(int block_bytes) { return 2048 + 6 * block_bytes * TILE_ROWS; }

struct FloatRows {
    float* data;
    size_t stride;  // in floats

    INLINE float* operator[](size_t row) const { return data + row * stride; }
    INLINE FloatRows from(size_t row, size_t column) const {
        return {(*this)[row] + column, stride};
    }
};

INLINE FloatRows floats_of(Rows rows) { return {(float*)rows.data, rows.stride / sizeof(float)}; }

template <int Outer, int Inner, class Body>
INLINE void for_each(Body body) {
    UNROLLED_FOR (int i = 0; i < Outer; ++i) {
        UNROLLED_FOR (int j = 0; j < Inner; ++j) body(i, j);
    }
}

template <int N>
struct Count {
    static constexpr int value = N;
};

// Calls body(Count<n>, first) for runs of n tokens: as many of Most as fit, then ever fewer.
template <int Most, class Body>
INLINE void for_token_runs(int first, int end, Body body) {
    for (; first + Most <= end; first += Most) body(Count<Most>{}, first);
    if constexpr (Most > 1) for_token_runs<(Most > 4 ? 4 : Most - 1)>(first, end, body);
}

// The same, with the fewest runs of at most Length tokens, all about as long. Each run decodes the
// weights again, which a short one would not repay. It compiles a kernel for every length.
template <int Length, class Body>
INLINE void for_even_runs(int first, int end, Body body, int runs = -1) {
    if (runs < 0) runs = (end - first + Length - 1) / Length;
    for (; end - first > runs * (Length - 1); --runs, first += Length) body(Count<Length>{}, first);
    if constexpr (Length > 1) for_even_runs<Length - 1>(first, end, body, runs);
}

// Fewer tokens leave registers for more rows, and so for reading a tile in a single pass.
constexpr int vectors_for(Blocking blocking, int tokens) {
    int vectors = blocking.vectors;
    while (vectors * LANES < TILE_ROWS &&
           2 * vectors * tokens <= blocking.vectors * blocking.tokens)
        vectors *= 2;
    return vectors;
}

INLINE void prefetch_range(const uint8_t* from, int bytes) {
    UNROLLED_FOR (int at = 0; at < bytes; at += CACHE_LINE) prefetch(from + at);
}

}  // namespace
}  // namespace rlx
