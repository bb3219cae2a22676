// The inner loops of a delta net. A head's state is a matrix with a row for each dimension of a
// key, cut into strips of TILE_ROWS values. Values lie in the lanes, so each sum is one chain.
#pragma once

#include "blocking.h"
#include "rowwise.h"

namespace rlx {
namespace {

void convolve(const float* weights, int taps, size_t channels, size_t stride, float* x) {
    for (size_t i = 0; i < channels; i += LANES) {
        F32 sum = splat(0.0f);
        for (int tap = 0; tap < taps; ++tap)
            sum = fma(load(weights + tap * channels + i), load(x + tap * stride + i), sum);
        store(x + i, times_sigmoid(sum, sum));
    }
}

void delta_rule(const DeltaStep& given) {
    constexpr int V = TILE_ROWS / LANES;
    const DeltaStep step = given;  // or each store would have its pointers read again
    const F32 decay = splat(step.decay);
    F32 errors[V], outputs[V];
    UNROLLED_FOR (int v = 0; v < V; ++v) errors[v] = outputs[v] = splat(0.0f);
    for (int row = 0; row < step.key_dim; ++row) {
        const float* state = step.state + row * TILE_ROWS;
        prefetch_range((const uint8_t*)(state + step.key_dim * TILE_ROWS), 2 * TILE_ROWS);
        const F32 key = splat(step.key[row]);
        UNROLLED_FOR (int v = 0; v < V; ++v)
            errors[v] = fma(load(state + v * LANES), key, errors[v]);
    }
    UNROLLED_FOR (int v = 0; v < V; ++v)
        errors[v] = (load(step.value + v * LANES) - errors[v] * decay) * splat(step.rate);
    for (int row = 0; row < step.key_dim; ++row) {
        const float* state = step.state + row * TILE_ROWS;
        prefetch_range((const uint8_t*)(state + step.key_dim * TILE_ROWS + TILE_ROWS / 2),
                       2 * TILE_ROWS);
        const F32 key = splat(step.key[row]), query = splat(step.query[row]);
        UNROLLED_FOR (int v = 0; v < V; ++v) {
            const F32 updated = fma(key, errors[v], load(state + v * LANES) * decay);
            store(step.updated + row * TILE_ROWS + v * LANES, updated);
            outputs[v] = fma(updated, query, outputs[v]);
        }
    }
    UNROLLED_FOR (int v = 0; v < V; ++v) store(step.out + v * LANES, outputs[v]);
}

}  // namespace
}  // namespace rlx
