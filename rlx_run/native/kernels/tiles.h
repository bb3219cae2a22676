// Moving weights into a tile, and reading one row back out of it.
#pragma once

#include "formats.h"

namespace rlx {
namespace {

// Gathers one field of `count` rows. False if all the bits of `exponent` are set in any of them.
template <class Field>
INLINE bool transpose(const uint8_t* rows, size_t stride, int count, uint8_t* tile, size_t offset,
                      uint32_t exponent = 0) {
    Field* out = (Field*)(tile + offset * TILE_ROWS);
    for (int row = 0; row < count; ++row) out[row] = read<Field>(rows + row * stride + offset);
    if (exponent == 0) return true;
    int infinite = 0;
    for (int row = 0; row < TILE_ROWS; ++row) infinite |= (out[row] & exponent) == exponent;
    return !infinite;
}

template <class F>
bool repack(const uint8_t* rows, int count, size_t blocks, uint8_t* tile) {
    const size_t stride = blocks * F::BYTES;
    if (count < TILE_ROWS) memset(tile, 0, stride * TILE_ROWS);
    bool finite = true;
    for (size_t at = 0; at < stride; at += F::BYTES) {
        if constexpr (F::BYTES == 2) {
            finite &= transpose<uint16_t>(rows, stride, count, tile, at, F::EXPONENT);
        } else if constexpr (F::BYTES == 4) {
            finite &= transpose<uint32_t>(rows, stride, count, tile, at, F::EXPONENT);
        } else {
            for (int field = 0; field < F::BYTES;) {
                const bool half = field >= F::HALVES_AT && field < F::HALVES_AT + 2 * F::HALVES;
                finite &= half ? transpose<uint16_t>(rows, stride, count, tile, at + field,
                                                     Half::EXPONENT)
                               : transpose<uint32_t>(rows, stride, count, tile, at + field);
                field += half ? 2 : 4;
            }
        }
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
        const Block block{tile + index * F::BYTES * TILE_ROWS, size_t(row - lane)};
        if constexpr (F::WEIGHTS == 1) {
            *out = pick(F::value(block));
        } else {
            for (int first = 0; first < F::WEIGHTS; first += F::GROUP) {
                const float scale = pick(F::scale(block, first / F::GROUP));
                const float offset = pick(F::offset(block, first / F::GROUP));
                for (int place = 0; place < F::GROUP; place += 4) {
                    uint8_t codes[LANES][4];
                    store_words(codes, F::codes(block, (first + place) / 4));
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
