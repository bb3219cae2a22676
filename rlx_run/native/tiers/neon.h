// The vector layer for NEON with the dot-product extension. portable.cpp documents each operation.
#pragma once

#include <arm_neon.h>

#include "../kernels/prelude.h"

namespace rlx {
namespace {

constexpr int LANES = 4;
constexpr Blocking INTEGER_BLOCKING{4, 3}, FLOAT_BLOCKING{4, 6};
constexpr int K_QUANT_PANEL_RUNS = 3, DIRECT_TOKENS = 3;
constexpr int BYTE_BIAS = 0;

// GCC and Clang give these types the arithmetic, bitwise and shift operators.
using F32 = float32x4_t;
using I32 = uint32x4_t;

INLINE F32 splat(float x) { return vdupq_n_f32(x); }
INLINE I32 splat(int32_t x) { return vdupq_n_u32(uint32_t(x)); }
INLINE F32 load(const float* from) { return vld1q_f32(from); }
INLINE I32 load_words(const void* from) { return read<I32>(from); }
INLINE I32 load_shorts(const void* from) { return vmovl_u16(read<uint16x4_t>(from)); }
INLINE F32 load_halves(const void* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
INLINE I32 load_bytes(const uint8_t* from) { return I32{from[0], from[1], from[2], from[3]}; }
INLINE I32 gather(const uint32_t* table, I32 places) {
    return I32{table[places[0]], table[places[1]], table[places[2]], table[places[3]]};
}
INLINE void store(float* to, F32 x) { vst1q_f32(to, x); }
INLINE void store_words(void* to, I32 x) { memcpy(to, &x, sizeof x); }
INLINE void store_bytes(int8_t* to, I32 x) {
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(vmovn_u32(x), vmovn_u32(x)));
    memcpy(to, &bytes, LANES);
}
INLINE void store_halves(uint16_t* to, F32 x) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(x)));
}
INLINE void prefetch(const void* at) { __builtin_prefetch(at, 0, 2); }

INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
INLINE F32 min(F32 a, F32 b) { return vminq_f32(a, b); }
INLINE F32 max(F32 a, F32 b) { return vmaxq_f32(a, b); }
INLINE I32 max(I32 a, I32 b) { return vmaxq_u32(a, b); }
INLINE F32 zero_where_less(F32 a, F32 b, F32 value) {
    return vbslq_f32(vcltq_f32(a, b), splat(0.0f), value);
}
INLINE int32_t largest_lane(I32 x) { return int32_t(vmaxvq_u32(x)); }
INLINE int32_t sum_lanes(I32 x) { return int32_t(vaddvq_u32(x)); }

INLINE I32 add_shorts(I32 a, I32 b) {
    return vreinterpretq_u32_u16(vaddq_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b)));
}
INLINE uint8x16_t bytes_of(I32 x) { return vreinterpretq_u8_u32(x); }
INLINE I32 words_of(uint8x16_t x) { return vreinterpretq_u32_u8(x); }
INLINE I32 add_bytes(I32 a, I32 b) { return words_of(vaddq_u8(bytes_of(a), bytes_of(b))); }
INLINE I32 even_bytes(I32 a, I32 b) { return words_of(vtrn1q_u8(bytes_of(a), bytes_of(b))); }
INLINE I32 odd_bytes(I32 a, I32 b) { return words_of(vtrn2q_u8(bytes_of(a), bytes_of(b))); }
INLINE I32 look_up(const int8_t* table, I32 choices) {
    return words_of(vqtbl1q_u8(read<uint8x16_t>(table), bytes_of(choices)));
}

INLINE F32 as_float(I32 x) { return vreinterpretq_f32_u32(x); }
INLINE I32 as_int(F32 x) { return vreinterpretq_u32_f32(x); }
INLINE F32 to_float(I32 x) { return vcvtq_f32_s32(vreinterpretq_s32_u32(x)); }
INLINE I32 round_to_int(F32 x) { return vreinterpretq_u32_s32(vcvtnq_s32_f32(x)); }

INLINE I32 add_products(I32 sums, I32 small, I32 bytes) {
    return vreinterpretq_u32_s32(vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(small),
                                           vreinterpretq_s8_u32(bytes)));
}

// As in formats.h, but with a widening product, which needs no masks.
#define WITH_OWN_FRACTIONS
struct Fractions {
    uint8x16_t low, high;

    static INLINE Fractions of(I32 bytes, int factor) {
        const uint8x16_t x = bytes_of(bytes), factors = vdupq_n_u8(factor);
        return {vreinterpretq_u8_u16(vmull_u8(vget_low_u8(x), vget_low_u8(factors))),
                vreinterpretq_u8_u16(vmull_high_u8(x, factors))};
    }
    INLINE Fractions times(int factor) const { return of(words_of(vuzp1q_u8(low, high)), factor); }
    INLINE I32 whole_parts() const { return words_of(vuzp2q_u8(low, high)); }
};

template <int MaxCode, int R>
struct Dots {
    int32x4_t sums[R];

    static INLINE int32_t start_for(I32 activations, int bias) {
        return -bias * sum_lanes(activations);
    }
    INLINE void start(int32_t value) {
        UNROLLED_FOR (int r = 0; r < R; ++r) sums[r] = vdupq_n_s32(value);
    }
    INLINE void add(const I32* codes, I32 activations) {
        const int8x16_t shared = vreinterpretq_s8_u32(activations);
        UNROLLED_FOR (int r = 0; r < R; ++r)
            sums[r] = vdotq_s32(sums[r], vreinterpretq_s8_u32(codes[r]), shared);
    }
    // The same for a quad of a group. One load serves four quads, since the product takes a lane.
    INLINE void add(const I32* codes, const int8_t* group, int quad) {
        const int8x16_t four = read<int8x16_t>(group + quad / 4 * 16);
        UNROLLED_FOR (int r = 0; r < R; ++r) {
            const int8x16_t weights = vreinterpretq_s8_u32(codes[r]);
            sums[r] = quad % 4 == 0   ? vdotq_laneq_s32(sums[r], weights, four, 0)
                      : quad % 4 == 1 ? vdotq_laneq_s32(sums[r], weights, four, 1)
                      : quad % 4 == 2 ? vdotq_laneq_s32(sums[r], weights, four, 2)
                                      : vdotq_laneq_s32(sums[r], weights, four, 3);
        }
    }
    INLINE I32 total(int r) const { return vreinterpretq_u32_s32(sums[r]); }
};

}  // namespace
}  // namespace rlx
