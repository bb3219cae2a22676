// `Dots` for x86 with VNNI, which adds the four products of a lane to its sum at once.
#pragma once

namespace rlx {
namespace {

template <int MaxCode, int R>
struct Dots {
    decltype(I32::v) sums[R];

    static INLINE int32_t start_for(I32 activations, int bias) {
        return -bias * sum_lanes(activations);
    }
    INLINE void start(int32_t value) {
        UNROLLED_FOR (int r = 0; r < R; ++r) sums[r] = splat(value).v;
    }
    INLINE void add(const I32* codes, I32 activations) {
        UNROLLED_FOR (int r = 0; r < R; ++r)
            sums[r] = add_products({sums[r]}, codes[r], activations).v;
    }
    INLINE I32 total(int r) const { return {sums[r]}; }
};

}  // namespace
}  // namespace rlx
