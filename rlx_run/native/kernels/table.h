// Compiles every kernel for the vector layer of the tier that includes this file.
#pragma once

#include "attention.h"
#include "attention_q8.h"
#include "delta_net.h"
#include "float_matmul.h"
#include "formats.h"
#include "grid_formats.h"
#include "hadamard.h"
#include "integer_matmul.h"
#include "one_bit_batch.h"
#include "rowwise.h"
#include "tiles.h"

#ifdef WITH_TERNARY_TABLES
#include "ternary_batch.h"
#endif

namespace rlx {
namespace {

int32_t read_through(const uint8_t* data, size_t size) {
    constexpr int STRIDE = 4 * CACHE_LINE;
    I32 sum = splat(0);
    for (; size >= STRIDE; size -= STRIDE, data += STRIDE) {
        prefetch_range(data + prefetch_distance(8), STRIDE);
        UNROLLED_FOR (int at = 0; at < STRIDE; at += 4 * LANES) sum = sum + load_words(data + at);
    }
    return sum_lanes(sum);
}

template <class F>
constexpr FormatKernels format(const char* name) {
    FormatKernels kernels{};
    kernels.name = name, kernels.block_weights = F::WEIGHTS, kernels.block_bytes = F::BYTES;
    if constexpr (F::WEIGHTS > 1) {
        kernels.activation_bytes = F::WEIGHTS / F::GROUP * sizeof(Activations<F>);
        kernels.quantize = quantize<F>;
    }
    if constexpr (requires { F::ROWS; }) {
        kernels.tile_rows = F::ROWS, kernels.table_bytes = TABLE_BYTES;
        kernels.repack = repack_one_bit, kernels.read_row = read_one_bit_row;
        kernels.multiply = multiply_one_bit, kernels.multiply_batch = multiply_one_bit_batch;
    } else {
        kernels.tile_rows = F::HEIGHT;
        kernels.repack = repack<F>, kernels.read_row = read_row<F>;
        if constexpr (F::WEIGHTS == 1) {
            kernels.multiply = multiply_floats<F>;
        } else if constexpr (requires { F::GRID; }) {
            kernels.panel_bytes = Panel<F>::BYTES * TILE_ROWS;
            kernels.multiply = multiply_gridded<F>, kernels.grid = GRIDS[F::GRID];
        } else {
            kernels.panel_bytes = Panel<F>::BYTES * TILE_ROWS;
            kernels.multiply = multiply_integers<F>;
#ifdef WITH_TERNARY_TABLES
            if constexpr (F::MAX_CODE <= 3 && !F::K_QUANT)
                kernels.multiply_batch = multiply_ternary_batch<F>;
#endif
        }
    }
    return kernels;
}

using Entry = FormatKernels;

}  // namespace
}  // namespace rlx

#include "format_list.h"

namespace rlx {
namespace {

constexpr Tier make_tier(const char* name, const char* exact_name, const Tier* base = nullptr) {
    constexpr int COUNT = sizeof FORMATS / sizeof FORMATS[0];
    return {name,     exact_name, FORMATS,   COUNT,      base,         BATCH_TOKENS,
            norm,     center,     to_halves, apply_gate, convolve,     delta_rule,
            hadamard, attend,     store_q8,  attend_q8,  exponentiate, read_through};
}

}  // namespace
}  // namespace rlx
