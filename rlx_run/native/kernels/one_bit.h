// Q1_0 without multiplying. Four weights of +1 or -1 select one of 16 sums of four activations, and
// a byte shuffle makes that choice for four times as many rows as a vector has lanes. The integer
// sums, and the float operations on them, are the ones that integer_matmul.h would make.
#pragma once

#include "block.h"
#include "blocking.h"
#include "quantize.h"
#include "tiles.h"

namespace rlx {
namespace {

// A block of a tile is the scale of every row, then each of the 16 bytes of bits for every row.
// Among those, row 16 * j + lane is byte j of that lane.
struct Q1_0 : Quantized<128, 18, 1, 0> {
    static constexpr int ROWS = WIDE_TILE_ROWS, QUARTER = ROWS / 4;
    static constexpr int GROUPS = WEIGHTS / GROUP, QUADS = GROUP / 4, TILE_BYTES = BYTES * ROWS;

    static constexpr int bits_at(int byte, int lane) { return (2 + byte) * ROWS + 4 * lane; }
    static constexpr int first_byte_of(unsigned row) {
        return bits_at(0, row % QUARTER) + row / QUARTER;
    }
};

// The 16 sums of four activations, each as 32 * high + low, so that eight add up within bytes.
struct SumTable {
    int8_t low[16], high[16];
};
constexpr int TABLE_BYTES = Q1_0::GROUPS * Q1_0::QUADS * sizeof(SumTable);  // for a block

inline bool repack_one_bit(const uint8_t* rows, int count, size_t blocks, uint8_t* tile) {
    using F = Q1_0;
    const size_t stride = blocks * F::BYTES;
    bool finite = true;
    for (size_t at = 0; at < stride; at += F::BYTES, tile += F::TILE_BYTES) {
        prefetch_range(rows + (stride + at) * F::ROWS, F::TILE_BYTES);
        finite &= transpose<uint16_t, F::ROWS>(rows + at, stride, count, tile, Half::EXPONENT);
        for (int first = 0; first < 16; first += 4) {
            uint32_t words[F::ROWS];
            transpose<uint32_t, F::ROWS>(rows + at + 2 + first, stride, count, words);
            for (int lane = 0; lane < F::QUARTER; lane += LANES) {
                UNROLLED_FOR (int byte = 0; byte < 4; ++byte) {
                    I32 four = splat(0);
                    UNROLLED_FOR (int j = 0; j < 4; ++j)
                        four = four | byte_at(load_words(words + j * F::QUARTER + lane), byte)
                                          << 8 * j;
                    store_words(tile + F::bits_at(first + byte, lane), four);
                }
            }
        }
    }
    return finite;
}

inline void read_one_bit_row(const uint8_t* tile, int row, size_t blocks, float* out) {
    using F = Q1_0;
    for (; blocks > 0; --blocks, tile += F::TILE_BYTES) {
        float scales[LANES];
        store(scales, load_halves(tile + 2 * (row - row % LANES)));
        for (int i = 0; i < F::WEIGHTS; ++i) {
            const int byte = tile[F::first_byte_of(row) + i / 8 * F::ROWS];
            *out++ = float((byte >> i % 8 & 1) * 2 - 1) * scales[row % LANES];
        }
    }
}

void tabulate(const Activations<Q1_0>* group, size_t groups, SumTable* table) {
    // Entry n, with each of its bits doubled in a byte of its own.
    static constexpr uint32_t TWICE_BITS[16] = {0x00000000, 0x00000002, 0x00000200, 0x00000202,
                                                0x00020000, 0x00020002, 0x00020200, 0x00020202,
                                                0x02000000, 0x02000002, 0x02000200, 0x02000202,
                                                0x02020000, 0x02020002, 0x02020200, 0x02020202};
    for (; groups > 0; --groups, ++group) {
        UNROLLED_FOR (int quad = 0; quad < Q1_0::QUADS; ++quad, ++table) {
            // Entries lie within 508 of 0. Rounded so, eight lows add up to between -122 and 126,
            // and eight highs to between -128 and 127.
            const int rounding = quad == 0 ? 3 : 17;
            const I32 activations = splat(read<int32_t>(group->codes + 4 * quad));
            const I32 all = dot(splat(0x01010101), activations);
            UNROLLED_FOR (int n = 0; n < 16; n += LANES) {
                const I32 sum = dot(load_words(TWICE_BITS + n), activations) - all;
                const I32 raised = sum + splat(rounding + 32 * 256);  // a byte drops the 256
                store_bytes(table->low + n, (raised & splat(31)) - splat(rounding));
                store_bytes(table->high + n, (raised >> 5) - splat(256));
            }
        }
    }
}

// Adds one block of the rows in a vector of bytes, times T tokens, to `out`.
template <int T>
INLINE void look_up_block(const uint8_t* tile, int lane, size_t block, Rows x,
                          const SumTable* const (&tables)[T], FloatRows out) {
    using F = Q1_0;
    F32 sums[T][4];
    for_each<T, 4>([&](int t, int j) { sums[t][j] = splat(0.0f); });
    ROLLED_FOR (int group = 0; group < F::GROUPS; ++group) {
        constexpr int SHARE = F::TILE_BYTES / F::GROUPS * LANES / F::QUARTER;
        prefetch_range(
            tile + prefetch_distance(F::BYTES) + (lane / LANES * F::GROUPS + group) * SHARE, SHARE);
        const size_t index = block * F::GROUPS + group;
        I32 choices[F::QUADS];
        UNROLLED_FOR (int quad = 0; quad < F::QUADS; ++quad) {
            const I32 bytes = load_words(tile + F::bits_at(4 * group + quad / 2, lane));
            choices[quad] = bits(bytes, quad % 2 * 4, 4);
        }
        UNROLLED_FOR (int t = 0; t < T; ++t) {
            const SumTable* table = tables[t] + index * F::QUADS;
            I32 low = look_up(table->low, choices[0]), high = look_up(table->high, choices[0]);
            UNROLLED_FOR (int quad = 1; quad < F::QUADS; ++quad) {
                low = add_bytes(low, look_up(table[quad].low, choices[quad]));
                high = add_bytes(high, look_up(table[quad].high, choices[quad]));
            }
            const I32 pairs[] = {even_bytes(low, high), odd_bytes(low, high)};
            const F32 scale = splat(((const Activations<F>*)(x.data + t * x.stride))[index].scale);
            UNROLLED_FOR (int j = 0; j < 4; ++j) {
                const I32 sum = dot(splat((1 | 32 << 8) << j / 2 * 16), pairs[j % 2]);
                sums[t][j] = fma(to_float(sum), scale, sums[t][j]);
            }
        }
    }
    for_each<T, 4>([&](int t, int j) {
        const int row = j * F::QUARTER + lane;
        store(out[t] + row, fma(sums[t][j], load_halves(tile + 2 * row), load(out[t] + row)));
    });
}

template <int T>
void look_up_tile(const uint8_t* tile, size_t blocks, Rows x, const SumTable* first_table,
                  FloatRows out) {
    using F = Q1_0;
    const SumTable* tables[T];
    UNROLLED_FOR (int t = 0; t < T; ++t) {
        tables[t] = first_table + t * blocks * F::GROUPS * F::QUADS;
        UNROLLED_FOR (int row = 0; row < F::ROWS; row += LANES) store(out[t] + row, splat(0.0f));
    }
    for (size_t block = 0; block < blocks; ++block, tile += F::TILE_BYTES) {
        ROLLED_FOR (int lane = 0; lane < F::QUARTER; lane += LANES)
            look_up_block<T>(tile, lane, block, x, tables, out);
    }
}

inline void multiply_one_bit(const Product& job) {
    const size_t groups = job.blocks * Q1_0::GROUPS;
    const auto tables = [&](int token) {
        return (SumTable*)job.scratch + token * groups * Q1_0::QUADS;
    };
    const auto x = [&](int token) { return Rows{job.x.data + token * job.x.stride, job.x.stride}; };
    for (int t = 0; t < job.tokens && job.new_tokens; ++t)
        tabulate((const Activations<Q1_0>*)x(t).data, groups, tables(t));
    for_even_runs<TABLE_TOKENS>(0, job.tokens, [&](auto count, int first) {
        look_up_tile<decltype(count)::value>(job.tile, job.blocks, x(first), tables(first),
                                             floats_of(job.out).from(first, 0));
    });
}

}  // namespace
}  // namespace rlx
