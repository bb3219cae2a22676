// Q1_0 times many tokens. Here tokens lie in the lanes, two to each, and four bits of a row choose
// one of 16 vectors of sums, in a table that hundreds of rows share. The results are one_bit.h's.
#pragma once

#include "one_bit.h"

namespace rlx {
namespace {

constexpr int BATCH_TOKENS = 2 * LANES;

// A float for each token: the first LANES of them, and then the rest.
struct BatchFloats {
    F32 halves[2];
};

// Activations<Q1_0>, word by word.
struct BatchGroup {
    I32 quads[Q1_0::QUADS][2], start[2];
    BatchFloats scale, negated_sum;
};
static_assert(sizeof(BatchGroup) == BATCH_TOKENS * sizeof(Activations<Q1_0>));

// For each quad of a group, the 16 sums of its activations, in the two halves of each lane.
using BatchTable = I32[Q1_0::QUADS][16];
// The groups that are added up together. Their tables fill half of a common L1 cache at most.
constexpr int SPAN = 4 * sizeof(BatchTable) <= 16 << 10 ? 4 : 2;

INLINE I32 in_both_halves(int value) { return splat(int32_t(uint16_t(value) * 0x10001u)); }

INLINE I32 negated_shorts(I32 x) { return add_shorts(x ^ splat(-1), in_both_halves(1)); }

// Activation i of a quad, for two tokens in each lane.
INLINE I32 activations_of(const BatchGroup& group, int quad, int i) {
    const I32 bytes = byte_at(group.quads[quad][0], i) | byte_at(group.quads[quad][1], i) << 16;
    return add_shorts(bytes ^ in_both_halves(128), in_both_halves(-128));
}

// Each half of a lane is read as the high one. No scale is so small that undoing that rounds.
INLINE F32 half_as_high(I32 packed, int half) {
    return to_float(half ? packed & splat(int32_t(0xffff0000)) : packed << 16);
}
INLINE F32 batch_scale(const BatchGroup& group, int half) {
    return group.scale.halves[half] * splat(0x1p-16f);
}

// Puts the tokens' groups side by side in `to`, unless they are there from the last product.
INLINE const BatchGroup* batch_groups(const Product& job, size_t count, uint8_t* to) {
    for (size_t at = 0; at < count * sizeof(Activations<Q1_0>) && job.new_tokens; at += 4)
        transpose<uint32_t, BATCH_TOKENS>(job.x.data + at, job.x.stride, job.tokens,
                                          to + at * BATCH_TOKENS);
    return (const BatchGroup*)to;
}

void tabulate(const BatchGroup& group, BatchTable& table) {
    UNROLLED_FOR (int quad = 0; quad < Q1_0::QUADS; ++quad) {
        I32 twice[4], all = splat(0), entries[16];
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
            const I32 value = activations_of(group, quad, i);
            all = add_shorts(all, value), twice[i] = add_shorts(value, value);
        }
        table[quad][0] = entries[0] = negated_shorts(all);
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
            UNROLLED_FOR (int n = 0; n < 1 << i; ++n)
                table[quad][n | 1 << i] = entries[n | 1 << i] = add_shorts(entries[n], twice[i]);
        }
    }
}

// Rows are taken, and their sums kept, in the order of their bytes in a tile: one from each quarter
// in turn. This many go side by side.
constexpr int ABREAST = 2, QUARTERS = Q1_0::ROWS / Q1_0::QUARTER;

// Adds one group of some rows to their sums. `bits` is the first of the first row's four bytes.
INLINE void add_group(const uint8_t* table, const uint8_t* bits, const F32 (&scales)[2],
                      F32 (&sums)[ABREAST][2]) {
    // An x86 address can multiply an index by 8. The rest is done before the mask, for nothing.
    constexpr size_t ENTRY = sizeof(I32), STEP = ENTRY < 8 ? ENTRY : 8, REST = ENTRY / STEP;
    I32 packed[ABREAST];
    for_each<4, ABREAST>([&](int i, int r) {
        const size_t byte = bits[i * Q1_0::ROWS + r];
        size_t steps = byte * REST & 15 * REST;
        forget(steps);
        const I32 low = load_words(table + steps * STEP + 2 * i * 16 * ENTRY);
        const I32 high = load_words(table + (byte & 0xf0) * ENTRY / 16 + (2 * i + 1) * 16 * ENTRY);
        packed[r] = add_shorts(i == 0 ? low : add_shorts(packed[r], low), high);
    });
    F32 floats[ABREAST][2];
    for_each<ABREAST, 2>([&](int r, int h) { floats[r][h] = half_as_high(packed[r], h); });
    for_each<ABREAST, 2>(
        [&](int r, int h) { sums[r][h] = fma(floats[r][h], scales[h], sums[r][h]); });
}

// Adds a block to the total of every row, from its group First on. Between spans, the sums of the
// block wait in `pending`.
template <int First>
void add_block(const Product& job, size_t block, const BatchGroup* groups, BatchFloats* pending,
               BatchFloats* totals) {
    using F = Q1_0;
    constexpr bool LAST = First + SPAN == F::GROUPS;
    alignas(CACHE_LINE) BatchTable tables[SPAN];
    F32 scales[SPAN][2];
    for (int g = 0; g < SPAN; ++g) {
        tabulate(groups[First + g], tables[g]);
        for (int h = 0; h < 2; ++h) scales[g][h] = batch_scale(groups[First + g], h);
    }
    for (int top = 0; top < job.rows; top += F::ROWS) {
        const uint8_t* tile = job.tile + (top * job.blocks + block * F::ROWS) * F::BYTES;
        float weight_scales[F::ROWS];
        UNROLLED_FOR (int row = 0; row < F::ROWS; row += LANES)
            store(weight_scales + row, load_halves(tile + 2 * row));
        ROLLED_FOR (size_t lane = 0; lane < F::QUARTER; ++lane) {
            prefetch(tile + F::TILE_BYTES + lane * QUARTERS * F::BYTES);
            UNROLLED_FOR (int j = 0; j < QUARTERS; j += ABREAST) {
                const size_t place = top + QUARTERS * lane + j;
                const uint8_t* bits = tile + F::bits_at(4 * First, 0) + QUARTERS * lane;
                const uint8_t* table = (const uint8_t*)tables;
                forget(bits), forget(table);
                F32 sums[ABREAST][2];
                for_each<ABREAST, 2>([&](int r, int h) {
                    sums[r][h] = First ? pending[place + r].halves[h] : splat(0.0f);
                });
                UNROLLED_FOR (int g = 0; g < SPAN; ++g)
                    add_group(table + g * sizeof(BatchTable), bits + 4 * g * F::ROWS + j, scales[g],
                              sums);
                for_each<ABREAST, 2>([&](int r, int h) {
                    const F32 scale = splat(weight_scales[(j + r) * F::QUARTER + lane]);
                    F32& to = (LAST ? totals : pending)[place + r].halves[h];
                    to = LAST ? fma(sums[r][h], scale, to) : sums[r][h];
                });
            }
        }
    }
    if constexpr (!LAST) add_block<First + SPAN>(job, block, groups, pending, totals);
}

void multiply_one_bit_batch(const Product& job) {
    const BatchGroup* groups = batch_groups(job, job.blocks * Q1_0::GROUPS, job.scratch);
    auto* totals = (BatchFloats*)(groups + job.blocks * Q1_0::GROUPS);
    memset((void*)totals, 0, job.rows * sizeof *totals);
    for (size_t block = 0; block < job.blocks; ++block)
        add_block<0>(job, block, groups + block * Q1_0::GROUPS, totals + job.rows, totals);

    // Back to a row of floats for each token, a quarter of a tile at a time.
    for (int top = 0; top < job.rows; top += Q1_0::ROWS) {
        for (int j = 0; j < QUARTERS; ++j) {
            for (int t = 0; t < job.tokens; ++t) {
                transpose<uint32_t, Q1_0::QUARTER>(
                    (const uint8_t*)(totals + top + j) + t * sizeof(float),
                    QUARTERS * sizeof *totals, Q1_0::QUARTER,
                    floats_of(job.out)[t] + top + j * Q1_0::QUARTER);
            }
        }
    }
}

}  // namespace
}  // namespace rlx
