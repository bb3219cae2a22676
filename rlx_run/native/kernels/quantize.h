// Rounding one token's activations to int8, in the groups and the order of a weight format.
#pragma once

namespace rlx {
namespace {

constexpr int32_t INFINITY_BITS = 0x7f800000;
// Smaller activations become zeros, which keeps 127 / amax finite.
constexpr float TINY_ACTIVATION = 1e-30f;

// As integers, magnitudes order alike on every instruction set, with NaN above infinity.
INLINE I32 magnitude_bits(F32 x) { return as_int(x) & splat(INT32_MAX); }

template <class F>
struct Activations {
    int8_t codes[F::GROUP];
    int32_t start;  // of the dot product: it cancels the bias of the weight codes
    float scale;
    float negated_sum;  // what a weight offset multiplies
};

INLINE I32 dot(I32 small, I32 bytes) { return add_products(splat(0), small, bytes); }

template <class F>
INLINE void reorder(int8_t* codes) {
    static constexpr auto ORDER = [] {
        struct {
            uint8_t places[16 + 4 * LANES];
        } order{};
        for (int i = 0; i < 16; ++i) order.places[i] = uint8_t(F::weight_at(i));
        return order;
    }();
    for (int first = 0; first < F::GROUP; first += 16) {
        int8_t moved[16 + 4 * LANES];
        for (int i = 0; i < 16; i += 4 * LANES)
            store_words(moved + i, look_up(codes + first, load_words(ORDER.places + i)));
        memcpy(codes + first, moved, 16);
    }
}

// How some values that share a scale become int8.
struct Rounding {
    bool is_finite;
    float scale, inverse;
};

// The largest magnitude, or NaN if there is one.
INLINE float largest(const float* x, int size) {
    I32 most = splat(0);
    for (int i = 0; i < size; i += LANES) most = max(most, magnitude_bits(load(x + i)));
    const int32_t bits = largest_lane(most);
    return read<float>(&bits);
}

INLINE Rounding rounding_for(const float* x, int size) {
    const float amax = largest(x, size);
    if (!(amax < INFINITY) || amax < TINY_ACTIVATION) return {amax < INFINITY, 0, 0};
    return {true, amax / 127, 127 / amax};
}

template <class F>
bool quantize(const float* x, size_t blocks, uint8_t* out) {
    constexpr int SPAN = F::K_QUANT ? F::WEIGHTS : F::GROUP;
    auto* group = (Activations<F>*)out;
    for (const float* end = x + blocks * F::WEIGHTS; x < end;) {
        const Rounding rounding = rounding_for(x, SPAN);
        if (!rounding.is_finite) return false;
        const float scale = rounding.scale;
        const F32 inverse = splat(rounding.inverse);

        for (int done = 0; done < SPAN; done += F::GROUP, x += F::GROUP, ++group) {
            I32 sums = splat(0);
            for (int i = 0; i < F::GROUP; i += LANES) {
                const I32 rounded = round_to_int(load(x + i) * inverse);
                store_bytes(group->codes + i, rounded);
                sums = sums + rounded;
            }
            if constexpr (F::weight_at(1) != 1) reorder<F>(group->codes);
            group->start = F::BIAS ? Dots<F::MAX_CODE, 1>::start_for(sums, F::BIAS) : 0;
            group->scale = scale;
            group->negated_sum = F::HAS_OFFSET ? float(-sum_lanes(sums)) : 0;
            if (!F::K_QUANT) group->negated_sum *= scale;  // a K-quant's block applies it
        }
    }
    return true;
}

}  // namespace
}  // namespace rlx
