// Float weights times float activations: each output is one chain of FMAs in column order.
#pragma once

#include "blocking.h"
#include "formats.h"

namespace rlx {
namespace {

struct FloatRows {
    float* data;
    size_t stride;  // in floats

    INLINE float* operator[](size_t row) const { return data + row * stride; }
    INLINE FloatRows from(size_t row, size_t column) const {
        return {(*this)[row] + column, stride};
    }
};

// out[t] (+)= tile * x[t] for T tokens. As it goes, it asks for as many bytes from `upcoming`.
template <class F, int T>
void multiply_float_run(const uint8_t* tile, size_t columns, FloatRows x, FloatRows out, bool add,
                        const uint8_t* upcoming) {
    constexpr int R = vectors_for(FLOAT_BLOCKING, T), COLUMN_BYTES = F::BYTES * TILE_ROWS;
    NO_UNROLL for (size_t row = 0; row < TILE_ROWS; row += R * LANES) {
        F32 sums[R][T];
        UNROLL for (int t = 0; t < T; ++t) {
            UNROLL for (int r = 0; r < R; ++r)
                sums[r][t] = add ? load(out[t] + row + r * LANES) : splat(0.0f);
        }
        for (size_t column = 0; column < columns; ++column) {
            prefetch_range(upcoming + column * COLUMN_BYTES, COLUMN_BYTES);
            F32 weights[R];
            UNROLL for (int r = 0; r < R; ++r)
                weights[r] = F::value({tile + column * COLUMN_BYTES, row + r * LANES});
            UNROLL for (int t = 0; t < T; ++t) {
                const F32 activation = splat(x[t][column]);
                UNROLL for (int r = 0; r < R; ++r)
                    sums[r][t] = fma(weights[r], activation, sums[r][t]);
            }
        }
        UNROLL for (int t = 0; t < T; ++t) {
            UNROLL for (int r = 0; r < R; ++r) store(out[t] + row + r * LANES, sums[r][t]);
        }
    }
}

template <class F>
INLINE void multiply_float_tile(const uint8_t* tile, size_t columns, FloatRows x, int tokens,
                                FloatRows out, bool add, const uint8_t* upcoming) {
    for_token_runs<FLOAT_BLOCKING.tokens>(0, tokens, [&](auto count, int first) {
        multiply_float_run<F, decltype(count)::value>(tile, columns, x.from(first, 0),
                                                      out.from(first, 0), add, upcoming);
    });
}

template <class F>
void multiply_floats(const uint8_t* tile, size_t columns, Rows x, int tokens, uint8_t*, float* out) {
    multiply_float_tile<F>(tile, columns, {(float*)x.data, x.stride / sizeof(float)}, tokens,
                           {out, TILE_ROWS}, false, tile + prefetch_distance(F::BYTES));
}

}  // namespace
}  // namespace rlx
