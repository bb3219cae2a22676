// Ternary weights times many tokens, for a tier that looks up faster than it multiplies. As in
// one_bit_batch.h, tokens lie in the lanes, and four weights of a row choose one of 81 vectors of
// sums. The results are integer_matmul.h's.
#pragma once

#include "integer_matmul.h"
#include "one_bit_batch.h"

namespace rlx {
namespace {

using TernaryTable = I32[Q1_0::QUADS][81];
// Fewer rows than this do not repay building the tables.
constexpr int FEWEST_TERNARY_ROWS = 192;

// Each half of a lane of a pair has four codes, and a table of its own.
template <class F>
void tabulate(const BatchGroup& group, int number, TernaryTable& table) {
    ROLLED_FOR (int quad = 0; quad < Q1_0::QUADS; ++quad) {
        I32 terms[4][3], lows[9];  // each activation times -1, 0 and 1
        UNROLLED_FOR (int i = 0; i < 4; ++i) {
            const auto [high, low] = F::quads_of_pair(number, quad / 2);
            terms[i][2] = activations_of(group, i % 2 ? high : low, quad % 2 * 2 + i / 2);
            terms[i][1] = splat(0), terms[i][0] = negated_shorts(terms[i][2]);
        }
        for_each<3, 3>(
            [&](int i, int j) { lows[3 * i + j] = add_shorts(terms[1][i], terms[0][j]); });
        for_each<3, 3>([&](int i, int j) {
            const I32 high = add_shorts(terms[3][i], terms[2][j]);
            UNROLLED_FOR (int low = 0; low < 9; ++low)
                table[quad][27 * i + 9 * j + low] = add_shorts(high, lows[low]);
        });
    }
}

// Offsets into a table count in these bytes, so that one product of bytes makes them. An x86
// address multiplies by it for nothing.
constexpr int OFFSET_UNIT = 4, ENTRY_UNITS = sizeof(I32) / OFFSET_UNIT;

INLINE I32 entry_at(const I32* table, size_t offset) {
    return load_words((const uint8_t*)table + OFFSET_UNIT * offset);
}

// Adds a block to the total of every row, from this group on. False if a weight is not ternary.
template <class F, int Group>
bool add_ternary_block(const Product& job, size_t block, const BatchGroup* groups,
                       BatchFloats* pending, BatchFloats* totals) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP, QUADS = F::GROUP / 4;
    constexpr int BLOCK_BYTES = F::BYTES * TILE_ROWS;
    constexpr bool LAST = Group + 1 == GROUPS;
    alignas(CACHE_LINE) TernaryTable table;
    tabulate<F>(groups[Group], Group, table);
    const F32 scales[] = {batch_scale(groups[Group], 0), batch_scale(groups[Group], 1)};
    I32 strays = splat(0);
    for (int top = 0; top < job.rows; top += TILE_ROWS) {
        const uint8_t* tile = job.tile + (top * job.blocks + block * TILE_ROWS) * F::BYTES;
        prefetch_range(tile + BLOCK_BYTES + Group * BLOCK_BYTES / GROUPS, BLOCK_BYTES / GROUPS);
        uint32_t entries[QUADS / 2][TILE_ROWS];  // of two quads each, to halve the loads
        float weight_scales[TILE_ROWS];
        UNROLLED_FOR (int row = 0; row < TILE_ROWS; row += LANES) {
            const Block weights = Block::at(tile, row);
            UNROLLED_FOR (int pair = 0; pair < QUADS / 2; ++pair) {
                const I32 codes = F::pair(weights, Group, pair);
                store_words(entries[pair] + row, weigh_bytes(codes, ENTRY_UNITS, 9 * ENTRY_UNITS));
            }
            if constexpr (F::MAX_CODE > 2) strays = strays | F::threes(weights, Group);
            if constexpr (LAST) store(weight_scales + row, F::scale(weights, 0));
        }
        ROLLED_FOR (size_t first = 0; first < TILE_ROWS; first += 4) {
            UNROLLED_FOR (size_t i = 0; i < 4; ++i) {
                const size_t row = first + i;
                I32 packed{};
                UNROLLED_FOR (int quad = 0; quad < QUADS; quad += 2) {
                    size_t both = entries[quad / 2][row];
                    forget(both);
                    const I32 low = entry_at(table[quad], uint16_t(both));
                    const I32 high = entry_at(table[quad + 1], both >> 16);
                    packed = add_shorts(quad ? add_shorts(packed, low) : low, high);
                }
                UNROLLED_FOR (int h = 0; h < 2; ++h) {
                    const F32 before = Group ? pending[top + row].halves[h] : splat(0.0f);
                    const F32 sum = fma(half_as_high(packed, h), scales[h], before);
                    F32& to = (LAST ? totals : pending)[top + row].halves[h];
                    to = LAST ? fma(sum, splat(weight_scales[row]), to) : sum;
                }
            }
        }
    }
    if (F::MAX_CODE > 2 && largest_lane(strays) > 0) return false;
    if constexpr (!LAST)
        return add_ternary_block<F, Group + 1>(job, block, groups, pending, totals);
    return true;
}

template <class F>
void multiply_ternary_batch(const Product& job) {
    constexpr int GROUPS = F::WEIGHTS / F::GROUP;
    uint8_t* const after_panel = job.scratch + job.blocks * Panel<F>::BYTES * TILE_ROWS;
    const BatchGroup* groups = batch_groups(job, job.blocks * GROUPS, after_panel);
    auto* totals = (BatchFloats*)(groups + job.blocks * GROUPS);
    memset((void*)totals, 0, job.rows * sizeof *totals);
    bool looks_up = job.rows >= FEWEST_TERNARY_ROWS;
    for (size_t block = 0; block < job.blocks && looks_up; ++block) {
        looks_up =
            add_ternary_block<F, 0>(job, block, groups + block * GROUPS, totals + job.rows, totals);
    }
    for (int top = 0; top < job.rows; top += TILE_ROWS) {
        if (looks_up) {
            for (int t = 0; t < job.tokens; ++t) {
                transpose<uint32_t>((const uint8_t*)(totals + top) + t * sizeof(float),
                                    sizeof *totals, TILE_ROWS, floats_of(job.out)[t] + top);
            }
        } else {
            Product tile = job;
            tile.tile += top * job.blocks * F::BYTES, tile.out.data += top * sizeof(float);
            multiply_integers<F>(tile);
        }
    }
}

}  // namespace
}  // namespace rlx
