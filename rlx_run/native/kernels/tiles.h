// Moving weights into a tile, and reading one row back out of it.
#pragma once

#include "block.h"
#include "blocking.h"

namespace rlx {
namespace {

// Gathers one field of `count` rows. False if all the bits of `exponent` are set in any of them.
// `InPairs` makes the rows of every two vectors alternate.
template <class Field, int TileRows = TILE_ROWS, bool InPairs = false>
INLINE bool transpose(const uint8_t* field, size_t stride, int count, void* to,
                      uint32_t exponent = 0) {
    Field* out = (Field*)to;
    const auto place = [](int row) {
        return InPairs ? row - row % (2 * LANES) + row % LANES * 2 + row / LANES % 2 : row;
    };
    if (count == TileRows) {
        UNROLLED_FOR (int row = 0; row < TileRows; ++row)
            out[place(row)] = read<Field>(field + row * stride);
    } else {
        for (int row = 0; row < TileRows; ++row)
            out[place(row)] = row < count ? read<Field>(field + row * stride) : Field(0);
    }
    int infinite = 0;
    for (int row = 0; row < TileRows && exponent; ++row)
        infinite |= (out[row] & exponent) == exponent;
    return !infinite;
}

// Moves each weight's bit into the byte that its code has.
INLINE I32 regrouped(I32 word) {
    I32 moved = splat(0);
    UNROLLED_FOR (int i = 0; i < 4; ++i) {
        I32 some = word >> i & splat(0x11111111);
        some = (some | some >> 3) & splat(0x03030303);
        some = (some | some >> 6) & splat(0x000f000f);
        moved = moved | byte_at(some | some >> 12, 0) << 8 * i;
    }
    return moved;
}

template <class F>
bool repack(const uint8_t* rows, int count, size_t blocks, uint8_t* tile) {
    const size_t stride = blocks * F::BYTES;
    constexpr bool IN_PAIRS = requires { F::IN_PAIRS; };
    bool finite = true;
    for (size_t at = 0; at < stride;) {
        const size_t offset = at % F::BYTES;
        uint32_t exponent;
        bool half;
        if constexpr (F::WEIGHTS == 1) {
            half = F::BYTES == 2, exponent = F::EXPONENT;
        } else {
            if (F::STARTS_WITH_BYTE && offset == 0) {
                finite &= transpose<uint8_t>(rows + at, stride, count, tile + at * TILE_ROWS, 0xff);
                ++at;
                continue;
            }
            exponent = F::HALVES && offset - F::HALVES_AT <= size_t(2 * F::HALVES - 1)
                           ? Half::EXPONENT
                           : 0;
            half = exponent || offset == F::SHORTS_AT;
        }
        uint8_t* const field = tile + at * F::HEIGHT;
        // Asks for the next tile's rows: the processor cannot foresee this pattern of reads.
        prefetch_range(rows + (stride + at) * F::HEIGHT, 4 * F::HEIGHT);
        finite &= half ? transpose<uint16_t, F::HEIGHT, IN_PAIRS>(rows + at, stride, count, field,
                                                                  exponent)
                       : transpose<uint32_t, F::HEIGHT>(rows + at, stride, count, field, exponent);
        if constexpr (F::WEIGHTS > 1) {
            const bool has_bits = offset - F::BITS_AT < 4 * F::BIT_WORDS;
            for (int row = 0; row < TILE_ROWS && has_bits; row += LANES)
                store_words(field + 4 * row, regrouped(load_words(field + 4 * row)));
        }
        at += half ? 2 : 4;
    }
    return finite;
}

template <class F>
void read_row(const uint8_t* tile, int row, size_t blocks, float* out) {
    const int lane = row % LANES;
    const auto pick = [lane](F32 vector) {
        float lanes[LANES];
        store(lanes, vector);
        return lanes[lane];
    };
    for (size_t index = 0; index < blocks; ++index, out += F::WEIGHTS) {
        const uint8_t* const first_row = tile + index * F::BYTES * F::HEIGHT;
        if constexpr (F::WEIGHTS == 1) {
            *out = pick(F::value(Block::at(first_row, 0), row / LANES));
        } else {
            const Block block = Block::at(first_row, row - lane);
            I32 run{};
            for (int first = 0; first < F::WEIGHTS; first += F::GROUP) {
                const float scale = pick(F::scale(block, first / F::GROUP));
                const float offset = pick(F::offset(block, first / F::GROUP));
                for (int place = 0; place < F::GROUP; place += 4) {
                    uint8_t codes[LANES][4];
                    store_words(codes, next_codes<F>(block, (first + place) / 4, run));
                    for (int i = 0; i < 4; ++i) {
                        const int code = int8_t(codes[lane][i] - F::BIAS);
                        out[first + F::weight_at(place + i)] = float(code) * scale - offset;
                    }
                }
            }
        }
    }
}

}  // namespace
}  // namespace rlx
