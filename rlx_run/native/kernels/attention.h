// Causal attention over pages. A page holds a head's keys as one tile with positions in the lanes,
// and its values as a tile for every TILE_ROWS dimensions, with dimensions in the lanes.
#pragma once

#include "float_matmul.h"
#include "rowwise.h"

namespace rlx {
namespace {

// Turns a query's scores into weights, and returns their sum. Positions before its window get
// zeros, so no sum depends on the page at which its task begins.
INLINE float weigh_positions(const AttentionTask& task, int query, float* scores, float scale) {
    const int start = task.starts[query], length = task.lengths[query];
    for (int i = 0; i < start; ++i) scores[i] = -INFINITY;
    if (const float* biases = task.biases[query]) {
        const float inverse = 1 / scale;
        for (int i = start; i < length; ++i) scores[i] += biases[i] * inverse;
    }
    if (!task.sinks[query]) return exponentiate(scores, length, scale);
    scores[length] = *task.sinks[query] / scale;
    const float total = exponentiate(scores, length + 1, scale);
    return scores[length] = 0, total;
}

// With room for a sink, and an odd number of cache lines apart, so that rows do not compete for one
// cache set.
INLINE FloatRows score_rows(float* memory, int pages) {
    return {memory, size_t(pages + 1) * PAGE_TOKENS + 16};
}

void attend(const AttentionTask& task, float* scratch) {
    const int count = task.count, dims = task.head_dim;
    const int longest = task.lengths[count - 1];
    const int pages = (longest + PAGE_TOKENS - 1) / PAGE_TOKENS;
    const size_t padded_dims = (dims + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
    const FloatRows queries{scratch, padded_dims}, mixed{queries[count], padded_dims};
    const FloatRows scores = score_rows(mixed[count], pages);

    for (int q = 0; q < count; ++q) memcpy(queries[q], task.queries[q], dims * sizeof(float));
    for (int page = 0; page < pages; ++page) {
        const uint8_t* upcoming =
            page + 1 < pages ? task.pages[page + 1] + task.keys : task.pages[0] + task.values;
        multiply_float_tile<Half>(task.pages[page] + task.keys, dims, queries, count,
                                  scores.from(0, page * PAGE_TOKENS), false, upcoming);
    }

    // Up to `longest` values are finite, so a weight of zero changes nothing but the sign of a
    // zero, which no result shows. Past it they may be NaN, and are never read.
    float totals[QUERY_BLOCK];
    for (int q = 0; q < count; ++q) {
        totals[q] = weigh_positions(task, q, scores[q], task.scale);
        for (int i = task.lengths[q]; i < longest; ++i) scores[q][i] = 0;
    }

    for (int page = 0; page < pages; ++page) {
        const int from = page * PAGE_TOKENS, last = page + 1 == pages;
        for (int dim = 0; dim < dims; dim += TILE_ROWS) {
            const size_t at = task.values + 2 * dim * PAGE_TOKENS;
            multiply_float_tile<Half>(task.pages[page] + at, last ? longest - from : PAGE_TOKENS,
                                      scores.from(0, from), count, mixed.from(0, dim), page > 0,
                                      task.pages[last ? page : page + 1] + at);
        }
    }

    for (int q = 0; q < count; ++q) {
        const float inverse = 1 / totals[q];
        for (int dim = 0; dim < dims; ++dim) task.outputs[q][dim] = mixed[q][dim] * inverse;
    }
}

}  // namespace
}  // namespace rlx
