// `Dots` for x86 without VNNI, whose widest multiplication of bytes adds them up in pairs.
#pragma once

namespace rlx {
namespace {

INLINE I32 add_products(I32 sums, I32 small, I32 bytes) {
    return sums + join_halves(multiply_pairs(small, bytes));
}

template <int MaxCode, int R>
struct Dots {
    // Small codes add up in the two halves of a lane, which are joined once. A half
    // may wrap on the way, since it ends within 16 bits.
    static constexpr bool IN_HALVES = MaxCode <= SMALL_CODE;
    I32 sums[R];

    static INLINE int32_t start_for(I32 activations, int bias) {
        if (!IN_HALVES) return -bias * sum_lanes(activations);
        static constexpr int32_t IN_FIRST[] = {-1, -1, 0, 0, -1, -1, 0, 0,
                                               -1, -1, 0, 0, -1, -1, 0, 0};
        const auto half = [&](I32 lanes) { return uint32_t(-bias * sum_lanes(lanes)); };
        const I32 first = activations & load_words(IN_FIRST);
        return int32_t((half(first) & 0xffff) | half(activations ^ first) << 16);
    }
    INLINE void start(int32_t value) {
        UNROLLED_FOR (int r = 0; r < R; ++r) sums[r] = splat(value);
    }
    // A stage at a time: Zen 3 runs a quarter slower where multiplications and additions alternate.
    INLINE void add(const I32* codes, I32 activations) {
        I32 x[R];
        const auto stage = [&](auto step) {
            UNROLLED_FOR (int r = 0; r < R; ++r) x[r] = step(r);
        };
        if constexpr (IN_HALVES) {
            stage([&](int r) { return multiply_pairs(codes[r], activations); });
            stage([&](int r) { return add_shorts(sums[r], x[r]); });
        } else {
            if constexpr (MaxCode < FULL_BYTE) {
                stage([&](int r) { return multiply_pairs(codes[r], activations); });
            } else {  // moving the sign across keeps pairs from saturating
                stage([&](int r) { return times_signs(activations, codes[r]); });
                stage([&](int r) { return multiply_pairs(magnitudes(codes[r]), x[r]); });
            }
            stage([&](int r) { return join_halves(x[r]); });
            stage([&](int r) { return sums[r] + x[r]; });
        }
        UNROLLED_FOR (int r = 0; r < R; ++r) {
            auto sum = x[r].v;
            asm("" : "+v"(sum));  // or the compiler regroups the sums and runs out of registers
            sums[r].v = sum;
        }
    }
    INLINE I32 total(int r) const { return IN_HALVES ? join_halves(sums[r]) : sums[r]; }
};

}  // namespace
}  // namespace rlx
