// Causal attention over pages of 8-bit keys and values, with integer products.
//
// Each head is first turned by a Hadamard matrix, which spreads its outliers and leaves Q.K as it
// is. A page holds a head's keys as a Q8_0 tile with positions in the lanes. Its values have one
// scale for each position, and then a tile for every TILE_ROWS dimensions. That scale goes into the
// position's weight, and a page's weights are rounded together, so no step's end shows in a result.
#pragma once

#include "attention.h"
#include "formats.h"
#include "hadamard.h"
#include "integer_matmul.h"
#include "rowwise.h"

namespace rlx {
namespace {

struct PagedKeys : Q8_0 {
    static constexpr bool IS_STREAMED = false;
};

constexpr size_t VALUE_SCALES_BYTES = PAGE_TOKENS * sizeof(float);

// What one query takes of each position in a page.
struct PageWeights {
    int8_t codes[PAGE_TOKENS];
    float scale;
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
    uint8_t* const first = values + VALUE_SCALES_BYTES + slot / 4 * 4 * TILE_ROWS + slot % 4;
    for (int dim = 0; dim < dims; dim += TILE_ROWS) {
        round_tile_row(turned + dim, rounding, codes);
        for (int i = 0; i < TILE_ROWS; ++i) first[dim * PAGE_TOKENS + 4 * i] = uint8_t(codes[i]);
    }
    return true;
}

// The scores of `count` queries in one page. As it goes, it asks for as many bytes at `upcoming`.
INLINE void score_page(const uint8_t* keys, int blocks, const Activations<PagedKeys>* queries,
                       int count, FloatRows scores, const uint8_t* upcoming) {
    using F = PagedKeys;
    constexpr int R = INTEGER_BLOCKING.vectors, PASSES = TILE_ROWS / (R * LANES);
    Upcoming next{upcoming, upcoming, F::BYTES * TILE_ROWS / size_t(PASSES * count) + 1};
    for_token_runs<INTEGER_BLOCKING.tokens>(0, count, [&](auto run, int first) {
        constexpr int T = decltype(run)::value;
        ROLLED_FOR (int row = 0; row < TILE_ROWS; row += R * LANES) {
            F32 sums[R][T];
            for_each<R, T>([&](int r, int t) { sums[r][t] = splat(0.0f); });
            ROLLED_FOR (int block = 0; block < blocks; ++block) {
                next.advance(T);
                add_group<F, F>(Block::at(keys, row).moved(block * F::BYTES), 0,
                                (const uint8_t*)(queries + first * blocks + block),
                                blocks * sizeof *queries, sums);
            }
            for_each<R, T>(
                [&](int r, int t) { store(scores[first + t] + row + r * LANES, sums[r][t]); });
        }
    });
}

// Adds one page's values to the mixes of `count` queries, with their PageWeights. It also asks for
// the values at `upcoming`.
void mix_page(const uint8_t* values, int dims, Rows weights, int count, FloatRows mixed,
              const uint8_t* upcoming) {
    constexpr int R = INTEGER_BLOCKING.vectors, QUADS = PAGE_TOKENS / 4;
    values += VALUE_SCALES_BYTES, upcoming += VALUE_SCALES_BYTES;
    Upcoming next{upcoming, upcoming, R * LANES * PAGE_TOKENS / size_t(2 * count) + 1};
    for_token_runs<INTEGER_BLOCKING.tokens>(0, count, [&](auto run, int first) {
        constexpr int T = decltype(run)::value;
        ROLLED_FOR (size_t dim = 0; dim < size_t(dims); dim += R * LANES) {
            const Block block = Block::at(values, dim % TILE_ROWS).moved(dim - dim % TILE_ROWS);
            const uint8_t* own = weights.data + first * weights.stride;
            forget(own);
            const auto of = [&](int t) { return (const PageWeights*)(own + t * weights.stride); };
            I32 sums[R][T];
            for_each<R, T>([&](int r, int t) { sums[r][t] = splat(0); });
            UNROLLED_FOR (int quad = 0; quad < QUADS; ++quad) {
                if (quad % (QUADS / 2) == 0) next.advance(T);
                I32 codes[R];
                UNROLLED_FOR (int r = 0; r < R; ++r) codes[r] = block.moved(0, r).word(4 * quad);
                for_each<T, R>([&](int t, int r) {
                    const I32 four = splat(read<int32_t>(of(t)->codes + 4 * quad));
                    sums[r][t] = add_products(sums[r][t], four, codes[r]);
                });
            }
            for_each<T, R>([&](int t, int r) {
                float* to = mixed[first + t] + dim + r * LANES;
                store(to, fma(to_float(sums[r][t]), splat(of(t)->scale), load(to)));
            });
        }
    });
}

INLINE PageWeights round_weights(const float* weights) {
    const Rounding rounding = rounding_for(weights, PAGE_TOKENS);
    PageWeights rounded;
    round_tile_row(weights, rounding, rounded.codes), rounded.scale = rounding.scale;
    return rounded;
}

// A page with an eighth of a query's weight on one position would round the others too coarsely.
// This mixes in its weights, rounded down, and leaves the remainders to go the usual way.
void mix_heavy_page(const uint8_t* values, int dims, float* weights, float* mixed) {
    PageWeights coarse = round_weights(weights);
    for (int i = 0; i < PAGE_TOKENS; ++i) {
        coarse.codes[i] -= float(coarse.codes[i]) * coarse.scale > weights[i];
        weights[i] -= float(coarse.codes[i]) * coarse.scale;
    }
    mix_page(values, dims, {(uint8_t*)&coarse, 0}, 1, {mixed, 0}, values);
}

bool attend_q8(const AttentionTask& task, float* scratch) {
    const int count = task.count, dims = task.head_dim, blocks = dims / Q8_0::WEIGHTS;
    const int pages = (task.lengths[count - 1] + PAGE_TOKENS - 1) / PAGE_TOKENS;
    const FloatRows mixed{scratch, size_t(dims)};
    auto* const queries = (Activations<PagedKeys>*)mixed[count];
    const FloatRows scores = score_rows(mixed[2 * count], pages);
    float* const value_scales = scores[count];
    const auto values = [&](int page) { return task.pages[page] + task.values; };

    for (int q = 0; q < count; ++q) {
        rotate(task.queries[q], dims, mixed[q]);
        if (!quantize<Q8_0>(mixed[q], blocks, (uint8_t*)(queries + q * blocks))) return false;
    }
    for (int page = 0; page < pages; ++page) {
        const bool is_last = page + 1 == pages;
        if (!is_last) prefetch_range(values(page + 1), VALUE_SCALES_BYTES + CACHE_LINE);
        score_page(task.pages[page] + task.keys, blocks, queries, count,
                   scores.from(0, page * PAGE_TOKENS),
                   is_last ? values(0) : task.pages[page + 1] + task.keys);
        memcpy(value_scales + page * PAGE_TOKENS, values(page), VALUE_SCALES_BYTES);
    }

    // Each row of scores is overwritten with its PageWeights.
    const float shrink = 1 / float(rotation_size(dims));
    float totals[QUERY_BLOCK];
    memset(mixed[0], 0, count * dims * sizeof(float));
    for (int q = 0; q < count; ++q) {
        const int length = task.lengths[q];
        const float total = totals[q] = weigh_positions(task, q, scores[q], task.scale * shrink);
        if (!(total >= 1)) return false;
        for (int page = 0, at = 0; page < pages; ++page, at += PAGE_TOKENS) {
            float* const own = scores[q] + at;  // none of which is above 1
            const bool is_heavy = total < 8 && at < length && 8 * largest(own, PAGE_TOKENS) > total;
            UNROLLED_FOR (int i = 0; i < PAGE_TOKENS; i += LANES)
                store(own + i, load(own + i) * load(value_scales + at + i));
            // Past a query's own position a scale may be NaN. The codes there are multiplied by 0.
            for (int i = length < at ? 0 : length - at; i < PAGE_TOKENS; ++i) own[i] = 0;
            if (is_heavy) mix_heavy_page(values(page), dims, own, mixed[q]);
            ((PageWeights*)scores[q])[page] = round_weights(own);
        }
    }
    for (int page = 0; page < pages; ++page) {
        const Rows weights{(uint8_t*)((PageWeights*)scores[0] + page),
                           scores.stride * sizeof(float)};
        mix_page(values(page), dims, weights, count, mixed, values(page + (page + 1 < pages)));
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
