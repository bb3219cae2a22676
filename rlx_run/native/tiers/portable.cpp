// The vector layer with one lane: runs anywhere, and defines what every other tier must compute.
#include "../kernels/prelude.h"

// Unrolled scalar kernels take long to compile and run no faster.
#undef UNROLLED_FOR
#define UNROLLED_FOR for

namespace rlx {
namespace {

constexpr int LANES = 1;
constexpr Blocking INTEGER_BLOCKING{4, 2}, FLOAT_BLOCKING{4, 2};
// How many runs of tokens repay decoding a K-quant's tile first.
constexpr int K_QUANT_PANEL_RUNS = 3;
// The most tokens in one pass over a tile that is not decoded first.
constexpr int DIRECT_TOKENS = 2;
// Added to 8-bit weights on a tier whose dot product takes them unsigned.
constexpr int BYTE_BIAS = 0;

using F32 = float;
using I32 = uint32_t;  // so that >> shifts in zeros

INLINE F32 splat(float x) { return x; }
INLINE I32 splat(int32_t x) { return I32(x); }
INLINE F32 load(const float* from) { return *from; }
INLINE I32 load_words(const void* from) { return read<I32>(from); }
INLINE I32 load_shorts(const void* from) { return read<uint16_t>(from); }
INLINE I32 load_bytes(const uint8_t* from) { return *from; }
INLINE I32 gather(const uint32_t* table, I32 places) { return table[places]; }
INLINE void store(float* to, F32 x) { *to = x; }
INLINE void store_words(void* to, I32 x) { memcpy(to, &x, sizeof x); }
INLINE void store_bytes(int8_t* to, I32 x) { *to = int8_t(x); }
INLINE void prefetch(const void*) {}

INLINE F32 fma(F32 a, F32 b, F32 c) { return fmaf(a, b, c); }
INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
INLINE I32 max(I32 a, I32 b) { return a > b ? a : b; }
INLINE F32 zero_where_less(F32 a, F32 b, F32 value) { return a < b ? 0.0f : value; }
INLINE int32_t largest_lane(I32 x) { return int32_t(x); }
INLINE int32_t sum_lanes(I32 x) { return int32_t(x); }

// Adds the two halves of a lane apart.
INLINE I32 add_shorts(I32 a, I32 b) {
    return ((a + b) & 0xffff) + (a & 0xffff0000) + (b & 0xffff0000);
}

// These treat a lane as four bytes. `look_up` takes choices below 16.
INLINE I32 add_bytes(I32 a, I32 b) {
    return ((a & 0x7f7f7f7f) + (b & 0x7f7f7f7f)) ^ ((a ^ b) & 0x80808080);
}
INLINE I32 even_bytes(I32 a, I32 b) { return (a & 0x00ff00ff) | (b << 8 & 0xff00ff00); }
INLINE I32 odd_bytes(I32 a, I32 b) { return (a >> 8 & 0x00ff00ff) | (b & 0xff00ff00); }
// In each half of a lane, the sum of its two bytes, each times a factor below 128. One factor is 0.
INLINE I32 weigh_bytes(I32 x, int even, int odd) {
    return (x & 0x00ff00ff) * even + (x >> 8 & 0x00ff00ff) * odd;
}
INLINE I32 look_up(const int8_t* table, I32 choices) {
    const auto entry = [&](int at) { return I32(uint8_t(table[choices >> at & 15])) << at; };
    return entry(0) | entry(8) | entry(16) | entry(24);
}

INLINE F32 as_float(I32 x) { return read<F32>(&x); }
INLINE I32 as_int(F32 x) { return read<I32>(&x); }
INLINE F32 to_float(I32 x) { return float(int32_t(x)); }
INLINE I32 round_to_int(F32 x) { return I32(lrintf(x)); }

INLINE F32 load_halves(const void* from) {
    const I32 half = load_shorts(from), sign = (half & 0x8000) << 16, magnitude = half & 0x7fff;
    const I32 subnormal = as_int(float(magnitude) * 0x1p-24f);
    return as_float(sign | (magnitude < 0x400 ? subnormal : (magnitude << 13) + (112 << 23)));
}

// Rounds to even. x is within the range of F16.
INLINE void store_halves(uint16_t* to, F32 x) {
    const I32 sign = as_int(x) >> 16 & 0x8000, bits = as_int(fabsf(x));
    const I32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    *to = uint16_t(sign | (fabsf(x) < 0x1p-14f ? round_to_int(fabsf(x) * 0x1p24f) : normal));
}

// Adds the four products of each lane's bytes. Those of `small` are below 128; the others are
// signed.
INLINE I32 add_products(I32 sums, I32 small, I32 bytes) {
    const auto product = [&](int at) { return int8_t(small >> at) * int8_t(bytes >> at); };
    return sums + product(0) + product(8) + product(16) + product(24);
}

// Exact sums of products for R vectors of rows. Each `add` takes four weight codes in each lane of
// each vector, and four activations that they share. It is called for one group at most.
template <int MaxCode, int R>
struct Dots {
    int32_t sums[R];

    // What to `start` from, to take `bias` off every code. The lanes add up a group's activations.
    static INLINE int32_t start_for(I32 activations, int bias) {
        return -bias * sum_lanes(activations);
    }
    INLINE void start(int32_t value) {
        for (int32_t& sum : sums) sum = value;
    }
    INLINE void add(const I32* codes, I32 activations) {
        for (int r = 0; r < R; ++r) sums[r] = add_products(sums[r], codes[r], activations);
    }
    INLINE I32 total(int r) const { return I32(sums[r]); }
};

}  // namespace
}  // namespace rlx

#include "../kernels/table.h"

constinit const rlx::Tier rlx::PORTABLE_TIER = rlx::make_tier("portable", "portable");
