// Causal attention over pages. A page holds a head's keys as one tile with positions in the lanes,
// and its values as a tile for every TILE_ROWS dimensions, with dimensions in the lanes.
#pragma once

#include "float_matmul.h"
#include "rowwise.h"

namespace rlx {
namespace {

void attend(const AttentionTask& task, float* scratch) {
    const int count = task.count, dims = task.head_dim;
    const int shortest = task.lengths[0], longest = task.lengths[count - 1];
    const int pages = (longest + PAGE_TOKENS - 1) / PAGE_TOKENS;
    const size_t padded_dims = (dims + TILE_ROWS - 1) / TILE_ROWS * TILE_ROWS;
    const FloatRows queries{scratch, padded_dims}, mixed{queries[count], padded_dims};
    // An odd number of cache lines apart, so that rows do not compete for one cache set.
    const FloatRows scores{mixed[count], size_t(pages) * PAGE_TOKENS + 16};

    for (int q = 0; q < count; ++q) memcpy(queries[q], task.queries[q], dims * sizeof(float));
    for (int page = 0; page < pages; ++page) {
        const uint8_t* upcoming =
            page + 1 < pages ? task.pages[page + 1] + task.keys : task.pages[0] + task.values;
        multiply_float_tile<Half>(task.pages[page] + task.keys, dims, queries, count,
                                  scores.from(0, page * PAGE_TOKENS), false, upcoming);
    }

    float totals[QUERY_BLOCK];
    for (int q = 0; q < count; ++q)
        totals[q] = exponentiate(scores[q], task.lengths[q], task.scale);

    // Adds the values at positions [from, to) for some of the queries.
    const auto mix = [&](int first, int some, int from, int to) {
        while (from < to) {
            const int page = from / PAGE_TOKENS, slot = from % PAGE_TOKENS;
            const int run = to - from < PAGE_TOKENS - slot ? to - from : PAGE_TOKENS - slot;
            for (int dim = 0; dim < dims; dim += TILE_ROWS) {
                const size_t at = task.values + 2 * (dim * PAGE_TOKENS + slot * TILE_ROWS);
                multiply_float_tile<Half>(task.pages[page] + at, run, scores.from(first, from),
                                          some, mixed.from(first, dim), from > 0,
                                          task.pages[page + 1 < pages ? page + 1 : page] + at);
            }
            from += run;
        }
    };
    // A masked position may hold anything, so it is skipped, never multiplied by zero.
    mix(0, count, 0, shortest);
    for (int q = 1; q < count; ++q) mix(q, count - q, task.lengths[q - 1], task.lengths[q]);

    for (int q = 0; q < count; ++q) {
        const float inverse = 1 / totals[q];
        for (int dim = 0; dim < dims; ++dim) task.outputs[q][dim] = mixed[q][dim] * inverse;
    }
}

}  // namespace
}  // namespace rlx
