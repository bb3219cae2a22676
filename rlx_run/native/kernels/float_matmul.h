// Float weights times float activations: each output is one chain of FMAs in column order.
#pragma once

#include "block.h"
#include "blocking.h"

namespace rlx {
namespace {

// out[t] (+)= tile * x[t] for T tokens. As it goes, it asks for as many bytes from `upcoming`.
template <class F, int T>
void multiply_float_run(const uint8_t* tile, size_t columns, FloatRows x, FloatRows out, bool add,
                        const uint8_t* upcoming) {
    constexpr int MOST = vectors_for(FLOAT_BLOCKING, T), COLUMN_BYTES = F::BYTES * F::HEIGHT;
    constexpr int R = MOST * LANES < F::HEIGHT ? MOST : F::HEIGHT / LANES;
    static_assert(R % 2 == 0 || R * LANES == F::HEIGHT);
    ROLLED_FOR (size_t row = 0; row < F::HEIGHT; row += R * LANES) {
        F32 sums[R][T];
        UNROLLED_FOR (int t = 0; t < T; ++t) {
            UNROLLED_FOR (int r = 0; r < R; ++r)
                sums[r][t] = add ? load(out[t] + row + r * LANES) : splat(0.0f);
        }
        for (size_t column = 0; column < columns; ++column) {
            prefetch_range(upcoming + column * COLUMN_BYTES, COLUMN_BYTES);
            F32 weights[R];
            UNROLLED_FOR (int r = 0; r < R; ++r)
                weights[r] = F::value(Block::at(tile + column * COLUMN_BYTES, row), r);
            UNROLLED_FOR (int t = 0; t < T; ++t) {
                const F32 activation = splat(x[t][column]);
                UNROLLED_FOR (int r = 0; r < R; ++r)
                    sums[r][t] = fma(weights[r], activation, sums[r][t]);
            }
        }
        UNROLLED_FOR (int t = 0; t < T; ++t) {
            UNROLLED_FOR (int r = 0; r < R; ++r) store(out[t] + row + r * LANES, sums[r][t]);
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
void multiply_floats(const Product& job) {
    multiply_float_tile<F>(job.tile, job.blocks, floats_of(job.x), job.tokens, floats_of(job.out),
                           false, job.tile + prefetch_distance(F::BYTES));
}

}  // namespace
}  // namespace rlx
