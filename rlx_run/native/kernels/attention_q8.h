// Causal attention over pages of 8-bit keys and values, with integer products.
//
// Each head is first turned by a Hadamard matrix, which spreads its outliers and leaves Q.K as it
// is. A page holds a head's keys as a Q8_0 tile with positions in the lanes. Its values have one
// scale for each position, and then a tile for every TILE_ROWS dimensions. That scale goes into the
// position's weight, and a page's weights are rounded together, so no step's end shows in a result.
#pragma once

#include "formats.h"
#include "hadamard.h"
#include "integer_matmul.h"
#include "rowwise.h"

namespace rlx {
namespace {

struct PagedKeys : Q8_0 {
    static constexpr bool IS_STREAMED = false;
};

struct PagedValues : Quantized<PAGE_TOKENS, PAGE_TOKENS, FULL_BYTE, BYTE_BIAS> {
    static constexpr bool IS_STREAMED = false;
    static constexpr size_t SCALES_BYTES = PAGE_TOKENS * sizeof(float);

    static INLINE I32 codes(Block block, int quad) {
        return block.word(quad * 4) ^ splat(int32_t(0x01010101u * BYTE_BIAS));
    }
    static INLINE F32 scale(Block, int) { return splat(1.0f); }
};

// The largest transform that divides a head. Applied twice, it multiplies by its size.
INLINE int rotation_size(int dims) { return dims & -dims; }

INLINE void rotate(const float* head, int dims, float* to) {
    memcpy(to, head, dims * sizeof(float));
    for (int at = 0; at < dims; at += rotation_size(dims)) hadamard(to + at, rotation_size(dims));
}

// A key is read many times, so it is worth trying some coarser scales, in which its values may
// happen to lie nearer to whole numbers.
INLINE Rounding nearest_rounding(const float* x) {
    constexpr int TRIES = 12;
    const Rounding finest = rounding_for(x, Q8_0::GROUP);
    Rounding best = finest;
    float least = INFINITY;
    for (int attempt = 0; attempt < TRIES && finest.scale > 0; ++attempt) {
        const float stretch = 1 + float(attempt) / 200, inverse = finest.inverse / stretch;
        I32 errors = splat(0);  // as integers, which add up alike in any order
        UNROLLED_FOR (int i = 0; i < Q8_0::GROUP; i += LANES) {
            const F32 exact = load(x + i) * splat(inverse),
                      off = exact - to_float(round_to_int(exact));
            errors = errors + round_to_int(off * off * splat(4096.0f));
        }
        const float error = float(sum_lanes(errors)) * stretch * stretch;
        if (error < least) least = error, best = {true, finest.scale * stretch, inverse};
    }
    return best;
}

INLINE void round_tile_row(const float* x, Rounding rounding, int8_t (&codes)[TILE_ROWS]) {
    UNROLLED_FOR (int i = 0; i < TILE_ROWS; i += LANES)
        store_bytes(codes + i, round_to_int(load(x + i) * splat(rounding.inverse)));
}

bool store_q8(const float* key, const float* value, int dims, int slot, uint8_t* keys,
              uint8_t* values) {
    float turned[MAX_HEAD_DIM];
    int8_t codes[TILE_ROWS];
    rotate(key, dims, turned);
    for (int dim = 0; dim < dims; dim += Q8_0::WEIGHTS, keys += Q8_0::BYTES * TILE_ROWS) {
        const Rounding rounding = nearest_rounding(turned + dim);
        if (!rounding.is_finite) return false;
        uint16_t scale[TILE_ROWS];
        to_halves(&rounding.scale, 1, scale), round_tile_row(turned + dim, rounding, codes);
        memcpy(keys + 2 * slot, scale, 2);
        for (int at = 0; at < Q8_0::WEIGHTS; at += 4)
            memcpy(keys + (2 + at) * TILE_ROWS + 4 * slot, codes + at, 4);
    }

    rotate(value, dims, turned);
    const Rounding rounding = rounding_for(turned, dims);
    if (!rounding.is_finite) return false;
    memcpy(values + sizeof(float) * slot, &rounding.scale, sizeof(float));
    uint8_t* const first = values + PagedValues::SCALES_BYTES + slot / 4 * 4 * TILE_ROWS + slot % 4;
    for (int dim = 0; dim < dims; dim += TILE_ROWS) {
        round_tile_row(turned + dim, rounding, codes);
        for (int i = 0; i < TILE_ROWS; ++i) first[dim * PAGE_TOKENS + 4 * i] = uint8_t(codes[i]);
    }
    return true;
}

// out[t] (+)= tile * x[t] for each of `count` tokens. As it goes, it asks for a tile at `upcoming`.
template <class F>
void multiply_page(const uint8_t* tile, int blocks, const Activations<F>* x, int count,
                   FloatRows out, bool add, const uint8_t* upcoming) {
    constexpr int R = INTEGER_BLOCKING.vectors, PASSES = TILE_ROWS / (R * LANES);
    const size_t stride = blocks * sizeof *x, share = F::BYTES * TILE_ROWS / (PASSES * count) + 1;
    Upcoming next{upcoming, upcoming, share};
    for_token_runs<INTEGER_BLOCKING.tokens>(0, count, [&](auto run, int first) {
        constexpr int T = decltype(run)::value;
        ROLLED_FOR (int row = 0; row < TILE_ROWS; row += R * LANES) {
            const auto result = [&](int r, int t) { return out[first + t] + row + r * LANES; };
            F32 sums[R][T];
            for_each<R, T>(
                [&](int r, int t) { sums[r][t] = add ? load(result(r, t)) : splat(0.0f); });
            ROLLED_FOR (int block = 0; block < blocks; ++block) {
                next.advance(T);
                add_group<F, F>(Block::at(tile, row).moved(block * F::BYTES), 0,
                                (const uint8_t*)(x + first * blocks + block), stride, sums);
            }
            for_each<R, T>([&](int r, int t) { store(result(r, t), sums[r][t]); });
        }
    });
}

bool attend_q8(const AttentionTask& task, float* scratch) {
    const int count = task.count, dims = task.head_dim, blocks = dims / Q8_0::WEIGHTS;
    const int pages = (task.lengths[count - 1] + PAGE_TOKENS - 1) / PAGE_TOKENS;
    const FloatRows mixed{scratch, size_t(dims)};
    auto* const queries = (Activations<PagedKeys>*)mixed[count];
    // An odd number of cache lines apart, so that rows do not compete for one cache set.
    const FloatRows scores{mixed[2 * count], size_t(pages) * PAGE_TOKENS + 16};

    for (int q = 0; q < count; ++q) {
        rotate(task.queries[q], dims, mixed[q]);
        if (!quantize<Q8_0>(mixed[q], blocks, (uint8_t*)(queries + q * blocks))) return false;
    }
    for (int page = 0; page < pages; ++page) {
        const uint8_t* upcoming =
            page + 1 < pages ? task.pages[page + 1] + task.keys : task.pages[0] + task.values;
        multiply_page(task.pages[page] + task.keys, blocks, queries, count,
                      scores.from(0, page * PAGE_TOKENS), false, upcoming);
    }

    const float shrink = 1 / float(rotation_size(dims));
    float totals[QUERY_BLOCK];
    for (int q = 0; q < count; ++q) {
        totals[q] = exponentiate(scores[q], task.lengths[q], task.scale * shrink);
        if (!(totals[q] >= 1)) return false;
    }

    // A page with an eighth of a query's weight on one position rounds the others too coarsely, so
    // what rounding has left over is added as well.
    constexpr float HEAVY = 8 * 127;
    memset(mixed[0], 0, count * dims * sizeof(float));
    for (int page = 0; page < pages; ++page) {
        const uint8_t* values = task.pages[page] + task.values;
        const uint8_t* upcoming = task.pages[page + 1 < pages ? page + 1 : page] + task.values;
        prefetch_range(upcoming, PagedValues::SCALES_BYTES);
        const auto add_values = [&](const Activations<PagedValues>* weights, int first, int some) {
            for (int dim = 0; dim < dims; dim += TILE_ROWS) {
                const size_t at = PagedValues::SCALES_BYTES + dim * PAGE_TOKENS;
                multiply_page(values + at, 1, weights, some, mixed.from(first, dim), true,
                              upcoming + at);
            }
        };
        Activations<PagedValues> weights[QUERY_BLOCK], remainder;
        for (int q = 0; q < count; ++q) {
            float* own = scores[q] + page * PAGE_TOKENS;
            const int seen = task.lengths[q] - page * PAGE_TOKENS;
            const bool is_heavy =
                seen > 0 && rounding_for(own, PAGE_TOKENS).scale * HEAVY > totals[q];
            UNROLLED_FOR (int i = 0; i < PAGE_TOKENS; i += LANES)
                store(own + i, load(own + i) * load((const float*)values + i));
            // Past a query's own position a scale may be NaN. The codes there are multiplied by 0.
            for (int i = seen < 0 ? 0 : seen; i < PAGE_TOKENS; ++i) own[i] = 0;
            if (!quantize<Q8_0>(own, 1, (uint8_t*)(weights + q))) return false;
            if (!is_heavy) continue;
            for (int i = 0; i < PAGE_TOKENS; ++i)
                own[i] -= float(weights[q].codes[i]) * weights[q].scale;
            quantize<Q8_0>(own, 1, (uint8_t*)&remainder), add_values(&remainder, q, 1);
        }
        add_values(weights, 0, count);
    }

    for (int q = 0; q < count; ++q) {
        const float inverse = shrink / totals[q];
        for (int dim = 0; dim < dims; ++dim) mixed[q][dim] *= inverse;
        rotate(mixed[q], dims, task.outputs[q]);
    }
    return true;
}

}  // namespace
}  // namespace rlx
