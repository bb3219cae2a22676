// The vector layer for AVX2 with FMA and F16C. portable.cpp documents each operation.
#include <immintrin.h>

#include "../kernels/prelude.h"

namespace rlx {
namespace {

constexpr int LANES = 8;
constexpr Blocking INTEGER_BLOCKING{2, 4}, FLOAT_BLOCKING{2, 6};
constexpr int K_QUANT_PANEL_RUNS = 2, DIRECT_TOKENS = 4;

struct F32 {
    __m256 v;
};
struct I32 {
    __m256i v;
};

INLINE __m128i low(I32 x) { return _mm256_castsi256_si128(x.v); }
INLINE __m128i high(I32 x) { return _mm256_extracti128_si256(x.v, 1); }
INLINE __m128i load_128(const void* from) { return _mm_loadu_si128((const __m128i*)from); }

INLINE F32 splat(float x) { return {_mm256_set1_ps(x)}; }
INLINE I32 splat(int32_t x) { return {_mm256_set1_epi32(x)}; }
INLINE F32 load(const float* from) { return {_mm256_loadu_ps(from)}; }
INLINE I32 load_words(const void* from) { return {_mm256_loadu_si256((const __m256i*)from)}; }
INLINE I32 load_shorts(const void* from) { return {_mm256_cvtepu16_epi32(load_128(from))}; }
INLINE F32 load_halves(const void* from) { return {_mm256_cvtph_ps(load_128(from))}; }
INLINE I32 load_bytes(const uint8_t* from) {
    return {_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from))};
}
INLINE I32 gather(const uint32_t* table, I32 places) {
    return {_mm256_i32gather_epi32((const int*)table, places.v, 4)};
}
INLINE void store(float* to, F32 x) { _mm256_storeu_ps(to, x.v); }
INLINE void store_words(void* to, I32 x) { _mm256_storeu_si256((__m256i*)to, x.v); }
INLINE void store_bytes(int8_t* to, I32 x) {
    const __m128i shorts = _mm_packs_epi32(low(x), high(x));
    _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
}
INLINE void store_halves(uint16_t* to, F32 x) {
    _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(x.v, _MM_FROUND_TO_NEAREST_INT));
}
INLINE void prefetch(const void* at) { _mm_prefetch((const char*)at, _MM_HINT_T1); }

INLINE F32 operator+(F32 a, F32 b) { return {_mm256_add_ps(a.v, b.v)}; }
INLINE F32 operator-(F32 a, F32 b) { return {_mm256_sub_ps(a.v, b.v)}; }
INLINE F32 operator*(F32 a, F32 b) { return {_mm256_mul_ps(a.v, b.v)}; }
INLINE F32 operator/(F32 a, F32 b) { return {_mm256_div_ps(a.v, b.v)}; }
INLINE I32 operator+(I32 a, I32 b) { return {_mm256_add_epi32(a.v, b.v)}; }
INLINE I32 operator-(I32 a, I32 b) { return {_mm256_sub_epi32(a.v, b.v)}; }
INLINE I32 operator&(I32 a, I32 b) { return {_mm256_and_si256(a.v, b.v)}; }
INLINE I32 operator|(I32 a, I32 b) { return {_mm256_or_si256(a.v, b.v)}; }
INLINE I32 operator^(I32 a, I32 b) { return {_mm256_xor_si256(a.v, b.v)}; }
INLINE I32 operator<<(I32 a, int bits) { return {_mm256_slli_epi32(a.v, bits)}; }
INLINE I32 operator>>(I32 a, int bits) { return {_mm256_srli_epi32(a.v, bits)}; }

INLINE F32 fma(F32 a, F32 b, F32 c) { return {_mm256_fmadd_ps(a.v, b.v, c.v)}; }
INLINE F32 min(F32 a, F32 b) { return {_mm256_min_ps(a.v, b.v)}; }
INLINE F32 max(F32 a, F32 b) { return {_mm256_max_ps(a.v, b.v)}; }
INLINE I32 max(I32 a, I32 b) { return {_mm256_max_epi32(a.v, b.v)}; }
INLINE F32 zero_where_less(F32 a, F32 b, F32 value) {
    return {_mm256_andnot_ps(_mm256_cmp_ps(a.v, b.v, _CMP_LT_OQ), value.v)};
}
INLINE int32_t largest_lane(I32 x) {
    const __m128i four = _mm_max_epi32(low(x), high(x));
    const __m128i two = _mm_max_epi32(four, _mm_unpackhi_epi64(four, four));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_srli_epi64(two, 32)));
}
INLINE int32_t sum_lanes(I32 x) {
    const __m128i four = _mm_add_epi32(low(x), high(x));
    const __m128i two = _mm_add_epi32(four, _mm_unpackhi_epi64(four, four));
    return _mm_cvtsi128_si32(_mm_add_epi32(two, _mm_srli_epi64(two, 32)));
}

INLINE I32 add_shorts(I32 a, I32 b) { return {_mm256_add_epi16(a.v, b.v)}; }
INLINE I32 add_bytes(I32 a, I32 b) { return {_mm256_add_epi8(a.v, b.v)}; }
INLINE I32 alternate(I32 a, I32 b) { return {_mm256_blendv_epi8(b.v, a.v, splat(0x00ff00ff).v)}; }
INLINE I32 even_bytes(I32 a, I32 b) { return alternate(a, b << 8); }
INLINE I32 odd_bytes(I32 a, I32 b) { return alternate(a >> 8, b); }
INLINE I32 weigh_bytes(I32 x, int even, int odd) {
    return {_mm256_maddubs_epi16(x.v, _mm256_set1_epi16(short(even | odd << 8)))};
}
INLINE I32 look_up(const int8_t* table, I32 choices) {
    return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(table)), choices.v)};
}

INLINE F32 as_float(I32 x) { return {_mm256_castsi256_ps(x.v)}; }
INLINE I32 as_int(F32 x) { return {_mm256_castps_si256(x.v)}; }
INLINE F32 to_float(I32 x) { return {_mm256_cvtepi32_ps(x.v)}; }
INLINE I32 round_to_int(F32 x) { return {_mm256_cvtps_epi32(x.v)}; }

#ifdef WITH_VNNI
constexpr int BYTE_BIAS = 128;

INLINE I32 add_products(I32 sums, I32 codes, I32 activations) {
#ifdef __AVX512VNNI__
    return {_mm256_dpbusd_epi32(sums.v, codes.v, activations.v)};
#else
    return {_mm256_dpbusd_avx_epi32(sums.v, codes.v, activations.v)};
#endif
}
#else
constexpr int BYTE_BIAS = 0;

INLINE I32 multiply_pairs(I32 a, I32 b) { return {_mm256_maddubs_epi16(a.v, b.v)}; }
INLINE I32 weigh_halves(I32 x, short factor) {
    return {_mm256_madd_epi16(x.v, _mm256_set1_epi16(factor))};
}
INLINE I32 join_halves(I32 x) { return weigh_halves(x, 1); }
INLINE I32 magnitudes(I32 x) { return {_mm256_abs_epi8(x.v)}; }
INLINE I32 times_signs(I32 x, I32 of) { return {_mm256_sign_epi8(x.v, of.v)}; }
#endif

}  // namespace
}  // namespace rlx

#ifdef WITH_VNNI
#include "dots_in_fours.h"
#else
#include "dots_in_pairs.h"
// Wider vectors would make the tables too large for the cache, and other tiers multiply faster.
#define WITH_TERNARY_TABLES
#endif
// The kernels come after the whole layer.
#include "../kernels/table.h"

#ifdef WITH_VNNI
constinit const rlx::Tier rlx::AVX2_VNNI_TIER =
    rlx::make_tier("avx2", "avx2-vnni", &rlx::AVX2_TIER);
#else
constinit const rlx::Tier rlx::AVX2_TIER = rlx::make_tier("avx2", "avx2");
#endif
