// The vector layer for AVX-512 F, BW, DQ, VL and VNNI. portable.cpp documents each operation.
#if defined(__GNUC__) && !defined(__clang__) && __GNUC__ < 13
// GCC 12 warns of the undefined vectors in its own header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#include "../kernels/prelude.h"

namespace rlx {
namespace {

constexpr int LANES = 16;
constexpr Blocking INTEGER_BLOCKING{2, 6}, FLOAT_BLOCKING{2, 12};
constexpr int K_QUANT_PANEL_RUNS = 3;

struct F32 {
    __m512 v;
};
struct I32 {
    __m512i v;
};

INLINE F32 splat(float x) { return {_mm512_set1_ps(x)}; }
INLINE I32 splat(int32_t x) { return {_mm512_set1_epi32(x)}; }
INLINE F32 load(const float* from) { return {_mm512_loadu_ps(from)}; }
INLINE I32 load_words(const void* from) { return {_mm512_loadu_si512(from)}; }
INLINE __m256i load_256(const void* from) { return _mm256_loadu_si256((const __m256i*)from); }
INLINE I32 load_shorts(const void* from) { return {_mm512_cvtepu16_epi32(load_256(from))}; }
INLINE F32 load_halves(const void* from) { return {_mm512_cvtph_ps(load_256(from))}; }
INLINE I32 load_bytes(const uint8_t* from) {
    return {_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from))};
}
INLINE I32 gather(const uint32_t* table, I32 places) {
    return {_mm512_i32gather_epi32(places.v, table, 4)};
}
INLINE void store(float* to, F32 x) { _mm512_storeu_ps(to, x.v); }
INLINE void store_words(void* to, I32 x) { _mm512_storeu_si512(to, x.v); }
INLINE void store_bytes(int8_t* to, I32 x) {
    _mm_storeu_si128((__m128i*)to, _mm512_cvtepi32_epi8(x.v));
}
INLINE void store_halves(uint16_t* to, F32 x) {
    _mm256_storeu_si256((__m256i*)to, _mm512_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void prefetch(const void* at) { _mm_prefetch((const char*)at, _MM_HINT_T1); }

INLINE F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.v, b.v)}; }
INLINE F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.v, b.v)}; }
INLINE F32 operator*(F32 a, F32 b) { return {_mm512_mul_ps(a.v, b.v)}; }
INLINE F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.v, b.v)}; }
INLINE I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.v, b.v)}; }
INLINE I32 operator-(I32 a, I32 b) { return {_mm512_sub_epi32(a.v, b.v)}; }
INLINE I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.v, b.v)}; }
INLINE I32 operator|(I32 a, I32 b) { return {_mm512_or_si512(a.v, b.v)}; }
INLINE I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.v, b.v)}; }
INLINE I32 operator<<(I32 a, int bits) { return {_mm512_slli_epi32(a.v, unsigned(bits))}; }
INLINE I32 operator>>(I32 a, int bits) { return {_mm512_srli_epi32(a.v, unsigned(bits))}; }

INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
INLINE F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.v, b.v)}; }
INLINE F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.v, b.v)}; }
INLINE I32 max(I32 a, I32 b) { return {_mm512_max_epi32(a.v, b.v)}; }
INLINE F32 zero_where_less(F32 a, F32 b, F32 value) {
    return {_mm512_maskz_mov_ps(_mm512_cmp_ps_mask(a.v, b.v, _CMP_NLT_UQ), value.v)};
}
INLINE int32_t largest_lane(I32 x) { return _mm512_reduce_max_epi32(x.v); }
INLINE int32_t sum_lanes(I32 x) { return _mm512_reduce_add_epi32(x.v); }

INLINE I32 add_shorts(I32 a, I32 b) { return {_mm512_add_epi16(a.v, b.v)}; }
INLINE I32 add_bytes(I32 a, I32 b) { return {_mm512_add_epi8(a.v, b.v)}; }
INLINE __m512i swapped_pairs() {
    return _mm512_set4_epi32(0x0e0f0c0d, 0x0a0b0809, 0x06070405, 0x02030001);
}
INLINE I32 even_bytes(I32 a, I32 b) {
    return {_mm512_mask_shuffle_epi8(a.v, 0xaaaaaaaaaaaaaaaa, b.v, swapped_pairs())};
}
INLINE I32 odd_bytes(I32 a, I32 b) {
    return {_mm512_mask_shuffle_epi8(b.v, 0x5555555555555555, a.v, swapped_pairs())};
}
INLINE I32 weigh_bytes(I32 x, int even, int odd) {
    return {_mm512_maddubs_epi16(x.v, _mm512_set1_epi16(short(even | odd << 8)))};
}
INLINE I32 look_up(const int8_t* table, I32 choices) {
    const __m128i entries = _mm_loadu_si128((const __m128i*)table);
#ifdef WITH_VBMI
    return {_mm512_permutexvar_epi8(choices.v, _mm512_castsi128_si512(entries))};
#else
    return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(entries), choices.v)};
#endif
}

INLINE F32 as_float(I32 x) { return {_mm512_castsi512_ps(x.v)}; }
INLINE I32 as_int(F32 x) { return {_mm512_castps_si512(x.v)}; }
INLINE F32 to_float(I32 x) { return {_mm512_cvtepi32_ps(x.v)}; }
INLINE I32 round_to_int(F32 x) { return {_mm512_cvtps_epi32(x.v)}; }

#ifdef WITHOUT_VNNI
constexpr int BYTE_BIAS = 0, DIRECT_TOKENS = 4;

INLINE I32 multiply_pairs(I32 a, I32 b) { return {_mm512_maddubs_epi16(a.v, b.v)}; }
INLINE I32 join_halves(I32 x) { return {_mm512_madd_epi16(x.v, _mm512_set1_epi16(1))}; }
INLINE I32 magnitudes(I32 x) { return {_mm512_abs_epi8(x.v)}; }
INLINE I32 times_signs(I32 x, I32 of) {
    return {_mm512_mask_sub_epi8(x.v, _mm512_movepi8_mask(of.v), splat(0).v, x.v)};
}
#else
constexpr int BYTE_BIAS = 128, DIRECT_TOKENS = 8;

INLINE I32 add_products(I32 sums, I32 codes, I32 activations) {
#if defined(__GNUC__) && !defined(__clang__)
    // Given the intrinsic, GCC copies the sum to another register and back around each use.
    __m512i in_register = sums.v;
    asm("vpdpbusd %2, %1, %0" : "+v"(in_register) : "v"(codes.v), "v"(activations.v));
    return {in_register};
#else
    return {_mm512_dpbusd_epi32(sums.v, codes.v, activations.v)};
#endif
}
#endif

}  // namespace
}  // namespace rlx

#ifdef WITHOUT_VNNI
#include "dots_in_pairs.h"
#else
#include "dots_in_fours.h"
#endif
#include "../kernels/table.h"

#if defined(WITH_VBMI)
constinit const rlx::Tier rlx::AVX512_VBMI_TIER =
    rlx::make_tier("avx512", "avx512-vbmi", &rlx::AVX512_TIER);
#elif defined(WITHOUT_VNNI)
constinit const rlx::Tier rlx::AVX512_BW_TIER =
    rlx::make_tier("avx512", "avx512-bw", &rlx::AVX2_TIER);
#else
constinit const rlx::Tier rlx::AVX512_TIER = rlx::make_tier("avx512", "avx512-vnni");
#endif
