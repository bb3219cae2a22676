// Kernels over one row of floats.
#pragma once

#include "quantize.h"

namespace rlx {
namespace {

// Every sum along a row runs in 16 interleaved chains that a fixed tree then joins, however wide
// the vectors are. step(i, sum) adds the LANES elements from i on.
constexpr int CHAINS = 16;

template <class Step>
INLINE float sum_in_chains(int size, Step step) {
    F32 sums[CHAINS / LANES];
    for (F32& sum : sums) sum = splat(0.0f);
    for (int i = 0; i < size; i += CHAINS) {
        UNROLLED_FOR (int v = 0; v < CHAINS / LANES; ++v) sums[v] = step(i + v * LANES, sums[v]);
    }
    float chains[CHAINS];
    for (int v = 0; v < CHAINS / LANES; ++v) store(chains + v * LANES, sums[v]);
    UNROLLED_FOR (int width = CHAINS / 2; width > 0; width /= 2) {
        UNROLLED_FOR (int i = 0; i < width; ++i) chains[i] += chains[i + width];
    }
    return chains[0];
}

// The elements of x from i on, with zeros in place of those at `size` and beyond.
INLINE F32 load_within(const float* x, int i, int size) {
    if (i + LANES <= size) return load(x + i);
    float lanes[LANES] = {};
    for (int lane = 0; i + lane < size; ++lane) lanes[lane] = x[i + lane];
    return load(lanes);
}

// Below this exp is 0, and above its negation exp is not called: results stay normal floats.
constexpr float EXP_CUTOFF = -87.0f;

INLINE F32 exp(F32 x) {
    const F32 rounder = splat(0x1.8p23f);  // adding it leaves an integer in the low bits
    const F32 shifted = fma(x, splat(1.44269504f), rounder), twos = shifted - rounder;
    const F32 rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));
    constexpr float TAYLOR[] = {1 / 720.0f, 1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    F32 series = splat(1 / 5040.0f);
    UNROLLED_FOR (float coefficient : TAYLOR) series = fma(series, rest, splat(coefficient));
    const F32 power_of_two = as_float((as_int(shifted) + splat(127)) << 23);
    return zero_where_less(x, splat(EXP_CUTOFF), series * power_of_two);
}

float exponentiate(float* x, int size, float scale) {
    for (int i = size; i % TILE_ROWS; ++i) x[i] = -INFINITY;
    F32 peaks = load(x);
    for (int i = 0; i < size; i += TILE_ROWS) {
        F32 some = load(x + i);
        UNROLLED_FOR (int v = LANES; v < TILE_ROWS; v += LANES) some = max(some, load(x + i + v));
        peaks = max(peaks, some);
    }
    float lanes[LANES];
    store(lanes, peaks);
    float peak = lanes[0];
    for (float lane : lanes) peak = lane > peak ? lane : peak;
    return sum_in_chains(size, [&](int i, F32 sum) {
        const F32 weight = exp((load(x + i) - splat(peak)) * splat(scale));
        store(x + i, weight);
        return sum + weight;
    });
}

bool norm(const float* x, const float* weight, int size, float epsilon, float* out) {
    const float squares = sum_in_chains(size, [&](int i, F32 sum) {
        const F32 value = load_within(x, i, size);
        return fma(value, value, sum);
    });
    const float scale = 1 / sqrtf(squares / float(size) + epsilon);
    int i = 0;
    for (; i + LANES <= size; i += LANES)
        store(out + i, load(x + i) * splat(scale) * load(weight + i));
    for (; i < size; ++i) out[i] = x[i] * scale * weight[i];
    return squares < INFINITY;
}

void center(const float* x, int size, float* out) {
    const auto add = [&](int i, F32 sum) { return sum + load_within(x, i, size); };
    const float mean = sum_in_chains(size, add) / float(size);
    for (int i = 0; i < size; ++i) out[i] = x[i] - mean;
}

bool to_halves(const float* x, int size, uint16_t* out) {
    I32 largest = splat(0);
    for (int i = 0; i < size; i += LANES) {
        const F32 value = load_within(x, i, size);
        largest = max(largest, magnitude_bits(value));
        store_halves(out + i, min(max(value, splat(-65504.0f)), splat(65504.0f)));
    }
    return largest_lane(largest) < INFINITY_BITS;
}

INLINE F32 times_sigmoid(F32 x, F32 gate) {
    return x / (splat(1.0f) + exp(min(splat(0.0f) - gate, splat(-EXP_CUTOFF))));
}

// Formula 26.2.17 of Abramowitz and Stegun, which is within 1e-7.
INLINE F32 normal_cdf(F32 x) {
    const F32 t = splat(1.0f) / fma(as_float(magnitude_bits(x)), splat(0.2316419f), splat(1.0f));
    constexpr float TERMS[] = {-0.726576013f, 0.710706871f, -0.142248368f, 0.127414796f};
    F32 series = splat(0.530702715f);
    UNROLLED_FOR (float coefficient : TERMS) series = fma(series, t, splat(coefficient));
    const F32 tail = series * t * exp(x * x * splat(-0.5f));
    return tail + zero_where_less(x, splat(0.0f), fma(tail, splat(-2.0f), splat(1.0f)));
}

void apply_gate(const float* gate, size_t size, Activation activation, float* x) {
    if (activation == Activation::CDF || activation == Activation::EXACT_GELU) {
        for (size_t i = 0; i < size; i += LANES) {
            const F32 g = load(gate + i), share = normal_cdf(g);
            store(x + i, (activation == Activation::CDF ? share : share * g) * load(x + i));
        }
        return;
    }
    if (activation == Activation::CLAMPED) {
        for (size_t i = 0; i < size; i += LANES) {  // a NaN passes as the second operand
            const F32 g = min(splat(7.0f), load(gate + i));
            const F32 up = max(splat(-7.0f), min(splat(7.0f), load(x + i))) + splat(1.0f);
            store(x + i, times_sigmoid(g, g * splat(1.702f)) * up);
        }
        return;
    }
    for (size_t i = 0; i < size; i += LANES) {
        const F32 g = load(gate + i), one = g - g + splat(1.0f);  // NaN unless g is finite
        const F32 inner = activation == Activation::GELU || activation == Activation::TANH_CDF
                              ? g * fma(g * g, splat(0.0713548163f), splat(1.59576912f))
                              : g;
        const F32 outer =
            activation == Activation::SIGMOID || activation == Activation::TANH_CDF ? one : g;
        store(x + i, times_sigmoid(outer, inner) * load(x + i));
    }
}

}  // namespace
}  // namespace rlx
